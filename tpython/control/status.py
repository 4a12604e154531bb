"""Look at this machine's GPUs: who holds each, who waits, and why."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from topology import cpulist, driver, sysfs
from tpython.base import text, units
from tpython.base.errors import TpythonError
from tpython.base.typed_json import UnixTime
from tpython.config import settings
from tpython.gpus import admission, idleness
from tpython.gpus.claiming import GpuReserver, Overview
from tpython.gpus.claims import Claim
from tpython.gpus.idleness import Tenant
from tpython.gpus.machine import allowed_cpus, load_machine
from tpython.gpus.usage import GpuUsage, Holder, describe, user_name


class JobOnGpu(NamedTuple):
    user: str
    job: int
    name: str
    preemptible: bool
    until: UnixTime | None


class GpuStatus(NamedTuple):
    index: int  # type: ignore[assignment]  # Hides tuple.index.
    name: str
    vendor: str
    state: str
    users: list[str]
    memory_used_mib: int | None
    memory_total_mib: int | None
    load: int | None
    cpus: str
    kept_for: str | None
    notes: list[str]
    processes: list[Tenant]
    jobs: list[JobOnGpu]


class WaitingJob(NamedTuple):
    user: str
    job: int
    name: str
    ngpus: int
    since: UnixTime
    reason: str


class MachineStatus(NamedTuple):
    gpus: list[GpuStatus]
    waiting: list[WaitingJob]
    cores: list[str]  # Each GPU's, in short.


def look() -> MachineStatus:
    chosen = settings.load(os.getcwd()).settings
    machine = load_machine(chosen, allowed_cpus())
    overview = GpuReserver(machine.gpus).look(chosen)
    waiters = admission.in_turn(overview.waiters)
    kept = admission.keep_for(waiters, overview.views)
    loads = [None if gpu.problem else driver.current().load(gpu.index) for gpu in machine.gpus]
    tenants = idleness.tenants(overview.views, loads)
    driver.current().pause()
    gpus = [
        GpuStatus(
            index=index,
            name=view.gpu.name,
            vendor=view.gpu.vendor,
            state=view.state,
            users=[user_name(uid) for uid in view.uids],
            memory_used_mib=view.used,
            memory_total_mib=view.gpu.memory_mib,
            load=loads[index],
            cpus=cpulist.render(sysfs.cpus_of(machine.shares[index])),
            kept_for=user_name(kept[index].uid) if index in kept else None,
            notes=_notes(view, overview, tenants[index]),
            processes=tenants[index],
            jobs=[
                JobOnGpu(user_name(c.uid), c.job, c.name, c.preemptible, c.until or None)
                for c in view.claims
            ],
        )
        for index, view in enumerate(overview.views)
    ]
    waiting = [
        WaitingJob(user_name(w.uid), w.job, w.name, w.count, w.since, w.reason) for w in waiters
    ]
    return MachineStatus(gpus, waiting, list(map(_in_short, machine.shares)))


def _in_short(share: Sequence[sysfs.Core]) -> str:
    cpus = cpulist.render(core.cpus[0] for core in share)
    return cpus if len(cpus) <= 12 else text.count(len(share), "core")


def _strayed_from(process: Holder, overview: Overview) -> Claim | None:
    """The claim of an outsider's own job, which was given other GPUs."""
    claims = (claim for view in overview.views for claim in view.claims)
    return next((c for c in claims if c.tag == process.tag and c.uid == process.uid), None)


def _ago(moment: float) -> str:
    return units.show_time(time.time() - moment)


def _of_claim(claim: Claim) -> str:
    parts = [f"{user_name(claim.uid)}: job {claim.job} {claim.name}", _ago(claim.since)]
    if claim.preemptible:
        parts.append("preemptible")
    if claim.until:
        end = time.localtime(claim.until)
        is_today = end[:3] == time.localtime()[:3]
        parts.append(time.strftime("until %H:%M" if is_today else "until %b %d %H:%M", end))
    if claim.idle_since:
        parts.append(f"idle {_ago(claim.idle_since)}")
    if claim.uid == os.getuid():
        from tpython.jobs import records, usage

        with suppress(OSError, TpythonError):
            if (job := records.read(claim.job)).tag == claim.tag:
                parts += [f.kind for f in usage.read(job)[1] if f.kind != "gpu_idle"]
    return ", ".join(parts)


def _notes(view: GpuUsage, overview: Overview, tenants: Sequence[Tenant]) -> list[str]:
    notes = list(map(_of_claim, sorted(view.claims, key=lambda claim: claim.since)))
    for process in view.outsiders:
        if claim := _strayed_from(process, overview):
            notes.append(
                f"{user_name(claim.uid)}: job {claim.job} strayed here from "
                f"{text.name_gpus(claim.gpus)}"
            )
            continue
        tenant = tenants[view.holders.index(process)]
        parts = [
            f"{user_name(process.uid)}: pid {process.pid} {tenant.program or ''}".rstrip(),
            process.memory and units.show_size(process.memory),
            tenant.started and _ago(tenant.started),
            tenant.idle_seconds and f"idle {units.show_time(tenant.idle_seconds)}",
        ]
        notes.append(", ".join(str(part) for part in parts if part))
    return notes or ([] if view.state == "free" else [describe(view)])
