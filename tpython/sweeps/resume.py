"""Give a sweep that is resumed the directory, environments and code of its last run."""

from __future__ import annotations

from tpython.base import store, text
from tpython.control import actions
from tpython.control.rerun import environment_of
from tpython.jobs import saved_code, submissions
from tpython.jobs.submissions import Submission
from tpython.launch.resolve import EnvKey
from tpython.model import Env, Workspace
from tpython.sweeps.submit import Order


def as_before(order: Order, run: store.Json, *, fresh_code: bool) -> Order:
    """`run` is the last run's entry in the sweep's record."""
    submission = submissions.read(run["submission"])
    typed = order.typed
    if workdir := run.get("workdir", submission.context.cwd):
        typed = typed | {"workdir": workdir}
    order = order._replace(typed=typed, here=run.get("here", ""), envs=_environments(submission))
    if fresh_code:
        return order
    saved = _saved_code(submission)
    return order._replace(saved=next(iter(saved), None), other_saved=tuple(saved[1:]))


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
