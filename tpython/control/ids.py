"""Find the jobs that the user's words stand for."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from tpython.base import paths, store
from tpython.base.errors import did_you_mean, usage
from tpython.jobs import records

if TYPE_CHECKING:
    from tpython.jobs.sweep_records import SweepRecord


class JobSelection(NamedTuple):
    """Some jobs of one store: its words for them, and sweeps by their name and project."""

    words: tuple[str, ...] = ()
    sweeps: tuple[tuple[str, str], ...] = ()

    def ids(self, verb: str, *, to_judge: bool = False) -> list[int]:
        from tpython.jobs import changes

        if not (self.words or self.sweeps):
            fix = "Give its id, `last`, or a sweep's name. `tpython jobs` lists them."
            raise usage(f"{verb} needs a job.", fix)
        changes.revive()
        points = (
            n for record in self.sweep_records() for n in points_of(record, to_judge=to_judge)
        )
        return list(dict.fromkeys([*resolve(self.words, to_judge=to_judge), *points]))

    def one_job(self, verb: str) -> records.Job:
        from tpython.control import actions

        if len(found := self.ids(verb)) != 1:
            words = " ".join([*self.words, *(name for name, _ in self.sweeps)])
            cause = f"{verb} takes one job, and {words} stands for {len(found)}."
            raise usage(cause, "Give an id from `tpython jobs --json`.")
        return next(actions.current(found))

    def first_sweep(self) -> SweepRecord | None:
        """The sweep that it starts with, if it does."""
        return sweep_named(self.words[0]) if self.words else next(iter(self.sweep_records()), None)

    def sweep_records(self) -> list[SweepRecord]:
        if not self.sweeps:
            return []
        from tpython.jobs import sweep_records

        return [
            sweep_records.read(name, os.path.realpath(os.path.expanduser(root)))
            for name, root in self.sweeps
        ]


def resolve(words: Iterable[str], *, to_judge: bool = False) -> list[int]:
    """Each word is an id, `last`, the name of a sweep, a range of ids, or a job's name."""
    found: list[int] = []
    for word in words:
        if word == "last":
            found.append(_last())
        elif is_id(word):
            found.append(int(word))
        elif record := sweep_named(word):
            found += points_of(record, to_judge=to_judge)
        else:
            found += _range(word) or [_newest_named(word)]
    return list(dict.fromkeys(found))


def is_id(word: str) -> bool:
    return word.isascii() and word.isdigit() and os.path.isdir(paths.job(int(word[:18])))


def _last() -> int:
    """This machine's newest job, or if it has none, that of a container that this one replaces."""
    from tpython.backends import protocol
    from tpython.jobs import crashes

    newest_elsewhere = None
    for job_id in range(records.last_id(), 0, -1):
        try:
            job = records.read(job_id)
        except FileNotFoundError:  # It was removed, or its launch is still freezing the code.
            continue
        except store.UnreadableError:
            return job_id
        if not (job.finished or records.is_active(job) or records.read(job_id).finished):
            continue
        if job.host in protocol.reachable_hosts():
            return job_id
        newest_elsewhere = newest_elsewhere or job
    if newest_elsewhere and crashes.is_abandoned(newest_elsewhere):
        return newest_elsewhere.id
    raise usage("there is no job yet.", "Start one: see `tpython --help`.")


def sweep_named(word: str) -> SweepRecord | None:
    if word == "last" or is_id(word):
        return None
    from tpython.jobs import sweep_records

    return sweep_records.find(word)


def points_of(record: SweepRecord, *, to_judge: bool = False) -> list[int]:
    """The latest job of every point that the sweep has had.

    Runs with other extra arguments than the latest count only while they are unfinished.
    `to_judge` whether the sweep has succeeded, only the points that its file has now count.
    """
    active, current, ids = set(records.all_active()), set(record.current), set[int]()
    for kind, jobs in record.points.items():
        is_latest = not current.isdisjoint(jobs.values()) if current else not kind
        ids.update(jobs.values() if is_latest else active.intersection(jobs.values()))
    if to_judge:
        ids.difference_update(record.dropped)
    return sorted(job_id for job_id in ids if os.path.isdir(paths.job(job_id)))


def _range(word: str) -> list[int]:
    """Empty if the word is no range."""
    if ends := re.fullmatch(r"(\d{1,12})-(\d{1,12})", word, re.ASCII):
        wanted = range(int(ends[1]), min(int(ends[2]), records.last_id()) + 1)
        if ids := [job_id for job_id in wanted if os.path.isdir(paths.job(job_id))]:
            return ids
        raise usage(f"there is no job in the range {word}.", "`tpython jobs --all` lists them.")
    return []


def _newest_named(word: str) -> int:
    from tpython.jobs import sweep_records

    for job_id in reversed(records.all_ids()):
        with suppress(FileNotFoundError, store.UnreadableError):
            if records.read(job_id).request.name == word:
                return job_id
    if ":" in word:
        cause = f"{word} is no job or sweep of this machine."
        raise usage(cause, f"To use a job of another server, add --host {word.partition(':')[0]}.")
    guess = did_you_mean(word, (other.name for other in sweep_records.every()))
    raise usage(f"there is no job or sweep {word}.", f"{guess}`tpython jobs --all` lists them.")
