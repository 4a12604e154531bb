"""`tpython wait`."""

from __future__ import annotations

from itertools import islice

from tpython.base import text
from tpython.cli import common
from tpython.command.split import split_verb
from tpython.control import actions

FLAGS = common.table_of()


def run(words: list[str]) -> int:
    """Exits as the first of the jobs that did not succeed."""
    job_ids = common.ids_named("wait", split_verb(words, FLAGS)[1])
    if held := next((job for job in actions.current(job_ids) if job.state == "held"), None):
        text.say(f"job {held.id} is held, and waits for `tpython release`.")
    actions.wait(job_ids)
    failed = list(islice(filter(actions.exit_code, actions.current(job_ids)), 10))
    for job in failed:
        text.say(f"{job.outcome}.")
    return actions.exit_code(failed[0]) if failed else 0
