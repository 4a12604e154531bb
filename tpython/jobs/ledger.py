"""What is remembered of a sweep between its runs: how it was given, and each point's latest job."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from tpython import locks, paths, store
from tpython.errors import usage
from tpython.settings import project_root

PRUNED = 0  # Stands for the id of a job that succeeded, and whose record `clean` has removed.


class Ledger(NamedTuple):
    """Runs with other extra arguments count apart. `runs` and `points` have an entry for each."""

    name: str
    root: str
    runs: dict[str, dict[str, Any]]
    points: dict[str, dict[str, int]]
    current: tuple[int, ...] = ()  # The jobs of the points that the latest run chose.


def variant(extra: Sequence[str]) -> str:
    return _digest(*extra) if extra else ""


def _digest(*words: str) -> str:
    return hashlib.sha256(os.fsencode("\0".join(words))).hexdigest()[:16]


def _folder() -> str:
    return f"{paths.home()}/sweeps"


def _path(name: str, root: str) -> str:
    return f"{_folder()}/{_digest(root, name)}.json"


def _read(path: str) -> Ledger:
    data = store.read(path)
    with store.understanding(path):
        return store.unpack(Ledger, data)


def read(name: str, root: str) -> Ledger:
    try:
        return _read(_path(name, root))
    except FileNotFoundError:
        return Ledger(name, root, {}, {})


def write(ledger: Ledger) -> None:
    store.write(_path(ledger.name, ledger.root), store.pack(ledger), durable=True)


@contextmanager
def editing(name: str, root: str) -> Iterator[Ledger]:
    paths.private(_folder())
    with locks.holding(f"{_path(name, root)}.lock"):
        yield read(name, root)


def every() -> list[Ledger]:
    found = []
    for name in sorted(paths.names_in(_folder())):
        if name.endswith(".json"):
            with suppress(store.UnreadableError):
                found.append(_read(f"{_folder()}/{name}"))
    return found


def find(name: str) -> Ledger | None:
    """This project's sweep of that name, or else the only one."""
    with suppress(FileNotFoundError):
        return _read(_path(name, project_root(os.getcwd())))
    found = [ledger for ledger in every() if ledger.name == name]
    if len(found) > 1:
        where = ", ".join(ledger.root for ledger in found)
        raise usage(
            f"there are sweeps named {name} in {where}.", "Run this from one of those projects."
        )
    return found[0] if found else None
