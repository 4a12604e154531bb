"""`tpython logs`."""

from __future__ import annotations

import sys
import time
from contextlib import suppress

from tpython.base import text
from tpython.base.errors import TpythonError
from tpython.cli import common
from tpython.command.split import split_verb
from tpython.config import flags
from tpython.config.flags import Flag, switch
from tpython.control import actions
from tpython.jobs import failures, log_reading, records
from tpython.jobs.records import Job

FLAGS = common.table_of(
    switch("follow", "go on until the job has ended"),
    Flag("lines", "N", flags.at_least(0, 10**12), "only the last N lines"),
    switch("failed", "the end of one log for each cause of failure"),
)
_LINES_OF_A_FAILURE = 20


def run(words: list[str]) -> int:
    options, bare, _ = split_verb(words, FLAGS)
    jobs, lines = common.ids_named("logs", bare), options.get("lines")
    if options.get("failed"):
        _failed(jobs, _LINES_OF_A_FAILURE if lines is None else lines)
        return 0
    for job in actions.current(jobs):
        if len(jobs) > 1:
            print(f"==> job {text.job_label(job.id)}, {text.printable(job.name)} <==", flush=True)
        start = 0 if lines is None else log_reading.start_of_last_lines(job.log, lines)
        found = _follow(job, start) if options.get("follow") else _copy(job.log, start) is not None
        if not found and job.started and len(jobs) == 1:
            raise TpythonError(
                f"the log {job.log} is gone.", f"`tpython show {job.id}` has the rest."
            )
        if not found:
            text.say(f"job {job.id} is {job.state}, and has written no log.")
    return 0


def _failed(job_ids: list[int], lines: int) -> None:
    groups = failures.grouped(actions.current(job_ids))
    for why, ids in groups:
        job = records.read(ids[0])
        others = f" and {len(ids) - 1:,} more" * (len(ids) > 1)
        print(f"==> job {text.job_label(job.id)}{others}: {text.printable(why)} <==", flush=True)
        start = log_reading.start_of_last_lines(job.log, lines, job.log_end)
        _copy(job.log, max(start, job.log_start), job.log_end)
    if not groups:
        text.say("none of those jobs has failed.")


def _copy(path: str, offset: int, end: int = 0) -> int | None:
    """Print the file from `offset`. Returns where it ends, or None if there is none."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(offset)
        while chunk := file.read(max(0, min(1 << 20, (end or sys.maxsize) - file.tell()))):
            sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()
        return file.tell()
    return None


def _follow(job: Job, start: int) -> bool:
    offsets: dict[str, int] = {}

    def copy_new(_left: object = None) -> bool:
        path = records.read(job.id).log  # A sweep's point learns it when it starts.
        if (end := _copy(path, offsets.get(path, start * (path == job.log)))) is not None:
            offsets[path] = end
        time.sleep(0.05)
        return False

    actions.wait([job.id], copy_new)
    copy_new()
    return bool(offsets)
