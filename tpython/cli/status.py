"""`tpython status`."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from tpython.base import text, units
from tpython.cli import common
from tpython.config.flags import switch
from tpython.config.hosts import Host
from tpython.control.status import MachineStatus, look
from tpython.servers import ask
from tpython.servers.ask import Server, Servers

if TYPE_CHECKING:
    from rich.console import RenderableType

FLAGS = common.table_of(
    common.JSON, common.HOSTS, switch("watch", "update every second, until Ctrl-C")
)
_LOG_IN_EVERY = 5


def run(words: list[str]) -> int:
    """With --host it succeeds if any server answers."""
    options = common.only_flags("status", words, FLAGS)
    hosts = ask.named(options["host"]) if "host" in options else []
    pause = _LOG_IN_EVERY if hosts else 1
    found, servers = _look(hosts)  # Other servers are asked before the slow imports.
    if options.get("json"):
        while True:
            _print_json(hosts, found, servers)
            if not options.get("watch"):
                break
            time.sleep(pause)
            found, servers = _look(hosts)
    elif options.get("watch"):
        from rich.live import Live

        from tpython.cli import tables

        with Live(console=(console := tables.console()), auto_refresh=False) as live:
            while True:
                if console.is_terminal:
                    live.update(_screen(hosts, found, servers), refresh=True)
                else:
                    console.print(_screen(hosts, found, servers))
                time.sleep(pause)
                found, servers = _look(hosts)
    else:
        from tpython.cli import tables

        tables.console().print(_screen(hosts, found, servers))
    return 0 if found else next(iter(servers.errors.values())).code


def _look(hosts: list[Host]) -> tuple[dict[Server, MachineStatus], Servers]:
    with Servers(patient=False) as servers:
        machines = ask.one_per_machine(servers.reach(hosts or [ask.LOCAL]))
        return servers.each(machines, lambda s: s.ask(look)), servers


def _print_json(hosts: list[Host], found: dict[Server, MachineStatus], servers: Servers) -> None:
    fields = {s.name: {"gpus": its.gpus, "waiting": its.waiting} for s, its in found.items()}
    if hosts:
        common.print_json_by_host(hosts, fields, servers.errors, ("gpus", "waiting"))
    else:
        common.print_json(**fields["local"])


def _screen(
    hosts: list[Host], found: dict[Server, MachineStatus], servers: Servers
) -> RenderableType:
    from rich.console import Group

    from tpython.cli import tables

    with_gpus = {server.name: status for server, status in found.items() if status.gpus}
    parts = _tables(with_gpus, by_host=bool(hosts)) if with_gpus else []
    if not hosts and not with_gpus:
        return tables.plain("This machine has no GPU; jobs run on the CPU.")
    if not hosts:
        models: dict[str, list[int]] = {}
        for gpu in with_gpus["local"].gpus:
            models.setdefault(gpu.name, []).append(gpu.index)
        title = "; ".join(f"{text.name_gpus(gpus)}: {name}" for name, gpus in models.items())
        return Group(tables.plain(title, "dim"), *parts)
    if without := [server.name for server in found if server.name not in with_gpus]:
        parts.append(tables.plain(f"No GPU: {', '.join(without)}.", "dim"))
    if servers.errors:
        parts += [tables.plain(error.cause, "red") for error in servers.errors.values()]
        parts.append(tables.plain("`tpython doctor --host all` says more.", "dim"))
    return Group(*parts)


def _tables(found: dict[str, MachineStatus], *, by_host: bool) -> list[RenderableType]:
    """One table of the GPUs, and one of those who wait."""
    from tpython.cli import tables
    from tpython.cli.tables import Column

    gpus, waiting = [], []
    for host, status in found.items():
        first = [host] if by_host else []
        for gpu, cores in zip(status.gpus, status.cores, strict=False):
            used, total = gpu.memory_used_mib, gpu.memory_total_mib
            kept = f"kept for {gpu.kept_for}" if gpu.kept_for else ""
            cells = (
                tables.State(gpu.state),
                f"{used / 1024:.1f}/{total / 1024:.0f}G" if used is not None and total else "?",
                "?" if gpu.load is None else f"{gpu.load}%",
                gpu.name if by_host else cores,
                "\n".join(gpu.notes) or kept,
            )
            gpus.append((*first, gpu.index, *cells))
        for job in status.waiting:
            waited = units.show_time(time.time() - job.since)
            waiting.append(
                (*first, job.user, f"{job.job} {job.name}", job.ngpus, waited, job.reason)
            )
    of_host = [Column("HOST")] if by_host else []
    of_gpus = (
        *of_host,
        Column("GPU", right=True),
        Column("STATE"),
        Column("MEMORY", right=True),
        Column("LOAD", right=True),
        Column("MODEL" if by_host else "CORES", spare=1),
        Column("USED BY", least=40, wraps=True),
    )
    of_waiting = (
        *of_host,
        Column("WAITING"),
        Column("JOB", least=14),
        Column("GPUS", right=True),
        Column("FOR", right=True),
        Column("WHY", least=30, wraps=True),
    )
    parts: list[RenderableType] = [tables.table(of_gpus, gpus)]
    return [*parts, "", tables.table(of_waiting, waiting)] if waiting else parts
