"""`sweep --archive`: a sweep's specification, code, logs and results in one file to pass on."""

from __future__ import annotations

import io
import os
import tarfile
import time
from collections.abc import Sequence

from tpython.base import store, text
from tpython.command import shell
from tpython.control import actions
from tpython.jobs import notify, saved_code, submissions
from tpython.jobs.records import Job
from tpython.jobs.submissions import Submission
from tpython.jobs.sweep_records import SweepRecord
from tpython.sweeps import results
from tpython.workspace import provenance
from tpython.workspace.restore import VERSION_HEADER


def pack(record: SweepRecord, kind: str) -> str:
    """Returns the new file's path. It holds no environment, and nothing that git ignores."""
    jobs = list(actions.readable(record.current))
    stem = f"{record.name.replace('/', '_')}-{time.strftime('%Y%m%d-%H%M%S')}"
    path, run = f"{stem}.tar.gz", record.runs[kind]
    with tarfile.open(path, "x:gz", pax_headers={VERSION_HEADER: str(store.VERSION)}) as bundle:

        def add(name: str, content: bytes) -> None:
            member = tarfile.TarInfo(f"{stem}/{name}")
            member.size, member.mtime = len(content), int(time.time())
            bundle.addfile(member, io.BytesIO(content))

        add(os.path.basename(run["file"]), run["text"].encode())
        add("results.csv", _results(record, jobs))
        by_root = {
            own.workspace.root: own
            for own in submissions.read(run["submission"]).with_each_workspace()
            if own.workspace
        }
        for root, own in by_root.items():
            # With several projects, each stands where it does below their common folder.
            folder = os.path.relpath(root, os.path.commonpath(list(by_root)))
            for name, content in _code(own).items():
                add(os.path.normpath(f"code/{folder}/{name}"), content)
        for job in jobs:
            if os.path.isfile(job.log):
                with open(job.log, "rb") as log:
                    bundle.addfile(
                        bundle.gettarinfo(arcname=f"{stem}/logs/{job.point}.txt", fileobj=log), log
                    )
    return path


def _code(submission: Submission) -> dict[str, bytes]:
    workspace = submission.workspace
    try:
        code = saved_code.read(submission)
    except FileNotFoundError:
        return {}
    shown = set(code) - provenance.ignored(workspace.root, code) if workspace else set()
    if code and not shown:
        text.say("the archive holds no code: git ignores all of it, or cannot say what it ignores.")
    for name in shown:
        if name.endswith(".toml"):  # Another sweep's file, perhaps.
            code[name] = os.fsencode(notify.without_urls(os.fsdecode(code[name])))
    return {name: code[name] for name in sorted(shown)}


def _results(record: SweepRecord, jobs: Sequence[Job]) -> bytes:
    rows = list(results.rows(jobs, record.metrics))
    header = ["point", "job", "state", "exit_code", "seconds", "peak_gpu_mem_mib", "arguments"]
    cells = (
        [
            *(job.point, job.id, job.state, job.exit_code, row.seconds, job.peak_gpu_mem),
            shell.join([*filter(None, [job.request.target]), *job.request.args]),
            *row.metrics.values(),
        ]
        for job, row in zip(jobs, rows, strict=True)
    )
    return os.fsencode(results.as_csv([[*header, *record.metrics], *cells]))
