"""Find the backend that has a job."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache

from tpython.backends.protocol import Backend
from tpython.base import paths
from tpython.jobs import records
from tpython.jobs.records import Job


@cache
def backend_of(host: str) -> Backend:
    if host == paths.CLUSTER:
        from tpython.backends.slurm.backend import SlurmBackend

        return SlurmBackend()
    from tpython.backends.local.backend import LocalBackend

    return LocalBackend(host)


def by_backend(jobs: Iterable[Job]) -> dict[Backend, list[Job]]:
    groups: dict[Backend, list[Job]] = {}
    for job in jobs:
        groups.setdefault(backend_of(job.host), []).append(job)
    return groups


def refresh(jobs: Sequence[Job]) -> list[Job]:
    """The same jobs, up to date."""
    active = by_backend(filter(records.is_active, jobs))
    fresh = {job.id: job for backend, own in active.items() for job in backend.refresh(own)}
    # One that is no longer active may have ended since it was read.
    return [fresh.get(job.id) or (job if job.finished else records.read(job.id)) for job in jobs]
