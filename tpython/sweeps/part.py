"""On the server: its part of a sweep that is spread over several.

Servers may share a home, and so a sweep's record. Each speaks only for its own jobs.
"""

from __future__ import annotations

from collections.abc import Collection

from tpython.control import actions, ids
from tpython.jobs import sweep_records
from tpython.jobs.sweep_records import SweepRecord
from tpython.sweeps import submit
from tpython.sweeps.file import Sweep


def jobs_of(name: str, root: str) -> list[int]:
    return actions.own(ids.points_of(sweep_records.read(name, root)))


def _own_points(record: SweepRecord, kind: str) -> dict[str, int]:
    jobs = record.points.get(kind, {})
    ours = {*actions.own(filter(None, jobs.values())), sweep_records.PRUNED}
    return {name: job_id for name, job_id in jobs.items() if job_id in ours}


def standing(name: str, root: str, kind: str) -> dict[str, str]:
    """The state of each point that it has. The lock waits out a submission that is under way."""
    with sweep_records.editing(name, root) as record:
        jobs = _own_points(record, kind)
        return dict(zip(jobs, submit.standing_of(list(jobs.values())), strict=True))


def give_up(name: str, root: str, kind: str, moved: Collection[str]) -> None:
    """Forget the points that another server now has."""
    with sweep_records.editing(name, root) as record:
        jobs = _own_points(record, kind)
        gone = {point: jobs[point] for point in moved if point in jobs}
        if not gone:
            return
        actions.kill(list(filter(None, gone.values())), None, "moved to another server")
        for point in gone:
            del record.points[kind][point]
        left = record.points[kind].values()
        sweep_records.write(record._replace(current=tuple(filter(None, left))))


def narrowed(sweep: Sweep, names: Collection[str]) -> Sweep:
    """The sweep with only these points."""
    return sweep._replace(points=lambda: (p for p in sweep.points() if p.name in names), advice="")
