"""Give the cause of any failed job, and group failures by their cause."""

from __future__ import annotations

from collections.abc import Iterable

from tpython.jobs import cause, log_reading
from tpython.jobs.records import Job


def cause_of(job: Job) -> str:
    """Empty unless the job has failed."""
    if job.state not in ("failed", "lost"):
        return ""
    return job.cause or job.reason or "unknown"


def from_log(job: Job, exit_code: int) -> str:
    output = log_reading.last_text(job)
    return cause.find(output, exit_code, short_of_memory="oom-kill event" in output).cause


def grouped(jobs: Iterable[Job]) -> list[tuple[str, list[int]]]:
    """Each cause, as its first job has it, with its jobs. The most frequent comes first."""
    groups: dict[str, tuple[str, list[int]]] = {}
    for job in jobs:
        if why := cause_of(job):
            groups.setdefault(cause.pattern_of(why), (why, []))[1].append(job.id)
    return sorted(groups.values(), key=lambda group: -len(group[1]))
