"""`tpython status`."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from topology import cpulist, driver, sysfs
from tpython.base import store, text, units
from tpython.base.errors import TpythonError
from tpython.cli import common
from tpython.config import settings
from tpython.config.flags import switch
from tpython.gpus import admission, idleness
from tpython.gpus.claims import Claim
from tpython.gpus.idleness import Tenant
from tpython.gpus.machine import allowed_cpus, load_machine
from tpython.gpus.reserve import GpuReserver, Overview
from tpython.gpus.usage import GpuUsage, Holder, describe, user_name

if TYPE_CHECKING:
    from rich.console import RenderableType

FLAGS = common.table_of(
    common.JSON, common.HOSTS, switch("watch", "update every second, until Ctrl-C")
)


def run(words: list[str]) -> int:
    options = common.only_flags("status", words, FLAGS)
    if "host" in options:
        from tpython.cli import lab

        return lab.status(options)
    print_json = (lambda: common.print_json(**look().as_json())) if options.get("json") else None
    return present(print_json, lambda: _screen(look()), int(options.get("watch", 0)))


def present(
    print_json: Callable[[], None] | None, screen: Callable[[], RenderableType], watch: int
) -> int:
    """Print the JSON or else the screen: once, or again every `watch` seconds."""
    while print_json:
        print_json()
        if not watch:
            return 0
        print(end="", flush=True)
        time.sleep(watch)
    shown = screen()  # Other servers are asked before the slow imports.
    from tpython.cli import tables

    console = tables.console()
    if not watch:
        console.print(shown)
        return 0
    from rich.live import Live

    with Live(console=console, auto_refresh=False) as live:
        while True:
            live.update(shown, refresh=True) if console.is_terminal else console.print(shown)
            time.sleep(watch)
            shown = screen()


class Status(NamedTuple):
    gpus: list[store.Json]
    waiting: list[store.Json]
    cores: list[str]  # Each GPU's, in short.

    def as_json(self) -> store.Json:
        return {"gpus": self.gpus, "waiting": self.waiting}


def look() -> Status:
    chosen = settings.load(os.getcwd()).settings
    machine = load_machine(chosen, allowed_cpus())
    overview = GpuReserver(machine.gpus).look(chosen)
    waiters = admission.in_turn(overview.waiters)
    kept = admission.keep_for(waiters, overview.views)
    loads = [None if gpu.problem else driver.current().load(gpu.index) for gpu in machine.gpus]
    tenants = idleness.tenants(overview.views, loads)
    driver.current().let_go()
    gpus = [
        {
            "index": index,
            "name": view.gpu.name,
            "vendor": view.gpu.vendor,
            "state": view.state,
            "users": [user_name(uid) for uid in view.uids],
            "memory_used_mib": view.used,
            "memory_total_mib": view.gpu.memory_mib,
            "load": loads[index],
            "cpus": cpulist.render(sysfs.cpus_of(machine.shares[index])),
            "kept_for": user_name(kept[index].uid) if index in kept else None,
            "notes": _notes(view, overview, tenants[index]),
            "processes": [tenant._asdict() for tenant in tenants[index]],
        }
        for index, view in enumerate(overview.views)
    ]
    waiting = [
        {
            "user": user_name(w.uid),
            "job": w.job,
            "name": w.name,
            "ngpus": w.count,
            "since": w.since,
            "reason": w.reason,
        }
        for w in waiters
    ]
    return Status(gpus, waiting, list(map(_in_short, machine.shares)))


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


def _screen(status: Status) -> RenderableType:
    from rich.console import Group

    from tpython.cli import tables

    if not status.gpus:
        return tables.plain("This machine has no GPU; jobs run on the CPU.")
    models: dict[str, list[int]] = {}
    for gpu in status.gpus:
        models.setdefault(gpu["name"], []).append(gpu["index"])
    title = "; ".join(f"{text.name_gpus(gpus)}: {name}" for name, gpus in models.items())
    return Group(tables.plain(title, "dim"), *tables_of({"": status}))


def tables_of(hosts: Mapping[str, Status]) -> list[RenderableType]:
    """One table of the GPUs, and one of those who wait. This machine alone has the name ""."""
    from tpython.cli import tables
    from tpython.cli.tables import Column

    named = any(hosts)
    gpus, waiting = [], []
    for host, status in hosts.items():
        for gpu, cores in zip(status.gpus, status.cores, strict=True):
            used, total, load = gpu["memory_used_mib"], gpu["memory_total_mib"], gpu["load"]
            kept = f"kept for {gpu['kept_for']}" if gpu["kept_for"] else ""
            cells = (
                tables.State(gpu["state"]),
                f"{used / 1024:.1f}/{total / 1024:.0f}G" if used is not None and total else "?",
                "?" if load is None else f"{load}%",
                gpu["name"] if named else cores,
                "\n".join(gpu["notes"]) or kept,
            )
            gpus.append((*[host] * named, gpu["index"], *cells))
        for w in status.waiting:
            cells = (
                w["user"],
                f"{w['job']} {w['name']}",
                w["ngpus"],
                _ago(w["since"]),
                w["reason"],
            )
            waiting.append((*[host] * named, *cells))
    of_gpus = (
        *[Column("HOST")] * named,
        Column("GPU", right=True),
        Column("STATE"),
        Column("MEMORY", right=True),
        Column("LOAD", right=True),
        Column("MODEL" if named else "CORES", spare=1),
        Column("USED BY", least=40, wraps=True),
    )
    of_waiting = (
        *[Column("HOST")] * named,
        Column("WAITING"),
        Column("JOB", least=14),
        Column("GPUS", right=True),
        Column("FOR", right=True),
        Column("WHY", least=30, wraps=True),
    )
    parts: list[RenderableType] = [tables.table(of_gpus, gpus)]
    return [*parts, "", tables.table(of_waiting, waiting)] if waiting else parts
