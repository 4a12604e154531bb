"""What tpython asks of a GPU driver, whichever vendor's it is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

DRIVER_LIBRARIES = ("pynvml",)  # The modules from outside that the drivers import.


class DriverError(Exception):
    """A GPU driver does not work, or cannot do what is asked. A second line may give the fix."""


class Gpu(NamedTuple):
    """What stays the same about a GPU. `problem` says why it cannot be used, if it cannot.

    A `sick` one may be left out when the vendor's runtime numbers the GPUs. A `small` one, such as
    a display card, is used only when it is named. `socket` and `node` say where it sits, if known.
    """

    index: int  # type: ignore[assignment]  # Hides tuple.index.
    name: str = "unknown"
    uuid: str = ""
    pci: str = ""
    memory_mib: int | None = None
    exclusive: bool = False
    problem: str = ""
    sick: bool = False
    reserved_mib: int = 0  # The part of the memory that the driver keeps for itself.
    vendor: str = "nvidia"
    small: bool = False
    socket: int | None = None
    node: int | None = None

    def closeness(self, other: Gpu) -> int:
        """2 on one NUMA node, 1 on one socket, and otherwise 0."""
        return (self.socket == other.socket) + (self.node == other.node)


HIDDEN_PID = 0  # For a process whose pid the driver does not give. No process has it.


class GpuProcess(NamedTuple):
    pid: int
    memory_mib: int | None


class Activity(NamedTuple):
    """What a GPU is doing now. `processes` is None when the driver would not say."""

    used_mib: int | None = None
    processes: tuple[GpuProcess, ...] | None = None
    graphics: tuple[GpuProcess, ...] = ()
    drivers_mib: int = 0  # How much of `used_mib` may be the driver's or the system's own.


# For each ordered pair of GPUs that has one, XGMI or a label of `nvidia-smi topo -m` (NV12, SYS).
Links = dict[tuple[int, int], str]
_PCIE = ("SYS", "NODE", "PHB", "PXB", "PIX")


def link_strength(label: str | None) -> int:
    """The faster the link, the higher the number. An unknown link has 0."""
    if label == "XGMI":
        return len(_PCIE) + 1
    if label and label.startswith("NV"):
        return len(_PCIE) + int(label[2:])
    return _PCIE.index(label) + 1 if label in _PCIE else 0


class Driver(Protocol):
    """Each GPU and each question may fail alone. The answer is then None, or empty."""

    def gpus(self) -> tuple[Gpu, ...]:
        """Every GPU, in the order of the vendor's own tool. Raises DriverError."""

    def activity(self, index: int) -> Activity: ...

    def processes(self, index: int) -> tuple[GpuProcess, ...] | None: ...

    def load(self, index: int) -> int | None:
        """The whole GPU's utilisation, in percent."""

    def process_loads(self, index: int, since: float) -> dict[int, int] | None:
        """Each process's utilisation since a Unix time."""

    def links(self, among: tuple[Gpu, ...]) -> Links: ...

    def near_cpus(self, index: int, highest_cpu: int) -> frozenset[int]: ...

    def driver_version(self) -> str | None: ...

    def environment(self, gpus: Sequence[int], env: Mapping[str, str]) -> dict[str, str]:
        """The variables that show a job with `env` only these GPUs. Raises DriverError."""

    def inherited(self, env: Mapping[str, str]) -> tuple[str, str | None]:
        """The variable through which `env` chooses GPUs, and its choice in our numbers, if set."""

    def let_go(self) -> None:
        """Close the driver, as is needed before a fork. The next question opens it again."""

    def pause(self) -> None:
        """End a round of questions. Lets go while a GPU is sick, so that it can be reset."""
