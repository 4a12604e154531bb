"""Config files that a job's arguments name."""

from __future__ import annotations

import os
import re
from collections.abc import Container, Sequence

from tpython.base import secrets
from tpython.workspace import kinds

ENDINGS = kinds.CONFIG | {"py"}
_LARGEST = 16 << 20
_OUTPUT_WORDS = r"o|out\w*|save\w*|results?|dest|dump|write|report|metrics|pred\w*|logs?|to"


def named_inputs(args: Sequence[str], endings: Container[str]) -> dict[int, tuple[str, str]]:
    """The arguments that name a file to read, by position: the text before the path, and the path.

    Its flag tells an output from a config. Where that is silent, the file's name does.
    """
    found = {}
    for at, arg in enumerate(args):
        head, equals, path = arg.rpartition("=")
        if "." in path and path.rpartition(".")[2].lower() in endings:
            flag = (head or (args[at - 1] if at and args[at - 1].startswith("-") else "")).lower()
            hint = flag if "conf" in flag or "cfg" in flag else f"{flag} {os.path.basename(path)}"
            if not re.search(rf"(?<![a-z])({_OUTPUT_WORDS})(?![a-z])", hint.lower()):
                found[at] = (head + equals, path)
    return found


def named(args: Sequence[str], cwd: str) -> dict[int, tuple[str, str]]:
    """For each argument that names one, by position: the text before the path, and the file."""
    found = {}
    for at, (head, path) in named_inputs(args, ENDINGS).items():
        folder, name = os.path.split(os.path.join(cwd, path))
        if not secrets.is_key_file(name):
            found[at] = (head, os.path.join(os.path.realpath(folder), name))
    return found


def present(args: Sequence[str], cwd: str) -> list[str]:
    return [path for _, path in named(args, cwd).values() if is_usable(path)]


def is_usable(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) < _LARGEST
