"""`sweep --archive`: a sweep's specification, code, logs and results in one file to pass on."""

from __future__ import annotations

import os
import re
import tarfile
import time
from collections.abc import Sequence
from contextlib import suppress
from io import BytesIO
from tempfile import TemporaryFile
from typing import IO

from tpython.base import files, secrets, store, text
from tpython.command import shell
from tpython.config import settings
from tpython.jobs import private_files, saved_code, sweep_records
from tpython.jobs.sweep_records import SweepRecord
from tpython.model import Context, Workspace
from tpython.sweeps import metrics, results, runs
from tpython.sweeps.runs import TableRun
from tpython.workspace import provenance, snapshot
from tpython.workspace.restore import VERSION_HEADER

_BLOCK = 1 << 20


def pack(record: SweepRecord, kind: str, typed: Sequence[str]) -> str:
    """Returns the new file's path. `typed` are the words of the command that ran the sweep."""
    table = list(runs.of_ids(record.current, record))
    stem = _unused_stem(record.name)
    path, run = f"{stem}.tar.gz", record.runs[kind]
    # A sweep without a file of its own names its script, whose expressions are no secrets.
    written = b"" if run["file"].endswith(".py") else files.read_if_there(run["file"])
    known = secrets.values_in(os.environ, [*typed, os.fsdecode(written)])
    files.write(path, how=os.O_EXCL, mode=0o666)
    with tarfile.open(path, "w:gz", pax_headers={VERSION_HEADER: str(store.VERSION)}) as bundle:

        def add(name: str, content: IO[bytes], mode: int = 0o644) -> None:
            member = tarfile.TarInfo(f"{stem}/{name}")
            member.size, member.mtime = content.seek(0, os.SEEK_END), int(time.time())
            member.mode = mode
            if not mode & 0o044:  # Others must not read it through the archive either.
                os.chmod(path, 0o600)
            content.seek(0)
            bundle.addfile(member, content)

        add(re.sub(r"\.py$", ".toml", os.path.basename(run["file"])), BytesIO(run["text"].encode()))
        add("results.csv", BytesIO(_results(record, table)))
        for folder, workspace in _folders_of_code(record, table).items():
            for name, copy in _code(workspace).items():
                shown = private_files.without_secrets(name, whole := files.read(copy), known)
                if shown != whole:
                    text.say(f"the archive has {name} with its secrets hidden.")
                add(
                    os.path.normpath(f"{folder}/{name}"),
                    BytesIO(shown),
                    os.stat(copy).st_mode & 0o777,
                )
        for job in (each.job for each in table if each.kept_metrics is None):
            if os.path.isfile(job.log):
                with open(job.log, "rb") as log, TemporaryFile(dir=".") as hidden:
                    while block := log.read(_BLOCK) + log.readline(_BLOCK):
                        hidden.write(os.fsencode(secrets.hide(os.fsdecode(block), known)))
                    add(f"logs/{job.without_secrets().point}.txt", hidden)
    return path


def _unused_stem(name: str) -> str:
    """The sweep's name with the time. A second archive in one second waits for the next."""
    while True:
        stem = f"{name.replace('/', '_')}-{time.strftime('%Y%m%d-%H%M%S')}"
        if not os.path.lexists(f"{stem}.tar.gz"):
            return stem
        time.sleep(0.2)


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


def _code(workspace: Workspace) -> dict[str, str]:
    """The saved copy of each file that may leave the machine, and that git does not ignore."""
    root, taken = workspace.root, None
    with suppress(FileNotFoundError):
        taken = snapshot.read(workspace.snapshot)
    if not taken or taken.missing():
        text.say("the archive lacks some points' code, which is no longer kept.")
        return {}
    copies = {name: taken.copy_of(name) for name in sorted(taken.under_root())}
    os.umask(umask := os.umask(0o077))
    context = Context(root, {}, settings.load(root).settings, umask)
    left_out = provenance.ignored(root, copies).union(
        private_files.held_back_of_saved(root, copies, context)
    )
    if copies and left_out == copies.keys():
        text.say("the archive holds no code: git ignores all of it, or cannot say what it ignores.")
    elif left_out:
        text.say(
            f"the archive leaves out what is private or ignored: {text.some(sorted(left_out))}."
        )
    return {name: copy for name, copy in copies.items() if name not in left_out}


def _results(record: SweepRecord, table: Sequence[TableRun]) -> bytes:
    jobs = [run.job.without_secrets() for run in table]
    rows = results.of_sweep(record, record.current)
    keys = [metric.key for metric in metrics.parse(record.metrics)]
    header = ["point", "job", "state", "exit_code", "seconds", "peak_gpu_mem_mib", "arguments"]
    cells = (
        [
            *(job.point, row.label, job.state, job.exit_code, row.seconds, job.peak_gpu_mem),
            shell.join([*filter(None, [job.request.target]), *job.request.args]),
            *row.metrics.values(),
            row.code,
        ]
        for job, row in zip(jobs, rows, strict=True)
    )
    return os.fsencode(results.as_csv([[*header, *keys, "code"], *cells]))
