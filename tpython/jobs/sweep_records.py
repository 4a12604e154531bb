"""What is remembered of a sweep between its runs: how it was given, and each point's latest job."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from tpython.base import locks, paths, store, typed_json
from tpython.base.errors import usage
from tpython.config.settings import project_root
from tpython.jobs.records import Job
from tpython.model import Workspace


class LastFile(NamedTuple):
    """A sweep's file as it last ran, and a digest of each command that this had."""

    file: str = ""
    commands: tuple[str, ...] = ()


class SweepRecord(NamedTuple):
    """One sweep. `runs` and `points` have an entry for each set of extra arguments."""

    name: str
    root: str
    runs: dict[str, dict[str, Any]]
    points: dict[str, dict[str, int]]
    current: tuple[int, ...] = ()  # The jobs of the points that the latest run chose.
    metrics: tuple[str, ...] = ()
    # For a sweep that was divided among servers, the one that each point was given to. It is empty
    # for any machine of this store, and None once `kill --force` has given the point up.
    servers: dict[str, dict[str, str | None]] = {}  # noqa: RUF012  # `editing` makes copies.
    # Each of those servers' store, as it was last seen.
    stores: dict[str, str] = {}  # noqa: RUF012
    repeat: tuple[str, ...] = ()  # The keys of its [repeat].
    metrics_from: str = ""
    source: LastFile = LastFile()
    # The jobs of points that the file no longer has, and of those whose inputs have changed.
    dropped: tuple[int, ...] = ()
    outdated: tuple[int, ...] = ()

    @property
    def job_ids(self) -> set[int]:
        return {job_id for jobs in self.points.values() for job_id in jobs.values()}

    @property
    def superseded(self) -> set[int]:
        """The jobs with extra arguments whose point has since run again without."""
        plain = self.points.get("", {})
        pairs = (pair for jobs in self.points.values() for pair in jobs.items())
        return {job_id for name, job_id in pairs if job_id < plain.get(name, job_id)}

    @property
    def other_servers(self) -> list[str]:
        return sorted({name for where in self.servers.values() for name in where.values() if name})

    @property
    def given_up(self) -> int:
        return sum(name is None for where in self.servers.values() for name in where.values())

    @property
    def is_divided(self) -> bool:
        """Whether this store lacks some of its points."""
        return bool(self.other_servers or self.given_up)


class KeptRow(NamedTuple):
    """What stays of a point's job when `clean` removes it."""

    job: Job
    code: str
    metrics: dict[str, Any]
    workspace: Workspace | None = None


def variant(extra: Sequence[str]) -> str:
    return digest(*extra) if extra else ""


def digest(*words: str) -> str:
    return hashlib.sha256(os.fsencode("\0".join(words))).hexdigest()[:16]


def _folder() -> str:
    return f"{paths.home()}/sweeps"


def _path(name: str, root: str) -> str:
    return f"{_folder()}/{digest(root, name)}.json"


def read(name: str, root: str) -> SweepRecord:
    try:
        return store.load(SweepRecord, _path(name, root))
    except FileNotFoundError:
        return SweepRecord(name, root, {}, {})


def write(record: SweepRecord) -> None:
    store.write(_path(record.name, record.root), typed_json.encode(record), durable=True)


def _rows_folder(record: SweepRecord) -> str:
    return f"{_path(record.name, record.root)}.rows"


def keep_rows(record: SweepRecord, rows: Iterable[KeptRow]) -> None:
    """Also removes the rows that later runs have replaced. The caller is editing the record."""
    folder, needed = paths.private(_rows_folder(record)), {f"{n}.json" for n in record.job_ids}
    for row in rows:
        store.write(f"{folder}/{row.job.id}.json", typed_json.encode(row), durable=True)
    for name in set(os.listdir(folder)) - needed:
        os.unlink(f"{folder}/{name}")


def kept_rows(record: SweepRecord, job_ids: Iterable[int]) -> dict[int, KeptRow]:
    folder = _rows_folder(record)
    there = set(paths.names_in(folder))
    return {n: store.load(KeptRow, f"{folder}/{n}.json") for n in job_ids if f"{n}.json" in there}


@contextmanager
def editing(name: str, root: str) -> Iterator[SweepRecord]:
    paths.private(_folder())
    with locks.holding(f"{_path(name, root)}.lock"):
        record = read(name, root)
        yield record._replace(servers=dict(record.servers), stores=dict(record.stores))


@contextmanager
def dividing(name: str, root: str) -> Iterator[SweepRecord]:
    """A lock of its own, since servers that share this store edit the record meanwhile."""
    paths.private(_folder())
    with locks.holding(f"{_path(name, root)}.dividing"):
        yield read(name, root)


def every() -> list[SweepRecord]:
    found = []
    for name in sorted(paths.names_in(_folder())):
        if name.endswith(".json"):
            with suppress(store.UnreadableError):
                found.append(store.load(SweepRecord, f"{_folder()}/{name}"))
    return found


def find(name: str) -> SweepRecord | None:
    """This project's sweep of that name, or else the only one."""
    with suppress(FileNotFoundError):
        return store.load(SweepRecord, _path(name, project_root(os.getcwd())))
    found = [record for record in every() if record.name == name]
    if len(found) > 1:
        where = ", ".join(record.root for record in found)
        raise usage(
            f"there are sweeps named {name} in {where}.", "Run this from one of those projects."
        )
    return found[0] if found else None
