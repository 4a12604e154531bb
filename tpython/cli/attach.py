"""`tpython attach`."""

from __future__ import annotations

from functools import partial

from tpython.base.errors import usage
from tpython.cli import common
from tpython.command.split import split_verb
from tpython.control import output
from tpython.process import terminal
from tpython.servers.ask import Servers
from tpython.servers.kill_and_hold import LocatedJobs

FLAGS = common.table_of()


def run(words: list[str]) -> int:
    """Exits as the job does, or with 0 on leaving it."""
    bare = split_verb(words, FLAGS)[1]
    with Servers(terminal=terminal.describe()) as servers:
        located = LocatedJobs(servers, "attach", servers.select(bare)).by_machine
        servers.raise_first_error()
        jobs = [(server, job_id) for server, job_ids in located.items() for job_id in job_ids]
        if len(jobs) != 1:
            cause = f"attach takes one job, and {' '.join(bare)} stands for {len(jobs)}."
            raise usage(cause, "Give an id from `tpython jobs --json`.")
        server, job_id = jobs[0]
        return server.run(partial(output.attach_to, job_id), of_job=True)
