"""Make the rows of a sweep's results: for `results`, the closing table and the archive."""

from __future__ import annotations

import csv
import io
import math
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from tpython.base import text
from tpython.control import actions
from tpython.control.ids import JobSelection
from tpython.jobs import log_reading
from tpython.jobs.records import Job
from tpython.sweeps import metrics


class PointResult(NamedTuple):
    id: int
    name: str
    values: dict[str, str]
    state: str
    seconds: float | None
    metrics: dict[str, float | None]
    host: str = ""  # Set by the caller, if other servers were asked.

    @property
    def label(self) -> str:
        return f"{self.host}:{self.id}" if self.host not in ("", "local") else str(self.id)


def gather(
    selection: JobSelection, metric_names: tuple[str, ...], sort: str
) -> Iterator[PointResult]:
    """The sweep's own metrics come first. A name to sort by that is no key is a metric too."""
    job_ids, record = selection.ids("results"), selection.first_sweep()
    names = [*(record.metrics if record else ()), *metric_names]
    if job_ids and sort not in ("", "seconds"):
        some = rows(actions.current(job_ids[:: 1 + len(job_ids) // 100]), ())
        if sort not in keys_of(some):
            names.append(sort)
    logs: Counter[str] = Counter()

    def jobs() -> Iterator[Job]:
        for job in actions.current(job_ids):
            if job.started and job.request.log_file:
                logs[job.log] += 1
            yield job

    yield from rows(jobs(), list(dict.fromkeys(names)))
    if names and (shared := next((log for log, users in logs.items() if users > 1), "")):
        text.say(f"several points write to {shared}, so those that ran together may be mixed up.")


def rows(jobs: Iterable[Job], names: Sequence[str]) -> Iterator[PointResult]:
    """`names` are those of the metrics."""
    for job in jobs:
        values = dict(job.values)
        if job.request.kind == "each" and not values:
            values = {"command": "; ".join(job.request.args)}
        seconds = round((job.ended or time.time()) - job.started, 1) if job.started else None
        blocks = log_reading.own_blocks(job) if job.started else ()
        found = metrics.last_values(blocks, names)
        yield PointResult(job.id, job.point or job.name, values, job.state, seconds, found)


def keys_of(table: Iterable[PointResult]) -> list[str]:
    return list(dict.fromkeys(key for row in table for key in row.values))


def in_order(table: Sequence[PointResult], name: str, *, descending: bool) -> list[PointResult]:
    """Sort by a metric, a key or `seconds`. Rows that lack it come last either way."""

    def value(row: PointResult) -> float | str | None:
        if name in row.metrics:
            return row.metrics[name]
        with suppress(KeyError, ValueError):
            if math.isfinite(number := float(row.values[name])):
                return number
        return row.values.get(name, row.seconds if name == "seconds" else None)

    having = [row for row in table if value(row) is not None]
    having.sort(key=lambda row: (isinstance(value(row), str), value(row)), reverse=descending)
    return having + [row for row in table if value(row) is None]


def show_number(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}" if abs(value) >= 1e5 else f"{value:.6g}"


def as_csv(table: Iterable[Sequence[object]]) -> str:
    """Text that a spreadsheet would take for a formula gets a `'` before it."""

    def cell(value: object) -> object:
        is_number = re.fullmatch(r"-(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", str(value))
        return value if is_number else text.csv_cell(value)

    content = io.StringIO()
    csv.writer(content).writerows(map(cell, row) for row in table)
    return content.getvalue()
