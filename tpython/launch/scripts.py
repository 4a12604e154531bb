"""The script that repeats a local run: printed by `--taskset_debug`, and saved with each job."""

from __future__ import annotations

import json
import os
from contextlib import suppress

from tpython import paths, store
from tpython.command import build, script, shell
from tpython.command.program import Program
from tpython.jobs.records import Job
from tpython.jobs.submissions import Context
from tpython.launch import code, surroundings
from tpython.plan import Placement
from tpython.request import Request
from tpython.workspace.in_job import commands
from tpython.workspace.layout import Workspace


def freezing(
    request: Request, program: Program, context: Context
) -> tuple[Workspace | None, list[str]]:
    """A stand-in for the workspace, and the lines of shell that make the real one."""
    lines = [f"cd {shell.quote(context.cwd)} || exit 125"]
    if program.experiment:
        lines.append(f"mkdir -p {shell.quote(program.experiment)} || exit 125")
    if not request.new_dir:
        return None, lines
    source = code.source_of([(request, program)], context)
    keep = "remove" if request.remove_temp_dir else "keep"
    arguments = [json.dumps(store.pack(source)), keep]
    if request.cwd == "copy":
        lines += script.freeze_lines(paths.step("freeze", *arguments))
        return Workspace(script.WORKSPACE, source.root), lines
    command = code.typed_command(request, program)
    others = commands.may_change_files(command, lambda name: _text_of(name, context.cwd))
    lines += script.freeze_lines(
        paths.step("snapshot", *arguments, "mixed" if others else "python")
    )
    shims = f"{script.WORKSPACE}/{commands.SHIMS_FOLDER}"
    return Workspace(script.WORKSPACE, source.root, in_place=True, shims=shims), lines


def _text_of(name: str, cwd: str) -> bytes:
    with suppress(OSError), open(os.path.join(cwd, name), "rb") as file:
        return file.read(1 << 17)
    return b""


def render(
    request: Request, program: Program, context: Context, placement: Placement, commit: str
) -> str:
    stand_in, before = freezing(request, program, context)
    where = code.locate(request, program, context, stand_in and stand_in._replace(commit=commit))
    plan = build.build(
        request, program, placement, where, context.env, port=surroundings.free_port(program)
    )
    log = request.log_file or (program.experiment and f"{program.experiment}/log.txt")
    if request.log_file:
        before.append(f"mkdir -p {shell.quote(os.path.dirname(log))} || exit 125")
    return script.render(
        surroundings.activated(plan, request, context),
        request.shell or "bash",
        title=f"{shell.quote(request.label)}, as tpython runs it. This script reserves no GPU.",
        before=before,
        log=log,
        finish=paths.step("finish") if stand_in else (),
    )


def save(job: Job, content: str) -> None:
    folder = job.request.taskset_scripts_dir
    if folder:
        os.makedirs(folder, exist_ok=True)
    path = f"{folder}/job-{job.id}.sh" if folder else f"{job.folder}/run.sh"
    store.write_bytes(path, os.fsencode(content), mode=0o700)
