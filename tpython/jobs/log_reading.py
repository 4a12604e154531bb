"""Read a job's log from its end, so that the cost does not grow with the log."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from tpython.jobs.records import Job

_FIRST_BLOCK, _LARGEST_BLOCK = 8 << 10, 256 << 10
_RETRY = rb"tpython: exit code \d+; retry \d+ of"
_GOING_ON = rb"tpython: (job \S+ on |near the time limit, so)|DUE TO JOB REQUEUE"


def backwards(path: str, start: int = 0, end: int = 0) -> Iterator[tuple[int, bytes]]:
    """Blocks of whole lines with their offsets, the last one first. `end` 0 is the file's end."""
    if not os.path.isfile(path):
        return
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        length = os.fstat(file.fileno()).st_size
        end, size = min(end or length, length), _FIRST_BLOCK
        while end > start:
            at = max(start, end - size)
            if at > start:
                head = os.pread(file.fileno(), min(_FIRST_BLOCK, end - at - 1), at)
                at += head.find(b"\n") + 1 or head.find(b"\r") + 1
            yield at, os.pread(file.fileno(), end - at, at)
            end, size = at, min(_LARGEST_BLOCK, size * 4)


def own_blocks(job: Job) -> Iterator[bytes]:
    """The job's part of its log, backwards. Earlier and later runs may append to the same file."""
    return (block for _, block in backwards(job.log, job.log_start, job.log_end))


def last_attempt(job: Job, *, with_earlier_starts: bool) -> Iterator[bytes]:
    """As `own_blocks`, since the last retry.

    A job also starts again to go on: after a requeue or giving way, and with --resume_with.
    """
    ending = _RETRY if with_earlier_starts else b"%b|%b" % (_RETRY, _GOING_ON)
    has_earlier = job.attempts > 1 and not (with_earlier_starts and job.request.resume_with)
    for block in own_blocks(job):
        if has_earlier and (marks := list(re.finditer(ending, block))):
            yield block[marks[-1].start() :]
            return
        yield block


def last_text(job: Job) -> str:
    found = b""
    for block in own_blocks(job):
        if len(found := block + found) > _LARGEST_BLOCK // 2:
            break
    return found.decode(errors="replace")


def start_of_last_lines(path: str, count: int, end: int = 0, start: int = 0) -> int:
    """The offset from which `tail -n COUNT` would print, looking no further back than `start`."""
    is_last = True
    for offset, block in backwards(path, start, end):
        at = len(block) - (is_last and block.endswith(b"\n"))
        if not count:
            return offset + len(block)
        while (at := block.rfind(b"\n", 0, at)) >= 0:
            if not (count := count - 1):
                return offset + at + 1
        is_last = False
    return start
