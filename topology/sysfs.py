"""Cores, NUMA nodes, CPU quotas and PCI locality, as sysfs gives them."""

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


def root() -> str:
    return os.environ.get("TPYTHON_SYSFS") or "/sys"


def read_cores(root: str, mask: frozenset[int] = frozenset()) -> tuple[Core, ...]:
    """Every online core. What sysfs leaves out is taken to be one socket, node and cache.

    The CPUs of `mask` count whatever sysfs says, since lxcfs renumbers its list of online ones.
    """
    system = f"{root}/devices/system"
    online = read_list(f"{system}/cpu/online") | mask
    node_of = {
        cpu: node
        for node in read_list(f"{system}/node/online")
        for cpu in read_list(f"{system}/node/node{node}/cpulist")
    }
    cores: list[Core] = []
    l3_of: dict[int, int] = {}
    seen: set[int] = set()
    for cpu in sorted(online):
        if cpu in seen:
            continue
        folder = f"{system}/cpu/cpu{cpu}"
        threads = (read_list(f"{folder}/topology/thread_siblings_list") & online) - seen | {cpu}
        seen |= threads
        if cpu not in l3_of:
            l3_of.update(dict.fromkeys(read_list(f"{folder}/cache/index3/shared_cpu_list"), cpu))
        socket = read_number(f"{folder}/topology/physical_package_id") or 0
        cores.append(Core(socket, node_of.get(cpu, 0), l3_of.get(cpu, 0), tuple(sorted(threads))))
    slow = _efficiency_cpus(root, cores)
    return tuple(sorted(c._replace(efficiency=True) if c.cpus[0] in slow else c for c in cores))


def _efficiency_cpus(root: str, cores: list[Core]) -> frozenset[int]:
    """Intel names them, Arm rates each core, and on older kernels they lack a second thread."""
    if named := read_list(f"{root}/devices/cpu_atom/cpus"):
        return named
    if len({core.node for core in cores}) != 1:
        return frozenset()
    strength = {
        core.cpus[0]: len(core.cpus)
        * (read_number(f"{root}/devices/system/cpu/cpu{core.cpus[0]}/cpu_capacity") or 1)
        for core in cores
    }
    best = max(strength.values())
    return frozenset(cpu for cpu, value in strength.items() if value < 0.85 * best)


def read_quota(root: str) -> int | None:
    """The tightest quota on this process's cgroup or one above it, in whole CPUs.

    A container's quota leaves the CPU mask and the CPU count whole.
    """
    limits = []
    for line in read_text("/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            # A container often has its own group mounted as the top, so that is always read.
            parts = group.rstrip("/").split("/")
            for depth in range(len(parts)):
                limits += _quotas(f"{root}/fs/cgroup", "/".join(parts[: depth + 1]))
    return min(limits, default=None)


def _quotas(top: str, group: str) -> list[int]:
    """Those of cgroup v2 and v1. No limit is spelled `max` or `-1`."""
    pairs = [read_text(f"{top}{group}/cpu.max").split()]
    for folder in (f"{top}/cpu{group}", f"{top}/cpu,cpuacct{group}"):
        pairs.append([read_text(f"{folder}/cpu.cfs_{name}_us") for name in ("quota", "period")])
    numbers = (map(int, pair) for pair in pairs if len(pair) == 2 and all(map(str.isdigit, pair)))
    return [max(1, quota // period) for quota, period in numbers if period]


def pci_node(root: str, address: str) -> int | None:
    """A device's NUMA node. The kernel's -1 means unknown."""
    return read_number(f"{root}/bus/pci/devices/{address}/numa_node")


def nvidia_addresses(root: str) -> list[str]:
    """The PCI addresses of NVIDIA's GPUs, in the order in which NVML numbers them."""
    return _cards(f"{root}/bus/pci/devices", "0x10de")


def cards_like(root: str, address: str) -> list[str]:
    """Every GPU that the same driver serves. A container's sysfs lists all of its host's."""
    devices = f"{root}/bus/pci/devices"
    served = f"{devices}/{address}/driver"
    vendor = read_text(f"{devices}/{address}/vendor")
    return _cards(served if os.path.isdir(served) else devices, vendor)


def _cards(folder: str, vendor: str) -> list[str]:
    return [
        address
        for address in sorted(os.listdir(folder) if os.path.isdir(folder) else ())
        if read_text(f"{folder}/{address}/vendor") == vendor
        and read_text(f"{folder}/{address}/class").startswith(("0x03", "0x12"))
    ]


def read_text(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(65536).decode("ascii", "replace").strip()
    except OSError:
        return ""


def read_list(path: str) -> frozenset[int]:
    try:
        return cpulist.parse(read_text(path))
    except ValueError:
        return frozenset()


def read_number(path: str) -> int | None:
    text = read_text(path)
    return int(text) if text.isdigit() else None
