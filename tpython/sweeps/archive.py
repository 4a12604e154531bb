"""`sweep --archive`: a sweep's specification, code, logs and results in one file to pass on."""

from __future__ import annotations

import io
import os
import re
import tarfile
import time
from collections.abc import Sequence

from tpython.base import store, text
from tpython.command import shell
from tpython.jobs import notify, saved_code, sweep_records
from tpython.jobs.sweep_records import SweepRecord
from tpython.model import Workspace
from tpython.sweeps import metrics, results, runs
from tpython.sweeps.runs import TableRun
from tpython.workspace import provenance
from tpython.workspace.restore import VERSION_HEADER


def pack(record: SweepRecord, kind: str) -> str:
    """Returns the new file's path. It holds no environment, and nothing that git ignores."""
    table = list(runs.of_ids(record.current, record))
    stem = f"{record.name.replace('/', '_')}-{time.strftime('%Y%m%d-%H%M%S')}"
    path, run = f"{stem}.tar.gz", record.runs[kind]
    with tarfile.open(path, "x:gz", pax_headers={VERSION_HEADER: str(store.VERSION)}) as bundle:

        def add(name: str, content: bytes) -> None:
            member = tarfile.TarInfo(f"{stem}/{name}")
            member.size, member.mtime = len(content), int(time.time())
            bundle.addfile(member, io.BytesIO(content))

        add(re.sub(r"\.py$", ".toml", os.path.basename(run["file"])), run["text"].encode())
        add("results.csv", _results(record, table))
        for folder, workspace in _folders_of_code(record, table).items():
            for name, content in _code(workspace).items():
                add(os.path.normpath(f"{folder}/{name}"), content)
        for job in (each.job for each in table if each.kept_metrics is None):
            if os.path.isfile(job.log):
                with open(job.log, "rb") as log:
                    bundle.addfile(
                        bundle.gettarinfo(arcname=f"{stem}/logs/{job.point}.txt", fileobj=log), log
                    )
    return path


def _folders_of_code(record: SweepRecord, table: Sequence[TableRun]) -> dict[str, Workspace]:
    """Where each code goes. If a project has several, each is in a folder named by its id."""
    kept, found = sweep_records.kept_rows(record, record.current), {}
    for run in sorted(table, key=lambda run: run.job.id):
        row = kept.get(run.job.id)
        if workspace := row.workspace if row else saved_code.workspace_of(run.job):
            found[workspace.root, run.code] = workspace
    roots, folders = {root for root, _ in found}, {}
    for (root, code), workspace in found.items():
        top = f"code/{code}" if len(found) > len(roots) else "code"
        # With several projects, each stands where it does below their common folder.
        folders[f"{top}/{os.path.relpath(root, os.path.commonpath(list(roots)))}"] = workspace
    return folders


def _code(workspace: Workspace) -> dict[str, bytes]:
    try:
        code = saved_code.files_of(workspace)
    except FileNotFoundError:
        text.say("the archive lacks some points' code, which is no longer kept.")
        return {}
    shown = set(code) - provenance.ignored(workspace.root, code)
    if code and not shown:
        text.say("the archive holds no code: git ignores all of it, or cannot say what it ignores.")
    for name in shown:
        if name.endswith(".toml"):  # Another sweep's file, perhaps.
            code[name] = os.fsencode(notify.without_urls(os.fsdecode(code[name])))
    return {name: code[name] for name in sorted(shown)}


def _results(record: SweepRecord, table: Sequence[TableRun]) -> bytes:
    jobs = [run.job.without_secrets() for run in table]
    rows = results.of_sweep(record, record.current)
    keys = [metric.key for metric in metrics.parse(record.metrics)]
    header = ["point", "job", "state", "exit_code", "seconds", "peak_gpu_mem_mib", "arguments"]
    cells = (
        [
            *(job.point, job.id, job.state, job.exit_code, row.seconds, job.peak_gpu_mem),
            shell.join([*filter(None, [job.request.target]), *job.request.args]),
            *row.metrics.values(),
            row.code,
        ]
        for job, row in zip(jobs, rows, strict=True)
    )
    return os.fsencode(results.as_csv([[*header, *keys, "code"], *cells]))
