"""Expand a sweep's grid into the values of its points, and name them."""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from tpython.base import secrets
from tpython.base.errors import did_you_mean, usage
from tpython.config.files import Table
from tpython.config.flags import Options
from tpython.sweeps import random_points
from tpython.sweeps.random_points import Distribution

MOST_POINTS = 100_000


class Float(str):
    """A TOML float, as it was typed."""


# One argument, or several for a list.
Value = str | tuple[str, ...]
Values = dict[str, Value]


class Overrides(NamedTuple):
    """What the command line says about a sweep file."""

    collection: str = ""
    sets: tuple[tuple[str, str], ...] = ()
    only: tuple[tuple[str, str], ...] = ()
    extra: tuple[str, ...] = ()
    shell: str = "bash"
    arg_style: str = ""


def overrides_of(options: Options, extra: Sequence[str]) -> Overrides:
    chosen = (options.get("collection", ""), options.get("set", ()), options.get("only", ()))
    return Overrides(
        *chosen, tuple(extra), options.get("shell", "bash"), options.get("arg_style", "")
    )


def word_of(table: Table, key: str, value: Any) -> str:
    if isinstance(value, (dict, list)) or "\0" in str(value):
        raise table.wrong(key, "text, numbers, true or false")
    if isinstance(value, bool):
        return str(value).lower()
    return value if isinstance(value, Float) else str(value)


def _value(table: Table, key: str, value: Any) -> Value:
    if isinstance(value, list):
        return tuple(word_of(table, key, item) for item in value)
    return word_of(table, key, value)


def _leaves(table: Table, prefix: str = "") -> Iterator[tuple[Table, str, str]]:
    """`optim.lr = ...` is a nested table to TOML, and one key to us."""
    for key, value in table.data.items():
        if isinstance(value, dict):
            yield from _leaves(table.table(key), f"{prefix}{key}.")
        elif prefix + key == "name":
            raise usage(
                f"{table.path}: {table.prefix}name clashes with {{name}}.",
                'Put "--name", "{other_key}" in the command.',
            )
        else:
            yield table, key, prefix + key


def _axes(table: Table) -> dict[str, list[Value]]:
    axes = {}
    for owner, key, name in _leaves(table):
        given = owner.data[key]
        if given == []:
            raise owner.wrong(key, "one value or more")
        axes[name] = [
            _value(owner, key, item) for item in (given if isinstance(given, list) else [given])
        ]
    return axes


def _ranges(table: Table) -> dict[str, list[Value]]:
    axes: dict[str, list[Value]] = {}
    for owner, key, name in _leaves(table):
        ends = owner.data[key]
        whole = isinstance(ends, list) and all(type(end) is int and abs(end) < 1e18 for end in ends)
        if not (whole and len(ends) in (2, 3) and ends[2:] != [0] and range(*ends)):
            raise owner.wrong(
                key, "whole numbers [start, stop] or [start, stop, step], as in [0, 5]"
            )
        refuse_huge(len(range(*ends)), table.path)
        axes[name] = list(map(str, range(*ends)))
    return axes


def _distributions(table: Table) -> dict[str, Distribution]:
    found: dict[str, Distribution] = {}
    for owner, key, name in _leaves(table):
        axis = name.rpartition(".")[0]
        if key not in ("uniform", "log_uniform") or not axis or axis in (*found, "name"):
            raise usage(
                f"{table.path}: {table.prefix}{name} is no way to draw a value.",
                "Write it as lr = { log_uniform = [1e-5, 1e-2] }, or with uniform.",
            )
        found[axis] = random_points.distribution(owner, key)
    return found


def expand(table: Table, overrides: Overrides) -> tuple[set[str], Callable[[], Iterator[Values]]]:
    """The keys, and a function that goes through the points' values."""
    axes, ranges = _axes(table.table("grid")), _ranges(table.table("range"))
    random = _distributions(table.table("random"))
    repeat = _axes(table.table("repeat"))
    for key, times in Counter([*axes, *ranges, *random, *repeat]).items():
        if times > 1:
            tables = "[grid], [range], [random] and [repeat]"
            raise usage(
                f"{table.path}: {key} is in more than one of {tables}.", "Keep one of them."
            )
    axes |= ranges
    samples, seed = table.get("samples", int, 0), table.get("seed", int, 0)
    if "samples" in table.data and samples < 1:
        raise table.wrong("samples", "1 or more")
    if random and not samples:
        fix = "Put a line such as `samples = 20` above the first table."
        raise usage(f"{table.path}: [random] needs samples.", fix)
    has_axes = bool(axes or random)
    includes = [
        {n: _value(t, k, t.data[k]) for t, k, n in _leaves(entry)}
        for entry in table.tables("include")
    ]
    if not all(includes):
        raise usage(f"{table.path} has an empty [[include]].", "Give it values, or remove it.")
    forced: dict[str, list[Value]] = {}
    for key, typed in overrides.sets:
        # The file's spelling of the same number keeps the point's name.
        forced.setdefault(key, []).append(
            next((v for v in (axes | repeat).get(key, ()) if _same(v, typed)), typed)
        )
    repeat = {key: forced.pop(key, values) for key, values in repeat.items()}
    axes |= forced
    random = {key: spread for key, spread in random.items() if key not in forced}
    count = (samples or math.prod(map(len, axes.values()))) + len(includes)
    refuse_huge(count * math.prod(map(len, repeat.values())), table.path)
    excludes = [_axes(entry) for entry in table.tables("exclude")]
    for key in {key for exclude in excludes for key in exclude}.difference(axes, repeat):
        raise usage(
            f"{table.path}: exclude.{key} is no key of the grid.",
            did_you_mean(key, axes, 0).strip(),
        )

    def excluded(values: Mapping[str, Value]) -> bool:
        return any(
            rule
            and all(
                any(key in values and _same(values[key], one) for one in rule[key]) for key in rule
            )
            for rule in excludes
        )

    def chosen() -> Iterator[Values]:
        if samples and has_axes:
            for drawn in random_points.draw(axes, random, samples, seed, lambda v: not excluded(v)):
                yield {key: Float(v) if key in random else v for key, v in drawn.items()}
        elif has_axes or not includes:
            yield from _product(axes)

    def every() -> Iterator[Values]:
        repeated = (values | more for values in chosen() for more in _product(repeat))
        yield from (values for values in repeated if not excluded(values))
        yield from (values | more for values in includes for more in _product(forced | repeat))

    return {*axes, *random, *repeat, *(key for values in includes for key in values)}, every


def repeat_keys(table: Table) -> tuple[str, ...]:
    return tuple(_axes(table.table("repeat")))


def _product(axes: Mapping[str, Sequence[Value]]) -> Iterator[Values]:
    return (dict(zip(axes, values, strict=True)) for values in product(*axes.values()))


def refuse_huge(count: int, path: str) -> None:
    if count > MOST_POINTS:
        raise usage(
            f"{path} has {count:,} points or more, and the most is {MOST_POINTS:,}.",
            "Split it into several sweeps.",
        )


def _same(one: Value, other: Value) -> bool:
    if isinstance(one, str) and isinstance(other, str) and Float in (type(one), type(other)):
        try:
            return float(one) == float(other)
        except ValueError:
            pass
    return one == other


def is_wanted(values: Values, only: Sequence[tuple[str, str]]) -> bool:
    """Values given for one key are alternatives."""
    return all(
        any(key in values and _same(values[key], typed) for other, typed in only if other == key)
        for key, _ in only
    )


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:10]


def name_of(values: Values, collection: str) -> str:
    """A point's name, safe as a file's name. Its digest makes it unique."""
    items = sorted(values.items())
    texts = {key: value if isinstance(value, str) else "-".join(value) for key, value in items}
    parts = [collection, *(f"{key}-{secrets.hide_value(key, text)}" for key, text in texts.items())]
    readable = re.sub(r"[^A-Za-z0-9._-]+|\.{2,}", "-", "_".join(filter(None, parts)))
    return f"{readable.lstrip('.-')[:80] or 'point'}_{digest([collection, items])}"
