"""What several verbs share."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from tpython.base.errors import usage
from tpython.command.split import split_verb
from tpython.config.flags import Flag, Options, at_least, line, switch

if TYPE_CHECKING:
    from tpython.jobs.records import Job

JSON = switch("json", "print JSON")
HOSTS = Flag("host", "all|NAME,...", line, "for these servers, in one table")
MAX_PARALLEL = Flag("max_parallel", "N", at_least(1), "at most N points at once")


def table_of(*flags: Flag) -> dict[str, Flag]:
    return {flag.name: flag for flag in flags}


def only_flags(verb: str, words: Sequence[str], known: Mapping[str, Flag]) -> Options:
    options, bare, rest = split_verb(words, known)
    if bare or rest:
        raise usage(f"{verb} does not take {[*bare, *rest][0]!r}.", f"See `tpython {verb} --help`.")
    return options


def ids_named(verb: str, words: Sequence[str]) -> list[int]:
    from tpython.control import ids
    from tpython.jobs import changes

    if not words:
        fix = "Give its id, `last`, or a sweep's name. `tpython jobs` lists them."
        raise usage(f"{verb} needs a job.", fix)
    changes.revive()
    return ids.resolve(words)


def one_job(verb: str, words: Sequence[str]) -> Job:
    from tpython.control import actions

    if len(found := ids_named(verb, words)) != 1:
        cause = f"{verb} takes one job, and {' '.join(words)} stands for {len(found)}."
        raise usage(cause, "Give an id from `tpython jobs --json`.")
    return next(actions.current(found))


def print_json(**fields: object) -> None:
    print(json.dumps({"version": 1, **fields}))


def print_json_list(name: str, items: Iterable[object]) -> None:
    """Print what `print_json` would, without holding the list in memory."""
    print(f'{{"version": 1, "{name}": [', end="")
    for at, item in enumerate(items):
        print(", " * bool(at) + json.dumps(item), end="")
    print("]}")
