"""`tpython show`."""

from __future__ import annotations

import os
import time
from contextlib import suppress

from tpython.base import environment, store, units
from tpython.base.text import printable
from tpython.cli import common
from tpython.cli.jobs import as_json
from tpython.command import shell
from tpython.command.split import split_verb
from tpython.jobs import saved_code, submissions
from tpython.jobs.records import Job
from tpython.workspace import hook_folder

FLAGS = common.table_of(common.JSON)
_TIMES = ("submitted", "started", "ended")


def run(words: list[str]) -> int:
    options, bare, _ = split_verb(words, FLAGS)
    details = _details(common.one_job("show", bare))
    if options.get("json"):
        common.print_json(job=details)
        return 0
    for name, value in details.items():
        if name != "env" and value not in (None, "", (), [], False):
            label = name.removesuffix("_mib").replace("_", " ")
            print(f"{label:<16}{printable(_in_words(name, value))}")
    return 0


def _details(job: Job) -> store.Json:
    submission = submissions.read(job.submission)
    workspace, request = submission.workspace, job.request

    edits = f"{submission.folder}/edits.diff"
    with suppress(OSError):
        saved_code.record_edits(submission, any_size=True)
    with suppress(OSError):
        if workspace and workspace.in_place and not job.finished:
            hook_folder.export_code(workspace)

    return as_json(job) | {
        "sweep": submission.sweep or None,
        "command": [
            *["-m"] * (request.kind == "module"),
            *filter(None, [request.target]),
            *request.args,
        ],
        "argv": job.argv,
        "cwd": submission.context.cwd,
        **{name: getattr(job, name) or None for name in _TIMES},
        "attempts": job.attempts,
        "peak_gpu_mem_mib": job.peak_gpu_mem,
        "after": job.after,
        "experiment": job.program.experiment or None,
        "commit": (workspace and workspace.commit) or None,
        "dirty": bool(workspace and workspace.commit and workspace.dirty),
        "edits": edits if os.path.exists(edits) and os.path.getsize(edits) else None,
        "changed_configs": job.changed_configs,
        "workspace": workspace.code if workspace and os.path.exists(workspace.code) else None,
        "folder": job.folder,
        "env": environment.split_secrets(submission.context.env)[0],
    }


def _in_words(name: str, value: object) -> str:
    if name in _TIMES and isinstance(value, float):
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(value))
    if name == "peak_gpu_mem_mib" and isinstance(value, int):
        return units.show_size(value)
    return shell.join(map(str, value)) if isinstance(value, (list, tuple)) else str(value)
