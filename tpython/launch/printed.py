"""Write a plan as text: the line of `--basic`, and the script of `--taskset_debug` and run.sh."""

from __future__ import annotations

import json
import os
from contextlib import suppress

from tpython.base import paths, store, text
from tpython.command import script, shell
from tpython.jobs.records import Job
from tpython.launch import code
from tpython.launch.plan import make_plan
from tpython.model import Code, JobSpec, Placement, Workspace
from tpython.workspace import copying
from tpython.workspace.in_job import commands


def one_line(spec: JobSpec, placement: Placement, here: str) -> str:
    if spec.program.probes:
        text.say("this line lacks what --write_metas would add; --taskset_debug asks the script.")
    plan = make_plan(spec, placement, Code(spec.context.cwd))
    for note in plan.notes:
        text.say(note)
    return shell.one_line(plan, here) + "\n"


def freezing(spec: JobSpec, commit: str = "") -> tuple[Code, list[str]]:
    """Where a script's job finds its code, and the lines of shell that freeze it first."""
    request, program, context = spec[:3]
    lines = [f"cd {shell.quote(context.cwd)} || exit 125"]
    if program.experiment:
        lines.append(f"mkdir -p {shell.quote(program.experiment)} || exit 125")
    if not request.new_dir:
        return Code(context.cwd), lines
    source, in_place = code.source_of(spec), request.cwd != "copy"
    words = [json.dumps(store.pack(source)), "remove" if request.remove_temp_dir else "keep"]
    if in_place:
        command = code.typed_command(request, program)
        mixed = commands.may_change_files(command, lambda name: _text_of(name, context.cwd))
        words.append("mixed" if mixed else "python")
    step = paths.step("snapshot" if in_place else "freeze", *words)
    rsync = shell.join(copying.command(source.root, "SNAPSHOT/code"))
    lines += [
        "",
        "# Freeze the code. This lists the files that have changed since the last snapshot for:",
        f"#   {rsync}",
        f'workspace=$({shell.join(step)} "$$") || exit',
    ]
    shims = f"{script.WORKSPACE}/{commands.SHIMS_FOLDER}"
    stand_in = Workspace(script.WORKSPACE, source.root, commit, in_place=in_place, shims=shims)
    return code.locate(spec, stand_in), lines


def _text_of(name: str, cwd: str) -> bytes:
    with suppress(OSError), open(os.path.join(cwd, name), "rb") as file:
        return file.read(1 << 17)
    return b""


def whole_script(spec: JobSpec, placement: Placement, commit: str) -> str:
    request, program = spec.request, spec.program
    where, before = freezing(spec, commit)
    log = request.log_file or (program.experiment and f"{program.experiment}/log.txt")
    if request.log_file:
        before.append(f"mkdir -p {shell.quote(os.path.dirname(log))} || exit 125")
    return script.render(
        make_plan(spec, placement, where),
        request.shell or "bash",
        title=f"{shell.quote(request.label)}, as tpython runs it. This script reserves no GPU.",
        before=before,
        log=log,
        finish=paths.step("finish") if request.new_dir else (),
    )


def save_script(job: Job, content: str) -> None:
    if folder := job.request.taskset_scripts_dir:
        os.makedirs(folder, exist_ok=True)
    path = f"{folder}/job-{job.id}.sh" if folder else f"{job.folder}/run.sh"
    store.write_bytes(path, os.fsencode(content), mode=0o700)
