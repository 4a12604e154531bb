"""Group the waiting jobs by what they need, and put the groups in order."""

from __future__ import annotations

from typing import NamedTuple

from tpython.base.errors import TpythonError
from tpython.gpus import peaks
from tpython.gpus.admission import GpuNeed
from tpython.gpus.claims import Booking
from tpython.gpus.machine import BrokenDriverError, read_hardware
from tpython.jobs import submissions
from tpython.jobs.records import Job
from tpython.jobs.submissions import Submission
from tpython.launch import gpu_needs
from tpython.model import PRIORITIES, Request


class GroupKey(NamedTuple):
    submission: str
    request: Request
    alone: bool
    context: int
    workspace: int


def key_of(job: Job) -> GroupKey:
    return GroupKey(job.submission, job.request.shape, job.alone, job.context, job.workspace)


class Group:
    """Waiting jobs of one submission that need the same. Only their ids are kept in memory."""

    def __init__(self, job: Job, submission: Submission) -> None:
        """Raises TpythonError if such a job can never run here."""
        self.request, self.context, self.alone = job.request, submissions.of(job).context, job.alone
        self.token, self.after, self.name = job.submission, job.after, submission.sweep or job.name
        self.after_any = frozenset(job.after_any)
        self.is_sweep, self.max_parallel = bool(submission.sweep), submission.max_parallel
        self.priority = PRIORITIES.index(job.request.priority or "standard")
        self.auto = job.request.gpu_mem == "auto" and not job.alone
        self.jobs: dict[int, peaks.Key | None] = {}
        self.survey()

    def survey(self) -> None:
        """Work out which GPUs would do. `problem` is set while a faulty one is in the way."""
        self.need, self.problem = gpu_needs.NOTHING, ""
        try:
            self.machine = gpu_needs.machine_for(self.request, self.context)
            self.need = gpu_needs.need_of(self.request, self.context, self.machine)
        except TpythonError as error:
            if not isinstance(error, BrokenDriverError) and not any(
                gpu.problem for gpu in read_hardware(True).gpus
            ):
                raise
            self.problem = error.cause.rstrip(".")
        if self.alone:
            self.need = self.need._replace(booking=Booking())

    def add(self, job: Job, submission: Submission) -> None:
        out_of_order = bool(self.jobs) and job.id < next(reversed(self.jobs))
        key = gpu_needs.peak_key(job.request, self.context, submission.sweep) if self.auto else None
        self.jobs[job.id], self.max_parallel = key, submission.max_parallel
        if out_of_order:
            self.jobs = dict(sorted(self.jobs.items()))

    @property
    def first(self) -> int:
        return next(iter(self.jobs))

    def candidates(self) -> list[tuple[int, GpuNeed]]:
        """The next job. With `auto`, the lightest measured one and the first unmeasured one."""
        if not (key := self.jobs[self.first]) or not self.need.count:
            return [(self.first, self.need)]
        known = peaks.known(key.family).commands
        sizes = {
            i: known[k.command].memory for i, k in self.jobs.items() if k and k.command in known
        }
        lightest = min(sizes, key=sizes.__getitem__, default=0)
        unmeasured = next((job_id for job_id in self.jobs if job_id not in sizes), 0)
        chosen = filter(None, (lightest, unmeasured))
        return [
            (job_id, gpu_needs.with_measurement(self.need, self.jobs[job_id])) for job_id in chosen
        ]


def in_order(groups: list[Group]) -> list[Group]:
    """Sort by priority, then by age. Preemptible groups follow all others.

    Groups with `--gpu_mem auto` all count as old as the oldest of them, and go lightest first.
    """
    oldest_auto: dict[int, int] = {}
    for group in groups:
        if group.auto:
            oldest_auto[group.priority] = min(
                group.first, oldest_auto.get(group.priority, group.first)
            )

    def place(group: Group) -> tuple[int, int, bool, int, int]:
        if not group.auto:
            return -group.priority, group.first, False, 0, 0
        booking = group.candidates()[0][1].booking
        return (
            -group.priority,
            oldest_auto[group.priority],
            not booking.measured,
            booking.memory,
            group.first,
        )

    return sorted(groups, key=lambda group: (group.request.preemptible, place(group)))
