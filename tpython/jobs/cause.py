"""Find why a job failed in the end of its output."""

from __future__ import annotations

import re

_RANK_EXIT = r"tpython: rank (\d+) exited with code"
_LONGEST = 300


def of_first_rank(output: str) -> tuple[int, str] | None:
    """The first rank that failed, and its last exception if it printed one."""
    if not (found := re.search(_RANK_EXIT, output)):
        return None
    return int(found[1]), last_exception(output[: found.start()], found[1])


def last_exception(output: str, rank: str = "") -> str:
    """The line that ends the last traceback. torch puts `[rankN]:` before a rank's lines."""
    last: dict[str, str] = {}
    in_traceback: set[str] = set()
    for line in re.sub(r"\x1b\[[\d;]*m", "", output).splitlines():
        prefix = re.match(r"\[rank(\d+)\]: ?", line)
        whose, line = (prefix[1], line[prefix.end() :]) if prefix else ("", line)
        if line.startswith('  File "'):
            in_traceback.add(whose)
        elif whose in in_traceback and re.match(r"[A-Za-z_][\w.<>]*(:|$)", line):
            in_traceback.remove(whose)
            last[whose] = line.strip()[:_LONGEST]
    return last.get(rank) or last.get("", "")
