"""Check this machine: its driver, folders and programs."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from glob import glob

from topology import driver
from tpython import __version__
from tpython.base import locks, paths, text, units
from tpython.base.errors import TpythonError
from tpython.config import settings
from tpython.control import probe
from tpython.control.probe import Finding
from tpython.gpus.claiming import GpuReserver
from tpython.gpus.machine import BrokenDriverError, allowed_cpus, load_machine
from tpython.gpus.shared_folder import SharedFolder
from tpython.gpus.usage import user_name
from tpython.model import Settings

_LITTLE_SPACE = 1 << 30
_RENUMBERED = "\nUntil it is repaired, jobs on later GPUs are given UUIDs instead of numbers."


def findings(with_probe: bool) -> Iterator[Finding]:
    chosen = Settings()
    try:
        chosen = settings.load(os.getcwd()).settings
    except TpythonError as error:
        yield Finding("FAULT", "settings", str(error))
    yield from (*_machine(chosen), _shared(), *_disks(chosen), *_programs(), logout())
    if with_probe:
        system = os.uname()
        versions = f"tpython {__version__}, Linux {system.release} {system.machine}"
        yield Finding("ok", "versions", versions)
        with suppress(TpythonError):  # It is among the findings above.
            views = GpuReserver(load_machine(chosen, allowed_cpus()).gpus).look(chosen).views
            yield from probe.run([view.gpu for view in views if view.state == "free"])


def _machine(chosen: Settings) -> Iterator[Finding]:
    try:
        machine = load_machine(chosen, allowed_cpus())
    except TpythonError as error:
        yield Finding(
            "FAULT", "driver" if isinstance(error, BrokenDriverError) else "map", str(error)
        )
        return
    if not machine.gpus:
        yield Finding("note", "driver", "no NVIDIA or AMD GPU was found, so jobs run on the CPU")
        return
    yield Finding(
        "ok",
        "driver",
        f"{driver.current().driver_version()}, {text.count(len(machine.gpus), 'GPU')}",
    )
    for gpu in machine.gpus:
        if gpu.problem or driver.current().processes(gpu.index) is None:
            problem = gpu.problem or "does not list its processes"
            words = f"GPU {gpu.index} {problem}.\nIt is never picked; see nvidia-smi."
            yield Finding(
                "FAULT",
                "driver",
                words + _RENUMBERED if gpu.sick else words,
            )
    if quota := machine.hardware.quota:
        words = f"{text.count(quota, 'CPU')}, which each job's thread counts are cut to"
        yield Finding("note", "CPU quota", words)
    nodes = {core.node for core in machine.hardware.cores}
    if machine.crowded:
        yield Finding("note", "map", "there are fewer cores than GPUs, so some GPUs share a core")
    elif None in machine.hardware.homes and len(nodes) > 1 and machine.source == "computed":
        yield Finding(
            "note",
            "map",
            "some GPUs' NUMA nodes are unknown, and are guessed.\nA [[cpu_map]] settles it.",
        )
    else:
        yield Finding("ok", "map", f"{machine.source}; see `tpython topology`")


def _shared() -> Finding:
    root = paths.shared()
    try:
        SharedFolder(()).own_folder()
    except OSError as error:
        fix = "Have everyone set TPYTHON_SHARED_DIR to one local folder with mode 1777."
        return Finding("FAULT", "shared folder", f"{root} cannot be used: {error.strerror}.\n{fix}")
    mode = os.stat(root).st_mode
    if mode & 0o1007 != 0o1007 and mode & 0o1070 != 0o1070:
        return Finding(
            "note",
            "shared folder",
            f"{root} is not open to all with the sticky bit.\nRun: chmod 1777 {root}",
        )
    return Finding("ok", "shared folder", root)


def _disks(chosen: Settings) -> Iterator[Finding]:
    for about, folder in (
        ("records", paths.home()),
        ("workspaces", (chosen.workspace_dir or paths.workspaces())),
    ):
        try:
            free = shutil.disk_usage(paths.private(folder)).free
            with locks.holding(probe := f"{folder}/.doctor"):
                os.unlink(probe)
        except OSError as error:
            yield Finding(
                "FAULT",
                about,
                f"cannot write and lock in {folder}: {error.strerror}.\nSet TPYTHON_HOME.",
            )
            continue
        space = f"{units.show_size(free / 2**20)} of disk space free in {folder}"
        if free < _LITTLE_SPACE:
            yield Finding("FAULT", about, f"{space}.\nFree some; `tpython clean` may help.")
        else:
            yield Finding("ok", about, space)


def _programs() -> Iterator[Finding]:
    without = {
        "taskset": "jobs need --cpu_range none",
        "rsync": "code is copied without it, and outputs cannot be fetched.\n"
        "Run: sudo apt install rsync, or without root: conda install rsync",
        "git": "no commit is recorded",
    }
    for program, outcome in without.items():
        if not shutil.which(program):
            yield Finding(
                "FAULT" if program == "taskset" else "note", program, f"not found, so {outcome}"
            )


def logout(etc: str = "/etc", linger: str = "/var/lib/systemd/linger") -> Finding:
    values: dict[str, str] = {}
    for path in (
        f"{etc}/systemd/logind.conf",
        *sorted(glob(f"{etc}/systemd/logind.conf.d/*.conf")),
    ):
        with suppress(OSError), open(path, errors="replace") as file:
            values |= dict(re.findall(r"(?m)^\s*(Kill\w+)\s*=[ \t]*(.*?)\s*$", file.read()))
    user = user_name(os.getuid())
    only, spared = (
        values.get("KillOnlyUsers", "").split(),
        values.get("KillExcludeUsers", "root").split(),
    )
    kills = (
        user in only
        if only
        else values.get("KillUserProcesses", "").lower() in ("yes", "true", "on", "1")
    )
    if not kills or user in spared:
        return Finding("ok", "logging out", "logind's settings let jobs run on")
    first = "" if os.path.exists(f"{linger}/{user}") else "run `loginctl enable-linger`, and "
    return Finding(
        "FAULT",
        "logging out",
        "kills your jobs here (KillUserProcesses).\nTo keep them, "
        f"{first}work in `systemd-run --user --scope bash`.",
    )
