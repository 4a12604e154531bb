"""Choose this machine's GPU driver, and tell the signs that any vendor's GPUs leave."""

import os
from contextlib import suppress
from functools import cache

from topology import nvml, sysfs
from topology.protocol import Driver, DriverError, Gpu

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
    b"RESOURCE_EXHAUSTED",
)


@cache
def current() -> Driver:
    """NVIDIA's, unless the machine has AMD GPUs and no NVIDIA one."""
    if os.path.isdir(f"{sysfs.root()}/class/kfd"):
        from topology.amd import AmdDriver

        if (amd := AmdDriver(sysfs.root())).nodes:
            with suppress(DriverError):
                return nvml if nvml.gpus() else amd
            if not sysfs.nvidia_addresses(sysfs.root()):  # Only a driver is left behind.
                return amd
    return nvml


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
