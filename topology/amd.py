"""The AMD Driver. It reads the kernel's kfd and PCI files, and opens no GPU."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from itertools import permutations
from typing import NamedTuple

from topology.protocol import Activity, DriverError, Gpu, GpuProcess, Links
from topology.sysfs import read_list, read_number, read_text

_MIB = 1 << 20
_PCIE, _XGMI = 2, 11
# The driver's own memory counts as used: 283 MiB of an idle MI300X's 192 GiB.
_DRIVERS_PART = 0.002
# kfd lists no graphics. On a card that can drive a screen, this many MiB may be a desktop's.
_DISPLAY_CLASS, _DESKTOP = "0x0300", 1024


class _Node(NamedTuple):
    """A GPU or a partition, as kfd describes it."""

    number: int
    address: str  # A partition's number stands in the function digit.
    gpu_id: str
    properties: dict[str, int]

    @property
    def card(self) -> str:
        return f"{self.address[:-1]}0"


def _properties(path: str) -> dict[str, int]:
    lines = map(str.split, read_text(path).splitlines())
    return {words[0]: int(words[1]) for words in lines if len(words) == 2 and words[1].isdigit()}


def _numbered(folder: str) -> list[int]:
    try:
        return sorted(int(name) for name in os.listdir(folder) if name.isdigit())
    except OSError:
        return []


class AmdDriver:
    """GPUs are numbered in PCI order, as by amd-smi. HIP counts them in kfd's order."""

    def __init__(self, root: str) -> None:
        self.root, self.kfd = root, f"{root}/class/kfd/kfd"
        found = map(self._read_node, _numbered(f"{self.kfd}/topology/nodes"))
        self.in_hip_order = [node for node in found if node]
        self.nodes = sorted(self.in_hip_order, key=lambda node: node.address)

    def _read_node(self, number: int) -> _Node | None:
        """None for a CPU, and for a GPU that this container is denied, which HIP skips too."""
        folder = f"{self.kfd}/topology/nodes/{number}"
        fields = _properties(f"{folder}/properties")
        if not fields.get("simd_count"):
            return None
        domain, at = fields.get("domain", 0), fields.get("location_id", 0)
        address = f"{domain:04x}:{at >> 8:02x}:{at >> 3 & 31:02x}.{at & 7}"
        return _Node(number, address, read_text(f"{folder}/gpu_id"), fields)

    def _card_file(self, node: _Node, name: str) -> str:
        return f"{self.root}/bus/pci/devices/{node.card}/{name}"

    def _partitions(self, node: _Node) -> list[_Node]:
        return [other for other in self.nodes if other.card == node.card]

    def _uuid(self, node: _Node) -> str:
        """As ROCm spells it. A card's partitions share it, and old cards have none."""
        serial = node.properties.get("unique_id")
        return f"GPU-{serial:016x}" if serial else f"GPU-{node.card[:-2].replace(':', '-')}"

    def gpus(self) -> tuple[Gpu, ...]:
        return tuple(self._describe(index, node) for index, node in enumerate(self.nodes))

    def _describe(self, index: int, node: _Node) -> Gpu:
        parts = len(self._partitions(node))
        name = read_text(self._card_file(node, "product_name"))
        name = name or f"AMD GPU {node.properties.get('device_id', 0):04x}"
        total = (read_number(self._card_file(node, "mem_info_vram_total")) or 0) // _MIB // parts
        return Gpu(
            index,
            name=name if parts == 1 else f"{name} (1/{parts})",
            uuid=self._uuid(node) if parts == 1 else f"{self._uuid(node)}-{node.address[-1]}",
            pci=node.address,
            memory_mib=total or None,
            vendor="amd",
        )

    def processes(self, index: int) -> tuple[GpuProcess, ...] | None:
        return self._holding(self.nodes[index])

    def _holding(self, node: _Node) -> tuple[GpuProcess, ...]:
        """Every process that has opened kfd is listed for every GPU, mostly with no memory."""
        folder = f"{self.kfd}/proc"
        sizes = ((p, read_number(f"{folder}/{p}/vram_{node.gpu_id}")) for p in _numbered(folder))
        return tuple(GpuProcess(pid, size // _MIB) for pid, size in sizes if size)

    def activity(self, index: int) -> Activity:
        """Only a whole card reports its use. What no process accounts for counts on each part."""
        node = self.nodes[index]
        used = read_number(self._card_file(node, "mem_info_vram_used"))
        if used is None:
            return Activity()
        neighbours = (other for other in self._partitions(node) if other != node)
        theirs = sum(p.memory_mib or 0 for other in neighbours for p in self._holding(other))
        total = (read_number(self._card_file(node, "mem_info_vram_total")) or 0) // _MIB
        own = max(0, used // _MIB - theirs)
        has_screen = read_text(self._card_file(node, "class")).startswith(_DISPLAY_CLASS)
        idle = _DESKTOP if has_screen else int(total * _DRIVERS_PART)
        return Activity(own, self._holding(node), drivers_mib=idle)

    def load(self, index: int) -> int | None:
        node = self.nodes[index]
        if len(self._partitions(node)) > 1 and not self._holding(node):
            return 0
        return read_number(self._card_file(node, "gpu_busy_percent"))

    def process_loads(self, index: int, since: float) -> dict[int, int] | None:
        return None

    def _linked(self, node: _Node, kind: int) -> set[int]:
        """The kfd nodes at the far end of its links of one kind."""
        folder = f"{self.kfd}/topology/nodes/{node.number}/io_links"
        links = (_properties(f"{folder}/{link}/properties") for link in _numbered(folder))
        return {link.get("node_to", -1) for link in links if link.get("type") == kind}

    def links(self, among: tuple[Gpu, ...]) -> Links:
        peers = [self._linked(node, _XGMI) for node in self.nodes]
        homes = [self._linked(node, _PCIE) for node in self.nodes]
        hives = [node.properties.get("hive_id") for node in self.nodes]

        def label(a: int, b: int) -> str:
            if self.nodes[b].number in peers[a] or (hives[a] and hives[a] == hives[b]):
                return "XGMI"
            return "NODE" if homes[a] & homes[b] else "SYS"

        return {(a, b): label(a, b) for a, b in permutations((gpu.index for gpu in among), 2)}

    def near_cpus(self, index: int, highest_cpu: int) -> frozenset[int]:
        """kfd's first nodes are the NUMA nodes."""
        folder, homes = f"{self.root}/devices/system/node", self._linked(self.nodes[index], _PCIE)
        return frozenset().union(*(read_list(f"{folder}/node{home}/cpulist") for home in homes))

    def driver_version(self) -> str | None:
        return f"amdgpu {read_text(f'{self.root}/module/amdgpu/version')}".strip()

    def _seen_by_hip(self, env: Mapping[str, str]) -> list[_Node]:
        """HIP numbers only those that an inherited ROCR_VISIBLE_DEVICES lets through."""
        chosen = env.get("ROCR_VISIBLE_DEVICES")
        return self.in_hip_order if chosen is None else self._listed(chosen, self.in_hip_order)

    def _listed(self, text: str, among: Sequence[_Node]) -> list[_Node]:
        """An entry that names no GPU ends the list, as it does for ROCm."""
        names = {self._uuid(node): node for node in reversed(among)}
        names |= {str(number): node for number, node in enumerate(among)}
        found = []
        for entry in text.replace(" ", "").split(","):
            if entry not in names:
                break
            found.append(names[entry])
        return found

    def environment(self, gpus: Sequence[int], env: Mapping[str, str]) -> dict[str, str]:
        seen = self._seen_by_hip(env)
        for index in gpus:
            if self.nodes[index] not in seen:
                raise DriverError(f"ROCR_VISIBLE_DEVICES hides GPU {index}")
        numbers = ",".join(str(seen.index(self.nodes[index])) for index in gpus)
        return {"HIP_VISIBLE_DEVICES": numbers, "CUDA_VISIBLE_DEVICES": numbers}

    def inherited(self, env: Mapping[str, str]) -> tuple[str, str | None]:
        names = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
        name = next((name for name in names if name in env), names[0])
        if env.get(name, "") in ("", "-1"):
            return name, env.get(name)
        seen = self._seen_by_hip(env)
        chosen = seen if name == names[-1] else self._listed(env[name], seen)
        return name, ",".join(str(self.nodes.index(node)) for node in chosen) or "invalid"

    def let_go(self) -> None:
        """Nothing is held open."""

    pause = let_go
