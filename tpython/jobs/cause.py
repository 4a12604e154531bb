"""Find why a job failed, from the end of its output, and advise on what to do."""

from __future__ import annotations

import os
import re
import signal
import time
from collections import deque
from collections.abc import Iterable
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from tpython.base import files, secrets, text
from tpython.config.flags import FLAGS
from tpython.jobs.records import Job
from tpython.model import Request

OUT_OF_MEMORY = "killed by the kernel for lack of memory"
_RANK_EXIT = r"tpython: rank (\d+) exited with code (\d+)"
_LONGEST = 300
# What a rank raises because another has gone.
_FROM_A_PEER = (
    r"(?i)(closed|reset) by (remote )?peer|remote process exited|ncclRemoteError"
    r"|DistNetworkError|gloo.*(broken pipe|read error)|failed to recv"
)
# What a launcher raises because its child has failed.
_FROM_A_CHILD = r"[\w.]*(CalledProcessError|ProcessExitedException)\b"
_COMPLAINT = (
    r"(?i)(error|exception|fatal|panic)(\]|:(?! *[\d.]+%?(\s|,|$)))|(?-i:\b(ERROR|FATAL)\b)"
    r"|what\(\):|\b(cannot|can't|could not|not found|no such|denied)\b"
)
# tpython's lines, and what libraries print on their way out.
_NOISE = r"(?i)tpython: |wandb: |srun: |\[?[EW]\d{3,4} |.*(\bwarn|Warning:)|$"
_FATAL = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGKILL, signal.SIGSEGV)
_USAGE_ERROR = 2  # As argparse and click exit.
_COMPLAINTS = (b"unrecognized arguments", b"no such option")


class Failure(NamedTuple):
    cause: str
    rank: str = ""


class OomWatch:
    """Tells whether the kernel has lately killed a process for lack of memory.

    The kernel's count is the whole machine's, so only the last minute is taken as evidence. A
    process with hundreds of gigabytes can take that long to die.
    """

    def __init__(self) -> None:
        self.counts, self.looked_at = deque([_oom_kills()], maxlen=7), time.monotonic()

    def tick(self) -> None:
        if time.monotonic() - self.looked_at > 10:
            self.looked_at = time.monotonic()
            self.counts.append(_oom_kills())

    def has_struck(self) -> bool:
        return _oom_kills() > self.counts[0]


def _oom_kills() -> int:
    words = files.read_if_there("/proc/vmstat").partition(b"\noom_kill ")[2].split()
    return int(words[0]) if words else 0


def find(output: str, exit_code: int, *, short_of_memory: bool = False) -> Failure:
    """If `short_of_memory`, the kernel has just killed some process for that reason."""
    failures = []
    for marker in re.finditer(_RANK_EXIT, output):
        raised = last_exceptions(before := output[: marker.start()])
        own = raised.get(marker[1]) or raised.get("", "")
        before = "" if raised else before  # Another rank's exception is not this one's cause.
        failures.append(Failure(_judge(own, int(marker[2]), short_of_memory, before), marker[1]))
        if not re.search(_FROM_A_PEER, failures[-1].cause):
            return failures[-1]
    raised = last_exceptions(output)
    if not failures:
        own = next(reversed(raised.values()), "")
        return Failure(_judge(own, exit_code, short_of_memory, output))
    # The rank that raised first may have been slower to exit than its neighbours.
    own_faults = (
        Failure(line, rank)
        for rank, line in raised.items()
        if rank and not re.search(_FROM_A_PEER, line)
    )
    return next(own_faults, failures[0])


def _judge(exception: str, exit_code: int, short_of_memory: bool, output: str) -> str:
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
    if number in (0, signal.SIGABRT):
        lines = [line for line in _lines(output)[-20:] if not re.match(_NOISE, line.lstrip())]
        if complaints := [line for line in lines[-5:] if re.search(_COMPLAINT, line)]:
            return _short(complaints[-1])
        # `sys.exit("no data")` leaves only words. A line of numbers is the training's own.
        if not number and lines and re.match(r"(?!.*[=:|] ?[-\d.]).*[^\W\d]{2} +\S", lines[-1]):
            return f"exit code {exit_code}, after: {_short(lines[-1])}"
    if not number:
        return f"exit code {exit_code}"
    name = next((known.name for known in signal.Signals if known == number), f"signal {number}")
    return f"{name} ({signal.strsignal(number)})"


def _lines(output: str) -> list[str]:
    return re.split(r"[\r\n]+", re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", output))


def _short(line: str) -> str:
    return text.printable(line.strip())[:_LONGEST]


def last_exceptions(output: str) -> dict[str, str]:
    """The line that ends each rank's last traceback. torch puts `[rankN]:` before its lines."""
    last: dict[str, str] = {}
    in_traceback: set[str] = set()
    harmless: set[str] = set()
    asserted: dict[str, str] = {}
    for line, following in pairwise([*_lines(output), ""]):
        prefix = re.match(r"(?:\[default\d+\]:)?(?:\[rank(\d+)\]: ?)?(?: +\| )?", line)
        assert prefix
        whose, line = prefix[1] or "", line[prefix.end() :]
        if line.startswith(("Exception ignored", "Error in atexit")):
            harmless.add(whose)
        elif line.startswith('  File "') or "Traceback (most recent call last)" in line:
            in_traceback.add(whose)
            asserted.pop(whose, "")
        elif re.match(r" +assert\b", line):
            asserted[whose] = line.strip()
        elif whose in in_traceback and (name := re.match(r"([A-Za-z_][\w.<>]*)(:|$)", line)):
            if name[1] in ("tpython", "INFO", "WARNING", "wandb"):  # Another writer's line.
                continue
            is_echo = name[1].endswith("ChildFailedError") or (
                last and re.match(_FROM_A_CHILD, line)
            )
            if whose not in harmless and not is_echo:
                if line.rstrip().endswith(":") and not following.startswith("tpython: "):
                    line = f"{line.rstrip()} {following.removeprefix(prefix[0].rstrip()).strip()}"
                elif line == "AssertionError" and whose in asserted:  # Only that tells two apart.
                    line = f"{line}: {asserted[whose]}"
                last[whose] = _short(line)
            in_traceback.remove(whose)
            harmless.discard(whose)
    return last


def pattern_of(cause: str) -> str:
    """What causes have in common that differ only in a size, an index or an address."""
    code = r"((?:code|status|signal|Errno|[Ee]rror) -?\d+)"  # It tells two faults apart.
    number = r"0x[0-9a-f]+|(?<![A-Za-z\d])\d[\d.]*(e[-+]?\d+)?( [KMG]iB| bytes)?"
    return re.sub(f"{code}|{number}", lambda found: found[1] or "#", cause)


def too_few_gpus(request: Request, gpu_count: int, last_output: bytes) -> str:
    """What to add to the cause of a job that started more ranks by itself than it had GPUs."""
    named = re.findall(
        rb"(?:local_rank: |Duplicate GPU detected : rank |\[rank)(\d{1,3})\b", last_output
    )
    ranks = max(map(int, named), default=0) + 1
    if request.ddp or not 0 < gpu_count < ranks:
        return ""
    return f" ({ranks} ranks shared {text.count(gpu_count, 'GPU')}: try --ngpus {ranks})"


def hint(request: Request, exit_code: int, last_output: bytes, failure: Failure) -> str:
    """Which rank failed first, or what is wrong with the command line. It may be empty."""
    if re.search("(?i)invalid device ordinal", failure.cause):
        return "the script asked for a GPU that the job does not have. --ngpus N gives it more."
    # The launcher's own report has buried it, and --quiet leaves out the closing line.
    if failure.rank and exit_code != _USAGE_ERROR:
        return f"rank {failure.rank} failed first" + (
            f": {failure.cause}" if request.quiet else "."
        )
    if exit_code != _USAGE_ERROR:
        return ""
    lines = last_output.lower().splitlines()
    refused = b" ".join(line for line in lines if any(sign in line for sign in _COMPLAINTS)).split()
    ours = (a for a in request.args if a.startswith("--") and a[2:].partition("=")[0] in FLAGS)
    if flag := next((arg for arg in ours if os.fsencode(arg) in refused), None):
        return f"{flag} went to the script. If it is meant for tpython, put it before the script."
    return ""


def of(job: Job) -> str:
    """Empty unless the job has failed."""
    if job.state not in ("failed", "lost"):
        return ""
    # An earlier release stored it as it was. The caller's shell may still have the same secrets.
    return secrets.hide(
        job.cause or job.reason or "unknown", job.secret_values | _callers_secrets()
    )


@cache
def _callers_secrets() -> set[str]:
    return secrets.values_in(os.environ)


def from_log(job: Job, exit_code: int) -> str:
    from tpython.jobs import log_reading

    output = log_reading.last_text(job)
    return find(output, exit_code, short_of_memory="oom-kill event" in output).cause


def grouped(jobs: Iterable[Job]) -> list[tuple[str, list[int]]]:
    """Each cause, as its first job has it, with its jobs. The most frequent comes first."""
    groups: dict[str, tuple[str, list[int]]] = {}
    for job in jobs:
        if why := of(job):
            groups.setdefault(pattern_of(why), (why, []))[1].append(job.id)
    return sorted(groups.values(), key=lambda group: -len(group[1]))
