"""`tpython status`."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING

from topology import cpulist, driver, sysfs
from topology.machine import Machine
from tpython.base import store, text, units
from tpython.cli import common
from tpython.config import settings
from tpython.config.flags import switch
from tpython.gpus import admission
from tpython.gpus.claims import Claim
from tpython.gpus.machine import allowed_cpus, load_machine
from tpython.gpus.reserve import GpuReserver, Overview
from tpython.gpus.usage import GpuUsage, Holder, describe, user_name

if TYPE_CHECKING:
    from rich.console import RenderableType

FLAGS = common.table_of(common.JSON, switch("watch", "update every second, until Ctrl-C"))


def run(words: list[str]) -> int:
    options = common.only_flags("status", words, FLAGS)
    chosen = settings.load(os.getcwd()).settings
    machine = load_machine(chosen, allowed_cpus())
    reserver = GpuReserver(machine.gpus)
    if options.get("json"):
        while True:
            _print_json(machine, reserver.look(chosen))
            if not options.get("watch"):
                return 0
            print(end="", flush=True)
            driver.current().let_go()
            time.sleep(1)
    from tpython.cli import tables

    console = tables.console()
    if not options.get("watch"):
        console.print(_screen(machine, reserver.look(chosen)))
        return 0
    from rich.live import Live

    with Live(console=console, auto_refresh=False) as live:
        while True:
            screen = _screen(machine, reserver.look(chosen))
            live.update(screen, refresh=True) if console.is_terminal else console.print(screen)
            driver.current().let_go()
            time.sleep(1)


def _strayed_from(process: Holder, overview: Overview) -> Claim | None:
    """The claim of an outsider's own job, which was given other GPUs."""
    claims = (claim for view in overview.views for claim in view.claims)
    return next((c for c in claims if c.tag == process.tag and c.uid == process.uid), None)


def _print_json(machine: Machine, overview: Overview) -> None:
    waiters = admission.in_turn(overview.waiters)
    kept = admission.keep_for(waiters, overview.views)

    def of_gpu(view: GpuUsage) -> store.Json:
        index = view.gpu.index
        return {
            "index": index,
            "name": view.gpu.name,
            "vendor": view.gpu.vendor,
            "state": view.state,
            "users": [user_name(uid) for uid in view.uids],
            "memory_used_mib": view.used,
            "memory_total_mib": view.gpu.memory_mib,
            "load": None if view.gpu.problem else driver.current().load(index),
            "cpus": cpulist.render(sysfs.cpus_of(machine.shares[index])),
            "kept_for": user_name(kept[index].uid) if index in kept else None,
            "notes": _notes(view, overview),
        }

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
    common.print_json(gpus=list(map(of_gpu, overview.views)), waiting=waiting)


def _notes(view: GpuUsage, overview: Overview) -> list[str]:
    notes = [
        f"{user_name(claim.uid)}: job {claim.job} {claim.name}, "
        f"{units.show_time(time.time() - claim.since)}"
        for claim in sorted(view.claims, key=lambda claim: claim.since)
    ]
    for process in view.outsiders:
        if claim := _strayed_from(process, overview):
            notes.append(
                f"{user_name(claim.uid)}: job {claim.job} strayed here from "
                f"{text.name_gpus(claim.gpus)}"
            )
        else:
            size = f", {units.show_size(process.memory)}" if process.memory else ""
            notes.append(f"{user_name(process.uid)}: pid {process.pid}{size}")
    return notes or ([] if view.state == "free" else [describe(view)])


def _screen(machine: Machine, overview: Overview) -> RenderableType:
    from rich.console import Group

    from tpython.cli import tables

    if not machine.gpus:
        return tables.plain("This machine has no GPU; jobs run on the CPU.")
    waiters = admission.in_turn(overview.waiters)
    kept, rows = admission.keep_for(waiters, overview.views), []
    for view in overview.views:
        index, total = view.gpu.index, view.gpu.memory_mib
        load = None if view.gpu.problem else driver.current().load(index)
        notes = _notes(view, overview)
        if index in kept and not notes:
            notes = [f"kept for {user_name(kept[index].uid)}"]
        memory = (
            f"{view.used / 1024:.1f}/{total / 1024:.0f}G"
            if view.used is not None and total
            else "?"
        )
        cpus = cpulist.render(core.cpus[0] for core in machine.shares[index])
        cpus = cpus if len(cpus) <= 12 else text.count(len(machine.shares[index]), "core")
        rows.append(
            (
                index,
                tables.state(view.state),
                memory,
                "?" if load is None else f"{load}%",
                cpus,
                "\n".join(notes),
            )
        )
    models: dict[str, list[int]] = {}
    for gpu in machine.gpus:
        models.setdefault(gpu.name, []).append(gpu.index)
    title = "; ".join(f"{text.name_gpus(gpus)}: {name}" for name, gpus in models.items())
    parts: list[RenderableType] = [
        tables.plain(title, "dim"),
        tables.table(
            (">GPU", "STATE", ">MEMORY", ">LOAD", "CORES", "USED BY"), rows, wrap=["USED BY"]
        ),
    ]
    if waiters:
        lines = [
            (
                user_name(w.uid),
                f"{w.job} {w.name}",
                w.count,
                units.show_time(time.time() - w.since),
                w.reason,
            )
            for w in waiters
        ]
        parts += [
            "",
            tables.table(("WAITING", "JOB", ">GPUS", ">FOR", "WHY"), lines, wrap=("JOB", "WHY")),
        ]
    return Group(*parts)
