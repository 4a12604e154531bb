"""The little that a launch must know from git before the script starts."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable, Sequence
from typing import NamedTuple

# Set inside git's hooks, these would point git at another repository.
REDIRECTS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


class Answer(NamedTuple):
    """Both are empty where there is no repository, or no git."""

    output: bytes = b""
    complaint: str = ""


def _ask(root: str, *words: str, given: bytes | None = None) -> Callable[[], Answer]:
    """Start git. The returned function waits for it."""
    if not os.path.lexists(f"{root}/.git"):
        return Answer
    env = {name: value for name, value in os.environ.items() if name not in REDIRECTS}
    try:
        process = subprocess.Popen(
            ["git", "-c", "core.fsmonitor=", *words],
            cwd=root,
            env=env | {"GIT_OPTIONAL_LOCKS": "0"},  # As an option, git before 2.15 refuses it.
            stdin=subprocess.DEVNULL if given is None else subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
    except OSError:
        return Answer

    def answer() -> Answer:
        output, errors = process.communicate(given)
        if not process.returncode:
            return Answer(output)
        return Answer(complaint=os.fsdecode(errors).strip().partition("\n")[0] or "it failed")

    return answer


def tracked(root: str) -> Callable[[], Answer]:
    """Their names, each ended by a NUL."""
    modules = ["--recurse-submodules"] * os.path.exists(f"{root}/.gitmodules")
    return _ask(root, "ls-files", "-z", *modules)


def ignored(root: str, names: Sequence[str]) -> set[str]:
    if not names:
        return set()
    listing = os.fsencode("".join(f"./{name}\0" for name in names))
    answer = _ask(root, "check-ignore", "--no-index", "-z", "--stdin", given=listing)()
    return {name.removeprefix("./") for name in os.fsdecode(answer.output).split("\0")[:-1]}


def head(root: str) -> Callable[[], str]:
    answer = _ask(root, "rev-parse", "--verify", "HEAD")
    return lambda: answer().output.decode().strip()


def has_edits(root: str) -> Callable[[], bool]:
    """True also if git cannot tell, as when a filter such as git-lfs is missing."""
    answer = _ask(root, "status", "--porcelain", "--untracked-files=no")
    return lambda: any(answer())
