"""`--after`: whether the jobs that a job waits for have succeeded, and their outputs are back."""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from tpython.backends import lookup
from tpython.base import store, text
from tpython.jobs import leftovers, records, submissions


class Standing(NamedTuple):
    """Both are empty when the job may start."""

    waits: str = ""
    never: str = ""


class Dependencies:
    """Asks each awaited job's own backend. Remembers outcomes, since there may be thousands."""

    def __init__(self) -> None:
        self.submission_of: dict[int, str] = {}
        self.failed: set[int] = set()
        self.asked_at: dict[int, float] = {}

    def check(self, after: Sequence[int], after_any: Collection[int] = ()) -> Standing:
        """The jobs of `after` that are in `after_any` need only have ended."""
        for job_id in after:
            if job_id not in self.submission_of and any(standing := self._look_at(job_id)):
                return standing
            if job_id in self.failed and job_id not in after_any:
                return Standing(never=f"job {job_id} did not succeed")
        for token, job_id in {self.submission_of[job_id]: job_id for job_id in after}.items():
            with suppress(FileNotFoundError, store.UnreadableError):
                say = partial(text.to_log, records.read(job_id).log)
                if not leftovers.bring_outputs_back(submissions.read(token), say, job_id):
                    return Standing(f"for the outputs of job {job_id}, whose sweep is running")
        return Standing()

    def _look_at(self, job_id: int) -> Standing:
        try:
            job = records.read(job_id)
            if time.time() - self.asked_at.get(job_id, 0) > lookup.backend_of(job.host).look_every:
                self.asked_at[job_id] = time.time()
                (job,) = lookup.refresh([job])
        except (FileNotFoundError, store.UnreadableError):
            return Standing(never=f"the record of job {job_id} cannot be read")
        if not job.finished or records.is_active(job):
            return Standing(waits=f"after job {job_id}")
        if not job.succeeded:
            self.failed.add(job_id)
        self.submission_of[job_id] = job.submission
        return Standing()
