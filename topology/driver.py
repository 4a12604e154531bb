"""Choose this machine's GPU driver, and tell the signs that any vendor's GPUs leave."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, cast

from topology import nvml, sysfs
from topology.protocol import Driver, DriverError, Gpu

if TYPE_CHECKING:
    from topology.child_driver import ChildDriver

# The variables through which any vendor's GPUs are chosen.
DEVICE_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "ZE_AFFINITY_MASK",
)
# Those that scripts overwrite, and that the job's library keeps within its GPUs.
FENCED_VARIABLES = DEVICE_VARIABLES[:2]
_DEVICE_FILES = (b"/dev/nvidia-uvm", b"/dev/kfd")
_OUT_OF_MEMORY = (
    b"CUDA out of memory",
    b"CUDA error: out of memory",
    b"CUDA_ERROR_OUT_OF_MEMORY",
    b"CUBLAS_STATUS_ALLOC_FAILED",
    b"HIP out of memory",
    b"HIP error: out of memory",
    b"hipErrorOutOfMemory",
    b"HIPBLAS_STATUS_ALLOC_FAILED",
    b"RESOURCE_EXHAUSTED",
)
# JAX and TensorFlow take most of a GPU at once, unless the first variable of their group says not
# to. Whoever has set any of a group has chosen.
_GROWING = {
    (
        "XLA_PYTHON_CLIENT_PREALLOCATE",
        "XLA_PYTHON_CLIENT_MEM_FRACTION",
        "XLA_CLIENT_MEM_FRACTION",
    ): "false",
    ("TF_FORCE_GPU_ALLOW_GROWTH",): "true",
}
_in_child: dict[int, Driver] = {}  # By the pid that asks, so that a fork opens its own.


def current() -> Driver:
    """NVIDIA's, unless the machine has AMD GPUs and no NVIDIA one."""
    return _amd() or _in_child.get(os.getpid(), nvml)


@cache
def _amd() -> Driver | None:
    if os.path.isdir(f"{sysfs.root()}/class/kfd"):
        from topology.amd import AmdDriver

        if (amd := AmdDriver(sysfs.root())).nodes:
            with suppress(DriverError):
                return None if _in_child.get(os.getpid(), nvml).gpus() else amd
            if not sysfs.nvidia_addresses(sysfs.root()):  # Only a driver is left behind.
                return amd
    return None


def ask_in_child(on_start: Callable[[], None]) -> None:
    """Leave NVML to a child, which calls `on_start` first. Call it before the first question."""
    from topology.child_driver import ChildDriver

    _in_child[os.getpid()] = cast(Driver, ChildDriver(on_start))


def end_child() -> None:
    """From now on, ask in this process."""
    if child := _in_child.pop(os.getpid(), None):
        cast("ChildDriver", child).hang_up()


def allocating_as_needed(env: Mapping[str, str]) -> dict[str, str]:
    """The variables to add to `env` for a job that shares its GPU."""
    return {names[0]: value for names, value in _GROWING.items() if env.keys().isdisjoint(names)}


def why_no_gpus() -> str:
    """Why the driver lists none on a machine that seems to have some. Otherwise empty."""
    has_card = sysfs.nvidia_addresses(sysfs.root()) or os.path.exists("/dev/dxg")  # As under WSL.
    if has_card and current().driver_version() is None:
        return "NVIDIA's libnvidia-ml.so.1 is missing and tpython sees no GPU"
    return ""


def has_gpu_open(pid: int) -> bool:
    """This also works in a container, where the driver gives the host's pids."""
    with suppress(OSError), open(f"/proc/{pid}/maps", "rb") as file:
        mapped = file.read()
        return any(device in mapped for device in _DEVICE_FILES)
    return False


def names_slices(choice: str | None) -> bool:
    """Whether an inherited choice of GPUs names MIG slices, which tpython does not hand out."""
    return "MIG-" in (choice or "")


def says_out_of_memory(output: bytes) -> bool:
    return any(sign in output for sign in _OUT_OF_MEMORY)


def uuid_from_torch(gpu: Gpu, uuid: str) -> str:
    """The UUID that torch reports, spelled as in `gpu.uuid`. Empty if the two do not compare."""
    return f"GPU-{uuid.removeprefix('GPU-')}" if uuid and gpu.vendor == "nvidia" else ""
