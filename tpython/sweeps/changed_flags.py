"""When a sweep is run again, give its waiting points the launch flags of the new run."""

from __future__ import annotations

from collections.abc import Sequence

from tpython.base import text
from tpython.base.errors import usage
from tpython.config.flags import Options
from tpython.control import actions, update
from tpython.jobs import submissions
from tpython.model import Context, JobSpec

# These say how this run goes about submitting, and nothing of a point.
_OF_THE_COMMAND = ("wait", "queue", "quiet", "workdir", "fresh_code", "hold", "time", "origin")


def apply(
    sweep: str, job_ids: Sequence[int], new: JobSpec, given: Options, max_parallel: int
) -> None:
    """`given` are the flags that the new run sets. Raises if one of them cannot be changed."""
    changes: Options = {}
    waiting, seen = [], set()
    for job in actions.readable(job_ids):
        if job.state not in ("queued", "held"):
            continue
        waiting.append(job.id)
        if (kind := (job.submission, job.context, job.request.shape)) in seen:
            continue
        seen.add(kind)
        submission = submissions.of(job)
        # A sweep that is sent always names a Python, though its user may not have.
        python = submission.context.python or (new.request.python if "origin" in given else "")
        old = job.request._replace(
            notify=submission.context.notify,
            python=python,
            env=_values(given, submission.context),
            name=job.request.name.replace(job.point, new.point),
            log_file=job.request.log_file.replace(job.point, new.point),
        )
        wanted = new.request._replace(notify=new.context.notify, env=_values(given, new.context))
        for name in given:
            of_command = name in _OF_THE_COMMAND and not (name == "time" and old.time)
            if not of_command and getattr(old, name) != getattr(wanted, name):
                changes[name] = getattr(wanted, name)
        if max_parallel and max_parallel != submission.max_parallel:
            changes["max_parallel"] = max_parallel
    points = text.count(len(waiting), "waiting point")
    if fixed := [name for name in changes if name not in update.FLAG_NAMES]:
        raise usage(
            f"the sweep {sweep} has {points} with another --{fixed[0]}, so nothing was submitted.",
            f"`tpython update {sweep}` changes only {update.LISTED}. "
            f"For others, run `tpython kill {sweep}`, and then this again.",
        )
    if changes:
        update.update(waiting, changes)
        text.say(f"sweep {sweep}: changed --{', --'.join(changes)} of {points}.")
    if new.request.hold:
        actions.set_held(waiting, True)


def _values(given: Options, context: Context) -> tuple[str, ...]:
    """What the context has for the variables that --env names."""
    names = (word.partition("=")[0] for word in given.get("env", ()))
    return tuple(f"{name}={context.env[name]}" for name in names if name in context.env)
