"""Hold a sweep's earlier points against its file as it is now."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from tpython.base import text
from tpython.base.errors import usage
from tpython.command import shell
from tpython.jobs.sweep_records import LastFile, SweepRecord
from tpython.sweeps import inputs
from tpython.sweeps.file import Point, Sweep
from tpython.sweeps.inputs import Inputs


class PointState(NamedTuple):
    """It is missing, succeeded, active, or braked: held since the first points all failed."""

    state: str
    hostname: str = ""  # Of its job's machine, if that is another.
    inputs: Inputs = {}  # noqa: RUF012
    replaces: bool = False  # Its folder may still hold the outputs of a success with other inputs.


class Review(NamedTuple):
    """What one run has found. The lists have names of points."""

    source: LastFile
    same: list[str]
    changed: dict[str, list[str]]  # With what has changed.
    dropped: list[str]  # The file no longer has them.
    all_others_changed: bool
    metrics: tuple[str, ...]
    metrics_from: str
    repeat: tuple[str, ...]


def source_of(sweep: Sweep) -> LastFile:
    return LastFile(sweep.file, tuple(sorted({form.command for form in sweep.forms()})))


def refuse_other_file(sweep: Sweep, record: SweepRecord) -> None:
    """Two files share a sweep only if they lie in one folder, and give it the same name."""
    if (other := record.source.file) in ("", sweep.file) or not os.path.exists(other):
        return
    (folder, stem), (other_folder, other_stem) = (
        os.path.split(os.path.splitext(os.path.realpath(path))[0]) for path in (sweep.file, other)
    )
    is_same = os.path.realpath(sweep.file) == os.path.realpath(other)
    if not (is_same or (folder == other_folder and stem != other_stem)):
        fixes = {"toml": 'Put a line name = "..." at its top.', "py": "Add --name NAME."}
        fix = fixes.get(sweep.file.rpartition(".")[2], "Rename the file.")
        cause = f"the sweep {sweep.name} is that of {other}, so this one needs another name."
        raise usage(cause, fix)


def of(
    sweep: Sweep,
    record: SweepRecord,
    earlier: Mapping[str, PointState],
    reader: inputs.InputReader,
    inputs_of: Callable[[Point], Inputs],
) -> Review:
    """Raises if a point that has changed is still under way."""
    found = {
        point.name: inputs.changes(earlier[point.name].inputs, inputs_of(point))
        for point in (sweep.points() if earlier else ())
        if point.name in earlier
    }
    if busy := [name for name in found if found[name] and earlier[name].state == "active"]:
        raise usage(
            f"{_causes([found[name] for name in busy])} has changed, and the sweep {sweep.name} "
            f"has {text.count(len(busy), 'unfinished point')} from before. Nothing was submitted.",
            f"Run `tpython kill {shell.quote(sweep.name)}` or wait for it, and then this again.",
        )
    same = [name for name in found if not found[name]]
    source = source_of(sweep)
    others_changed = not set(record.source.commands) <= set(source.commands) or any(
        what in (inputs.FOLDER, inputs.RANKS) for whats in found.values() for what in whats
    )
    others = {name: earlier[name] for name in earlier if name not in found}
    for name, point in others.items():
        found[name] = inputs.changes(point.inputs, reader.of_configs(point.inputs))
    in_file = {point.name for form in sweep.forms() for point in form.points()} if others else ()
    # A run with --set adds to those that are under way.
    dropped = [
        name
        for name, point in others.items()
        if name not in in_file and not (sweep.has_sets and point.state == "active")
    ]
    changed = {name: whats for name, whats in found.items() if whats}
    return Review(
        source,
        same,
        changed,
        dropped,
        others_changed,
        sweep.metrics,
        sweep.metrics_from,
        sweep.repeat,
    )


def no_longer_done(succeeded: Iterable[str], review: Review, *, aloud: bool) -> set[str]:
    undone = [name for name in succeeded if name in review.changed]
    if undone and aloud:
        text.say(
            f"{_causes([review.changed[name] for name in undone])} has changed, so "
            f"{text.count(len(undone), 'point')} will run again, with the same {{name}}."
        )
    return set(undone)


def _causes(whats: Sequence[list[str]]) -> str:
    return text.some(dict.fromkeys(what for some in whats for what in some), 3)
