"""What a running job uses and how it fares, as its keeper last wrote it down."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from tpython.base import store
from tpython.jobs.health import Symptom
from tpython.jobs.records import Job, Usage


def write(job: Job, usage: Usage, findings: Sequence[Symptom]) -> None:
    store.write(f"{job.folder}/usage.json", {"usage": usage, "health": findings})


def read(job: Job) -> tuple[Usage, list[Symptom]]:
    """Only a running job has findings. The usage of one that has ended is its whole run's."""
    if job.state == "running" and not job.reason:
        with suppress(OSError, store.UnreadableError, KeyError, TypeError):
            data = store.read(f"{job.folder}/usage.json")
            return Usage(*data["usage"]), [Symptom(*finding) for finding in data["health"]]
    return Usage(*job.usage), []
