"""`tpython wait`."""

from __future__ import annotations

import os
from itertools import islice

from tpython.base import environment, text
from tpython.base.errors import usage
from tpython.cli import common
from tpython.command.split import split_verb
from tpython.config.flags import switch
from tpython.control import actions
from tpython.jobs import changes, records, reservations

FLAGS = common.table_of(switch("all", "until none of your jobs is unfinished"))


def run(words: list[str]) -> int:
    """Exits as the first of the jobs that did not succeed."""
    options, bare, _ = split_verb(words, FLAGS)
    if options.get("all") and bare:
        raise usage("wait takes jobs or --all, not both.", "Leave out one of them.")
    if options.get("all"):
        changes.revive()
        job_ids: list[int] = []
        while more := _unfinished():  # Jobs may submit others.
            job_ids += _wait(more)
    else:
        job_ids = _wait(common.ids_named("wait", bare))
    failed = list(islice(filter(actions.exit_code, actions.current(job_ids)), 10))
    for job in failed:
        text.say(job.closing_line)
    return actions.exit_code(failed[0]) if failed else 0


def _wait(job_ids: list[int]) -> list[int]:
    if held := next((job for job in actions.current(job_ids) if job.state == "held"), None):
        text.say(f"job {held.id} is held, and waits for `tpython release`.")
    actions.wait(job_ids)
    return job_ids


def _unfinished() -> list[int]:
    """A job that calls this does not wait for itself."""
    caller = os.environ.get(environment.JOB_ID)
    jobs = (job for job in actions.readable(records.all_active()) if str(job.id) != caller)
    return [
        job.id for job in jobs if records.is_active(job) and not reservations.is_reservation(job)
    ]
