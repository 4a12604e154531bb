"""`tpython topology`."""

from __future__ import annotations

import os

from topology import cpulist, driver, sysfs
from topology.machine import Machine
from topology.protocol import link_strength
from tpython.base import text, units
from tpython.cli import common
from tpython.config import settings
from tpython.gpus.machine import allowed_cpus, load_machine

FLAGS = common.table_of(common.JSON)
_SOURCES = {
    "static": "the built-in table",
    "config": "the settings' cpu_map",
    "computed": "computed",
}
_LEGENDS = {
    "nvidia": "NVn: n NVLinks. PIX, PXB: PCIe switches. PHB, NODE: one node. SYS: across nodes.",
    "amd": "XGMI: one Infinity Fabric group. NODE: one node. SYS: across nodes.",
}


def run(words: list[str]) -> int:
    options = common.only_flags("topology", words, FLAGS)
    machine = load_machine(settings.load(os.getcwd()).settings, allowed_cpus())
    if not options.get("json"):
        _draw(machine)
        return 0
    gpus = [
        {
            "index": gpu.index,
            "name": gpu.name,
            "vendor": gpu.vendor,
            "numa": home,
            "cpus": cpulist.render(sysfs.cpus_of(share)),
        }
        for gpu, home, share in zip(
            machine.gpus, machine.hardware.homes, machine.shares, strict=True
        )
    ]
    common.print_json(source=machine.source, gpus=gpus)
    return 0


def _draw(machine: Machine) -> None:
    from rich.tree import Tree

    from tpython.cli import tables

    def cpus(cores: tuple[sysfs.Core, ...]) -> str:
        return f"{text.count(len(cores), 'core')}, CPUs {cpulist.render(sysfs.cpus_of(cores))}"

    def add_gpus(parent: Tree, node: int | None) -> None:
        for gpu, home, share in zip(
            machine.gpus, machine.hardware.homes, machine.shares, strict=True
        ):
            if home == node:
                size = f" {units.show_size(gpu.memory_mib)}" if gpu.memory_mib else ""
                line = tables.plain(f"GPU {gpu.index}", "bold green") + tables.plain(
                    f"  {gpu.name}{size}  "
                )
                line += tables.plain(cpus(share), "cyan")
                parent.add(line + tables.plain(f"  {gpu.problem}", "red") if gpu.problem else line)

    cores, console = machine.hardware.cores, tables.console()
    shares = f"; shares: {_SOURCES[machine.source]}" if machine.gpus else ""
    root = Tree(
        tables.plain(
            f"{text.count(len(machine.gpus), 'GPU')}, {cpus(machine.cores)}{shares}", "bold"
        )
    )
    drawn: set[int] = set()
    for socket in dict.fromkeys(core.socket for core in cores):
        branch = root.add(tables.plain(f"socket {socket}"))
        for node in dict.fromkeys(core.node for core in cores if core.socket == socket):
            own = tuple(core for core in cores if (core.socket, core.node) == (socket, node))
            twig = branch.add(tables.plain(f"node {node}: {cpus(own)}"))
            if node not in drawn:
                drawn.add(node)
                add_gpus(twig, node)
    if None in machine.hardware.homes:
        add_gpus(root.add(tables.plain("node unknown")), None)
    console.print(root)
    if machine.crowded:
        console.print(tables.plain("There are fewer cores than GPUs, so some GPUs share a core."))
    if len(machine.gpus) > 1 and (links := driver.current().links(machine.gpus)):
        indices = [gpu.index for gpu in machine.gpus]
        width = max(4, *map(len, links.values())) + (len(indices) < 15)
        console.print(
            tables.plain("\nGPU" + "".join(f"{i:>{width}}" for i in indices), "bold"),
            soft_wrap=True,
        )
        for a in indices:
            row = tables.plain(f"{a:>3}", "bold")
            for label in (links.get((a, b), "-") for b in indices):
                row += tables.plain(f"{label:>{width}}", _style_of(label))
            console.print(row, soft_wrap=True)
        console.print(tables.plain(_LEGENDS[machine.gpus[0].vendor], "dim"))


def _style_of(link: str) -> str:
    if link_strength(link) > link_strength("PIX"):  # Faster than any link over PCIe.
        return "green"
    return "dim" if link == "SYS" else ""
