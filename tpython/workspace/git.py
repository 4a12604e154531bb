"""The only caller of git."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

# Set inside git's hooks, these would point git at another repository.
_REDIRECTS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


class Answer(NamedTuple):
    """Both are empty where there is no repository, or no git."""

    output: bytes = b""
    complaint: str = ""


def _start(
    folder: str, words: Sequence[str], variables: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    env = {
        name: value
        for name, value in os.environ.items()
        if name not in _REDIRECTS and not (name.startswith("GIT_") and name.endswith("_PATHSPECS"))
    }
    return subprocess.Popen(
        ["git", "-c", "core.fsmonitor=", *words],
        cwd=folder,
        # As an option, git before 2.15 refuses GIT_OPTIONAL_LOCKS.
        env={**env, "GIT_OPTIONAL_LOCKS": "0", **variables},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def run(
    folder: str, *words: str, names: Iterable[str] = (), variables: Mapping[str, str] = {}
) -> bytes:
    """Run git with `names` on its stdin, and return its output. Raises OSError if it fails."""
    process = _start(folder, words, variables)
    output, errors = process.communicate(os.fsencode("".join(f"{name}\0" for name in names)))
    none_is_ignored = words[0] == "check-ignore" and process.returncode == 1
    if process.returncode and not none_is_ignored:
        raise OSError(os.fsdecode(errors))
    return output


def entries(output: bytes) -> list[str]:
    """The entries of a listing that was asked for with -z."""
    return os.fsdecode(output).split("\0")[:-1]


def _ask(root: str, *words: str) -> Callable[[], Answer]:
    """Start git, so that a launch can go on meanwhile. The returned function waits for it."""
    if not os.path.lexists(f"{root}/.git"):
        return Answer
    try:
        process = _start(root, words, {})
    except OSError:
        return Answer

    def answer() -> Answer:
        output, errors = process.communicate()
        if not process.returncode:
            return Answer(output)
        return Answer(complaint=os.fsdecode(errors).strip().partition("\n")[0] or "it failed")

    return answer


def tracked(root: str) -> Callable[[], Answer]:
    """The names of the tracked files, each ended by a NUL."""
    modules = ["--recurse-submodules"] if os.path.exists(f"{root}/.gitmodules") else []
    return _ask(root, "ls-files", "-z", *modules)


def check_ignore(root: str, names: Iterable[str]) -> set[str]:
    """Those of `names` that an ignore rule matches. Raises OSError."""
    words = ("check-ignore", "--no-index", "-z", "--stdin")  # With an index it refuses submodules.
    found = run(root, *words, names=(f"./{name}" for name in names))
    return {name.removeprefix("./") for name in entries(found)}


def ignored(root: str, names: Collection[str]) -> set[str]:
    """Like `check_ignore`, but empty where git cannot tell."""
    if names and os.path.lexists(f"{root}/.git"):
        with suppress(OSError):
            return check_ignore(root, names)
    return set()


def head(root: str) -> Callable[[], str]:
    answer = _ask(root, "rev-parse", "--verify", "HEAD")
    return lambda: answer().output.decode().strip()


def has_edits(root: str) -> Callable[[], bool]:
    """True also if git cannot tell, as when a filter such as git-lfs is missing."""
    answer = _ask(root, "status", "--porcelain", "--untracked-files=no")
    return lambda: any(answer())
