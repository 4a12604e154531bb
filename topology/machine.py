"""Put sysfs, the driver and the tables together into the map from GPUs to cores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from topology import driver, shares, sysfs
from topology.protocol import Gpu
from topology.shares import Share
from topology.sysfs import Core


class Hardware(NamedTuple):
    """The online cores, the GPUs, and each GPU's NUMA node where it is known."""

    cores: tuple[Core, ...]
    gpus: tuple[Gpu, ...]
    homes: tuple[int | None, ...]
    quota: int | None = None  # How many CPUs a container may keep busy.


class Machine(NamedTuple):
    """The hardware as one caller may use it: `cores` are the allowed ones."""

    hardware: Hardware
    cores: tuple[Core, ...]
    shares: tuple[Share, ...]
    source: str

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return self.hardware.gpus

    @property
    def crowded(self) -> bool:
        """Whether GPUs have to share cores."""
        return len(self.cores) < len(self.gpus) and self.source == "computed"


def read_hardware(root: str, cores: tuple[Core, ...], gpus: tuple[Gpu, ...]) -> Hardware:
    addresses = [gpu.pci for gpu in gpus]
    if not all(addresses):
        # A lost GPU no longer tells NVML where it is, but it must keep its share.
        listed = sysfs.nvidia_addresses(root)
        if len(listed) == len(gpus):
            unclaimed = iter(address for address in listed if address not in addresses)
            addresses = [address or next(unclaimed, "") for address in addresses]
    homes = (_home(root, cores, gpu, pci) for gpu, pci in zip(gpus, addresses, strict=True))
    return Hardware(cores, gpus, tuple(homes), sysfs.read_quota(root))


def _home(root: str, cores: tuple[Core, ...], gpu: Gpu, address: str) -> int | None:
    node = sysfs.pci_node(root, address) if address else None
    if any(core.node == node for core in cores):
        return node
    near = driver.current().near_cpus(gpu.index, max(sysfs.cpus_of(cores)))
    nodes = {core.node for core in cores if not near.isdisjoint(core.cpus)}
    return nodes.pop() if len(nodes) == 1 else None


def build(
    hardware: Hardware, allowed: frozenset[int], table: Sequence[frozenset[int]] | None = None
) -> Machine:
    """A site's `table` wins, then the built-in one; otherwise the shares are computed."""
    cores = sysfs.within(hardware.cores, allowed)
    if table is not None:
        listed = tuple(sysfs.within(cores, cpus) for cpus in table)
        # Inside a cpuset that misses a GPU's cores altogether, the table cannot be followed.
        if all(listed):
            return Machine(hardware, cores, listed, "config")
    if built_in := shares.built_in(cores, hardware.homes):
        return Machine(hardware, cores, built_in, "static")
    computed = shares.divide(hardware.cores, allowed, hardware.homes)
    return Machine(hardware, cores, computed, "computed")
