"""Simulate a multi-GPU server for programs that read NVML and sysfs.

A test job can `import simgpu` and call `simgpu.claim(mib)` instead of using CUDA.

The state is one-line text files, which may be edited while clients run. A missing
file makes its query answer "not supported". DIR/sys mirrors /sys.

    DIR/{count,driver,cuda}
    DIR/error, DIR/gpu/N/error      an NVML error code to return (absent: healthy)
    DIR/gpu/N/procs/PID             "MIB UTIL KIND START": Compute, Graphics or Both; START as
                                    in /proc/PID/stat
    DIR/gpu/N/{hang,reset}          if there, its calls block; it requires a reset
    DIR/gpu/N/fallen                if there, it gives only its address and its process lists
    DIR/one_pid                     if there, every process is listed as pid 1, as under gVisor
    DIR/gpu/N/stray_mib             memory in use by no process
    DIR/{calls,delay_us}            if there, a log of all calls, as PID:NAME; how long each takes
    DIR/device                      open while a client has the driver initialised
    DIR/gpu/N/ancestors             NVML topology level towards each GPU
    DIR/gpu/N/nvlinks               the GPU at the far end of each link (-1: a switch)
    DIR/gpu/N/...                   see write_gpus()
"""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import subprocess
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

Json = dict[str, Any]

SOURCE = Path(__file__).resolve()
ERRORS = {"none": 0, "not-supported": 3, "lost": 15}
LEVELS = {"X": 0, "PIX": 10, "PXB": 20, "PHB": 30, "NODE": 40, "SYS": 50, "SOC": 50}
MAX_NVLINKS = 18
NVSWITCH = -1


class SimError(RuntimeError):
    """A request that the simulated machine cannot satisfy."""


class OutOfMemoryError(SimError):
    """A claim was larger than the GPU's free memory."""


def parse_list(text: str | None) -> set[int]:
    """'0-2,8' -> {0, 1, 2, 8}"""
    ranges = (part.split("-") for part in (text or "").split(",") if part)
    return {n for ends in ranges for n in range(int(ends[0]), int(ends[-1]) + 1)}


def format_list(numbers: set[int]) -> str:
    """{0, 1, 2, 8} -> '0-2,8'"""
    starts = sorted(n for n in numbers if n - 1 not in numbers)
    ends = sorted(n for n in numbers if n + 1 not in numbers)
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))


def write(folder: Path, files: Mapping[str, object]) -> None:
    """Write each value that is not None, atomically: clients may be reading."""
    for name, value in files.items():
        if value is None:
            continue
        if isinstance(value, set):
            value = format_list(value)
        elif isinstance(value, list):
            value = " ".join(map(str, value))
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        draft.write_text(f"{value}\n")
        draft.replace(path)


def widen(cpus: set[int], groups: Iterable[str]) -> set[int]:
    """Every CPU in the groups that `cpus` touches."""
    return {cpu for group in map(parse_list, groups) if group & cpus for cpu in group}


def numa_nodes(machine: Json) -> dict[int, set[int]]:
    return dict(sorted((int(n), parse_list(node["cpus"])) for n, node in machine["numa"].items()))


def write_cpus(machine: Json, system: Path) -> None:
    cpus, nodes = machine["cpus"], numa_nodes(machine)
    online, cores = parse_list(cpus["online"]), [parse_list(core) for core in cpus["cores"]]
    write(system, {"cpu/online": online, "node/online": set(nodes) or None})
    for package_id, package in enumerate(map(parse_list, cpus["packages"])):
        for core_id, core in enumerate(core & online for core in cores if core & package):
            l3 = widen(core, cpus.get("l3") or [])
            files = {
                "topology/thread_siblings_list": core,
                "topology/core_cpus_list": core,
                "topology/physical_package_id": package_id,
                "topology/core_id": core_id,
                "cache/index3/level": 3 if l3 else None,
                "cache/index3/shared_cpu_list": l3 or None,
            }
            for cpu in core:
                write(system / f"cpu/cpu{cpu}", files)
    for n, members in nodes.items():
        socket = widen(members, cpus["packages"])
        distance = [10 if m == n else 12 if nodes[m] & socket else 32 for m in nodes]
        write(system / f"node/node{n}", {"cpulist": members, "distance": distance})


def ancestor(label: str, a: Json, b: Json) -> int:
    """An NVLink label hides the PCIe path, so that case is guessed from locality."""
    near = all(a.get(key) == b.get(key) for key in ("numa", "cpu_affinity"))
    return LEVELS.get(label, LEVELS["X" if a is b else "NODE" if near else "SYS"])


def nvlinks(row: list[str]) -> list[int]:
    """More links than a GPU has means that they are shared through a switch."""
    widths = {peer: int(label[2:]) for peer, label in enumerate(row) if label.startswith("NV")}
    if sum(widths.values()) > MAX_NVLINKS:
        return [NVSWITCH] * max(widths.values())
    return [peer for peer, width in widths.items() for _ in range(width)]


def write_gpus(machine: Json, root: Path) -> None:
    gpus, nodes = sorted(machine["gpus"], key=lambda gpu: gpu["index"]), numa_nodes(machine)
    write(root, {"count": len(gpus), "driver": "550.54.15", "cuda": 12040, "device": ""})
    for index, gpu in enumerate(gpus):
        domain, slot = (gpu.get("pci") or f"0:{0x10 + index:02x}:00.0").lower().split(":", 1)
        pci = f"{int(domain, 16):04x}:{slot}"
        cpus, node = parse_list(gpu.get("cpu_affinity")), gpu.get("numa")
        socket = widen(cpus, machine["cpus"]["packages"])
        row = machine["links"][index] if machine.get("links") else [""] * len(gpus)
        state = {
            "name": gpu["name"],
            "uuid": f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, machine['name'] + pci)}",
            "pci": pci,
            "minor": gpu.get("minor", index),
            "memory_mib": gpu["memory_mib"] or None,
            "reserved_mib": gpu["memory_mib"] // 128,
            "cpus": cpus or None,
            "socket_cpus": socket or None,
            "nodes": None if node is None else {node},
            "socket_nodes": {n for n in nodes if nodes[n] & socket} or None,
            # The node of the GPU's own memory (Grace Hopper), not the nearest CPUs' node.
            "numa_id": gpu.get("gpu_numa"),
            "ancestors": [
                ancestor(label, gpu, other) for label, other in zip(row, gpus, strict=True)
            ],
            "nvlinks": nvlinks(row),
            "mig_mode": 0,
            "compute_mode": 0,
            "persistence_mode": 1,
            "temperature": 35,
            "power_mw": 60_000,
            "power_limit_mw": 300_000,
        }
        sysfs = {
            "numa_node": -1 if node is None else node,
            "local_cpulist": cpus or nodes.get(node) or machine["cpus"]["online"],
            "vendor": "0x10de",
            "class": "0x030200",
        }
        write(root / f"gpu/{index}", state)
        write(root / f"sys/bus/pci/devices/{pci}", sysfs)


def compile_driver(library: Path, release: int = 550) -> Path:
    """Releases 470 and 535 differ in how they list processes."""
    flags = ["-shared", "-fPIC", "-finstrument-functions", "-Wl,-Bsymbolic", f"-DDRIVER={release}"]
    subprocess.run(["cc", *flags, "-o", library, SOURCE.with_name("nvml.c")], check=True)
    return library


def up(machine: Json, root: Path, driver: Path) -> dict[str, str]:
    """Create (or reset) a machine in `root`; return the variables that select it."""
    root = root.resolve()
    lib, marker = root / "lib", root / "machine.json"
    if root.exists() and any(root.iterdir()) and not (marker.exists() and lib.is_dir()):
        raise SimError(f"{root} is not empty and was not made by simgpu")
    for stale in ("gpu", "sys"):
        shutil.rmtree(root / stale, ignore_errors=True)
    (root / "error").unlink(missing_ok=True)
    lib.mkdir(parents=True, exist_ok=True)
    marker.write_text(json.dumps(machine))
    write_cpus(machine, root / "sys/devices/system")
    write_gpus(machine, root)
    shutil.copy(SOURCE, lib / "simgpu.py")
    if not (lib / "libnvidia-ml.so.1").exists():
        shutil.copy(driver, lib / "libnvidia-ml.so.1")
    env = {"SIMGPU_DIR": str(root)}
    for name in ("LD_LIBRARY_PATH", "PYTHONPATH"):
        env[name] = os.pathsep.join(filter(None, [str(lib), os.environ.get(name)]))
    return env


def find_gpu(gpu: int | str) -> Path:
    """The state folder of a GPU given by index, UUID or unique UUID prefix."""
    if "SIMGPU_DIR" not in os.environ:
        raise SimError("SIMGPU_DIR is not set; run `simgpu up` first")
    name = str(gpu).strip()
    matches = [
        folder
        for folder in Path(os.environ["SIMGPU_DIR"]).glob("gpu/*")
        if folder.name == name
        or (name.startswith("GPU-") and (folder / "uuid").read_text().startswith(name))
    ]
    if len(matches) != 1:
        raise SimError(f"no such GPU: {name!r}")
    return matches[0]


def visible_gpu(ordinal: int = 0) -> str:
    """The GPU that CUDA would call cuda:<ordinal> in this process."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return str(ordinal)
    names = visible.split(",") if visible else []
    if not 0 <= ordinal < len(names):
        raise SimError(f"CUDA error: invalid device ordinal {ordinal}")
    return names[ordinal]


def start_time(pid: str) -> str | None:
    """When a process started, in clock ticks; None once it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if fields[0] == "Z" else fields[19]


def claim(mib: int, util: int = 0, gpu: int | str | None = None, kind: str = "C") -> int:
    """Set this process's use of a GPU (default: the first visible); return its index.

    The claim replaces any earlier one on that GPU and lasts until the process ends.
    """
    if mib < 0 or not 0 <= util <= 100:
        raise SimError("memory must not be negative, and utilization must be 0-100")
    folder, pid = find_gpu(visible_gpu() if gpu is None else gpu), str(os.getpid())
    error = folder / "error"
    if error.exists() and int(error.read_text()) == ERRORS["lost"]:
        raise SimError(f"CUDA error: GPU {folder.name} is lost")
    with (folder / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        free = int((folder / "memory_mib").read_text()) - int((folder / "reserved_mib").read_text())
        for other in folder.glob("procs/[0-9]*"):
            held, _, _, started = other.read_text().split()
            if start_time(other.name) != started:
                other.unlink()
            elif other.name != pid:
                free -= int(held)
        if mib > free:
            raise OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {mib} MiB. "
                f"GPU {folder.name} has {free} MiB free."
            )
        write(folder, {f"procs/{pid}": [mib, util, kind, start_time(pid)]})
    return int(folder.name)
