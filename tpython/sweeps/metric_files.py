"""Read metrics from the CSV, JSON and TensorBoard files that a point has written."""

from __future__ import annotations

import csv
import io
import json
import math
import os
import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple, TextIO

from tpython.base import store, typed_json
from tpython.jobs import records, submissions, written_files
from tpython.jobs.records import Job
from tpython.sweeps import metrics
from tpython.sweeps.metrics import Curve, CurvePoints

_MOST_TEXT, _MOST_AT_ONCE, _MOST_EVENTS, _MOST_NAMES = 64 << 20, 4 << 20, 4096 << 20, 1000
_LARGEST_SCALARS = 1 << 18  # A larger event holds images or a graph.
_STEPS = ("step", "global_step", "_step", "iteration", "iter", "epoch")
_SPLITS = ("split", "phase", "mode", "stage", "subset", "dataset")
_SUMMARIES = ("mean", "avg", "average", "std", "total")
_NOT_LOGGED = ("", "na", "n/a", "none", "null", "-")
# The values of one step by their names, with their line. It is inf where no run can append lines.
Rows = Iterator[tuple[dict[str, Any], float]]


class Series(NamedTuple):
    """What the files say of one name. `extremes` go by `Metric.best`."""

    extremes: dict[str, float | None]
    points: CurvePoints
    steps: tuple[float | None, float | None] = (None, None)  # The first and the last.
    path: str = ""
    problem: str = ""


class FileMetrics(NamedTuple):
    series: dict[str, Series]
    problem: str = ""  # With the first file that could not be read.


def store_for(number: str) -> None:
    """The step that runs when a point ends."""
    job = records.read(int(number))
    if not stored(job):  # After a crash it runs again, perhaps when the files are another run's.
        found = read(job, submissions.of(job).metrics_from)
        store.write(f"{job.folder}/metrics.json", typed_json.encode(found))


def stored(job: Job) -> FileMetrics | None:
    with suppress(FileNotFoundError):
        return store.load(FileMetrics, f"{job.folder}/metrics.json")
    return None


def read(job: Job, template: str) -> FileMetrics:
    submission = submissions.of(job)
    found = written_files.find(template, job, submission)
    own = written_files.written(job, found, were_noted=template == submission.metrics_from)
    series: dict[str, Series] = {}
    problems = [] if own else [f"it has written no file at {template}."]
    for path, old_size in own.items():
        shown = path.removeprefix(f"{submission.context.cwd}/")
        try:
            for name, new in _series_in(path, old_size, is_whole=job.succeeded).items():
                new = new._replace(path=shown)
                series[name] = _of_two_files(series[name], new) if name in series else new
        except UnicodeError:
            problems.append(f"{shown} is not UTF-8 text. Save it as UTF-8.")
        except (OSError, ValueError, csv.Error, RecursionError, OverflowError) as error:
            problems.append(f"cannot read {shown}: {getattr(error, 'strerror', error)}.")
    return FileMetrics(series, next(iter(problems), ""))


def _goes_on(old: Series, new: Series) -> bool:
    return old.steps[1] is not None and new.steps[0] is not None and new.steps[0] > old.steps[1]


def _joined(old: Series, new: Series) -> Series:
    extremes = dict(new.extremes)
    for best, choose in (("min", min), ("max", max)):
        values = (part.extremes[best] for part in (old, new))
        extremes[best] = choose((value for value in values if value is not None), default=None)
    points, steps = old.points + new.points, (old.steps[0], new.steps[1])
    return Series(extremes, points, steps, new.path, old.problem or new.problem)


def _of_two_files(old: Series, new: Series) -> Series:
    """Two parts of one curve, or two files that agree. Otherwise neither can be trusted."""
    if old.problem:
        return old
    if re.sub(r"\d+", "", old.path) == re.sub(r"\d+", "", new.path):  # As version_0 and version_1.
        if _goes_on(old, new):
            return _joined(old, new)
        # A later checkpoint's file repeats the history of an earlier one.
        if old.points[:1] == new.points[:1] and (new.steps[1] or 0) > (old.steps[1] or 0):
            return new
    if new.extremes[""] == old.extremes[""]:
        return old if len(old.points) > len(new.points) else new
    return new._replace(problem=f"{old.path} and {new.path} differ in it. Name one with --from.")


def _series_in(path: str, old_size: int, *, is_whole: bool) -> dict[str, Series]:
    """Rows within `old_size` are an earlier run's. They count only if the steps go on from them."""
    old_lines, file_name = _count_lines(path, old_size), os.path.basename(path)
    has_events = "tfevents" in file_name
    old_curves, curves = defaultdict[str, Curve](Curve), defaultdict[str, Curve](Curve)
    problems: dict[str, str] = {}
    rows = _events(path) if has_events else _text(path, is_whole)
    for row, line in _by_split(_logged(rows), problems):
        into = old_curves if line <= old_lines else curves
        step = _number(label := _step_of(row, into))
        for name, given in row.items():
            if (value := _number(given)) is None and into is curves:
                problems[name] = f"has {given[:40]!r}, which is no number."
            elif step is None and not re.search(r"\d", label):
                problems[name] = f"has a row {label[:40]!r} among its steps."
            into[name].add(math.nan if step is None else step, math.nan if value is None else value)
        if len(into) > _MOST_NAMES:
            raise ValueError(f"it has more than the limit of {_MOST_NAMES:,} names")
    found = {}
    for name, curve in curves.items():
        if curve.last_step < curve.first_step and not has_events:  # Those are in order of time.
            problems.setdefault(name, "ends with an earlier step than it starts with.")
        problem = f"{file_name} {problems[name]}" if name in problems else ""
        found[name] = new = _summary(curve)._replace(problem=problem)
        if name in old_curves and _goes_on(old := _summary(old_curves[name]), new):
            found[name] = _joined(old, new)
    return found


def _count_lines(path: str, size: int) -> int:
    with open(path, "rb") as file:
        starts = range(0, size if size <= _MOST_TEXT else 0, 1 << 20)
        return sum(file.read(min(1 << 20, size - at)).count(b"\n") for at in starts)


def _logged(rows: Rows) -> Rows:
    for row, line in rows:
        yield (
            {name: cell for name, cell in row.items() if str(cell).lower() not in _NOT_LOGGED},
            line,
        )


def _by_split(rows: Rows, problems: dict[str, str]) -> Rows:
    """A row whose split is `val` also gives its `loss` as `val/loss`."""
    first_splits: dict[str, str] = {}
    for row, line in rows:
        if split := next((row[name] for name in _SPLITS if isinstance(row.get(name), str)), ""):
            for name in row:
                if (first := first_splits.setdefault(name, split)) != split:
                    both = f"{first}/{name} or {split}/{name}"
                    problems[name] = f"has it for several splits. Ask for {both}."
            row |= {f"{split}/{name}": cell for name, cell in row.items()}
        yield row, line


def _step_of(row: dict[str, Any], so_far: dict[str, Curve]) -> Any:
    """Its step, or a word such as `mean` that stands under a first column of numbers."""
    name, first = next(iter(row.items()), ("", ""))
    if str(first).lower() in _SUMMARIES and name in so_far and so_far[name].points:
        return first
    return next((row[name] for name in _STEPS if name in row), math.nan)


def _summary(curve: Curve) -> Series:
    extremes = {best: metrics.finite(value) for best, value in curve.extremes.items()}
    steps = metrics.finite(curve.first_step), metrics.finite(curve.last_step)
    return Series(extremes, curve.points, steps)


def _number(given: Any) -> float | None:
    try:
        return float(given)
    except ValueError:  # A comma may stand for thousands or for a point.
        return None if "," in given and "(" not in given else metrics.plain_number(given)


def _refuse_above(most: int, size: int, what: str = "it") -> None:
    if size > most:
        raise ValueError(f"{what} is larger than the limit of {most >> 20:,} MiB")


def _text(path: str, is_whole: bool) -> Rows:
    """Unless the file `is_whole`, its last line may be cut short, and then does not count."""
    _refuse_above(_MOST_TEXT, os.path.getsize(path))
    with open(path, "rb") as raw, io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4))) as file:
        is_json = file.read(4096).lstrip().startswith(("{", "["))
        file.seek(0)
        yield from _json(file, is_whole) if is_json else _csv(_lines(file, is_whole))


def _lines(file: TextIO, is_whole: bool) -> Iterator[str]:
    while line := file.readline(_MOST_AT_ONCE + 1):
        _refuse_above(_MOST_AT_ONCE, len(line), "a line")
        if is_whole or line.endswith(("\n", "}", "]")):
            yield line


def _csv(lines: Iterator[str]) -> Rows:
    start = [line for _, line in zip(range(10), lines, strict=False)]
    mark = max(",;\t|", key=lambda mark: (sum(mark in line for line in start), mark != ","))
    header: list[str] = []
    has_data = False
    reader = csv.reader(chain(start, lines), delimiter=mark, skipinitialspace=mark != "\t")
    for row in reader:
        cells = [cell.strip().lstrip("\ufeff") for cell in row]
        if not (filled := list(filter(None, cells))) or filled[0].startswith("#"):
            continue
        # A title may stand above the header, and a header may come again.
        is_text = all(_number(cell.replace(",", ".")) is None for cell in filled)
        if not header or (is_text and (not has_data or filled[0] in header)):
            header = cells
            if twice := next((name for name in filled if filled.count(name) > 1), None):
                raise ValueError(f"line {reader.line_num} names the column {twice} twice")
        elif any(cells[len(header) :]) or (len(cells) < len(header) and not is_text):
            counts = f"{len(cells)} fields, and the header has {len(header)}"
            raise ValueError(f"line {reader.line_num} is cut short or damaged: it has {counts}")
        elif len(cells) >= len(header):
            has_data = True
            # A spreadsheet parts fields with semicolons where the comma is the decimal mark.
            values = (cell.replace(",", ".") if mark == ";" else cell for cell in cells)
            yield dict(zip(header, values, strict=False)), reader.line_num


def _json(file: TextIO, is_whole: bool) -> Rows:
    """One document, or one on each line."""
    if len(content := file.read(_MOST_AT_ONCE + 1)) <= _MOST_AT_ONCE:
        with suppress(json.JSONDecodeError):
            yield from ((row, math.inf) for row in _flattened(json.loads(content)))
            return
    file.seek(0)
    for number, line in enumerate(_lines(file, is_whole), 1):
        try:
            yield from ((row, number) for row in _flattened(json.loads(line.strip() or "{}")))
        except json.JSONDecodeError:
            _refuse_above(_MOST_AT_ONCE, len(content) if number == 1 else 0, "one JSON document")
            if is_whole or line.endswith("\n"):
                raise ValueError(
                    f"the JSON from line {number} on is cut short or damaged"
                ) from None


def _flattened(data: Any, path: str = "") -> Iterator[dict[str, Any]]:
    """`{"test": {"acc": 1}}` gives `test/acc`. A list holds a row, or a value, for each step."""
    if isinstance(data, list):
        for item in data:
            is_row = isinstance(item, dict)  # Lists named `train` and `val` must stay apart.
            yield from _flattened({"split": path} | item) if is_row else _flattened(item, path)
    elif isinstance(data, dict):
        prefix = f"{path}/" if path else ""
        yield {prefix + k: v for k, v in data.items() if isinstance(v, (int, float, str))}
        for key, value in data.items():
            if isinstance(value, (list, dict)):
                yield from _flattened(value, prefix + key)
    elif path and data is not None:
        yield {path: data}


def _events(path: str) -> Rows:
    """tensorboard's own reader is slow, since it sums up every byte of every image in Python."""
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise ValueError("it needs `pip install 'tpython[tensorboard]'`") from None
    _refuse_above(_MOST_EVENTS, size := os.path.getsize(path))
    with open(path, "rb") as file:
        while len(head := file.read(12)) == 12:  # Its length, and then a checksum before and after.
            if (end := file.tell() + (length := struct.unpack("<Q4x", head)[0]) + 4) > size:
                return
            try:
                event = Event.FromString(file.read(length) if length <= _LARGEST_SCALARS else b"")
            except DecodeError:
                raise ValueError("an event in it is damaged") from None
            file.seek(end)
            row = {"step": event.step}
            for entry in event.summary.value:
                # Seven digits are what its 32 bits hold.
                if entry.HasField("simple_value"):
                    row[entry.tag] = f"{entry.simple_value:.7g}"
                elif entry.tensor.dtype in (1, 2) and not entry.tensor.tensor_shape.dim:  # Floats.
                    row[entry.tag] = f"{make_ndarray(entry.tensor).item():.7g}"
            if len(row) > 1:
                yield row, math.inf
