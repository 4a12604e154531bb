"""Measure what the calling process's descendants use of their GPUs."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Iterable, Sequence

from topology import driver
from topology.protocol import Gpu
from tpython.process import tree

_SMALLEST_JOB = 256  # MiB. Starting CUDA alone takes more.


class Meter:
    """`peak` and `load` are those of the job's busiest GPU."""

    def __init__(self, gpus: Sequence[int], alone: bool) -> None:
        self.gpus, self.alone = gpus, alone
        self.peak = 0
        self.first_seen = 0.0
        self.had_company = False
        self.blind = False  # Whether memory is in use that may be the job's, and cannot be told.
        self.load_sum = self.samples = 0
        self.sampled_at = time.time()
        # Of the busiest GPU, whoever causes it: the latest, and the sum over time.
        self.whole_load: int | None = None
        self.load_seconds = self.seconds = 0.0

    @property
    def mean_whole_load(self) -> int | None:
        return round(self.load_seconds / self.seconds) if self.seconds else None

    @property
    def load(self) -> int:
        return round(self.load_sum / self.samples) if self.samples else 0

    def sample(self, *, with_load: bool) -> None:
        loads, self.blind = [], False
        for gpu in self.gpus:
            everyone = driver.current().processes(gpu) or ()
            own = [process for process in everyone if os.getpid() in tree.ancestors(process.pid)]
            memory = sum(process.memory_mib or 0 for process in own)
            strangers = (process for process in everyone if process not in own)
            if not memory and not any(tree.birth(p.pid) for p in strangers):
                # In a container the driver's pids are the host's, or missing. WSL gives no sizes.
                activity = driver.current().activity(gpu)
                unowned = max(0, (activity.used_mib or 0) - activity.drivers_mib)
                if self.alone:
                    memory = unowned
                else:
                    self.blind |= bool(everyone) or unowned > _SMALLEST_JOB
            self.had_company |= len(own) < len(everyone)
            self.peak = max(self.peak, memory)
            if memory and with_load:
                loads.append(self._load(gpu, [process.pid for process in own], len(everyone)))
        whole = [load for gpu in self.gpus if (load := driver.current().load(gpu)) is not None]
        self.whole_load = max(whole) if len(whole) == len(self.gpus) else None
        before, self.sampled_at = self.sampled_at, time.time()
        if self.whole_load is not None:
            self.seconds += self.sampled_at - before
            self.load_seconds += self.whole_load * (self.sampled_at - before)
        if loads:
            self.first_seen = self.first_seen or time.monotonic()
            self.load_sum, self.samples = self.load_sum + max(loads), self.samples + 1

    def _load(self, gpu: int, own: list[int], everyone: int) -> int:
        """The part of the GPU's load that is due to the pids `own`, among `everyone` there."""
        if len(own) < everyone:
            each = driver.current().process_loads(gpu, self.sampled_at - 1)
            if each is not None:
                return min(100, sum(each.get(pid, 0) for pid in own))
        whole = driver.current().load(gpu) or 0
        return whole * len(own) // everyone if own else whole


def used_by(gpus: Iterable[Gpu], pids: Collection[int]) -> dict[int, int]:
    """Those of `pids` that the driver lists on one of these GPUs, each with that GPU."""
    usable = (gpu.index for gpu in gpus if not gpu.problem)
    return {p.pid: i for i in usable for p in driver.current().processes(i) or () if p.pid in pids}


def holders(gpus: Sequence[Gpu], pids: Iterable[int]) -> set[int]:
    """Those of `pids` that hold a GPU."""
    listed = used_by(gpus, pids := set(pids))
    return {pid for pid in pids if pid in listed or driver.has_gpu_open(pid)}
