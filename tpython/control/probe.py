"""`doctor --probe`: run a tiny job on each free GPU, and check what it really gets."""

from __future__ import annotations

import json
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from topology import cpulist, driver
from topology.protocol import Gpu
from tpython.base.errors import TpythonError
from tpython.control import actions, submit
from tpython.jobs import records
from tpython.jobs.records import Job
from tpython.launch import resolve
from tpython.model import Request
from tpython.workspace import library

_LIMIT = 180  # A cold import of torch from a network disk can take minutes.
# For any Python from 3.8. It reports, and then keeps its memory until its folder is removed.
_PROGRAM = """
import json, os, sys, time
seen = {"pid": os.getpid(), "python": sys.version.split()[0]}
try:
    import torch
    seen.update(torch=torch.__version__, built=bool(torch.version.cuda or torch.version.hip))
    seen["count"] = torch.cuda.device_count()
    if seen["built"]:
        kept = torch.ones(1 << 24, device="cuda")
        device = torch.cuda.get_device_properties(0)
        seen["uuid"] = str(getattr(device, "uuid", ""))
        if hasattr(device, "pci_bus_id"):
            place = (device.pci_domain_id, device.pci_bus_id, device.pci_device_id)
            seen["pci"] = "%04x:%02x:%02x" % place
except Exception as error:
    if getattr(error, "name", "") != "torch":
        seen["error"] = (type(error).__name__ + ": " + str(error)).splitlines()[0][:200]
seen["cpus"] = sorted(os.sched_getaffinity(0))
with open(sys.argv[1] + ".new", "w") as file:
    json.dump(seen, file)
os.rename(sys.argv[1] + ".new", sys.argv[1])
while os.path.exists(sys.argv[1]):
    time.sleep(0.1)
"""


class Finding(NamedTuple):
    level: Literal["ok", "note", "FAULT"]
    about: str
    words: str


def run(free: list[Gpu]) -> Iterator[Finding]:
    """With no free GPU, one job still checks the cores."""
    yield _library()
    if not free:
        yield Finding("note", "probe", "no GPU is free here, so none could be checked")
    started: list[tuple[Gpu | None, Job, str]] = []
    with tempfile.TemporaryDirectory(prefix="tpython-probe-") as folder:
        try:
            for gpu in free or [None]:  # type: ignore[list-item]
                report = f"{folder}/{len(started)}"
                try:
                    started.append((gpu, _start(gpu, report), report))
                except TpythonError as error:
                    yield Finding("note", _about(gpu), f"not checked: {error.cause}")
            give_up = time.monotonic() + _LIMIT
            for tried, job, report in started:
                yield from _judge(tried, job, _wait_for(job, report, give_up))
                if os.path.exists(report):
                    os.unlink(report)
                    actions.wait([job.id])
        finally:
            actions.kill([job.id for _, job, _ in started], 0)


def _library() -> Finding:
    python = shutil.which("python") or shutil.which("python3") or ""
    try:
        library.loads(python, os.environ, needed=True)
    except TpythonError as error:
        return Finding("FAULT", "probe", f"{error.cause} {error.fix}")
    return Finding("ok", "probe", "the library for frozen code and the GPU fence loads")


def _about(gpu: Gpu | None) -> str:
    return f"probe GPU {gpu.index}" if gpu else "probe"


def _start(gpu: Gpu | None, report: str) -> Job:
    """An ordinary launch, with none of the defaults in the settings but the Python's."""
    kept = ("ngpus", "strip_gpus", "conda_env", "shell", "allow_on_slurm")
    typed = {name: value for name, value in Request._field_defaults.items() if name not in kept}
    typed |= {"kind": "script", "target": f"{report}.py", "args": (report,), "name": "probe"}
    typed |= {"gpus": (str(gpu.index) if gpu else "none",), "new_dir": False, "quiet": True}
    with open(typed["target"], "w") as file:
        file.write(_PROGRAM)
    receipt = submit.submit([submit.spec_of(*resolve.resolve(typed))])
    assert receipt.detach
    try:
        return receipt.detach()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _wait_for(job: Job, report: str, give_up: float) -> dict[str, Any]:
    while not os.path.exists(report):
        if not records.is_active(job) or time.monotonic() > give_up:
            return {}
        time.sleep(0.05)
    with open(report) as file:
        return dict(json.load(file))


def _judge(gpu: Gpu | None, job: Job, seen: dict[str, Any]) -> Iterator[Finding]:
    about = _about(gpu)
    if not seen:
        yield Finding("FAULT", about, f"the job gave no report; see `tpython logs {job.id}`")
        return
    meant, got = records.read(job.id).cpus, cpulist.render(seen["cpus"])
    python = f"Python {seen['python']}" + (f", torch {seen['torch']}" if "torch" in seen else "")
    if got == meant:
        yield Finding("ok", about, f"runs on CPUs {got}, as meant ({python})")
    else:
        yield Finding("FAULT", about, f"runs on CPUs {got}, but {meant} were meant ({python})")
    if not gpu:
        return
    if "error" in seen:
        yield Finding("FAULT", about, f"torch cannot use it: {seen['error']}")
    elif not seen.get("built"):
        lack = "this torch is built for the CPU" if "torch" in seen else "this Python has no torch"
        yield Finding("note", about, f"{lack}, so the device and its use could not be checked")
    else:
        yield _identity(gpu, seen)
        yield _accounting(gpu, seen["pid"])


def _identity(gpu: Gpu, seen: dict[str, Any]) -> Finding:
    about = _about(gpu)
    if seen["count"] != 1:
        return Finding("FAULT", about, f"the job sees {seen['count']} devices instead of one")
    if uuid := driver.uuid_from_torch(gpu, seen["uuid"]):
        got, meant = uuid, gpu.uuid
    elif "pci" in seen:
        got, meant = seen["pci"], gpu.pci[:-2]
    else:
        return Finding("note", about, "this torch does not name its device, so that is unchecked")
    if got != meant:
        return Finding("FAULT", about, f"the job got the device {got}, but {meant} was meant")
    return Finding("ok", about, f"gets the {gpu.name} that was meant ({got})")


def _accounting(gpu: Gpu, pid: int) -> Finding:
    activity, about = driver.current().activity(gpu.index), _about(gpu)
    if any(process.pid == pid for process in activity.processes or ()):
        return Finding("ok", about, "the driver lists the job there")
    if activity.processes or (activity.used_mib or 0) - activity.drivers_mib >= 64:
        words = "the driver shows its memory but not its pid, as it does in a container"
        return Finding("note", about, words)
    return Finding("FAULT", about, "the driver does not show the job there")
