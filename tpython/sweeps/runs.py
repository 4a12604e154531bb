"""The runs that a table shows: each with its code, and whether it is out of date."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tpython.control import actions, ids
from tpython.control.ids import JobSelection
from tpython.jobs import saved_code, sweep_records
from tpython.jobs.records import Job
from tpython.jobs.sweep_records import SweepRecord


class TableRun(NamedTuple):
    job: Job
    code: str  # Equal for equal code. Empty if it was not frozen.
    # Its point has run again, or the sweep's command, folder or config has changed since.
    out_of_date: bool = False
    kept_metrics: dict[str, Any] | None = None  # Only if `clean` has removed the job and its log.


def of(selection: JobSelection) -> Iterator[TableRun]:
    """A sweep stands for the latest run of each point with each set of extra arguments."""
    selection.ids("results")  # Refuses words that stand for nothing.
    seen: set[int] = set()
    parts = [(word, ids.sweep_named(word)) for word in selection.words]
    for word, record in [*parts, *(("", record) for record in selection.sweep_records())]:
        job_ids = sorted(record.job_ids) if record else ids.resolve([word])
        yield from of_ids([job_id for job_id in job_ids if job_id not in seen], record)
        seen.update(job_ids)


def of_ids(job_ids: Iterable[int], record: SweepRecord | None) -> Iterator[TableRun]:
    """Those that `clean` has removed come first."""
    job_ids = list(job_ids)
    kept = sweep_records.kept_rows(record, job_ids) if record else {}
    outdated = record.superseded.union(record.outdated) if record else set()
    for row in kept.values():
        yield TableRun(row.job, row.code, row.job.id in outdated, row.metrics)
    left = (job_id for job_id in job_ids if job_id not in kept)
    for job in actions.readable(left) if record else actions.current(left):
        yield TableRun(job, saved_code.identity(job), job.id in outdated)
