"""This machine, as the settings and the caller's CPU mask shape it."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cache

from topology import cpulist, driver, machine, shares, sysfs
from topology.machine import Hardware, Machine
from topology.protocol import DriverError
from topology.shares import Share
from tpython.base import text
from tpython.base.errors import TpythonError, usage
from tpython.model import Settings


class BrokenDriverError(TpythonError):
    """The GPU driver does not work. A job is then refused, and never quietly run on the CPU."""


def allowed_cpus() -> str:
    """This process's CPU mask. Empty, meaning all, when the machine is read from another tree."""
    return "" if os.environ.get("TPYTHON_SYSFS") else cpulist.render(os.sched_getaffinity(0))


_looked_at = [0.0]


def look_again() -> bool:
    """Forget what is known of the GPUs, in case one was repaired. False if it is too soon."""
    if time.monotonic() - _looked_at[0] < 2:
        return False
    _looked_at[0] = time.monotonic()
    driver.current().pause()
    read_hardware.cache_clear()
    load_machine.cache_clear()
    return True


@cache
def read_hardware(with_gpus: bool) -> Hardware:
    root = sysfs.root()
    if not (cores := sysfs.read_cores(root, cpulist.parse(allowed_cpus()))):
        raise usage(f"TPYTHON_SYSFS names {root}, which lists no CPUs.", "Unset it, or correct it.")
    try:
        return machine.read_hardware(root, cores, driver.current().gpus() if with_gpus else ())
    except DriverError as error:
        cause, _, fix = str(error).partition("\n")
        raise BrokenDriverError(cause, f"{fix} To run on the CPU, add --gpus none.") from None


@cache
def load_machine(settings: Settings, allowed: str, with_gpus: bool = True) -> Machine:
    found = read_hardware(with_gpus)
    online = sysfs.cpus_of(found.cores)
    table = None
    if settings.cpu_map is not None and found.gpus:
        table = [cpulist.parse(entry) for entry in settings.cpu_map]
        where = f"{settings.cpu_map_file}: this host's cpu_map"
        if len(table) != len(found.gpus):
            raise usage(
                f"{where} has {text.count(len(table), 'CPU list')}, "
                f"but the machine has {text.count(len(found.gpus), 'GPU')}.",
                "Give one list for each GPU.",
            )
        if missing := frozenset().union(*table) - online:
            raise usage(
                f"{where} names CPUs {cpulist.render(missing)}, which are not online.",
                f"This machine has CPUs {cpulist.render(online)}.",
            )
    return machine.build(found, cpulist.parse(allowed) & online or online, table)


def divide_grant(allowed: frozenset[int], env: Mapping[str, str], ranks: int) -> list[Share]:
    """Each rank's part of the CPUs that SLURM granted, near its GPUs among those `env` names."""
    names = (driver.current().inherited(env)[1] or "").split(",")
    if ranks > 1 and not len(names) % ranks:
        with suppress(BrokenDriverError):
            found = read_hardware(True)
            known = {name: gpu for gpu in found.gpus for name in (str(gpu.index), gpu.uuid)}
            if all(name in known for name in names):
                granted = found._replace(
                    gpus=tuple(known[name]._replace(small=False) for name in names), hidden=()
                )
                return shares.by_rank(machine.build(granted, allowed).shares, ranks)
    return list(shares.split(machine.build(read_hardware(False), allowed).cores, ranks))
