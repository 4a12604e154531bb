"""Read a sweep file, and expand it into points. No I/O happens here."""

from __future__ import annotations

import hashlib
import json
import math
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from tpython import flags, userfile
from tpython.command import shell, split
from tpython.errors import TpythonError, did_you_mean, usage
from tpython.flags import Options
from tpython.userfile import Table

MOST_POINTS = 100_000
_KEYS = ("command", "completed_flag", "arg_style", "launch", "grid", "exclude", "include")
_PLACEHOLDER = r"(?<!\$)\{([^{}\s]+)\}"


class Float(str):
    """A TOML float, as it was typed."""


# One argument, or several for a list.
Value = str | tuple[str, ...]
Values = dict[str, Value]


class Point(NamedTuple):
    name: str
    options: Options  # What its command sets of a Request.


class Sweep(NamedTuple):
    name: str
    points: list[Point]
    launch: Options
    completed_flag: str = ""


class Choice(NamedTuple):
    """What the command line says about a sweep file."""

    collection: str = ""
    sets: tuple[tuple[str, str], ...] = ()
    only: tuple[tuple[str, str], ...] = ()
    extra: tuple[str, ...] = ()


def read(text: str, path: str, choice: Choice) -> Sweep:
    stem, dot, ending = path.rpartition("/")[2].rpartition(".")
    stem = stem if dot and stem else ending
    is_toml = ending.lower() == "toml" or re.search(r"(?m)^command\s*=\s*[\[\"']", text)
    sweep = (
        _from_toml(text, path, stem, choice) if is_toml else _from_lines(text, path, stem, choice)
    )
    if not sweep.points:
        fix = "Check --only against --list." if choice.only else "Add a command, or exclude less."
        raise usage(f"{path} gives no points.", fix)
    return sweep


def _from_lines(text: str, path: str, stem: str, choice: Choice) -> Sweep:
    if choice.collection or choice.sets or choice.only:
        raise usage(
            f"{path} is a list of commands, with no grid.",
            "Leave out --collection, --set and --only.",
        )
    lines = [(at, line.strip()) for at, line in enumerate(text.split("\n"), 1)]
    lines = [(at, line) for at, line in lines if line and not line.startswith("#")]
    _refuse_huge(len(lines), path)
    seen: Counter[str] = Counter()
    points = []
    for at, line in lines:
        # What is left without the quoted parts shows an open quote, a comment or a continuation.
        bare = re.sub(
            r"""\\.|\$'(?:\\.|[^'])*'|'[^']*'|"(?:\\.|[^"\\])*"|(?<=\s)(#).*""", r"_\1", line
        )
        if re.search(r"""['"\\]""", bare):
            raise usage(
                f"{path}, line {at}: a quote or a backslash is left open.",
                "Give one whole command on each line.",
            )
        if choice.extra and bare.endswith(" _#"):
            raise usage(
                f"{path}, line {at}: its comment would hide the extra arguments.",
                "Move it to a line of its own.",
            )
        seen[line] += 1
        command = f"{line} {shell.join(choice.extra)}".rstrip(" ")
        points.append(
            Point(f"line-{_digest([line, seen[line]])}", {"kind": "each", "args": (command,)})
        )
    return Sweep(stem, points, {})


def _from_toml(text: str, path: str, stem: str, choice: Choice) -> Sweep:
    table = _chosen(Table(path, userfile.parse_toml(text, path, Float)), choice.collection)
    style = table.get("arg_style", str, "flags")
    if style not in ("flags", "hydra"):
        raise table.wrong("arg_style", '"flags" or "hydra"')
    command = _command(table)
    every = _expand(table, choice)
    keys = {key for values in every for key in values}
    _check_placeholders(table, command, keys)
    for key, _ in choice.only:
        if key not in keys:
            raise usage(
                f"--only names {key}, which is no key of {path}.",
                did_you_mean(key, keys, 0).strip(),
            )
    points = {}
    for values in every:
        if _is_wanted(values, choice.only):
            name = _name(values, choice.collection)
            points[name] = Point(
                name, _options(_Template(table, command, keys, style, choice.extra), values, name)
            )
    name = table.convert("name", flags.line) if table.get("name", str, "") else stem
    launch = flags.from_table(table.table("launch"))
    return Sweep(name, list(points.values()), launch, table.get("completed_flag", str, ""))


def _chosen(table: Table, collection: str) -> Table:
    table.allow(("name", "collections", *_KEYS))
    collections = table.table("collections")
    for name in collections.data:
        collections.table(name).allow(_KEYS)
    if not collection:
        return table
    if collection not in collections.data:
        known = ", ".join(collections.data) or "none"
        raise usage(f"{table.path} has no collection {collection}.", f"It has: {known}.")
    over = collections.table(collection)
    merged = {key: {**table.table(key).data, **over.table(key).data} for key in ("grid", "launch")}
    return Table(table.path, {**table.data, **over.data, **merged})


def _command(table: Table) -> list[str]:
    if (given := table.data.get("command")) is None:
        raise usage(f"{table.path} has no command.", 'Add one, as in command = ["train.py"].')
    try:
        words = shlex.split(given) if isinstance(given, str) else given
    except ValueError as error:
        raise table.wrong("command", f"a whole shell command ({str(error).lower()})") from None
    if not words or not isinstance(words, list) or any(isinstance(w, (list, dict)) for w in words):
        raise table.wrong(
            "command", 'what would follow `tpython`, as in ["train.py", "--epochs", "3"]'
        )
    return [_word(table, "command", word) for word in words]


def _word(table: Table, key: str, value: Any) -> str:
    if isinstance(value, (dict, list)) or "\0" in str(value):
        raise table.wrong(key, "text, numbers, true or false")
    return (
        str(value).lower()
        if isinstance(value, bool)
        else value
        if isinstance(value, Float)
        else str(value)
    )


def _value(table: Table, key: str, value: Any) -> Value:
    if isinstance(value, list):
        return tuple(_word(table, key, item) for item in value)
    return _word(table, key, value)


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


def _expand(table: Table, choice: Choice) -> list[Values]:
    axes = _axes(table.table("grid"))
    includes = [
        {n: _value(t, k, t.data[k]) for t, k, n in _leaves(entry)}
        for entry in table.tables("include")
    ]
    if not all(includes):
        raise usage(f"{table.path} has an empty [[include]].", "Give it values, or remove it.")
    forced: dict[str, list[Value]] = {}
    for key, typed in choice.sets:
        # The file's spelling of the same number keeps the point's name.
        forced.setdefault(key, []).append(
            next((v for v in axes.get(key, ()) if _same(v, typed)), typed)
        )
    axes |= forced
    _refuse_huge(math.prod(map(len, axes.values())) + len(includes), table.path)
    excludes = [_axes(entry) for entry in table.tables("exclude")]
    for key in {key for exclude in excludes for key in exclude}.difference(axes):
        raise usage(
            f"{table.path}: exclude.{key} is no key of the grid.",
            did_you_mean(key, axes, 0).strip(),
        )

    def excluded(values: Values) -> bool:
        return any(
            rule and all(any(_same(values[key], one) for one in rule[key]) for key in rule)
            for rule in excludes
        )

    grid = _product(axes) if table.table("grid").data or not includes else []
    added = [values | more for values in includes for more in _product(forced)]
    return [*(values for values in grid if not excluded(values)), *added]


def _product(axes: Mapping[str, Sequence[Value]]) -> list[Values]:
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def _refuse_huge(count: int, path: str) -> None:
    if count > MOST_POINTS:
        raise usage(
            f"{path} has {count:,} points, and the most is {MOST_POINTS:,}.",
            "Split it into several sweeps.",
        )


def _same(one: Value, other: Value) -> bool:
    if isinstance(one, str) and isinstance(other, str) and Float in (type(one), type(other)):
        try:
            return float(one) == float(other)
        except ValueError:
            pass
    return one == other


def _is_wanted(values: Values, only: Sequence[tuple[str, str]]) -> bool:
    """Values given for one key are alternatives."""
    return all(
        any(key in values and _same(values[key], typed) for other, typed in only if other == key)
        for key, _ in only
    )


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:10]


def _name(values: Values, collection: str) -> str:
    """Safe as a file's name. The digest keeps apart what the readable part does not."""
    items = sorted(values.items())
    parts = [
        collection,
        *(f"{key}-{value if isinstance(value, str) else '-'.join(value)}" for key, value in items),
    ]
    readable = re.sub(r"[^A-Za-z0-9._-]+|\.{2,}", "-", "_".join(filter(None, parts)))
    return f"{readable.lstrip('.-')[:80] or 'point'}_{_digest([collection, items])}"


def _check_placeholders(table: Table, command: Sequence[str], keys: set[str]) -> None:
    """Other braces are text, such as JSON. A near miss is more likely a typo."""
    for word in command:
        for key in set(re.findall(_PLACEHOLDER, word)) - keys - {"name"}:
            if key.isidentifier() and (guess := did_you_mean(key, [*keys, "name"], 0.7)):
                raise usage(
                    f"{table.path}: the command has {{{key}}}, which is no key of the grid.",
                    guess.strip(),
                )


class _Template(NamedTuple):
    table: Table
    command: Sequence[str]
    keys: set[str]
    style: str
    extra: Sequence[str]


def _options(template: _Template, values: Values, name: str) -> Options:
    table, command, keys, style, extra = template
    known, used = values | {"name": name}, set()

    def text_of(found: re.Match[str]) -> str:
        used.add(found[1])
        if found[1] in keys and found[1] not in known:
            raise usage(
                f"{table.path}: an included point has no {found[1]}, which the command needs.",
                "Give it one.",
            )
        value = known.get(found[1], found[0])
        return value if isinstance(value, str) else ",".join(value)

    words: list[str] = []
    for word in command:
        whole = known.get(word[1:-1]) if word[:1] + word[-1:] == "{}" else None
        filled = re.sub(_PLACEHOLDER, text_of, word) if "{" in word else word
        for one in whole if isinstance(whole, tuple) else [filled]:
            # A value is never one of tpython's flags. The NUL hides it while the line is split.
            words.append(f"\0{one}" if one != word and one in split.AFTER_SCRIPT else one)
    try:
        options = split.split_exec(words[1:]) if words[0] == "exec" else split.split_launch(words)
    except TpythonError as error:
        raise usage(f"{table.path}: in the command, {error.cause}", error.fix) from None
    appended: list[str] = []
    for key, value in values.items():
        if key not in used and style == "hydra":
            appended.append(
                f"{key}={value if isinstance(value, str) else '[' + ','.join(value) + ']'}"
            )
        elif key not in used:
            appended += [f"--{key}", *([value] if isinstance(value, str) else value)]
    args = [*(arg.removeprefix("\0") for arg in options["args"]), *map(str, appended), *extra]
    return options | {"args": tuple(args)}
