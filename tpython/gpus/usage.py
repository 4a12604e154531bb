"""What each GPU is doing: the claims on it, and what the driver sees."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from topology import driver
from topology.protocol import Activity, Gpu, GpuProcess
from tpython.base import units
from tpython.base.text import printable
from tpython.gpus.claims import ELSEWHERE, Claim
from tpython.model import Settings
from tpython.process import tree

_LONGEST_NAME = 15  # The kernel cuts a program's name there.
_LARGEST_HIDDEN_DESKTOP = 1024  # MiB. A container cannot see the name of its host's display server.


class Holder(NamedTuple):
    """A process on a GPU. `uid` is None if it is hidden from us; `tag` names its run, if any."""

    pid: int
    memory: int | None
    uid: int | None
    tag: str = ""


class GpuUsage(NamedTuple):
    """One GPU's memory, processes and claims."""

    gpu: Gpu
    used: int | None = None
    holders: tuple[Holder, ...] = ()
    claims: tuple[Claim, ...] = ()
    known: bool = True
    loaded: bool = False  # More than idle memory is in use.

    @property
    def state(self) -> str:
        if self.claims:
            return "reserved"
        if self.holders or self.loaded:
            return "busy"
        return "free" if self.known else "unknown"

    @property
    def outsiders(self) -> tuple[Holder, ...]:
        """Processes that no claim on this GPU accounts for."""
        tags, uids = {c.tag for c in self.claims}, {c.uid for c in self.claims}
        # In a container the driver gives the host's pids, so a hidden one may be the claim's.
        return tuple(
            process
            for process in self.holders
            if process.tag not in tags and not (process.uid is None and uids)
        )

    @property
    def uids(self) -> list[int]:
        owners = [claim.uid for claim in self.claims] + [p.uid for p in self.holders]
        return [uid for uid in dict.fromkeys(owners) if uid is not None]


def observe(gpu: Gpu, settings: Settings) -> GpuUsage:
    """Ask the driver, after reading the claims: a job that ends in between is never missed."""
    activity = Activity() if gpu.problem else driver.current().activity(gpu.index)
    computing = {process.pid for process in activity.processes or ()}
    drawing = [process for process in activity.graphics if process.pid not in computing]
    others, desktop_mib = [], 0
    for process in (*(activity.processes or ()), *drawing):
        if _is_desktop(process, process in drawing, settings.desktop_programs):
            desktop_mib += process.memory_mib or 0
        else:
            others.append(process)
    loaded = (activity.used_mib or 0) - desktop_mib - activity.drivers_mib > settings.idle_gpu_mem
    holders = tuple(_holder(p) for p in others if loaded or p.pid in computing)
    return GpuUsage(gpu, activity.used_mib, holders, (), activity.processes is not None, loaded)


def _is_desktop(process: GpuProcess, only_draws: bool, programs: Sequence[str]) -> bool:
    if name := tree.program_of(process.pid):
        return any(name == program[:_LONGEST_NAME] for program in programs)
    return only_draws and (process.memory_mib or 0) <= _LARGEST_HIDDEN_DESKTOP


def with_claims(views: Iterable[GpuUsage], claims: Sequence[Claim]) -> list[GpuUsage]:
    return [
        view._replace(claims=tuple(claim for claim in claims if view.gpu.index in claim.gpus))
        for view in views
    ]


def _holder(process: GpuProcess) -> Holder:
    if (uid := tree.real_uid(process.pid)) is None:
        return Holder(process.pid, process.memory_mib, None)
    return Holder(process.pid, process.memory_mib, uid, tree.tag_of(process.pid))


@cache
def user_name(uid: int | None) -> str:
    import pwd

    if uid is not None and uid >= ELSEWHERE:
        return f"{user_name(uid - ELSEWHERE)} in another container"
    try:
        return "an unknown user" if uid is None else printable(pwd.getpwuid(uid).pw_name)
    except KeyError:
        return f"uid {uid}"


def describe(view: GpuUsage) -> str:
    """Why a GPU is not free, as the end of a sentence that starts with its name."""
    if view.gpu.problem:
        return view.gpu.problem
    claims = sorted(view.claims, key=lambda claim: claim.uid == os.getuid())
    outsiders = sorted(view.outsiders, key=lambda process: process.uid == os.getuid())
    if outsiders and (
        not claims or (claims[0].uid == os.getuid() and outsiders[0].uid != os.getuid())
    ):
        first = outsiders[0]
        size = f", {units.show_size(first.memory)}" if first.memory else ""
        return f"is in use by {user_name(first.uid)} (pid {first.pid or 'hidden'}{size})"
    if claims:
        return f"is reserved by {user_name(claims[0].uid)} (job {claims[0].job}, {claims[0].name})"
    if view.loaded:
        size = units.show_size(view.used or 0)
        return (
            f"has {size} in use by a process that is not visible here "
            "(if that is normal for it, raise idle_gpu_mem in the settings)"
        )
    return "cannot be checked: the driver does not list its processes"
