"""Reservations: jobs that only hold GPUs, until a time that their owner can change."""

from __future__ import annotations

import os
import time
from contextlib import suppress

from tpython.base import environment, paths, store
from tpython.jobs import records
from tpython.jobs.records import Job


def is_reservation(job: Job) -> bool:
    return bool(job.request.reserves)


def end_of(job: Job) -> float:
    with suppress(OSError, ValueError), open(f"{job.folder}/until") as file:
        return float(file.read())
    return (job.started or time.time()) + job.request.reserves


def set_end(job_id: int, end: float) -> None:
    store.write_bytes(f"{paths.job(job_id)}/until", b"%f\n" % end)


def hold() -> None:
    """Be the reservation's process."""
    job = records.read(int(os.environ[environment.JOB_ID]))
    while (left := end_of(job) - time.time()) > 0:
        time.sleep(min(1, left))
