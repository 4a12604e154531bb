"""Make the rows of a sweep's results: for `results`, the closing table and the archive."""

from __future__ import annotations

import csv
import io
import math
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from tpython.base import store, text
from tpython.base.errors import TpythonError
from tpython.jobs import log_reading
from tpython.jobs.records import Job
from tpython.jobs.sweep_records import SweepRecord
from tpython.sweeps import file, grid, metrics


class Row(NamedTuple):
    id: int
    name: str
    values: dict[str, str]
    state: str
    seconds: float | None
    metrics: dict[str, float | None]
    host: str = ""  # If it is another server's.

    @property
    def label(self) -> str:
        return f"{self.host}:{self.id}" if self.host not in ("", "local") else str(self.id)

    def as_json(self) -> store.Json:
        return {name: value for name, value in self._asdict().items() if name != "host" or value}


def rows(jobs: Iterable[Job], names: Sequence[str], record: SweepRecord | None) -> Iterator[Row]:
    """`names` are those of the metrics."""
    stored = cache(lambda: _stored_values(record))
    for job in jobs:
        values = dict(job.values) or stored().get(job.point, {})
        if job.request.kind == "each" and not values:
            values = {"command": "; ".join(job.request.args)}
        seconds = round((job.ended or time.time()) - job.started, 1) if job.started else None
        blocks = log_reading.own_blocks(job) if job.started else ()
        found = metrics.last_values(blocks, names)
        yield Row(job.id, job.point or job.name, values, job.state, seconds, found)


def _stored_values(record: SweepRecord | None) -> dict[str, dict[str, str]]:
    """Version 1 kept no values with a job, so its stored sweep file is expanded again."""
    found: dict[str, dict[str, str]] = {}
    for run in record.runs.values() if record else ():
        with suppress(TpythonError, KeyError):
            options = {key: store.frozen(value) for key, value in run["options"].items()}
            sweep = file.read(run["text"], run["file"], grid.choice_of(options, ()))
            found |= {point.name: dict(point.values) for point in sweep.points()}
    return found


def keys_of(table: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(key for row in table for key in row.values))


def in_order(table: Sequence[Row], name: str, *, descending: bool) -> list[Row]:
    """Sort by a metric, a key or `seconds`. Rows that lack it come last either way."""

    def value(row: Row) -> float | str | None:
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
