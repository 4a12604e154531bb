"""`tpython status`."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING

from topology import cpulist, nvml, sysfs
from topology.machine import Machine
from tpython import host, settings, store, text, units
from tpython.cli import common
from tpython.flags import switch
from tpython.sharing import admission
from tpython.sharing.broker import Broker, Scene
from tpython.sharing.notices import Claim
from tpython.sharing.view import Occupant, View, describe, user_name

if TYPE_CHECKING:
    from rich.console import RenderableType

FLAGS = common.table_of(common.JSON, switch("watch", "update every second, until Ctrl-C"))


def run(words: list[str]) -> int:
    options = common.only_flags("status", words, FLAGS)
    chosen = settings.load(os.getcwd()).settings
    machine = host.load(chosen, host.allowed_cpus())
    broker = Broker(machine.gpus)
    if options.get("json"):
        while True:
            _print_json(machine, broker.look(chosen.idle_gpu_mem))
            if not options.get("watch"):
                return 0
            print(end="", flush=True)
            time.sleep(1)
    from tpython.cli import display

    console = display.console()
    if not options.get("watch"):
        console.print(_screen(machine, broker.look(chosen.idle_gpu_mem)))
        return 0
    from rich.live import Live

    with Live(console=console, auto_refresh=False) as live:
        while True:
            screen = _screen(machine, broker.look(chosen.idle_gpu_mem))
            live.update(screen, refresh=True) if console.is_terminal else console.print(screen)
            time.sleep(1)


def _strayed_from(process: Occupant, scene: Scene) -> Claim | None:
    """The claim of an outsider's own job, which was given other GPUs."""
    claims = (claim for view in scene.views for claim in view.claims)
    return next((c for c in claims if c.tag == process.tag and c.uid == process.uid), None)


def _print_json(machine: Machine, scene: Scene) -> None:
    waiters = admission.in_turn(scene.waiters)
    kept = admission.keep_for(waiters, scene.views)

    def of_gpu(view: View) -> store.Json:
        index = view.gpu.index
        return {
            "index": index,
            "name": view.gpu.name,
            "state": view.state,
            "users": [user_name(uid) for uid in view.uids],
            "memory_used_mib": view.used,
            "memory_total_mib": view.gpu.memory_mib,
            "load": None if view.gpu.problem else nvml.load(index),
            "cpus": cpulist.render(sysfs.cpus_of(machine.shares[index])),
            "kept_for": user_name(kept[index].uid) if index in kept else None,
            "notes": _notes(view, scene),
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
    common.print_json(gpus=list(map(of_gpu, scene.views)), waiting=waiting)


def _notes(view: View, scene: Scene) -> list[str]:
    notes = [
        f"{user_name(claim.uid)}: job {claim.job} {claim.name}, "
        f"{units.show_time(time.time() - claim.since)}"
        for claim in sorted(view.claims, key=lambda claim: claim.since)
    ]
    for process in view.outsiders:
        if claim := _strayed_from(process, scene):
            notes.append(
                f"{user_name(claim.uid)}: job {claim.job} strayed here from "
                f"{text.name_gpus(claim.gpus)}"
            )
        else:
            size = f", {units.show_size(process.memory)}" if process.memory else ""
            notes.append(f"{user_name(process.uid)}: pid {process.pid}{size}")
    return notes or ([] if view.state == "free" else [describe(view)])


def _screen(machine: Machine, scene: Scene) -> RenderableType:
    from rich.console import Group

    from tpython.cli import display

    if not machine.gpus:
        return display.plain("This machine has no GPU; jobs run on the CPU.")
    waiters = admission.in_turn(scene.waiters)
    kept, rows = admission.keep_for(waiters, scene.views), []
    for view in scene.views:
        index, total = view.gpu.index, view.gpu.memory_mib
        load = None if view.gpu.problem else nvml.load(index)
        notes = _notes(view, scene)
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
                display.state(view.state),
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
        display.plain(title, "dim"),
        display.table(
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
            display.table(("WAITING", "JOB", ">GPUS", ">FOR", "WHY"), lines, wrap=("JOB", "WHY")),
        ]
    return Group(*parts)
