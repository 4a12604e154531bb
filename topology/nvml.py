"""The NVIDIA Driver, and the only caller of NVML."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import combinations
from typing import Any

from topology.driver import DriverError, Gpu, GpuProcess, Links, Usage

_MIB = 1 << 20
_PCIE_LEVELS = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}


@cache
def _session(pid: int) -> Any:
    """pynvml, initialised for this process, or None on a machine without the driver."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            return None
        raise DriverError(str(error)) from None
    return pynvml


def _nvml() -> Any:
    return _session(os.getpid())


def _handle(index: int) -> Any:
    return _handle_in(os.getpid(), index)


@cache
def _handle_in(pid: int, index: int) -> Any:
    """Like the session, a handle does not survive a fork."""
    return _session(pid).nvmlDeviceGetHandleByIndex(index)


def _ask(index: int, question: Callable[..., Any], *args: object) -> Any:
    try:
        return question(_handle(index), *args)
    except (_nvml().NVMLError, UnicodeDecodeError):
        return None


def let_go() -> None:
    if _session.cache_info().currsize and (nvml := _nvml()):
        with suppress(nvml.NVMLError):
            nvml.nvmlShutdown()
    for remembered in (_session, _handle_in, _links):
        remembered.cache_clear()


def environment(gpus: Sequence[int]) -> dict[str, str]:
    # CUDA's own order is fastest first.
    return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, gpus)), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def inherited(env: Mapping[str, str]) -> tuple[str, str | None]:
    return "CUDA_VISIBLE_DEVICES", env.get("CUDA_VISIBLE_DEVICES")


def driver_version() -> str | None:
    if not (nvml := _nvml()):
        return None
    try:
        return str(nvml.nvmlSystemGetDriverVersion())
    except nvml.NVMLError:
        return "unknown"


def gpus() -> tuple[Gpu, ...]:
    """Every GPU, by nvidia-smi's index. Raises DriverError."""
    if not (nvml := _nvml()):
        return ()
    try:
        count = nvml.nvmlDeviceGetCount()
    except nvml.NVMLError as error:
        raise DriverError(str(error)) from None
    return tuple(_describe(index) for index in range(count))


def _describe(index: int) -> Gpu:
    nvml = _nvml()
    try:
        pci = _address(nvml.nvmlDeviceGetPciInfo(_handle(index)))
    except nvml.NVMLError as error:
        if error.value != nvml.NVML_ERROR_NOT_SUPPORTED:
            return Gpu(index, problem=f"is lost or not accessible (NVML: {error})")
        pci = ""
    memory, mig = _memory(index), _ask(index, nvml.nvmlDeviceGetMigMode)
    mode = _ask(index, nvml.nvmlDeviceGetComputeMode)
    problem = ""
    if mig and mig[0] == nvml.NVML_DEVICE_MIG_ENABLE:
        problem = "is in MIG mode, and tpython does not hand out MIG slices"
    elif mode == nvml.NVML_COMPUTEMODE_PROHIBITED:
        problem = "is in the compute mode 'prohibited'"
    return Gpu(
        index,
        name=_ask(index, nvml.nvmlDeviceGetName) or "unknown",
        uuid=_ask(index, nvml.nvmlDeviceGetUUID) or "",
        pci=pci,
        memory_mib=memory and memory.total // _MIB,
        exclusive=bool(mode),
        problem=problem,
    )


def _address(pci: Any) -> str:
    """NVML's bus id as sysfs spells it."""
    bus_id = pci.busId if isinstance(pci.busId, str) else pci.busId.decode()
    domain, _, rest = bus_id.lower().partition(":")
    return f"{int(domain or '0', 16):04x}:{rest}"


def _memory(index: int) -> Any:
    # Version 1 counts the driver's own reserve as used, so an idle GPU would look busy.
    nvml = _nvml()
    question = nvml.nvmlDeviceGetMemoryInfo
    return _ask(index, question, nvml.nvmlMemory_v2) or _ask(index, question)


def near_cpus(index: int, highest_cpu: int) -> frozenset[int]:
    """The CPUs that NVML calls local. It cuts them to the caller's cpuset, perhaps to nothing."""
    words = _ask(index, _nvml().nvmlDeviceGetCpuAffinity, highest_cpu // 64 + 1) or ()
    return frozenset(
        64 * at + bit for at, word in enumerate(words) for bit in range(64) if word >> bit & 1
    )


def processes(index: int) -> tuple[GpuProcess, ...] | None:
    """The compute processes. A display server is not one."""
    found = _running(index, "Compute")
    return None if found is None else tuple(found)


def _running(index: int, kind: str) -> list[GpuProcess] | None:
    # Both forms have the same fields. Drivers before 510 lack the third, and the first builds of
    # 535 answer it in a longer structure, which reads as garbage.
    for form in ("v2", "v3"):
        question = getattr(_nvml(), f"nvmlDeviceGet{kind}RunningProcesses_{form}", None)
        if question and (found := _ask(index, question)) is not None:
            return [GpuProcess(p.pid, p.usedGpuMemory and p.usedGpuMemory // _MIB) for p in found]
    return None


def usage(index: int) -> Usage:
    memory = _memory(index)
    used = memory and memory.used // _MIB
    graphics = (_running(index, "Graphics") if used else None) or ()
    return Usage(used, sum(process.memory_mib or 0 for process in graphics), processes(index))


def load(index: int) -> int | None:
    """The whole GPU's utilisation, in percent."""
    rates = _ask(index, _nvml().nvmlDeviceGetUtilizationRates)
    return None if rates is None else int(rates.gpu)


def process_loads(index: int, since: float) -> dict[int, int] | None:
    """Each process's utilisation since a Unix time, or None where the driver cannot tell."""
    nvml = _nvml()
    try:
        samples = nvml.nvmlDeviceGetProcessUtilization(_handle(index), int(since * 1e6))
    except nvml.NVMLError as error:
        return {} if error.value == nvml.NVML_ERROR_NOT_FOUND else None
    # The driver pads its answer with empty samples, and may report values above 100.
    newest_last = sorted(samples, key=lambda sample: sample.timeStamp)
    return {sample.pid: min(sample.smUtil, 100) for sample in newest_last if sample.pid}


def links(among: tuple[Gpu, ...]) -> Links:
    return _links(among)


@cache
def _links(among: tuple[Gpu, ...]) -> Links:
    nvml = _nvml()
    usable = [gpu for gpu in among if not gpu.problem]
    far_ends = {gpu.index: _nvlink_ends(gpu.index) for gpu in usable}
    addresses = {gpu.pci for gpu in among}
    found: Links = {}
    for a, b in combinations(usable, 2):
        label = None
        width = far_ends[a.index].count(b.pci)
        # A link that ends at no GPU may end at a switch, but also at a CPU or a hidden GPU.
        switched = min(sum(end not in addresses for end in far_ends[g.index]) for g in (a, b))
        if not width and switched:
            peer, nvlink = _handle(b.index), 2  # NVML_P2P_CAPS_INDEX_NVLINK
            if _ask(a.index, nvml.nvmlDeviceGetP2PStatus, peer, nvlink) == 0:
                width = switched
        if width:
            label = f"NV{width}"
        else:
            level = _ask(a.index, nvml.nvmlDeviceGetTopologyCommonAncestor, _handle(b.index))
            label = _PCIE_LEVELS.get(level)
        if label:
            found[a.index, b.index] = found[b.index, a.index] = label
    return found


def _nvlink_ends(index: int) -> list[str]:
    nvml, ends = _nvml(), []
    for link in range(nvml.NVML_NVLINK_MAX_LINKS):
        if _ask(index, nvml.nvmlDeviceGetNvLinkState, link):
            remote = _ask(index, nvml.nvmlDeviceGetNvLinkRemotePciInfo, link)
            ends.append(_address(remote) if remote else "switch")
    return ends
