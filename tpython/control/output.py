"""Copy the output of jobs to our standard streams: from their logs, or by attaching to one."""

from __future__ import annotations

import sys
import time
from contextlib import suppress

from tpython.base import files, paths, text
from tpython.base.errors import TpythonError
from tpython.control import actions
from tpython.control.ids import JobSelection
from tpython.jobs import cause, log_reading, records
from tpython.jobs.records import Job
from tpython.process import attach

_LINES_OF_A_FAILURE, _LONGEST_LINE = 20, 4 << 10


def print_logs(selection: JobSelection, lines: int | None, follow: bool, only_failed: bool) -> int:
    jobs = selection.ids("logs")
    if only_failed:
        _failed(jobs, _LINES_OF_A_FAILURE if lines is None else lines)
        return 0
    for job in actions.current(jobs):
        if len(jobs) > 1:
            print(f"==> job {text.job_label(job.id)}, {text.printable(job.name)} <==", flush=True)
        start = 0 if lines is None else log_reading.start_of_last_lines(job.log, lines)
        found = _follow(job, start) if follow else _copy(job.log, start) is not None
        if not found and job.started and len(jobs) == 1:
            raise TpythonError(
                f"the log {job.log} is gone.",
                f"`tpython show {text.job_label(job.id)}` has the rest.",
            )
        if not found:
            text.say(f"job {text.job_label(job.id)} is {job.state}, and has written no log.")
    return 0


def _failed(job_ids: list[int], lines: int) -> None:
    groups = cause.grouped(actions.current(job_ids))
    for why, ids in groups:
        job = records.read(ids[0])
        others = f" and {len(ids) - 1:,} more" if len(ids) > 1 else ""
        print(f"==> job {text.job_label(job.id)}{others}: {text.printable(why)} <==", flush=True)
        end = job.log_end or (info.st_size if (info := files.look(job.log)) else 0)
        earliest = max(job.log_start, end - lines * _LONGEST_LINE)
        _copy(job.log, log_reading.start_of_last_lines(job.log, lines, end, earliest), end)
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

    def copy_new() -> None:
        path = records.read(job.id).log  # A sweep's point learns it when it starts.
        if (end := _copy(path, offsets.get(path, start if path == job.log else 0))) is not None:
            offsets[path] = end

    for _ in actions.while_unfinished([job.id], longest_pause=0.1):
        copy_new()
    copy_new()
    return bool(offsets)


def attach_to(job_id: int) -> int:
    """Exits as the job does, or with 0 on leaving it."""
    job = next(actions.current([job_id]))
    label = text.job_label(job_id)
    viewer = _connect(job)
    keys = "" if viewer.pty else " It has no terminal, so only Ctrl-C reaches it."
    text.say(f"attached to job {label}. Ctrl-\\ leaves it running.{keys}")
    viewer.run()
    if viewer.has_left:
        text.say(f"left job {label} running. `tpython attach {label}` joins it again.")
        return 0
    while (job := next(actions.current([job.id]))).state == "running" and not job.reason:
        time.sleep(0.05)
    return actions.exit_code(job)


def _connect(job: Job) -> attach.Viewer:
    give_up = time.monotonic() + 2  # A job that has only just started does not listen yet.
    while job.state == "running" and job.host == paths.hostname() and time.monotonic() < give_up:
        if viewer := attach.connect(job.tag, job.id):
            return viewer
        time.sleep(0.05)
        job = records.read(job.id)
    if job.state != "running":
        why = f"has ended ({job.state})" if job.finished else "has not started"
    else:
        place = actions.locate(job).place
        why = f"runs elsewhere ({place})" if place else "has no keeper of yours that takes it"
    raise TpythonError(
        f"cannot attach: job {text.job_label(job.id)} {why}.",
        f"`tpython logs {text.job_label(job.id)} -f` shows its output.",
    )
