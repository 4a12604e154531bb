"""The NVIDIA Driver, and the only caller of NVML."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import combinations
from typing import Any, TypeVar

from topology.protocol import Activity, DriverError, Gpu, GpuProcess, Links

_MIB = 1 << 20
_PCIE_LEVELS = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}
_PATIENCE = 4  # Seconds for the calls about one GPU.
_PATIENCE_AT_START = 60  # Without persistence mode, starting wakes every GPU.
_T = TypeVar("_T")
_last_seen: list[Gpu] = []
_stuck: dict[Hashable, threading.Thread] = {}


def _call(subject: Hashable, seconds: float, work: Callable[[], _T]) -> _T:
    """Run `work` in a thread, since a call about a broken GPU may never return.

    Raises TimeoutError, at once if an earlier call about `subject` is still stuck.
    """
    if subject in _stuck and _stuck[subject].is_alive():
        raise TimeoutError
    results: list[_T] = []
    errors: list[Exception] = []

    def run() -> None:
        try:
            results.append(work())
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run, daemon=True)
    # It inherits this mask, and so never takes a signal that the main thread is holding back.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, range(1, 32))
    try:
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    thread.join(seconds)
    if errors:
        raise errors[0]
    if not results:
        _stuck[subject] = thread
        raise TimeoutError
    return results[0]


def _broken(why: object) -> DriverError:
    return DriverError(
        f"the NVIDIA driver does not work (NVML: {why}).\n"
        "Check it with nvidia-smi; after a driver upgrade, reboot."
    )


@cache
def _session(pid: int) -> Any:
    """pynvml, initialised for this process, or None on a machine without the driver."""
    import pynvml

    try:
        _call("start", _PATIENCE_AT_START, pynvml.nvmlInit)
    except TimeoutError:
        raise _broken("it does not answer") from None
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            return None
        raise _broken(error) from None
    return pynvml


def _nvml() -> Any:
    return _session(os.getpid())


def _in_time(index: int, otherwise: _T, question: Callable[..., _T], *args: object) -> _T:
    """`question(index, *args)`, or `otherwise` if the GPU does not answer."""
    _nvml()
    try:
        return _call(index, _PATIENCE, lambda: question(index, *args))
    except TimeoutError:
        return otherwise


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
        with suppress(nvml.NVMLError, TimeoutError):
            _call("stop", _PATIENCE, nvml.nvmlShutdown)
    _session.cache_clear()
    _handle_in.cache_clear()


def environment(gpus: Sequence[int], env: Mapping[str, str]) -> dict[str, str]:
    """Integers, which every program can read, unless a sick GPU may shift CUDA's numbers."""
    names = list(map(str, gpus))
    if any(gpu.sick and gpu.index < max(gpus, default=0) for gpu in _last_seen):
        names = [_last_seen[index].uuid or str(index) for index in gpus]
    # CUDA's own order is fastest first.
    return {"CUDA_VISIBLE_DEVICES": ",".join(names), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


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
        raise _broken(error) from None
    silent = (Gpu(index, problem="does not answer", sick=True) for index in range(count))
    _last_seen[:] = [_in_time(gpu.index, gpu, _describe) for gpu in silent]
    return tuple(_last_seen)


def _describe(index: int) -> Gpu:
    nvml = _nvml()
    try:
        pci = _address(nvml.nvmlDeviceGetPciInfo(_handle(index)))
    except nvml.NVMLError as error:
        if error.value != nvml.NVML_ERROR_NOT_SUPPORTED:
            return Gpu(index, problem=f"is lost or not accessible (NVML: {error})", sick=True)
        pci = ""
    memory, mig = _memory(index), _ask(index, nvml.nvmlDeviceGetMigMode)
    mode = _ask(index, nvml.nvmlDeviceGetComputeMode)
    problem, sick = "", _requires_reset(index)
    if sick:
        problem = "requires a reset"
    elif mig and mig[0] == nvml.NVML_DEVICE_MIG_ENABLE:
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
        sick=sick,
        reserved_mib=getattr(memory, "reserved", 0) // _MIB,
    )


def _requires_reset(index: int) -> bool:
    """Such a GPU still reports its memory. Which other question fails differs between drivers."""
    nvml = _nvml()
    for question in (nvml.nvmlDeviceGetUtilizationRates, nvml.nvmlDeviceGetPerformanceState):
        try:
            question(_handle(index))
        except nvml.NVMLError as error:
            if error.value == nvml.NVML_ERROR_RESET_REQUIRED:
                return True
    return False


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
    question = _nvml().nvmlDeviceGetCpuAffinity
    words = _in_time(index, None, _ask, question, highest_cpu // 64 + 1) or ()
    return frozenset(
        64 * at + bit for at, word in enumerate(words) for bit in range(64) if word >> bit & 1
    )


def processes(index: int) -> tuple[GpuProcess, ...] | None:
    """The compute processes."""
    return _in_time(index, None, _running, "Compute")


def _running(index: int, kind: str) -> tuple[GpuProcess, ...] | None:
    # Both forms have the same fields. Drivers before 510 lack the third, and the first builds of
    # 535 answer it in a longer structure, which reads as garbage.
    for form in ("v2", "v3"):
        question = getattr(_nvml(), f"nvmlDeviceGet{kind}RunningProcesses_{form}", None)
        if question and (found := _ask(index, question)) is not None:
            return tuple(
                GpuProcess(p.pid, p.usedGpuMemory and p.usedGpuMemory // _MIB) for p in found
            )
    return None


def activity(index: int) -> Activity:
    return _in_time(index, Activity(), _activity)


def _activity(index: int) -> Activity:
    if _requires_reset(index):
        return Activity()
    memory = _memory(index)
    used = memory and memory.used // _MIB
    graphics = (_running(index, "Graphics") if used else None) or ()
    return Activity(used, _running(index, "Compute"), graphics)


def load(index: int) -> int | None:
    """The whole GPU's utilisation, in percent."""
    rates = _in_time(index, None, _ask, _nvml().nvmlDeviceGetUtilizationRates)
    return None if rates is None else int(rates.gpu)


def process_loads(index: int, since: float) -> dict[int, int] | None:
    """Each process's utilisation since a Unix time, or None where the driver cannot tell."""
    return _in_time(index, None, _process_loads, since)


def _process_loads(index: int, since: float) -> dict[int, int] | None:
    nvml = _nvml()
    try:
        samples = nvml.nvmlDeviceGetProcessUtilization(_handle(index), int(since * 1e6))
    except nvml.NVMLError as error:
        return {} if error.value == nvml.NVML_ERROR_NOT_FOUND else None
    # The driver pads its answer with empty samples, and may report values above 100.
    newest_last = sorted(samples, key=lambda sample: sample.timeStamp)
    return {sample.pid: min(sample.smUtil, 100) for sample in newest_last if sample.pid}


def links(among: tuple[Gpu, ...]) -> Links:
    _nvml()
    try:
        return _call("links", 2 * _PATIENCE, lambda: _links(among))
    except TimeoutError:
        return {}


@cache
def _links(among: tuple[Gpu, ...]) -> Links:
    usable = [gpu for gpu in among if not gpu.problem]
    addresses, pairs = {gpu.pci for gpu in among}, list(combinations(usable, 2))
    if not pairs:
        return {}
    first = _nvlink_ends(usable[0].index)
    # Behind NVSwitches every GPU is wired as the first is, which saves hundreds of calls.
    if first and addresses.isdisjoint(first) and all(_are_peers(a, b) for a, b in pairs):
        labels = dict.fromkeys(pairs, f"NV{len(first)}")
    else:
        # Nor need each link be asked about where the driver says that no two GPUs have one.
        has_none = not first and all(_nvlink_status(a, b) for a, b in pairs)
        ends = {usable[0]: first}
        ends |= {gpu: [] if has_none else _nvlink_ends(gpu.index) for gpu in usable[1:]}
        labels = {(a, b): _label(a, b, ends, addresses) for a, b in pairs}
    one_way = {(a.index, b.index): label for (a, b), label in labels.items() if label}
    return one_way | {(b, a): label for (a, b), label in one_way.items()}


def _label(a: Gpu, b: Gpu, ends: Mapping[Gpu, list[str]], addresses: set[str]) -> str:
    width = ends[a].count(b.pci)
    # A link that ends at no GPU may end at a switch, but also at a CPU or a hidden GPU.
    switched = min(sum(end not in addresses for end in ends[gpu]) for gpu in (a, b))
    if width or (switched and _are_peers(a, b)):
        return f"NV{width or switched}"
    level = _ask(a.index, _nvml().nvmlDeviceGetTopologyCommonAncestor, _handle(b.index))
    return _PCIE_LEVELS.get(level, "")


def _nvlink_status(a: Gpu, b: Gpu) -> Any:
    """0 if they can talk over NVLink, a reason's number if not, and None if it is not known."""
    over_nvlink = 2  # NVML_P2P_CAPS_INDEX_NVLINK
    return _ask(a.index, _nvml().nvmlDeviceGetP2PStatus, _handle(b.index), over_nvlink)


def _are_peers(a: Gpu, b: Gpu) -> bool:
    return bool(_nvlink_status(a, b) == 0)


def _nvlink_ends(index: int) -> list[str]:
    nvml, ends = _nvml(), []
    for link in range(nvml.NVML_NVLINK_MAX_LINKS):
        if _ask(index, nvml.nvmlDeviceGetNvLinkState, link):
            remote = _ask(index, nvml.nvmlDeviceGetNvLinkRemotePciInfo, link)
            ends.append(_address(remote) if remote else "switch")
    return ends
