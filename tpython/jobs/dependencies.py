"""`--after`: whether the jobs that a job waits for have succeeded, and their outputs are back."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tpython import paths, store
from tpython.jobs import ending, records, submissions
from tpython.jobs.records import Job


class Standing(NamedTuple):
    """Both are empty when the job may start."""

    waits: str = ""
    never: str = ""


def has_succeeded(job: Job) -> bool:
    """A point whose script said that it was complete counts."""
    return job.state == "succeeded" or (job.state == "skipped" and job.exit_code == 0)


class Dependencies:
    def __init__(self) -> None:
        self.met: set[int] = set()

    def check(self, after: Iterable[int]) -> Standing:
        done = {}
        for job_id in after:
            if job_id in self.met:
                continue
            try:
                job = records.read(job_id)
                if job.host == paths.hostname() and records.is_active(job):
                    job = ending.settle(job_id)
            except (FileNotFoundError, store.UnreadableError):
                return Standing(never=f"the record of job {job_id} cannot be read")
            if not job.finished or records.is_active(job):
                return Standing(waits=f"after job {job_id}")
            if not has_succeeded(job):
                return Standing(never=f"job {job_id} did not succeed")
            done[job.submission] = job
            if submissions.is_over(job.submission):
                self.met.add(job_id)
        for token, job in done.items():
            if not submissions.is_over(token):
                try:
                    submission = submissions.read(token)
                except store.UnreadableError:
                    continue
                if not ending.empty_workspace(submission, ending.to_log(job), job.id):
                    return Standing(
                        waits=f"for the outputs of job {job.id}, whose sweep is running"
                    )
        return Standing()
