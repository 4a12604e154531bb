"""`tpython show`."""

from __future__ import annotations

import time
from typing import Any

from tpython.base import units
from tpython.base.errors import usage
from tpython.base.text import printable
from tpython.cli import common
from tpython.command import shell
from tpython.command.split import split_verb
from tpython.control import listing
from tpython.control.listing import JobDetails, SweepSummary
from tpython.servers.ask import Server, Servers

FLAGS = common.table_of(common.JSON)
_TIMES = ("submitted", "started", "ended")


def run(words: list[str]) -> int:
    options, bare, _ = split_verb(words, FLAGS)
    if len(bare) > 1:
        raise usage("show takes one job or one sweep.", "Give one id.")
    with Servers() as servers:
        chosen = servers.select(bare)
        answers = servers.each(chosen, lambda s: s.ask(listing.show, chosen[s]))
    for server, (_, job, origin) in answers.items():
        if job:
            fields = common.as_json(job[0]) | common.as_json(job[1])
            if server.line:
                fields["fetch"] = _fetch_command(server, job[1], origin)
            if options.get("json"):
                common.print_json(job=fields)
            else:
                _print_job(fields | {"id": server.host.label(job[0].id)})
    if sweeps := {server: shown.sweep for server, shown in answers.items() if shown.sweep}:
        _print_sweep(bare[0], sweeps, as_json=options.get("json", False))
    return servers.complain()


def _print_job(fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        if name != "env" and value not in (None, "", [], False):
            label = name.removesuffix("_mib").replace("_", " ")
            if lines := _in_words(name, value):
                print(f"{label:<16}" + f"\n{'':<16}".join(map(printable, lines)))


def _print_sweep(name: str, parts: dict[Server, SweepSummary], *, as_json: bool) -> None:
    counts, causes = common.merge_summaries(parts)
    if as_json:
        groups = [{"cause": why, "jobs": jobs} for why, jobs in causes]
        common.print_json(sweep={"name": name, "counts": counts, "causes": groups})
        return
    from tpython.cli import tables
    from tpython.cli.tables import Column

    states = ", ".join(f"{number:,} {state}" for state, number in counts.items())
    print(printable(f"sweep {name}: {states or 'no job is left'}"), flush=True)
    columns = (
        Column("FAILED", right=True),
        Column("FIRST OF THEM", least=12, wraps=True),
        Column("CAUSE", least=30, wraps=True),
    )
    points = {
        why: point for part in reversed(parts.values()) for why, point in part.examples.items()
    }
    rows = ((f"{len(jobs):,}", f"job {jobs[0]} ({points[why]})", why) for why, jobs in causes)
    tables.print_rows(columns, rows)


def _fetch_command(server: Server, job: JobDetails, origin: str) -> str | None:
    """It overwrites no file here. None if the job ran in our own folder."""
    from tpython.servers.ssh import bootstrap

    if not origin and server.has_our_store:
        return None
    here, there = origin or ".", job.experiment or job.cwd
    options = ["-as", "--ignore-existing", "--exclude=.git", "--exclude=__pycache__"]
    if job.experiment:
        inside = there.startswith(f"{job.cwd}/")
        here += there.removeprefix(job.cwd) if inside else f"/{there.rpartition('/')[2]}"
        options.append("--mkpath")
    target = here if here.startswith((".", "/")) else f"./{here}"
    source = f"{server.name}:{there}/"
    return shell.join(["rsync", *options, *bootstrap.rsync_options(), source, f"{target}/"])


def _in_words(name: str, value: Any) -> list[str]:
    if name in _TIMES:
        return [time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(value))]
    if name == "peak_gpu_mem_mib":
        return [units.show_size(value)]
    if name == "health":
        return [f"{finding['kind']}: {finding['text']}" for finding in value]
    if name == "usage":
        cores, ram, load = map(value.get, ("cpu_cores", "peak_ram_mib", "gpu_load"))
        parts = [f"{cores:g} cores"] if cores is not None else []
        parts += [f"{units.show_size(ram)} of RAM at most"] if ram else []
        parts += [f"{load}% GPU load"] if load is not None else []
        return [", ".join(parts)] if parts else []
    return [shell.join(map(str, value)) if isinstance(value, (list, tuple)) else str(value)]
