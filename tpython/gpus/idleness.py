"""Describe the processes on each GPU, and how long each has been idle.

No daemon watches them, so this remembers what earlier looks saw. Between two looks a process
counts as idle if they were close together, or if it used next to no CPU time meanwhile.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from topology import driver
from tpython.base import paths, store, text
from tpython.gpus.usage import GpuUsage, Holder, user_name
from tpython.process import sampling, tree

_IDLE_GPU, _IDLE_PROCESS = 25, 2  # Percent.
_CLOSE_TOGETHER, _NEXT_TO_NO_CPU = 60, 0.02


class Tenant(NamedTuple):
    """A process on a GPU. What is hidden from us, or unknown, is None."""

    pid: int
    user: str | None
    program: str | None
    started: float | None
    memory_mib: int | None
    idle_seconds: int | None


def tenants(views: Sequence[GpuUsage], loads: Sequence[int | None]) -> list[list[Tenant]]:
    """For each GPU, whose load is given, its processes."""
    path, before, after = f"{paths.host()}/idle.json", {}, dict[str, list[float]]()
    with suppress(OSError, store.UnreadableError):
        before = store.read(path).get("processes", {})
    now, found = time.time(), []
    for view, load in zip(views, loads, strict=True):
        shared = len(view.holders) > 1 and (load or 0) >= _IDLE_GPU
        each = driver.current().process_loads(view.gpu.index, now - 5) if shared else None
        on_gpu = []
        for holder in view.holders:
            seconds = None if load is None else 0
            unused = each is not None and each.get(holder.pid, 0) <= _IDLE_PROCESS
            if load is not None and (load < _IDLE_GPU or (unused and holder.uid is not None)):
                key = f"{view.gpu.index} {holder.pid} {tree.birth(holder.pid)}"
                after[key] = _idle_record(holder, before.get(key), now)
                seconds = int(now - after[key][0])
            on_gpu.append(_tenant(holder, seconds))
        found.append(on_gpu)
    if after != before:
        with suppress(OSError):
            paths.private(paths.host())
            store.write(path, {"processes": after})
    return found


def _idle_record(holder: Holder, earlier: list[float] | None, now: float) -> list[float]:
    """What idle.json keeps of a process: idle since when, last seen when, and its CPU time."""
    cpu_time = sampling.cpu_time(holder.pid)
    since, seen, cpu_then = earlier or (now, now, cpu_time)
    slept = holder.uid is not None and cpu_time - cpu_then <= _NEXT_TO_NO_CPU * (now - seen)
    return [since if slept or now - seen <= _CLOSE_TOGETHER else now, now, cpu_time]


def _tenant(holder: Holder, idle_seconds: int | None) -> Tenant:
    import psutil

    started = None
    with suppress(psutil.Error, ValueError):
        started = psutil.Process(holder.pid).create_time()
    user = None if holder.uid is None else user_name(holder.uid)
    program = text.printable(tree.program_of(holder.pid)) or None
    return Tenant(holder.pid, user, program, started, holder.memory, idle_seconds)
