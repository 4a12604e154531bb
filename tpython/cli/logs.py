"""`tpython logs`."""

from __future__ import annotations

import sys
import time
from contextlib import suppress

from tpython.base import text
from tpython.base.errors import TpythonError
from tpython.cli import common
from tpython.command.split import split_verb
from tpython.config.flags import switch
from tpython.control import actions
from tpython.jobs import records
from tpython.jobs.records import Job

FLAGS = common.table_of(switch("follow", "go on until the job has ended"))


def run(words: list[str]) -> int:
    options, bare, _ = split_verb(words, FLAGS)
    jobs = common.ids_named("logs", bare)
    for job in actions.current(jobs):
        if len(jobs) > 1:
            print(f"==> job {job.id}, {text.printable(job.name)} <==", flush=True)
        found = _follow(job) if options.get("follow") else _copy(job.log, 0) is not None
        if not found and job.started and len(jobs) == 1:
            raise TpythonError(
                f"the log {job.log} is gone.", f"`tpython show {job.id}` has the rest."
            )
        if not found:
            text.say(f"job {job.id} is {job.state}, and has written no log.")
    return 0


def _copy(path: str, offset: int) -> int | None:
    """Print the file from `offset`. Returns where it ends, or None if there is none."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(offset)
        while chunk := file.read(1 << 20):
            sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()
        return file.tell()
    return None


def _follow(job: Job) -> bool:
    offsets: dict[str, int] = {}

    def copy_new(_left: object = None) -> bool:
        path = records.read(job.id).log  # A sweep's point learns it when it starts.
        if (end := _copy(path, offsets.get(path, 0))) is not None:
            offsets[path] = end
        time.sleep(0.05)
        return False

    actions.wait([job.id], copy_new)
    copy_new()
    return bool(offsets)
