"""Put sysfs, the driver and the tables together into the map from GPUs to cores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from topology import driver, shares, sysfs
from topology.protocol import Gpu
from topology.shares import Share
from topology.sysfs import Core


class Hardware(NamedTuple):
    """The online cores and the GPUs."""

    cores: tuple[Core, ...]
    gpus: tuple[Gpu, ...]
    quota: int | None = None  # How many CPUs a container may keep busy.
    isolated: frozenset[int] = frozenset()  # CPUs to which the kernel moves no work by itself.
    hidden: tuple[Gpu, ...] = ()  # The host's GPUs that this container is not shown.

    @property
    def homes(self) -> tuple[int | None, ...]:
        return tuple(gpu.node for gpu in self.gpus)


class Machine(NamedTuple):
    """The hardware as one caller may use it. `cores` are those `allowed`, less isolated ones."""

    hardware: Hardware
    allowed: frozenset[int]
    cores: tuple[Core, ...]
    shares: tuple[Share, ...]
    source: str

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return self.hardware.gpus

    @property
    def crowded(self) -> bool:
        """Whether GPUs have to share cores."""
        large = sum(not gpu.small for gpu in self.gpus)
        return len(self.cores) < large and self.source == "computed"

    def nearest_first(self, index: int) -> Share:
        gpu, share = self.gpus[index], self.shares[index]
        return tuple(sorted(share, key=lambda c: (c.node != gpu.node, c.socket != gpu.socket)))


def read_hardware(root: str, cores: tuple[Core, ...], gpus: tuple[Gpu, ...]) -> Hardware:
    addresses, hidden = [gpu.pci for gpu in gpus], []
    if not all(addresses):
        # A lost GPU no longer tells NVML where it is, but it must keep its share.
        listed = sysfs.nvidia_addresses(root)
        if len(listed) == len(gpus):
            unclaimed = iter(address for address in listed if address not in addresses)
            addresses = [address or next(unclaimed, "") for address in addresses]
    elif cards := {f"{address[:-1]}0" for address in addresses}:
        for address in set(sysfs.cards_like(root, min(cards))) - cards:
            unseen = Gpu(-1, pci=address, node=sysfs.pci_node(root, address))
            hidden += [unseen] * (len(gpus) // len(cards))  # An AMD card may be several GPUs.
    socket_of = {core.node: core.socket for core in cores}
    largest, placed = max((gpu.memory_mib or 0 for gpu in gpus), default=0), []
    for gpu, address in zip(gpus, addresses, strict=True):
        node, small = _home(root, cores, gpu, address), 0 < 4 * (gpu.memory_mib or 0) < largest
        socket = None if node is None else socket_of[node]
        placed.append(gpu._replace(small=small, socket=socket, node=node))
    isolated = sysfs.read_list(f"{root}/devices/system/cpu/isolated")
    return Hardware(cores, tuple(placed), sysfs.read_quota(root), isolated, tuple(hidden))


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
    cores = sysfs.within(hardware.cores, allowed - hardware.isolated or allowed)
    if table is not None:
        listed = tuple(sysfs.within(hardware.cores, cpus & allowed) for cpus in table)
        # Inside a cpuset that misses a GPU's cores altogether, the table cannot be followed.
        if all(listed):
            return Machine(hardware, allowed, cores, listed, "config")
    takers = [gpu for gpu in hardware.gpus if not gpu.small]
    # A container with a narrow mask has been given those CPUs for its own GPUs.
    has_most = len(allowed | hardware.isolated) > 0.75 * len(sysfs.cpus_of(hardware.cores))
    if hardware.hidden and has_most:
        takers = sorted([*takers, *hardware.hidden], key=lambda gpu: gpu.pci)
    homes = [gpu.node for gpu in takers]
    built_in = shares.built_in(cores, homes)
    dealt = built_in or shares.divide(hardware.cores, sysfs.cpus_of(cores), homes)
    own = {gpu: share for gpu, share in zip(takers, dealt, strict=True) if gpu in hardware.gpus}
    # A small card borrows the share of the nearest large one.
    each = (own.get(gpu) or own[max(own, key=gpu.closeness)] for gpu in hardware.gpus)
    return Machine(hardware, allowed, cores, tuple(each), "static" if built_in else "computed")
