"""What several verbs share."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from tpython.command.split import split_verb
from tpython.errors import usage
from tpython.flags import Flag, Options, switch

if TYPE_CHECKING:
    from tpython.jobs.records import Job

JSON = switch("json", "print JSON")


def table_of(*flags: Flag) -> dict[str, Flag]:
    return {flag.name: flag for flag in flags}


def only_flags(verb: str, words: Sequence[str], known: Mapping[str, Flag]) -> Options:
    options, bare, rest = split_verb(words, known)
    if bare or rest:
        raise usage(f"{verb} does not take {[*bare, *rest][0]!r}.", f"See `tpython {verb} --help`.")
    return options


def jobs_named(verb: str, words: Sequence[str]) -> list[Job]:
    from tpython.jobs import control, queue

    if not words:
        raise usage(
            f"{verb} needs a job.",
            "Give its id, `last`, or a sweep's name. `tpython jobs` lists them.",
        )
    queue.revive()
    return control.current(control.resolve(words))


def one_job(verb: str, words: Sequence[str]) -> Job:
    jobs = jobs_named(verb, words)
    if len(jobs) != 1:
        raise usage(
            f"{verb} takes one job, and {' '.join(words)} stands for {len(jobs)}.",
            "Give an id from `tpython jobs --json`.",
        )
    return jobs[0]


def print_json(**fields: object) -> None:
    print(json.dumps({"version": 1, **fields}))
