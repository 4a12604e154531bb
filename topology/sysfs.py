"""Cores, NUMA nodes and PCI locality, as sysfs gives them."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import NamedTuple

from topology import cpulist


class Core(NamedTuple):
    """One physical core. Cores sort by socket, node, L3 cache and number."""

    socket: int
    node: int
    l3: int
    cpus: tuple[int, ...]
    efficiency: bool = False


def cpus_of(cores: Iterable[Core]) -> frozenset[int]:
    return frozenset(cpu for core in cores for cpu in core.cpus)


def within(cores: Iterable[Core], cpus: frozenset[int]) -> tuple[Core, ...]:
    """The cores that `cpus` touches, each cut down to those CPUs."""
    return tuple(
        core if cpus.issuperset(core.cpus) else core._replace(cpus=kept)
        for core in cores
        if (kept := tuple(cpu for cpu in core.cpus if cpu in cpus))
    )


def read_cores(root: str) -> tuple[Core, ...]:
    """Every online core. What sysfs leaves out is taken to be one socket, node and cache."""
    system = f"{root}/devices/system"
    online = _list(f"{system}/cpu/online")
    node_of = {
        cpu: node
        for node in _list(f"{system}/node/online")
        for cpu in _list(f"{system}/node/node{node}/cpulist")
    }
    cores: list[Core] = []
    l3_of: dict[int, int] = {}
    seen: set[int] = set()
    for cpu in sorted(online):
        if cpu in seen:
            continue
        folder = f"{system}/cpu/cpu{cpu}"
        threads = (_list(f"{folder}/topology/thread_siblings_list") & online) - seen | {cpu}
        seen |= threads
        if cpu not in l3_of:
            l3_of.update(dict.fromkeys(_list(f"{folder}/cache/index3/shared_cpu_list"), cpu))
        socket = _number(f"{folder}/topology/physical_package_id") or 0
        cores.append(Core(socket, node_of.get(cpu, 0), l3_of.get(cpu, 0), tuple(sorted(threads))))
    slow = _efficiency_cpus(root, cores)
    return tuple(sorted(c._replace(efficiency=True) if c.cpus[0] in slow else c for c in cores))


def _efficiency_cpus(root: str, cores: list[Core]) -> frozenset[int]:
    """Intel names them, Arm rates each core, and on older kernels they lack a second thread."""
    if named := _list(f"{root}/devices/cpu_atom/cpus"):
        return named
    if len({core.node for core in cores}) != 1:
        return frozenset()
    strength = {
        core.cpus[0]: len(core.cpus)
        * (_number(f"{root}/devices/system/cpu/cpu{core.cpus[0]}/cpu_capacity") or 1)
        for core in cores
    }
    best = max(strength.values())
    return frozenset(cpu for cpu, value in strength.items() if value < 0.85 * best)


def pci_node(root: str, address: str) -> int | None:
    """A device's NUMA node. The kernel's -1 means unknown."""
    return _number(f"{root}/bus/pci/devices/{address}/numa_node")


def nvidia_addresses(root: str) -> list[str]:
    """The PCI addresses of NVIDIA's GPUs, in the order in which NVML numbers them."""
    folder = f"{root}/bus/pci/devices"
    return [
        address
        for address in sorted(os.listdir(folder) if os.path.isdir(folder) else ())
        if _text(f"{folder}/{address}/vendor") == "0x10de"
        and _text(f"{folder}/{address}/class").startswith("0x03")
    ]


def _text(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(65536).decode("ascii", "replace").strip()
    except OSError:
        return ""


def _list(path: str) -> frozenset[int]:
    try:
        return cpulist.parse(_text(path))
    except ValueError:
        return frozenset()


def _number(path: str) -> int | None:
    text = _text(path)
    return int(text) if text.isdigit() else None
