"""Config files that a job's arguments name."""

from __future__ import annotations

import os
from collections.abc import Sequence

from tpython.workspace import kinds
from tpython.workspace.in_job.commands import named_inputs

ENDINGS = kinds.CONFIG | {"py"}
_LARGEST = 16 << 20


def named(args: Sequence[str], cwd: str) -> dict[int, tuple[str, str]]:
    """For each argument that names one, by position: the text before the path, and the file."""
    found = {}
    for at, (head, path) in named_inputs(args, ENDINGS).items():
        folder, name = os.path.split(os.path.join(cwd, path))
        if not kinds.is_secret(name):
            found[at] = (head, os.path.join(os.path.realpath(folder), name))
    return found


def present(args: Sequence[str], cwd: str) -> list[str]:
    files = (path for _, path in named(args, cwd).values())
    return [path for path in files if os.path.isfile(path) and os.path.getsize(path) < _LARGEST]
