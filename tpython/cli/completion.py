"""What may come next on a command line. With no candidate, the shell offers files."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from tpython.base.errors import TpythonError
from tpython.cli import help
from tpython.cli.verbs import VERBS
from tpython.config.flags import FLAGS, Flag, looks_like_gpus, name_of
from tpython.gpus.machine import read_hardware
from tpython.jobs import records, sweep_records


def print_candidates(*words: str) -> None:
    """`words` follow the program's name. The last is the one being typed."""
    *before, typed = words or [""]
    with suppress(TpythonError):
        for word in _all(before, typed):
            if word.startswith(typed) and word.isprintable():
                print(word)


def _all(before: list[str], typed: str) -> Iterable[str]:
    verb = before[0] if before and before[0] in VERBS else ""
    known = help.flags_of(verb) if verb else FLAGS
    pending, bare = _walk(before[1:] if verb else before, known)
    if "--" in before or (bare and verb in ("", "exec")):
        return ()
    if typed.startswith("-"):
        return [f"--{name}" for name in (*known, "help")]
    if pending:
        return _values(pending)
    if verb:
        return _ids() if re.match(r"\[?ID|SWEEP", VERBS[verb][0]) else ()
    return () if before else VERBS


def _walk(words: list[str], known: Mapping[str, Flag]) -> tuple[Flag | None, bool]:
    """The flag whose value comes next, and whether a bare word has come."""
    pending, bare = None, False
    for word in words:
        if word.startswith("-"):
            flag = known.get(name_of(word, known))
            pending = flag if flag and flag.takes != "nothing" else None
        elif not (pending and pending.takes == "gpus" and looks_like_gpus(word)):
            bare |= not pending or pending.takes == "gpus"
            pending = None
    return pending, bare


def _values(flag: Flag) -> Iterable[str]:
    if flag.takes == "gpus":
        return [*(str(gpu.index) for gpu in read_hardware(True).gpus), "all", "none"]
    if flag.value == "ID":
        return _ids()
    if flag.name == "host":
        from tpython.servers import ask

        return [*ask.known(), "all", "any"]
    if flag.name == "resume":
        return [record.name for record in sweep_records.every()]
    if flag.name in ("metric", "sort"):
        return sorted({word.partition("=")[0] for r in sweep_records.every() for word in r.metrics})
    if flag.name == "mean_over":
        return sorted({key for record in sweep_records.every() for key in record.repeat})
    return [choice for choice in flag.value.split("|") if choice.islower() or choice.isdigit()]


def _ids() -> list[str]:
    ids = sorted({*records.all_active()[:200], *records.recently_finished(20)})
    return [
        *map(str, ids),
        "last",
        *(record.name for record in sweep_records.every()),
    ]
