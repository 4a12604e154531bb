"""The NVIDIA Driver, and the only caller of NVML."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import combinations
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from topology.protocol import HIDDEN_PID, Activity, DriverError, Gpu, GpuProcess, Links

_MIB = 1 << 20
_PCIE_LEVELS = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}
_PATIENCE = 4  # Seconds for the calls about one GPU.
_PATIENCE_AT_START = 60  # Without persistence mode, starting wakes every GPU.
_HEALTH_LASTS = 2  # Seconds.
_SUPERCHIPS = ("GH200", "GB200", "GB300")  # Older drivers do not name their memory's NUMA node.
_SILENT = "does not answer"
_T = TypeVar("_T")
last_seen: list[Gpu] = []
_health: dict[int, tuple[float, str]] = {}  # When each GPU was last asked, and its sickness.


class _Worker(threading.Thread):
    """Makes the calls, since one about a broken GPU may never return. None ends it."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.orders: SimpleQueue[tuple[Callable[[], Any], SimpleQueue[Any]] | None] = SimpleQueue()
        # It inherits this mask, and so never takes a signal that the main thread is holding back.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, range(1, 32))
        try:
            self.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def run(self) -> None:
        for work, answer in iter(self.orders.get, None):
            try:
                answer.put(work())
            except Exception as error:
                answer.put(error)


class _Session:
    """This process's use of NVML. Opening it is slow, so it stays open until it is closed."""

    def __init__(self) -> None:
        self.forget()
        os.register_at_fork(after_in_child=self.forget)

    def forget(self) -> None:
        self.turn, self.is_open = threading.RLock(), False
        self.worker: _Worker | None = None
        self.stuck: dict[Hashable, _Worker] = {}
        self.handles: dict[int, Any] = {}

    def open(self) -> bool:
        """False on a machine without the library. Raises DriverError."""
        nvml = bindings()
        with self.turn:
            try:
                if not self.is_open:
                    self.call("start", _PATIENCE_AT_START, nvml.nvmlInit)
                    self.is_open = True
            except TimeoutError:
                raise _broken(f"it {_SILENT}") from None
            except nvml.NVMLError as error:
                if error.value != nvml.NVML_ERROR_LIBRARY_NOT_FOUND:
                    raise _broken(error) from None
            return self.is_open

    def call(self, subject: Hashable, seconds: float, work: Callable[[], _T]) -> _T:
        """Raises TimeoutError, at once if an earlier call about `subject` is still stuck."""
        with self.turn:
            if subject in self.stuck and self.stuck[subject].is_alive():
                raise TimeoutError
            answer: SimpleQueue[_T | Exception] = SimpleQueue()
            worker = self.worker = self.worker or _Worker()
            worker.orders.put((work, answer))
            try:
                result = answer.get(timeout=seconds)
            except Empty:
                worker.orders.put(None)
                self.stuck[subject], self.worker = worker, None
                raise TimeoutError from None
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        with self.turn:
            if self.is_open:
                with suppress(bindings().NVMLError, TimeoutError):
                    self.call("stop", _PATIENCE, bindings().nvmlShutdown)
            if self.worker:  # The caller may be about to fork.
                self.worker.orders.put(None)
                self.worker.join(_PATIENCE)
            self.is_open, self.worker, self.handles = False, None, {}


_session = _Session()


def _broken(why: object) -> DriverError:
    return DriverError(
        f"the NVIDIA driver does not work (NVML: {why}).\n"
        "Check it with nvidia-smi; after a driver upgrade, reboot."
    )


def bindings() -> Any:
    """pynvml, which is slow to import."""
    import pynvml

    return pynvml


def _in_time(subject: Any, otherwise: _T, question: Callable[..., _T], *args: object) -> _T:
    """`question(subject, *args)`, or `otherwise` if the GPU or the driver does not answer."""
    with _session.turn, suppress(TimeoutError, DriverError):
        if _session.open():
            return _session.call(subject, _PATIENCE, lambda: question(subject, *args))
    return otherwise


def _handle(index: int) -> Any:
    if index not in _session.handles:
        _session.handles[index] = bindings().nvmlDeviceGetHandleByIndex(index)
    return _session.handles[index]


def _ask(index: int, question: Callable[..., Any], *args: object) -> Any:
    try:
        return question(_handle(index), *args)
    except (bindings().NVMLError, UnicodeDecodeError):
        return None


def let_go() -> None:
    _session.close()


def pause() -> None:
    def is_sick(gpu: Gpu) -> bool:
        asked_at, sickness = _health.get(gpu.index, (0, ""))
        # Each question to a silent GPU leaves one more thread stuck in the kernel.
        if gpu.problem != _SILENT and time.monotonic() - asked_at > _HEALTH_LASTS:
            sickness = _in_time(gpu.index, _SILENT, _sickness)
        return bool(sickness) or gpu.problem == _SILENT

    if _session.is_open and any(map(is_sick, last_seen)):
        _session.close()


def environment(gpus: Sequence[int], env: Mapping[str, str]) -> dict[str, str]:
    """Integers, which every program can read, unless a sick GPU may shift CUDA's numbers."""
    names = list(map(str, gpus))
    if any(gpu.sick and gpu.index < max(gpus, default=0) for gpu in last_seen):
        names = [last_seen[index].uuid or str(index) for index in gpus]
    # CUDA's own order is fastest first.
    return {"CUDA_VISIBLE_DEVICES": ",".join(names), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def inherited(env: Mapping[str, str]) -> tuple[str, str | None]:
    return "CUDA_VISIBLE_DEVICES", env.get("CUDA_VISIBLE_DEVICES")


def driver_version() -> str | None:
    if not _session.open():
        return None
    try:
        return str(bindings().nvmlSystemGetDriverVersion())
    except bindings().NVMLError:
        return "unknown"


def gpus() -> tuple[Gpu, ...]:
    """Every GPU, by nvidia-smi's index. Raises DriverError."""
    try:
        count = bindings().nvmlDeviceGetCount() if _session.open() else 0
    except bindings().NVMLError as error:
        _session.close()
        raise _broken(error) from None
    silent = (Gpu(index, problem=_SILENT, sick=True) for index in range(count))
    last_seen[:] = [_in_time(gpu.index, gpu, _describe) for gpu in silent]
    return tuple(last_seen)


def _describe(index: int) -> Gpu:
    nvml = bindings()
    problem = sickness = _sickness(index)
    pci, memory = _ask(index, nvml.nvmlDeviceGetPciInfo), _memory(index)
    mig, mode = _ask(index, nvml.nvmlDeviceGetMigMode), _ask(index, nvml.nvmlDeviceGetComputeMode)
    if mig and mig[0] == nvml.NVML_DEVICE_MIG_ENABLE:
        problem = problem or "is in MIG mode, and tpython does not hand out MIG slices"
    if mode == nvml.NVML_COMPUTEMODE_PROHIBITED:
        problem = problem or "is in the compute mode 'prohibited'"
    return Gpu(
        index,
        name=_ask(index, nvml.nvmlDeviceGetName) or "unknown",
        uuid=_ask(index, nvml.nvmlDeviceGetUUID) or "",
        pci=_address(pci) if pci else "",
        memory_mib=memory and memory.total // _MIB,
        exclusive=bool(mode),
        problem=problem,
        sick=bool(sickness),
        reserved_mib=getattr(memory, "reserved", 0) // _MIB,
    )


def _sickness(index: int) -> str:
    """What is wrong with the GPU, if anything. The answer is noted for `pause`."""
    sickness, _health[index] = "", (time.monotonic(), _SILENT)
    if error := _health_error(index):
        reset = error.value == bindings().NVML_ERROR_RESET_REQUIRED
        sickness = "requires a reset" if reset else f"is lost or not accessible (NVML: {error})"
    _health[index] = (time.monotonic(), sickness)
    return sickness


def _health_error(index: int) -> Any:
    """A sick GPU may still give its address, its memory and its processes, but never its load.

    Nor do some healthy ones give that, so a second question tells them apart.
    """
    nvml = bindings()
    certain = (nvml.NVML_ERROR_RESET_REQUIRED, nvml.NVML_ERROR_GPU_IS_LOST)
    harmless = (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    for question in (nvml.nvmlDeviceGetUtilizationRates, nvml.nvmlDeviceGetPerformanceState):
        try:
            question(_handle(index))
            return None
        except nvml.NVMLError as error:
            if (last := error).value in certain:
                break
    return None if last.value in harmless else last


def _address(pci: Any) -> str:
    """NVML's bus id as sysfs spells it."""
    bus_id = pci.busId if isinstance(pci.busId, str) else pci.busId.decode()
    domain, _, rest = bus_id.lower().partition(":")
    return f"{int(domain or '0', 16):04x}:{rest}"


def _memory(index: int) -> Any:
    # Version 1 counts the driver's own reserve as used, so an idle GPU would look busy.
    nvml = bindings()
    question = nvml.nvmlDeviceGetMemoryInfo
    return _ask(index, question, nvml.nvmlMemory_v2) or _ask(index, question)


def near_cpus(index: int, highest_cpu: int) -> frozenset[int]:
    """The CPUs that NVML calls local. It cuts them to the caller's cpuset, perhaps to nothing."""
    question = bindings().nvmlDeviceGetCpuAffinity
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
        question = getattr(bindings(), f"nvmlDeviceGet{kind}RunningProcesses_{form}", None)
        if question and (found := _ask(index, question)) is not None:
            return tuple(map(_process, found))
    return None


def _process(listed: Any) -> GpuProcess:
    pid = HIDDEN_PID if listed.pid == 1 else listed.pid  # gVisor lists every process as pid 1.
    return GpuProcess(pid, listed.usedGpuMemory and listed.usedGpuMemory // _MIB)


def activity(index: int) -> Activity:
    return _in_time(index, Activity(), _activity)


def _activity(index: int) -> Activity:
    if _sickness(index):
        return Activity()
    memory, computing = _memory(index), _running(index, "Compute")
    if not (used := memory and memory.used // _MIB):
        return Activity(used, computing)
    graphics = _running(index, "Graphics") or ()
    unowned = used - sum(p.memory_mib or 0 for p in {*(computing or ()), *graphics})
    systems = unowned if unowned > 0 and _shares_its_memory(index) else 0
    return Activity(used, computing, graphics, systems)


@cache
def _shares_its_memory(index: int) -> bool:
    """Whether its memory is a NUMA node, which the system fills with its file cache."""
    if any(chip in gpu.name for gpu in last_seen[index : index + 1] for chip in _SUPERCHIPS):
        return True
    question = getattr(bindings(), "nvmlDeviceGetNumaNodeId", None)
    return question is not None and _ask(index, question) is not None


def load(index: int) -> int | None:
    """The whole GPU's utilisation, in percent."""
    rates = _in_time(index, None, _ask, bindings().nvmlDeviceGetUtilizationRates)
    return None if rates is None else int(rates.gpu)


def process_loads(index: int, since: float) -> dict[int, int] | None:
    """Each process's utilisation since a Unix time, or None where the driver cannot tell."""
    return _in_time(index, None, _process_loads, since)


def _process_loads(index: int, since: float) -> dict[int, int] | None:
    nvml = bindings()
    try:
        samples = nvml.nvmlDeviceGetProcessUtilization(_handle(index), int(since * 1e6))
    except nvml.NVMLError as error:
        return {} if error.value == nvml.NVML_ERROR_NOT_FOUND else None
    # The driver pads its answer with empty samples, and may report values above 100.
    newest_last = sorted(samples, key=lambda sample: sample.timeStamp)
    return {sample.pid: min(sample.smUtil, 100) for sample in newest_last if sample.pid}


def links(among: tuple[Gpu, ...]) -> Links:
    return _in_time(among, {}, _links)


@cache
def _links(among: tuple[Gpu, ...]) -> Links:
    usable = [gpu for gpu in among if not gpu.problem]
    addresses, pairs = {gpu.pci for gpu in among}, list(combinations(usable, 2))
    if not pairs:
        return {}
    first = _nvlink_ends(usable[0].index)
    # Behind NVSwitches every GPU is wired as the first is, which saves hundreds of calls.
    if first and addresses.isdisjoint(first) and all(_are_peers(usable[0], b) for b in usable[1:]):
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
    level = _ask(a.index, bindings().nvmlDeviceGetTopologyCommonAncestor, _handle(b.index))
    return _PCIE_LEVELS.get(level, "")


def _nvlink_status(a: Gpu, b: Gpu) -> Any:
    """0 if they can talk over NVLink, a reason's number if not, and None if it is not known."""
    over_nvlink = 2  # NVML_P2P_CAPS_INDEX_NVLINK
    return _ask(a.index, bindings().nvmlDeviceGetP2PStatus, _handle(b.index), over_nvlink)


def _are_peers(a: Gpu, b: Gpu) -> bool:
    return bool(_nvlink_status(a, b) == 0)


def _nvlink_ends(index: int) -> list[str]:
    nvml, ends = bindings(), []
    for link in range(nvml.NVML_NVLINK_MAX_LINKS):
        if _ask(index, nvml.nvmlDeviceGetNvLinkState, link):
            remote = _ask(index, nvml.nvmlDeviceGetNvLinkRemotePciInfo, link)
            ends.append(_address(remote) if remote else "switch")
    return ends
