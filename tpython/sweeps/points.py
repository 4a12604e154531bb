"""The points of a sweep that this store has: their states, and waiting for their end."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from tpython.backends import protocol
from tpython.control import actions
from tpython.control.listing import SweepSummary, summary_of_sweep
from tpython.control.steer import Changed
from tpython.jobs import lifecycle, records, saved_code, submissions, sweep_records
from tpython.jobs.records import Job
from tpython.jobs.sweep_records import KeptRow, SweepRecord
from tpython.sweeps import results
from tpython.sweeps.results import PointResult
from tpython.sweeps.review import PointState, Review

MOST_ROWS = 60


class Points(NamedTuple):
    points: dict[str, PointState]


class Progress(NamedTuple):
    """How many points have ended. The last one also has the closing table and the counts."""

    ended: int
    rows: list[PointResult] | None = None
    summary: SweepSummary | None = None
    succeeded: bool = False
    repeat: tuple[str, ...] = ()  # The keys to take the mean over.


def states_of(record: SweepRecord, variant: str) -> dict[str, PointState]:
    names = {job_id: name for name, job_id in record.points.get(variant, {}).items()}
    found = dict.fromkeys(names.values(), PointState("missing"))
    kept, superseded = sweep_records.kept_rows(record, names), record.superseded
    for job in chain((row.job for row in kept.values()), actions.readable(names)):
        state = "succeeded" if job.succeeded and job.id not in superseded else "missing"
        if not job.finished and records.is_active(job):
            braked = job.state == "held" and submissions.has_braked(job.submission)
            state = "braked" if braked else "active"
        host = "" if job.id in kept or job.host in protocol.reachable_hosts() else job.host
        replaces = job.replaces and not job.succeeded
        found[names[job.id]] = PointState(state, host, dict(job.inputs), replaces)
    return found


def reviewed(record: SweepRecord, variant: str, review: Review) -> SweepRecord:
    """The record with what a run has found. Dropped points that failures have held are ended."""
    jobs = record.points.get(variant, {})

    def ids_of(names: Iterable[str]) -> set[int]:
        return {jobs[name] for name in names if name in jobs}

    outdated = record.job_ids if review.all_others_changed else {*record.outdated} & record.job_ids
    outdated = (outdated | ids_of(review.changed)) - ids_of(review.same)
    dropped = sorted(ids_of(review.dropped))
    held = (job for job in actions.readable(dropped) if job.state == "held")
    braked = [job.id for job in held if submissions.has_braked(job.submission)]
    withdraw(braked, "no longer a point of the sweep")
    return record._replace(
        source=review.source,
        metrics=review.metrics,
        metrics_from=review.metrics_from,
        repeat=review.repeat,
        dropped=tuple(dropped),
        outdated=tuple(sorted(outdated)),
    )


def keep_rows(sweep: str, jobs: Sequence[Job]) -> None:
    """Store the rows of these jobs, so that their points stay done when the jobs are removed."""
    for found in sweep_records.every():
        if found.name == sweep:
            with sweep_records.editing(found.name, found.root) as record:
                latest = record.job_ids
                own = [job for job in jobs if job.id in latest]
                table = {row.id: row for row in results.of_sweep(record, [job.id for job in own])}
                rows = (
                    KeptRow(
                        job.without_secrets(), row.code, row.metrics, saved_code.workspace_of(job)
                    )
                    for job in own
                    if (row := table.get(job.id))
                )
                sweep_records.keep_rows(record, rows)


def _folder(root: str) -> str:
    return os.path.realpath(os.path.expanduser(root))


def read(name: str, root: str, variant: str) -> Points:
    """The lock waits out a submission that is under way."""
    with sweep_records.editing(name, _folder(root)) as record:
        return Points(states_of(record, variant))


def withdraw(job_ids: Iterable[int], reason: str) -> None:
    """End those that wait. They have no process, so any machine of the store may do that."""
    waiting = [job for job in actions.readable(job_ids) if job.state in ("queued", "held")]
    own = [job.id for job in waiting if job.host in protocol.reachable_hosts()]
    actions.kill(own, None, reason)
    for job in waiting:
        with lifecycle.own(job.id, job.host) as owned:
            if owned and owned.job.state in ("queued", "held"):
                owned.move("killed", reason)


def forget(name: str, root: str, variant: str, names: list[str], review: Review | None) -> Changed:
    """Note a review, and forget the points that another store now has, unless they run here."""
    with sweep_records.editing(name, _folder(root)) as before:
        record = reviewed(before, variant, review) if review else before
        jobs = record.points.get(variant, {})
        moved = {point: jobs[point] for point in names if point in jobs}
        withdraw(moved.values(), "moved to another server")
        active = set(records.all_active())
        for point, job_id in moved.items():
            if job_id not in active:
                # Its runs with extra arguments needed the outputs of the plain one.
                for own in [jobs] if variant else record.points.values():
                    if own.get(point) not in active:
                        own.pop(point, None)
        if moved:
            record = record._replace(current=tuple(jobs.values()))
        sweep_records.write(record)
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
    if total > MOST_ROWS and not record.repeat:  # Only what needs looking at.
        shown = [job.id for job in unsuccessful[:MOST_ROWS]]
    else:  # With the rows that `clean` has left.
        shown = sorted({*job_ids, *sweep_records.kept_rows(record, record.current)})
    rows = results.of_sweep(record, shown)
    return Progress(len(jobs), rows, summary_of_sweep(jobs), not unsuccessful, record.repeat)
