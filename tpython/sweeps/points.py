"""The points of a sweep that this store has: their states, and waiting for their end."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tpython.backends import protocol
from tpython.control import actions
from tpython.control.listing import SweepSummary, summary_of_sweep
from tpython.control.steer import Changed
from tpython.jobs import lifecycle, records, submissions, sweep_records
from tpython.jobs.sweep_records import SweepRecord
from tpython.sweeps import results
from tpython.sweeps.results import PointResult

MOST_ROWS = 60


class PointState(NamedTuple):
    """It is missing, succeeded, active, or braked: held since the first points all failed."""

    state: str
    hostname: str = ""  # Of its job's machine, if that is another.


class Points(NamedTuple):
    points: dict[str, PointState]


class Progress(NamedTuple):
    """How many points have ended. The last one also has the closing table and the counts."""

    ended: int
    rows: list[PointResult] | None = None
    summary: SweepSummary | None = None
    succeeded: bool = False


def states_of(job_ids: Sequence[int | None]) -> list[PointState]:
    found: dict[int | None, PointState] = {sweep_records.PRUNED: PointState("succeeded")}
    for job in actions.readable(filter(None, job_ids)):
        state = "succeeded" if job.succeeded else "missing"
        if not job.finished and records.is_active(job):
            braked = job.state == "held" and submissions.has_braked(job.submission)
            state = "braked" if braked else "active"
        is_here = job.host in protocol.reachable_hosts()
        found[job.id] = PointState(state, "" if is_here else job.host)
    return [found.get(job_id, PointState("missing")) for job_id in job_ids]


def _folder(root: str) -> str:
    return os.path.realpath(os.path.expanduser(root))


def read(name: str, root: str, variant: str) -> Points:
    """The lock waits out a submission that is under way."""
    with sweep_records.editing(name, _folder(root)) as record:
        jobs = record.points.get(variant, {})
        return Points(dict(zip(jobs, states_of(list(jobs.values())), strict=True)))


def withdraw(job_ids: Iterable[int], reason: str) -> None:
    """End those that wait. They have no process, so any machine of the store may do that."""
    waiting = [job for job in actions.readable(job_ids) if job.state in ("queued", "held")]
    own = [job.id for job in waiting if job.host in protocol.reachable_hosts()]
    actions.kill(own, None, reason)
    for job in waiting:
        with lifecycle.own(job.id, job.host) as owned:
            if owned and owned.job.state in ("queued", "held"):
                owned.move("killed", reason)


def forget(name: str, root: str, variant: str, names: list[str]) -> Changed:
    """Forget the points that another store now has. One that runs here is left to finish."""
    with sweep_records.editing(name, _folder(root)) as record:
        jobs = record.points.get(variant, {})
        moved = {point: jobs[point] for point in names if point in jobs}
        withdraw(filter(None, moved.values()), "moved to another server")
        active = set(records.all_active())
        for point, job_id in moved.items():
            if job_id not in active:
                del jobs[point]
        sweep_records.write(record._replace(current=tuple(filter(None, jobs.values()))))
    return Changed(len(moved))


def follow(
    name: str, root: str, variant: str, names: list[str] | None, total: int
) -> Iterator[Progress]:
    """Until the points have ended, or been held. The whole sweep has `total` of them."""
    record = sweep_records.read(name, _folder(root))
    latest = record.points.get(variant, {})
    wanted = record.current if names is None else filter(None, map(latest.get, names))
    tokens = {job.id: job.submission for job in actions.readable(wanted)}
    job_ids, distinct, told = list(tokens), set(tokens.values()), -1
    for left in actions.while_unfinished(job_ids, longest_pause=0.05):
        if (ended := len(job_ids) - len(left)) != told:
            told = ended
            yield Progress(ended)
        braked = any(map(submissions.has_braked, distinct))
        if braked and all(records.read(job_id).state == "held" for job_id in left):
            break
    yield _closing(record, job_ids, total)


def _closing(record: SweepRecord, job_ids: list[int], total: int) -> Progress:
    jobs = list(actions.current(job_ids))
    unsuccessful = [job for job in jobs if not job.succeeded]
    # In a long sweep, only what needs looking at.
    shown = unsuccessful[:MOST_ROWS] if total > MOST_ROWS else jobs
    rows = list(results.rows(shown, record.metrics))
    return Progress(len(jobs), rows, summary_of_sweep(jobs), not unsuccessful)
