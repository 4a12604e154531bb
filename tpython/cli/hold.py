"""`tpython hold`."""

from __future__ import annotations

from tpython.base import text
from tpython.base.errors import TpythonError
from tpython.cli import common
from tpython.command.split import split_verb
from tpython.control import actions

FLAGS = common.table_of()


def run(words: list[str]) -> int:
    return change("hold", words)


def change(verb: str, words: list[str]) -> int:
    job_ids = common.ids_named(verb, split_verb(words, FLAGS)[1])
    wanted, done = ("held", "held") if verb == "hold" else ("queued", "released")
    changed = actions.set_held(job_ids, verb == "hold")
    if job_ids and not changed and all(job.state != wanted for job in actions.current(job_ids)):
        job = next(actions.current(job_ids))
        state = "waits in the foreground" if job.state == "queued" else f"is {job.state}"
        state = f"has ended ({job.state})" if job.finished else state
        raise TpythonError(f"job {job.id} {state}, so it cannot be {done}.", "See `tpython jobs`.")
    text.say(f"{done} {text.count(changed, 'job')}.")
    return 0
