"""Give a sweep that is resumed the directory, environments and code of its last run."""

from __future__ import annotations

import os
from collections.abc import Sequence

from tpython.base import secrets, store, text, typed_json
from tpython.base.errors import usage
from tpython.config import flags
from tpython.config.files import read_text
from tpython.config.flags import Options
from tpython.control import actions
from tpython.control.rerun import environment_of
from tpython.jobs import notify, saved_code, submissions, sweep_records
from tpython.jobs.submissions import Submission
from tpython.jobs.sweep_records import SweepRecord
from tpython.launch.resolve import EnvKey
from tpython.model import Env, Workspace
from tpython.sweeps import submit
from tpython.sweeps.submit import Order


def order_of(
    record: SweepRecord | None, options: Options, extra: Sequence[str], share: Sequence[str] = ()
) -> Order:
    """`share` names the points of this machine, if the sweep is divided among several."""
    kind = sweep_records.variant(extra)
    if not record or not (run := record.runs.get(kind) or record.runs.get("")):
        how = " with these extra arguments" if record else ""
        cause = f"no sweep {options['resume']} has been run{how}."
        raise usage(cause, "Start it with: tpython sweep FILE")
    with store.understanding(f"the record of the sweep {record.name}"):
        before = typed_json.decode(flags.FlagValues, run["options"])
        given, content = flags.overlay(before, options), _with_secrets(run["text"], run["file"])
        if secrets.HIDDEN in f"{content} {given.get('set')} {given.get('only')}":
            raise usage(
                f"the sweep {record.name} had a secret in its file or flags, which is not kept.",
                f"Give that --set or --only again, or run its file: tpython sweep {run['file']}",
            )
        order = submit.order_of(given, run["file"], content, extra)
        # It goes on with the same sweep, so an --env that is given now undoes no success.
        order.given["variables"], token = run.get("variables", {}), run["submission"]
    if share:  # The last run may be that of another machine, with another environment.
        jobs = record.points.get(kind) or record.points.get("", {})
        for job in actions.readable([max(jobs.get(name, 0) for name in share)]):
            token = job.submission
    submission = submissions.read(token)
    typed = order.typed | {"host": ""}
    if workdir := run.get("workdir", submission.context.cwd):
        typed["workdir"] = workdir
    order = order._replace(typed=typed, here=run.get("here", ""), envs=_environments(submission))
    if share and "max_parallel" not in options:
        order = order._replace(max_parallel=submission.max_parallel)
    if options.get("fresh_code") or options.get("code"):
        return order
    saved = _saved_code(submission)
    return order._replace(saved=next(iter(saved), None), other_saved=tuple(saved[1:]))


def _with_secrets(stored: str, path: str) -> str:
    """The text of today's file, if it differs from the stored one only by its secrets."""
    if secrets.HIDDEN in stored and os.path.isfile(path):
        today = notify.without_urls(read_text(path))
        return today if secrets.hide(today) == stored else stored
    return stored


def _environments(submission: Submission) -> dict[EnvKey, Env]:
    found: dict[EnvKey, Env] = {}
    for job in actions.readable(submission.ids):
        own = submissions.of(job)
        key = EnvKey(own.context.cwd, job.request.shell, job.request.conda_env)
        if key not in found:
            found[key] = environment_of(own)
        if len(found) == submission.contexts:
            break
    return found


def _saved_code(submission: Submission) -> list[Workspace]:
    saved = [
        saved_code.to_restore(own, f"the sweep {submission.sweep}")
        for own in submission.with_each_workspace()
    ]
    if changed := saved_code.changed_since(submission):
        text.say(
            f"the code has changed since ({text.some(changed, 3)}); the stored code runs, "
            "unless you add --fresh_code."
        )
    return saved
