"""Read from /proc what a job's threads do, and who else uses its CPUs."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from tpython.process import tree

_TICKS, _PAGE = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")
_READ_CALL = {"x86_64": b"0", "aarch64": b"63", "ppc64le": b"3"}


class Reading(NamedTuple):
    """Times are seconds since each thread, process or CPU started."""

    pids: list[int]
    threads: dict[int, tuple[float, float]]  # On a CPU, and waiting for one.
    cpu_time: float  # With that of the children which these processes have reaped.
    blocked: int
    resident_mib: float
    cpus: set[int]  # Those that the processes may use.
    busy: dict[int, float]  # For each of the machine's CPUs.


def _content(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def read(spare: Collection[int]) -> Reading:
    """Read the calling process's descendants, except `spare` and theirs."""
    pids = list(tree.descendants(os.getpid(), spare))
    threads, cpus = {}, set[int]()
    ticks = blocked = pages = 0
    for pid in pids:
        with suppress(OSError, IndexError):
            fields = tree.stat(pid)
            ticks, pages = ticks + sum(map(int, fields[11:15])), pages + int(fields[21])
            cpus |= os.sched_getaffinity(pid)
            for tid in os.listdir(f"/proc/{pid}/task"):
                blocked += b") D " in _content(f"/proc/{pid}/task/{tid}/stat")
                if times := _content(f"/proc/{pid}/task/{tid}/schedstat").split():
                    threads[int(tid)] = (int(times[0]) / 1e9, int(times[1]) / 1e9)
    lines = re.findall(rb"(?m)^cpu(\d+) (\d+) (\d+) (\d+)", _content("/proc/stat"))
    busy = {int(cpu): sum(map(int, spent)) / _TICKS for cpu, *spent in lines}
    return Reading(pids, threads, ticks / _TICKS, blocked, pages * _PAGE / 2**20, cpus, busy)


def proportional_mib(pids: Collection[int]) -> float:
    """Memory with shared pages counted once. The kernel walks every page for this."""
    found = (re.search(rb"Pss: +(\d+)", _content(f"/proc/{pid}/smaps_rollup")) for pid in pids)
    return sum(int(size[1]) for size in found if size) / 1024


def cpu_time(pid: int) -> float:
    return sum(map(int, tree.stat(pid)[11:13])) / _TICKS


def others_on(cpus: set[int], ours: Collection[int]) -> Iterator[tuple[int, float]]:
    """Every other process that may run on these CPUs, with its CPU time."""
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        with suppress(OSError):
            if pid not in ours and cpus & os.sched_getaffinity(pid):
                yield pid, cpu_time(pid)


def reads_stdin(pid: int) -> bool:
    call = _content(f"/proc/{pid}/syscall").split()[:2]
    return call == [_READ_CALL.get(os.uname().machine), b"0x0"]
