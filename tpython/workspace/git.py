"""The little that a launch must know from git before the script starts."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable


def ask(root: str, *words: str) -> Callable[[], bytes]:
    """Start git. The returned function waits for its output, which is empty if it failed."""
    if not os.path.lexists(f"{root}/.git"):
        return bytes
    try:
        process = subprocess.Popen(
            ["git", "--no-optional-locks", "-c", "core.fsmonitor=", "-C", root, *words],
            env={name: value for name, value in os.environ.items() if not _redirects(name)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
    except OSError:
        return bytes

    def answer() -> bytes:
        output = process.communicate()[0]
        return b"" if process.returncode else output

    return answer


def _redirects(name: str) -> bool:
    """Set inside git's hooks, these would point git at another repository."""
    return name in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


def names(output: bytes) -> frozenset[str]:
    return frozenset(os.fsdecode(output).split("\0")[:-1])


def head(root: str) -> Callable[[], str]:
    answer = ask(root, "rev-parse", "--verify", "HEAD")
    return lambda: answer().decode().strip()
