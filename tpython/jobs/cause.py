"""Find why a job failed in the end of its output. No I/O happens here."""

from __future__ import annotations

import re
import signal
from typing import NamedTuple

from tpython.base import text

OUT_OF_MEMORY = "killed by the kernel for lack of memory"
_RANK_EXIT = r"tpython: rank (\d+) exited with code (\d+)"
_LONGEST = 300
# What a rank raises because another has gone.
_FROM_A_PEER = (
    r"(?i)(closed|reset) by (remote )?peer|remote process exited|ncclRemoteError"
    r"|DistNetworkError|gloo.*(broken pipe|read error)|failed to recv"
)
_FATAL = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGKILL, signal.SIGSEGV)


class Failure(NamedTuple):
    cause: str
    rank: str = ""


def find(output: str, exit_code: int, *, short_of_memory: bool = False) -> Failure:
    """If `short_of_memory`, the kernel has just killed some process for that reason."""
    failures = []
    for marker in re.finditer(_RANK_EXIT, output):
        raised = last_exceptions(output[: marker.start()])
        own = raised.get(marker[1]) or raised.get("", "")
        failures.append(Failure(_judge(own, int(marker[2]), short_of_memory), marker[1]))
        if not re.search(_FROM_A_PEER, failures[-1].cause):
            return failures[-1]
    raised = last_exceptions(output)
    if not failures:
        own = next(reversed(raised.values()), "")
        return Failure(_judge(own, exit_code, short_of_memory))
    # The rank that raised first may have been slower to exit than its neighbours.
    own_faults = (
        Failure(line, rank)
        for rank, line in raised.items()
        if rank and not re.search(_FROM_A_PEER, line)
    )
    return next(own_faults, failures[0])


def _judge(exception: str, exit_code: int, short_of_memory: bool) -> str:
    number = max(0, -exit_code)  # Of the signal that ended it, if one did.
    if exit_code - 128 in _FATAL:  # As a shell reports it.
        number = exit_code - 128
    if short_of_memory and number == signal.SIGKILL:
        return OUT_OF_MEMORY
    if short_of_memory and re.search("signal: Killed|exited unexpectedly|SIGKILL", exception):
        return f"a worker was {OUT_OF_MEMORY}"
    # A process that a signal ends has survived its exceptions, unless it aborts on its way out.
    if exception and number in (0, signal.SIGABRT, signal.SIGINT):
        return exception
    if not number:
        return f"exit code {exit_code}"
    name = next((known.name for known in signal.Signals if known == number), f"signal {number}")
    return f"{name} ({signal.strsignal(number)})"


def last_exceptions(output: str) -> dict[str, str]:
    """The line that ends each rank's last traceback. torch puts `[rankN]:` before its lines."""
    last: dict[str, str] = {}
    in_traceback: set[str] = set()
    harmless: set[str] = set()
    for line in re.split(r"[\r\n]", re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", output)):
        prefix = re.match(r"(?:\[rank(\d+)\]: ?)?(?: +\| )?", line)
        assert prefix
        whose, line = prefix[1] or "", line[prefix.end() :]
        if line.startswith(("Exception ignored", "Error in atexit")):
            harmless.add(whose)
        elif line.startswith('  File "') or "Traceback (most recent call last)" in line:
            in_traceback.add(whose)
        elif whose in in_traceback and (name := re.match(r"([A-Za-z_][\w.<>]*)(:|$)", line)):
            if name[1] in ("tpython", "INFO", "WARNING", "wandb"):  # Another writer's line.
                continue
            if whose not in harmless and not name[1].endswith("ChildFailedError"):
                last[whose] = text.printable(line.strip())[:_LONGEST]
            in_traceback.remove(whose)
            harmless.discard(whose)
    return last


def pattern_of(cause: str) -> str:
    """What causes have in common that differ only in a size, an index or an address."""
    if cause.startswith("exit code"):
        return cause
    return re.sub(r"0x[0-9a-f]+|(?<![A-Za-z\d])\d[\d.]*(e[-+]?\d+)?( [KMG]iB| bytes)?", "#", cause)
