"""`tpython wait`."""

from __future__ import annotations

from tpython import text
from tpython.cli import common
from tpython.command.split import split_verb
from tpython.jobs import control, ending

FLAGS = common.table_of()


def run(words: list[str]) -> int:
    """Exits as the first of the jobs that did not succeed."""
    jobs = common.jobs_named("wait", split_verb(words, FLAGS)[1])
    if held := [job.id for job in jobs if job.state == "held"]:
        text.say(f"job {held[0]} is held, and waits for `tpython release`.")
    failed = [job for job in control.wait([job.id for job in jobs]) if control.exit_code(job)]
    for job in failed[:10]:
        text.say(f"{ending.outcome(job)}.")
    return control.exit_code(failed[0]) if failed else 0
