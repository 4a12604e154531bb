"""`tpython hold`."""

from __future__ import annotations

from tpython import text
from tpython.cli import common
from tpython.command.split import split_verb
from tpython.errors import TpythonError
from tpython.jobs import control

FLAGS = common.table_of()


def run(words: list[str]) -> int:
    return change("hold", words)


def change(verb: str, words: list[str]) -> int:
    jobs = common.jobs_named(verb, split_verb(words, FLAGS)[1])
    wanted, done = ("held", "held") if verb == "hold" else ("queued", "released")
    changed = control.set_held(jobs, verb == "hold")
    if jobs and not changed and not any(job.state == wanted for job in jobs):
        job = jobs[0]
        state = "waits in the foreground" if job.state == "queued" else f"is {job.state}"
        state = f"has ended ({job.state})" if job.finished else state
        raise TpythonError(f"job {job.id} {state}, so it cannot be {done}.", "See `tpython jobs`.")
    text.say(f"{done} {text.count(len(changed), 'job')}.")
    return 0
