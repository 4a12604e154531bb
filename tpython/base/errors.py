"""The one error type that reaches the user, and the exit codes."""

from __future__ import annotations

import errno
from collections.abc import Iterable
from typing import Literal

USAGE = 2
CANNOT_START = 125
NOT_EXECUTABLE = 126
NOT_FOUND = 127
# The refusals that a caller treats in a way of their own.
ErrorKind = Literal["other", "no_room", "nothing_waits"]


class TpythonError(Exception):
    """What went wrong, and what to do about it."""

    def __init__(
        self, cause: str, fix: str = "", code: int = CANNOT_START, kind: ErrorKind = "other"
    ) -> None:
        super().__init__(cause)
        self.cause, self.fix, self.code, self.kind = cause, fix, code, kind

    def __str__(self) -> str:
        return f"{self.cause}\n{self.fix}" if self.fix else self.cause


def usage(cause: str, fix: str = "") -> TpythonError:
    """The error for a wrong command line or file. A value that it quotes may be huge."""
    shown = cause if len(cause) < 1000 else f"{cause[:600]} ... {cause[-200:]}"
    return TpythonError(shown, fix, USAGE)


def from_os(error: OSError, doing: str = "", fix: str = "") -> TpythonError:
    where = doing or (f"use {error.filename}" if error.filename else "go on")
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        fix = "Free some space (`tpython clean` may help), or set TPYTHON_HOME to another disk."
    if error.errno == errno.EMFILE:
        fix = "Raise the limit of open files with `ulimit -n`."
    fix = fix or "Check the path and its permissions; `tpython doctor` checks tpython's folders."
    return TpythonError(f"cannot {where}: {error.strerror or error}.", fix)


def did_you_mean(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that offers the nearest of `known`, followed by a space; or nothing."""
    import difflib

    nearest = difflib.get_close_matches(word[:200], list(known), n=1, cutoff=cutoff)
    return f"Did you mean {nearest[0]}? " if nearest else ""
