"""Read from /proc what a job's threads do, and who else uses its CPUs.

`read` parses /proc itself: psutil lacks a thread's state and its time spent waiting for a CPU, and
would add to the memory of every keeper.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from tpython.base.files import read_if_there
from tpython.process import tree

_TICKS, _PAGE = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")
_READ_CALL = {"x86_64": b"0", "aarch64": b"63", "ppc64le": b"3"}


class Counters(NamedTuple):
    """Times are seconds since each thread, process or CPU started."""

    pids: list[int]
    threads: dict[int, tuple[float, float]]  # On a CPU, and waiting for one.
    cpu_time: float  # With that of the children which these processes have reaped.
    blocked: int
    resident_mib: float
    cpus: set[int]  # Those that the processes may use.
    busy: dict[int, float]  # For each of the machine's CPUs.


def read(spare: Collection[int]) -> Counters:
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
                blocked += b") D " in read_if_there(f"/proc/{pid}/task/{tid}/stat")
                if times := read_if_there(f"/proc/{pid}/task/{tid}/schedstat").split():
                    threads[int(tid)] = (int(times[0]) / 1e9, int(times[1]) / 1e9)
    lines = re.findall(rb"(?m)^cpu(\d+) (\d+) (\d+) (\d+)", read_if_there("/proc/stat"))
    busy = {int(cpu): sum(map(int, spent)) / _TICKS for cpu, *spent in lines}
    return Counters(pids, threads, ticks / _TICKS, blocked, pages * _PAGE / 2**20, cpus, busy)


def proportional_mib(pids: Collection[int]) -> float:
    """Memory with shared pages counted once. The kernel walks every page for this."""
    import psutil

    total = 0
    for pid in pids:
        with suppress(psutil.Error):
            total += psutil.Process(pid).memory_full_info().pss
    return total / 2**20


def cpu_time(pid: int) -> float:
    """0 if the process is hidden, or has gone."""
    import psutil

    with suppress(psutil.Error, ValueError):
        return float(sum(psutil.Process(pid).cpu_times()[:2]))
    return 0


def others_on(cpus: set[int], ours: Collection[int]) -> Iterator[tuple[int, float]]:
    """Every other process that may run on these CPUs, with its CPU time."""
    import psutil

    for pid in psutil.pids():
        with suppress(OSError):
            if pid not in ours and cpus & os.sched_getaffinity(pid):
                yield pid, cpu_time(pid)


def reads_stdin(pid: int) -> bool:
    call = read_if_there(f"/proc/{pid}/syscall").split()[:2]
    return call == [_READ_CALL.get(os.uname().machine), b"0x0"]
