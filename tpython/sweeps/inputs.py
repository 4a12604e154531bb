"""What a point's success depends on: its command, its folder and the configs that it names.

Code is no input, since mending a bug and running the rest is the usual flow. A point has the same
inputs on every server.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache

from tpython.base import files, paths, secrets, store
from tpython.jobs import records, sweep_records
from tpython.model import Request, Workspace
from tpython.workspace import configs, shared_files, snapshot

COMMAND, FOLDER, RANKS = "the command", "the folder", "the number of ranks"
Inputs = dict[str, str]  # A value or digest for each thing, by what messages call it.


def changes(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """What only one side has is not compared: a file that was not there is usually an output."""
    return [name for name, value in then.items() if now.get(name, value) != value]


class InputReader:
    """Reads the inputs of one sweep's points. A config in the `saved` code is read from there."""

    def __init__(self, root: str, saved: Sequence[Workspace], own_jobs: Collection[int]) -> None:
        self.root, self.own_jobs = root, own_jobs
        self.copies: dict[str, str] = {}
        for workspace in saved:
            with suppress(FileNotFoundError):
                taken = snapshot.read(os.path.basename(workspace.restored))
                self.copies |= {os.path.join(taken.root, n): c for n, c in taken.copies().items()}
        self._digest = cache(self._read_digest)

    def of(self, request: Request, cwd: str, keys: Collection[str], extra: Sequence[str]) -> Inputs:
        """`keys` are those of the point's values, and `extra` followed `--`."""
        found = {FOLDER: os.path.relpath(cwd, self.root)}
        if not request.ranks_from:  # Or it follows from the machine.
            found[RANKS] = str(request.ddp)
        if request.kind != "each" or keys or not extra:  # A line of a list is in its point's name.
            args = _keys_in_order(request.args[: len(request.args) - len(extra)], keys)
            words = (request.kind, *request.python_flags, request.target, *args)
            found[COMMAND] = sweep_records.digest(*secrets.hide_words(words))
            if hidden := secrets.values_in({}, args):
                # Too short to tell what the secret is.
                found["a secret argument"] = sweep_records.digest(*sorted(hidden))[:4]
        return found | self.of_configs(_named_configs(request, cwd))

    def of_configs(self, names: Collection[str]) -> Inputs:
        """A name that is no config's is passed over."""
        found = {}
        for path in (os.path.join(self.root, name) for name in names):
            if digest := self._digest(path):
                is_inside = paths.inside(path, self.root)
                found[os.path.relpath(path, self.root) if is_inside else path] = digest
        return found

    def _read_digest(self, path: str) -> str:
        copy = self.copies.get(path, path)
        with suppress(OSError):
            if configs.is_usable(copy) and not self._is_output(path):
                return hashlib.sha256(files.read(copy)).hexdigest()[:16]
        return ""

    def _is_output(self, path: str) -> bool:
        """Whether one of the sweep's own points wrote it last."""
        if (writer := shared_files.last_writer(path)) not in self.own_jobs:
            return False
        try:
            ended = records.read(writer).ended
        except (FileNotFoundError, store.UnreadableError):
            return True
        return not ended or os.path.getmtime(path) <= ended


def _keys_in_order(args: Sequence[str], keys: Collection[str]) -> list[str]:
    """Sort the values at the end, since a grid's keys may be given in any order."""
    rest, values = list(args), []
    for at in reversed(range(len(args))):
        if args[at].startswith("--") or "=" in args[at]:
            if args[at].removeprefix("--").partition("=")[0] not in keys:
                break
            values.append(rest[at:])
            del rest[at:]
    return rest + [word for value in sorted(values) for word in value]


def _named_configs(request: Request, cwd: str) -> list[str]:
    args = request.args
    if request.kind == "each":
        args = tuple(re.findall(r"""[^\s'";&|()<]+""", re.sub(r">\s*\S+", " ", " ".join(args))))
    if not request.is_python:  # The script is among these words, and it is code.
        args = tuple(arg for arg in args if not arg.endswith(".py") or re.search("conf|cfg", arg))
    return [path for _, path in configs.named(args, cwd).values()]
