"""`tpython show`."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tpython.base import environment, store, units
from tpython.base.text import printable
from tpython.cli import common
from tpython.cli.jobs import as_json
from tpython.command import shell
from tpython.command.split import split_verb
from tpython.config.flags import Options
from tpython.control import actions, ids
from tpython.jobs import failures, saved_code, submissions, usage
from tpython.jobs.records import Job
from tpython.workspace import in_place

FLAGS = common.table_of(common.JSON)
_TIMES = ("submitted", "started", "ended")


def run(words: list[str]) -> int:
    options, bare, _ = split_verb(words, FLAGS)
    if len(bare) == 1 and (record := ids.sweep_named(bare[0])):
        present_sweep(of_sweep(record.name, common.ids_named("show", bare)), options)
        return 0
    present(details(common.one_job("show", bare)), options)
    return 0


def present(job: store.Json, options: Options) -> None:
    if options.get("json"):
        common.print_json(job=job)
        return
    for name, value in job.items():
        if name != "env" and value not in (None, "", (), [], False):
            label = printable(name.removesuffix("_mib").replace("_", " "))
            if lines := _in_words(name, value):
                print(f"{label:<16}" + f"\n{'':<16}".join(map(printable, lines)))


def of_sweep(name: str, job_ids: list[int]) -> store.Json:
    counts: Counter[str] = Counter()

    def counted() -> Iterator[Job]:
        for job in actions.current(job_ids):
            counts[job.state] += 1
            yield job

    causes = [{"cause": why, "jobs": jobs} for why, jobs in failures.grouped(counted())]
    return {"name": name, "counts": dict(counts), "causes": causes}


def present_sweep(sweep: store.Json, options: Options) -> None:
    if options.get("json"):
        common.print_json(sweep=sweep)
        return
    from tpython.cli import tables
    from tpython.cli.tables import Column

    counts = ", ".join(f"{number:,} {state}" for state, number in sweep["counts"].items())
    print(printable(f"sweep {sweep['name']}: {counts or 'no job is left'}"), flush=True)
    tables.print_rows(
        (
            Column("FAILED", right=True),
            Column("SEE JOB", right=True),
            Column("CAUSE", least=30, wraps=True),
        ),
        ((f"{len(c['jobs']):,}", str(c["jobs"][0]), c["cause"]) for c in sweep["causes"]),
    )


def details(job: Job) -> store.Json:
    submission = submissions.read(job.submission)
    workspace, request = submission.workspace, job.request

    edits = f"{submission.folder}/edits.diff"
    with suppress(OSError):
        saved_code.record_edits(submission, any_size=True)
    with suppress(OSError):
        if workspace and workspace.in_place and not job.finished:
            in_place.export_code(workspace)

    return as_json(job) | {
        "sweep": submission.sweep or None,
        "command": request.command,
        "argv": job.argv,
        "cwd": submission.context.cwd,
        **{name: getattr(job, name) or None for name in _TIMES},
        "attempts": job.attempts,
        "peak_gpu_mem_mib": job.peak_gpu_mem,
        "usage": usage.read(job)[0]._asdict(),
        "after": [job_id for job_id in job.after if job_id not in job.after_any],
        "after_any": job.after_any,
        "experiment": job.program.experiment or None,
        "commit": (workspace and workspace.commit) or None,
        "dirty": bool(workspace and workspace.commit and workspace.dirty),
        "edits": edits if os.path.exists(edits) and os.path.getsize(edits) else None,
        "changed_configs": job.changed_configs,
        "workspace": workspace.code if workspace and os.path.exists(workspace.code) else None,
        "folder": job.folder,
        "env": environment.split_secrets(submission.context.env)[0],
    }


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
