"""Find the jobs that the user's words stand for."""

from __future__ import annotations

import os
from collections.abc import Iterable

from tpython.base import paths
from tpython.base.errors import did_you_mean, usage
from tpython.control import actions
from tpython.jobs import records


def resolve(words: Iterable[str]) -> list[int]:
    """Each word is an id, `last`, or the name of a sweep."""
    found: list[int] = []
    for word in words:
        if word == "last":
            found.append(_last())
        elif word.isascii() and word.isdigit() and os.path.isdir(paths.job(int(word[:18]))):
            found.append(int(word))
        else:
            found += _sweep(word)
    return list(dict.fromkeys(found))


def _last() -> int:
    for job_id in range(records.last_id(), 0, -1):
        if os.path.isdir(paths.job(job_id)):
            return job_id
    raise usage("there is no job yet.", "Start one: see `tpython --help`.")


def _sweep(name: str) -> list[int]:
    from tpython.jobs import sweep_records

    if not (record := sweep_records.find(name)):
        guess = did_you_mean(name, (other.name for other in sweep_records.every()))
        recent = actions.readable([*records.all_active()[:200], *records.recently_finished(20)])
        if named := [job.id for job in recent if job.name == name]:
            raise usage("a job goes by its number, not its name.", f"{name} is job {max(named)}.")
        raise usage(f"there is no job or sweep {name}.", f"{guess}`tpython jobs --all` lists them.")
    every = {job_id for jobs in record.points.values() for job_id in jobs.values()}
    ids = every.intersection([*record.current, *records.all_active()])
    return sorted(job_id for job_id in ids if os.path.isdir(paths.job(job_id)))
