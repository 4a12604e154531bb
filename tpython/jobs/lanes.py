"""The dispatcher's picture of the queue: jobs that need the same form a lane, in order."""

from __future__ import annotations

from typing import NamedTuple

from topology.machine import Machine
from tpython.jobs.records import Job
from tpython.jobs.submissions import Submission
from tpython.launch import demand
from tpython.request import PRIORITIES, Request
from tpython.sharing import peaks
from tpython.sharing.admission import Demand
from tpython.sharing.notices import Booking


class LaneKey(NamedTuple):
    submission: str
    request: Request
    alone: bool


def key_of(job: Job) -> LaneKey:
    return LaneKey(job.submission, job.request.shape, job.alone)


class Lane:
    """Keeps a job's id and no more, so that a long queue takes little memory."""

    def __init__(self, job: Job, submission: Submission) -> None:
        """Raises TpythonError if such a job cannot run on the machine as it is now."""
        request, context = job.request, submission.context
        self.token, self.after, self.name = job.submission, job.after, submission.sweep or job.name
        self.is_sweep, self.max_parallel = bool(submission.sweep), submission.max_parallel
        self.idle_mib = context.settings.idle_gpu_mem
        self.priority = PRIORITIES.index(request.priority or "standard")
        self.machine: Machine = demand.machine_for(request, context)
        self.demand = demand.demand_of(request, context, self.machine)
        self.auto = request.gpu_mem == "auto" and not job.alone and bool(self.demand.count)
        if job.alone:
            self.demand = self.demand._replace(booking=Booking())
        self.jobs: dict[int, peaks.Key | None] = {}

    def add(self, job: Job, submission: Submission) -> None:
        out_of_order = bool(self.jobs) and job.id < next(reversed(self.jobs))
        key = (
            demand.peak_key(job.request, submission.context, submission.sweep)
            if self.auto
            else None
        )
        self.jobs[job.id] = key
        if out_of_order:
            self.jobs = dict(sorted(self.jobs.items()))

    @property
    def first(self) -> int:
        return next(iter(self.jobs))

    def candidates(self) -> list[tuple[int, Demand]]:
        """The next job. With `auto`, the lightest measured one and the first unmeasured one."""
        if not (key := self.jobs[self.first]):
            return [(self.first, self.demand)]
        known = peaks.known(key.family).commands
        sizes = {
            i: known[k.command].memory for i, k in self.jobs.items() if k and k.command in known
        }
        lightest = min(sizes, key=sizes.__getitem__, default=0)
        unmeasured = next((job_id for job_id in self.jobs if job_id not in sizes), 0)
        chosen = filter(None, (lightest, unmeasured))
        return [
            (job_id, demand.with_measurement(self.demand, self.jobs[job_id])) for job_id in chosen
        ]


def in_order(lanes: list[Lane]) -> list[Lane]:
    """By priority, then age.

    Lanes under `auto` stand together, lightest first, where the oldest did.
    """
    oldest_auto: dict[int, int] = {}
    for lane in lanes:
        if lane.auto:
            oldest_auto[lane.priority] = min(lane.first, oldest_auto.get(lane.priority, lane.first))

    def place(lane: Lane) -> tuple[int, int, bool, int, int]:
        if not lane.auto:
            return -lane.priority, lane.first, False, 0, 0
        booking = lane.candidates()[0][1].booking
        return (
            -lane.priority,
            oldest_auto[lane.priority],
            not booking.measured,
            booking.memory,
            lane.first,
        )

    return sorted(lanes, key=place)
