"""Make the rows of a sweep's results: for `results`, the closing table and the archive."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

from tpython.base import secrets, text
from tpython.control.ids import JobSelection
from tpython.jobs import log_reading, sweep_records, written_files
from tpython.jobs.records import Job
from tpython.jobs.sweep_records import SweepRecord
from tpython.sweeps import metric_files, metrics, runs
from tpython.sweeps.metric_files import FileMetrics
from tpython.sweeps.metrics import CurvePoints, Metric, UnclearError
from tpython.sweeps.runs import TableRun

FILES = ""  # In a row's `problems`, the key for a file that could not be read.


class PointResult(NamedTuple):
    id: int  # Negative if it has been lost.
    name: str
    values: dict[str, str]
    state: str
    seconds: float | None
    metrics: dict[str, float | None]
    code: str = ""
    extra_args: tuple[str, ...] = ()
    out_of_date: bool = False
    host: str = ""  # Set by the caller, if other servers were asked.
    succeeded: bool = False
    origin: str = ""  # Its sweep and collection, in which rows with equal values may differ.
    has_files: bool = False  # Whether a file gave it a metric.
    problems: Mapping[str, str] = {}  # Why a metric is absent, by its key.
    curves: Mapping[str, CurvePoints] = {}  # By the metrics' names.

    @property
    def label(self) -> str:
        if self.id < 0:
            return "-"
        return f"{self.host}:{self.id}" if self.host not in ("", "local") else str(self.id)


def gather(
    selection: JobSelection, asked: tuple[str, ...], sort: str, path: str, with_curves: bool
) -> Iterator[PointResult]:
    """The sweep's own metrics come first. A name to sort by that is no key is a metric too."""
    record, chosen = selection.first_sweep(), partial(runs.of, selection)
    words = [*(record.metrics if record else ()), *asked]
    is_known = sort in ("", "seconds", *(metric.key for metric in metrics.parse(words)))
    if not (is_known or any(sort in _values(run.job) for run in chosen())):
        words.append(sort)
    if path:
        points = ((run.job.point or run.job.name, run.job.values) for run in chosen())
        written_files.refuse_shared(path, points)
    return _rows(chosen, words, record.metrics_from if record else "", path, with_curves)


def of_sweep(record: SweepRecord, job_ids: Sequence[int]) -> list[PointResult]:
    """The rows of these jobs, with the sweep's own metrics."""
    return list(_rows(partial(runs.of_ids, job_ids, record), record.metrics, record.metrics_from))


def _rows(
    chosen: Callable[[], Iterable[TableRun]],
    words: Sequence[str],
    metrics_from: str = "",
    path: str = "",
    with_curves: bool = False,
) -> Iterator[PointResult]:
    """`words` are the metrics, and `path` is --from. `metrics_from` serves unfinished runs."""
    wanted, sharing_a_log = metrics.parse(words), cache(lambda: _sharing_a_log(chosen()))
    for run in chosen():
        job, kept = run.job, run.kept_metrics
        shown = job.without_secrets()
        row = PointResult(
            job.id,
            shown.point or shown.name,
            _values(shown),
            job.state,
            round(job.seconds, 1) if job.has_run else None,
            {metric.key: (kept or {}).get(metric.key) for metric in wanted},
            run.code,
            shown.extra_args,
            run.out_of_date,
            succeeded=job.succeeded,
            origin=_origin(shown),
        )
        if wanted and kept is None and (job.has_run or job.succeeded):
            in_files = _in_files(job, metrics_from, path)
            shares_log = bool(job.request.log_file) and job.id in sharing_a_log()
            row = _with_metrics(row, job, wanted, in_files, shares_log, with_curves)
        yield row


def _values(job: Job) -> dict[str, str]:
    if job.request.kind == "each" and not job.values:
        return {"command": "; ".join(job.request.args)}
    return dict(job.values)


def _origin(job: Job) -> str:
    sweep = job.name.removesuffix(job.point) if job.name.endswith(f"/{job.point}") else ""
    return (sweep + job.collection).rstrip("/")


def _sharing_a_log(chosen: Iterable[TableRun]) -> set[int]:
    """The jobs that wrote to one log at the same time."""
    found: set[int] = set()
    last_to_end: dict[str, Job] = {}
    for job in sorted(
        (run.job for run in chosen if run.job.has_run), key=lambda job: job.log_start
    ):
        other = last_to_end.setdefault(job.log, job)
        if other is not job and job.log_start < (other.log_end or math.inf):
            found |= {job.id, other.id}
        last_to_end[job.log] = max(job, other, key=lambda job: job.log_end or math.inf)
    return found


def _in_files(job: Job, metrics_from: str, path: str) -> FileMetrics:
    stored = metric_files.stored(job)
    # The runs of a point share its files, so those are the newest run's.
    if (path or (metrics_from and not stored)) and (not job.point or job.id in _newest_runs()):
        now = metric_files.read(job, path or metrics_from)
        return now._replace(series=(stored.series if stored else {}) | now.series)
    return stored or FileMetrics({})


@cache
def _newest_runs() -> set[int]:
    newest: dict[tuple[str, str, str], int] = {}
    for record in sweep_records.every():
        for point, job_id in (pair for jobs in record.points.values() for pair in jobs.items()):
            key = record.root, record.name, point
            newest[key] = max(job_id, newest.get(key, 0))
    return set(newest.values())


def _with_metrics(
    row: PointResult,
    job: Job,
    wanted: Sequence[Metric],
    in_files: FileMetrics,
    shares_log: bool,
    with_curves: bool,
) -> PointResult:
    """A metric that no file has, or that has a pattern, is looked for in the log."""
    problems, curves, has_files = {}, {}, False
    for metric in (each._replace(script=job.program.script) for each in wanted):
        try:
            if not metric.pattern and (series := in_files.series.get(metric.name)):
                has_files = True
                if series.problem:
                    raise UnclearError(series.problem)
                row.metrics[metric.key] = series.extremes[metric.best]
                curves[metric.name] = series.points if with_curves else []
                continue
            if in_files.problem and job.finished and not metric.pattern:
                problems[FILES] = in_files.problem
            if shares_log:
                raise UnclearError(f"other jobs wrote to {job.log} too. Put {{name}} in its name.")
            if job.has_run:
                blocks = log_reading.last_attempt(job, with_earlier_starts=bool(metric.best))
                row.metrics[metric.key] = metrics.in_log(blocks, metric)
            if row.metrics[metric.key] is None and in_files.series and not metric.pattern:
                raise UnclearError(f"its files have only {text.some(in_files.series, 12)}.")
            if job.has_run and with_curves:
                blocks = log_reading.last_attempt(job, with_earlier_starts=True)
                curves[metric.name] = metrics.curve_in_log(blocks, metric)
        except UnclearError as error:
            problems[metric.key] = secrets.hide(str(error))
    return row._replace(has_files=has_files, problems=problems, curves=curves)


def keys_of(table: Iterable[PointResult]) -> list[str]:
    return list(dict.fromkeys(key for row in table for key in row.values))


def in_order(table: Sequence[PointResult], name: str, *, descending: bool) -> list[PointResult]:
    """Sort by a metric, a key or `seconds`. Either way, rows that lack it come after the others.

    Crashed and outdated runs come last, since their numbers are not what was asked for.
    """

    def value(row: PointResult) -> float | str | None:
        if name in row.metrics:
            return row.metrics[name]
        with suppress(KeyError, ValueError):
            if math.isfinite(number := float(row.values[name])):
                return number
        return row.values.get(name, row.seconds if name == "seconds" else None)

    having = [row for row in table if value(row) is not None]
    having.sort(key=lambda row: (isinstance(value(row), str), value(row)), reverse=descending)
    ordered = having + [row for row in table if value(row) is None]
    return sorted(ordered, key=lambda r: r.out_of_date or r.state in ("failed", "killed", "lost"))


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
