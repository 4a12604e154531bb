"""When a sweep is run again, give its waiting points the launch flags of the new run."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tpython.base import text
from tpython.base.errors import usage
from tpython.config.flags import Options
from tpython.control import actions, update
from tpython.jobs import submissions
from tpython.launch.resolve import OF_SENDER
from tpython.model import JobSpec

_OF_THE_COMMAND = (
    "wait",
    "queue",
    "quiet",
    "workdir",
    "fresh_code",
    "hold",
    "time",
    *OF_SENDER,
)


def apply(
    sweep: str, job_ids: Sequence[int], new: JobSpec, given: Collection[str], max_parallel: int
) -> None:
    """`given` names the flags that the new run sets. Raises if one of them cannot be changed."""
    changes: Options = {}
    waiting, seen = [], set()
    for job in actions.readable(job_ids):
        if job.state not in ("queued", "held"):
            continue
        waiting.append(job.id)
        if (kind := (job.submission, job.request.shape)) in seen:
            continue
        seen.add(kind)
        submission = submissions.read_cached(job.submission)
        old = job.request._replace(
            notify=submission.context.notify,
            name=job.request.name.replace(job.point, new.point),
            log_file=job.request.log_file.replace(job.point, new.point),
        )
        wanted = new.request._replace(notify=new.context.notify)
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
