"""Read a sweep file, and make a command of each of its points."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from tpython.base.errors import TpythonError, did_you_mean, usage
from tpython.command import shell, split
from tpython.command.arguments import PLACEHOLDER
from tpython.config import flags
from tpython.config.files import Table, parse_toml
from tpython.config.flags import Options
from tpython.jobs import written_files
from tpython.sweeps import command_list, grid, metrics
from tpython.sweeps.grid import Float, Overrides, Values

_AXES = ("grid", "range", "random", "repeat")
_KEYS = (
    *("command", "completed_flag", "arg_style", "metrics", "metrics_from", "samples", "seed"),
    *("launch", *_AXES, "exclude", "include"),
)


class Point(NamedTuple):
    name: str
    options: Callable[[], Options]  # What its command sets of a Request.
    values: tuple[tuple[str, str], ...] = ()


class Sweep(NamedTuple):
    name: str
    points: Callable[[], Iterator[Point]]  # Made anew each time, since there may be 100,000.
    launch: Options
    file: str
    # The same without --only, and as its file gives it: plain, and with each collection.
    forms: Callable[[], list[Sweep]] = list
    command: str = ""  # A digest of it.
    has_sets: bool = False
    completed_flag: str = ""
    leaves_folder_to_hydra: bool = False
    metrics: tuple[str, ...] = ()
    metrics_from: str = ""
    repeat: tuple[str, ...] = ()
    collection: str = ""
    variables: tuple[str, ...] = ()  # The file's `env`, which a server's `launch` lacks.


def for_script(script: str, name: str) -> str:
    """The file that `sweep SCRIPT.py` stands for."""
    name_text, script_text = (json.dumps(word, ensure_ascii=False) for word in (name, script))
    return f"name = {name_text}\ncommand = [{script_text}]\n"


def read(text: str, path: str, overrides: Overrides) -> Sweep:
    stem, dot, ending = path.rpartition("/")[2].rpartition(".")
    stem = stem if dot and stem else ending
    is_toml = ending.lower() == "toml" or re.search(r"(?m)^command\s*=\s*[\[\"']", text)
    sweep = (
        _from_toml(Table(path, parse_toml(text, path, Float)), stem, overrides)
        if is_toml
        else _from_lines(text, path, stem, overrides)
    )
    if not any(sweep.points()):
        fix = (
            "Check --only against --list." if overrides.only else "Add a command, or exclude less."
        )
        raise usage(f"{path} gives no points.", fix)
    if sweep.metrics_from:
        named = ((point.name, point.values) for point in sweep.points())
        written_files.refuse_shared(sweep.metrics_from, named)
    return sweep


def _from_lines(text: str, path: str, stem: str, overrides: Overrides) -> Sweep:
    if overrides.collection or overrides.sets or overrides.only or overrides.arg_style:
        raise usage(
            f"{path} is a list of commands, with no grid.",
            "Leave out --collection, --set, --only and --arg_style.",
        )
    seen: Counter[str] = Counter()
    points = {}
    for line in command_list.read(text, path, overrides.shell, with_extra=bool(overrides.extra)):
        seen[line] += 1
        points[f"line-{grid.digest([line, seen[line]])}"] = (
            f"{line} {shell.join(overrides.extra)}".rstrip(" ")
        )

    def made() -> Iterator[Point]:
        for name, command in points.items():
            yield Point(name, {"kind": "each", "args": (command,)}.copy)

    return Sweep(stem, made, {}, os.path.abspath(path))


def _forms(whole: Table, stem: str, overrides: Overrides) -> list[Sweep]:
    forms = [_from_toml(whole, stem, overrides._replace(only=()))]
    for collection in ("", *whole.table("collections").data):
        with suppress(TpythonError):  # It is reported when it is run.
            plain = Overrides(collection, arg_style=overrides.arg_style)
            forms.append(_from_toml(whole, stem, plain))
    return forms


def _from_toml(whole: Table, stem: str, overrides: Overrides) -> Sweep:
    table, path = _chosen(whole, overrides.collection), whole.path
    style = overrides.arg_style or table.get("arg_style", str, "flags")
    if style not in ("flags", "equals", "hydra"):
        raise table.wrong("arg_style", '"flags", "equals" or "hydra"')
    command = _command(table)
    keys, every = grid.expand(table, overrides)
    check_placeholders(f"{table.path}: the command", command, keys)
    for key, _ in overrides.only:
        if key not in keys:
            raise usage(
                f"--only names {key}, which is no key of {path}.",
                did_you_mean(key, keys, 0).strip(),
            )
    template = _Template(table, command, keys, style, overrides.extra)

    def points() -> Iterator[Point]:
        seen = set()
        for values in every():
            name = grid.name_of(values, overrides.collection)
            if name not in seen and grid.is_wanted(values, overrides.only):
                seen.add(name)
                shown = tuple((key, _joined(value)) for key, value in values.items())
                yield Point(name, partial(_options, template, values, name), shown)

    name = table.convert("name", flags.line) if table.get("name", str, "") else stem
    launch = _launch(table.table("launch"))
    apart = re.search(r"\{name\}|hydra\.run\.dir", " ".join([*command, *keys, *overrides.extra]))
    return Sweep(
        name,
        points,
        launch,
        os.path.abspath(path),
        forms=partial(_forms, whole, stem, overrides),
        command=grid.digest([command, style]),
        has_sets=bool(overrides.sets),
        completed_flag=table.get("completed_flag", str, ""),
        leaves_folder_to_hydra=style == "hydra" and not apart,
        metrics=_metrics(table),
        metrics_from=table.get("metrics_from", str, ""),
        repeat=grid.repeat_keys(table),
        collection=overrides.collection,
        variables=launch.get("env", ()),
    )


def _metrics(table: Table) -> tuple[str, ...]:
    words = table.items("metrics", str)
    if not all(word and word.isprintable() for word in words):
        raise table.wrong("metrics", 'a list of names, as in ["val_loss"]')
    try:
        metrics.parse(words)
    except TpythonError as error:
        raise usage(f"{table.path}: {error.cause}", error.fix) from None
    return words


def _joined(value: grid.Value) -> str:
    return str(value) if isinstance(value, str) else ",".join(value)


def _launch(table: Table) -> Options:
    """A stored file's notification URLs have been emptied, and count as not given."""
    urls = table.data.get("notify")
    emptied = urls == "" or (isinstance(urls, list) and urls and not any(urls))
    data = {key: value for key, value in table.data.items() if not (emptied and key == "notify")}
    return flags.from_table(Table(table.path, data, table.prefix))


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
    merged = {"launch": {**table.table("launch").data, **over.table("launch").data}}
    for kind in _AXES:  # A collection may give a key's values in another way.
        moved = {key for other in _AXES if other != kind for key in over.table(other).data}
        kept = {key: value for key, value in table.table(kind).data.items() if key not in moved}
        merged[kind] = {**kept, **over.table(kind).data}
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
    return [grid.word_of(table, "command", word) for word in words]


def check_placeholders(where: str, command: Sequence[str], keys: set[str]) -> None:
    """Other braces are text, such as JSON. A near miss is more likely a typo."""
    for word in command:
        for key in set(re.findall(PLACEHOLDER, word)) - keys - {"name"}:
            if key.isidentifier() and (guess := did_you_mean(key, [*keys, "name"], 0.7)):
                raise usage(
                    f"{where} has {{{key}}}, which is no key of the grid.",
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
        return _joined(known.get(found[1], found[0]))

    words: list[str] = []
    for word in command:
        whole = known.get(word[1:-1]) if word[:1] + word[-1:] == "{}" else None
        filled = re.sub(PLACEHOLDER, text_of, word) if "{" in word else word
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
        elif key not in used and style == "equals":
            appended.append(f"--{key}={_joined(value)}")
        elif key not in used:
            appended += [f"--{key}", *([value] if isinstance(value, str) else value)]
    args = [*(arg.removeprefix("\0") for arg in options["args"]), *map(str, appended), *extra]
    return options | {"args": tuple(args)}
