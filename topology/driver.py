"""What tpython asks of a GPU driver, whichever vendor's it is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol


class DriverError(Exception):
    """A GPU driver is installed but does not work."""


class Gpu(NamedTuple):
    """What stays the same about a GPU. `problem` says why it cannot be used, if it cannot."""

    index: int  # type: ignore[assignment]  # Hides tuple.index.
    name: str = "unknown"
    uuid: str = ""
    pci: str = ""
    memory_mib: int | None = None
    exclusive: bool = False
    problem: str = ""


class GpuProcess(NamedTuple):
    pid: int
    memory_mib: int | None


class Usage(NamedTuple):
    """What a GPU is doing now. `processes` is None when the driver would not say."""

    used_mib: int | None = None
    graphics_mib: int = 0
    processes: tuple[GpuProcess, ...] | None = None


# `nvidia-smi topo -m` labels (NV12, PIX, SYS...) for each ordered pair of GPUs that has one.
Links = dict[tuple[int, int], str]


# The variables through which any vendor's GPUs are chosen.
DEVICE_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "ZE_AFFINITY_MASK",
)


class Driver(Protocol):
    """Each GPU and each question may fail alone. The answer is then None, or empty."""

    def gpus(self) -> tuple[Gpu, ...]:
        """Every GPU, in the order of the vendor's own tool. Raises DriverError."""

    def usage(self, index: int) -> Usage: ...

    def processes(self, index: int) -> tuple[GpuProcess, ...] | None: ...

    def load(self, index: int) -> int | None:
        """The whole GPU's utilisation, in percent."""

    def process_loads(self, index: int, since: float) -> dict[int, int] | None:
        """Each process's utilisation since a Unix time."""

    def links(self, among: tuple[Gpu, ...]) -> Links: ...

    def near_cpus(self, index: int, highest_cpu: int) -> frozenset[int]: ...

    def driver_version(self) -> str | None: ...

    def environment(self, gpus: Sequence[int]) -> dict[str, str]:
        """The variables that show a job only these GPUs."""

    def inherited(self, env: Mapping[str, str]) -> tuple[str, str | None]:
        """The variable through which `env` chooses GPUs, and its value if it is set."""

    def let_go(self) -> None:
        """Close the driver and forget its answers. The next question opens it again."""


def current() -> Driver:
    from topology import nvml

    return nvml
