"""What the caller remembers of a sweep on several servers: which of them was given each point."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from tpython.base import locks, paths, store
from tpython.base.errors import usage
from tpython.config.settings import project_root
from tpython.jobs import sweep_records


class Spread(NamedTuple):
    """`points` has the server of each point, for each set of extra arguments."""

    name: str
    root: str
    points: dict[str, dict[str, str]]

    @property
    def servers(self) -> list[str]:
        return sorted({server for places in self.points.values() for server in places.values()})


def _path(name: str, root: str) -> str:
    return f"{paths.spread()}/{sweep_records.digest(root, name)}.json"


def _read(path: str) -> Spread:
    data = store.read(path)
    with store.understanding(path):
        return store.unpack(Spread, data)


def read(name: str, root: str) -> Spread | None:
    with suppress(FileNotFoundError):
        return _read(_path(name, root))
    return None


def write(spread: Spread) -> None:
    store.write(_path(spread.name, spread.root), store.pack(spread), durable=True)


@contextmanager
def editing(name: str, root: str) -> Iterator[Spread]:
    paths.private(paths.spread())
    with locks.holding(f"{_path(name, root)}.lock"):
        yield read(name, root) or Spread(name, root, {})


def every() -> list[Spread]:
    found = []
    for name in sorted(paths.names_in(paths.spread())):
        with suppress(store.UnreadableError):
            found += [_read(f"{paths.spread()}/{name}")] if name.endswith(".json") else []
    return found


def find(name: str) -> Spread | None:
    """This project's of that name. Or the only one, unless this project has a plain sweep."""
    root = project_root(os.getcwd())
    if (own := read(name, root)) or sweep_records.read(name, root).points:
        return own
    found = [spread for spread in every() if spread.name == name]
    if len(found) > 1:
        where = ", ".join(spread.root for spread in found)
        raise usage(
            f"there are sweeps named {name} in {where}.", "Run this from one of those projects."
        )
    return found[0] if found else None
