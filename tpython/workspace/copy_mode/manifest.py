"""The list of what was copied into a workspace, and the report of what came back."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from tpython.base import store, typed_json
from tpython.model import Workspace

Stamps = dict[str, list[int]]


class Manifest(NamedTuple):
    """`files` holds the size and modification time of each copy, by its path under the root."""

    workspace: Workspace
    files: Stamps
    named: tuple[str, ...] = ()


class Report(NamedTuple):
    """The outputs that came back from a copy, and whether that was all of them."""

    moved: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    complete: bool = True


def stale_path(word: str) -> tuple[str, str] | None:
    """A path in `word` that leads into a removed workspace, and where that file is now."""
    found = "/fs/" in word and re.search(r"(/[^=]*/[0-9a-f]{12}(?:-[0-9a-f]+)?)/fs(/.*)", word)
    if found and not os.path.exists(found[1]) and os.path.exists(found[2]):
        return found[0], found[2]
    return None


def stamp(path: str) -> list[int] | None:
    try:
        info = os.stat(path)
    except OSError:
        return None
    return [info.st_size, info.st_mtime_ns]


def stamps(folder: str, names: Iterable[str]) -> Stamps:
    return {name: found for name in names if (found := stamp(f"{folder}/{name}"))}


def write_manifest(manifest: Manifest) -> None:
    store.write(f"{manifest.workspace.folder}/manifest.json", typed_json.encode(manifest))


def read_manifest(folder: str) -> Manifest:
    """Raises FileNotFoundError or UnreadableError."""
    path = f"{folder}/manifest.json"
    data = store.read(path)
    with store.understanding(path):
        workspace = typed_json.decode(Workspace, data["workspace"])._replace(folder=folder)
        return Manifest(workspace, dict(data["files"]), tuple(data.get("named", ())))
