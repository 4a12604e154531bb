"""Write a plan as text: the line of `--basic`, and the script of `--taskset_debug` and run.sh."""

from __future__ import annotations

import json
import os
import re

from tpython.base import paths, secrets, store, text, typed_json
from tpython.command import shell
from tpython.jobs.records import Job
from tpython.launch import code
from tpython.launch.plan import make_plan
from tpython.model import Code, JobSpec, Placement, Preload, Request, Workspace
from tpython.workspace import copying, library


def one_line(spec: JobSpec, placement: Placement, here: str) -> str:
    if spec.program.probes:
        text.say("this line lacks what --write_metas would add; --taskset_debug asks the script.")
    plan = make_plan(spec, placement, Code(spec.context.cwd))
    for note in plan.notes:
        text.say(note)
    hidden = secrets.split(plan.env)[1]
    if unset := [name for name in hidden if os.environ.get(name) != hidden[name]]:
        text.say(f"this line takes {text.some(unset)} from your shell. Set that first.")
    return shell.one_line(plan, here) + "\n"


def freezing(spec: JobSpec, commit: str = "") -> tuple[Code, list[str]]:
    """Where a script's job finds its code, and the lines of shell that freeze it first."""
    request, program, context = spec[:3]
    lines = [f"cd {shell.quote(context.cwd)} || exit 125"]
    if program.experiment:
        lines.append(f"mkdir -p {shell.quote(program.experiment)} || exit 125")
    if not request.new_dir:
        lines.append("workspace=$(mktemp -d) || exit 125")
        return Code(context.cwd, preload=Preload(library.path(), shell.WORKSPACE)), lines
    source, in_place = code.source_of(spec), request.cwd != "copy"
    words = [json.dumps(typed_json.encode(source)), "remove" if request.remove_temp_dir else "keep"]
    step = paths.step("freeze", "project" if in_place else "copy", *words)
    rsync = shell.join(copying.command(source.root, "SNAPSHOT/code"))
    lines += [
        "",
        "# Freeze the code. This lists the files that have changed since the last snapshot for:",
        f"#   {rsync}",
        f'workspace=$({shell.join(step)} "$$") || exit',
        'library=$(readlink "$workspace/library")',
    ]
    stand_in = Workspace(shell.WORKSPACE, source.root, commit, in_place=in_place)
    preload = Preload(shell.LIBRARY, stand_in.notes, shell.WORKSPACE if in_place else "")
    return code.locate(spec, stand_in, preload), lines


def finishing(request: Request) -> list[str]:
    """The command that takes the script's `$workspace` when the job has ended."""
    return paths.step("finish" if request.new_dir else "finish_unfrozen")


def whole_script(spec: JobSpec, placement: Placement, commit: str) -> str:
    request, program = spec.request, spec.program
    where, before = freezing(spec, commit)
    log = request.log_file or (program.experiment and f"{program.experiment}/log.txt")
    if request.log_file:
        before.append(f"mkdir -p {shell.quote(os.path.dirname(log))} || exit 125")
    return shell.script(
        make_plan(spec, placement, where),
        request.shell or "bash",
        title=f"{shell.quote(request.label)}, as tpython runs it. This script reserves no GPU.",
        before=before,
        log=log,
        finish=finishing(request),
    )


def save_script(job: Job, content: str) -> None:
    if folder := job.request.taskset_scripts_dir:
        os.makedirs(folder, exist_ok=True)
    write_script(f"{folder}/job-{job.id}.sh" if folder else f"{job.folder}/run.sh", job, content)


def write_script(path: str, job: Job, content: str, *, to_run: bool = False) -> None:
    """Without the job's secrets. If it is `to_run`, it hands over to a whole copy for a while."""
    if job.without_secrets() != job:
        guard = (
            f"echo 'tpython: fill in each {secrets.HIDDEN}, and delete this line.' >&2; exit 125"
        )
        if to_run:
            whole = f"{paths.private(os.path.dirname(job.secrets_file))}/job-{job.id}.sh"
            store.write_bytes(whole, os.fsencode(content))
            guard = f"[[ -f {shell.quote(whole)} ]] && exec bash {shell.quote(whole)}\n{guard}"
        header, body = re.split(r"(?m)^(?!#)", secrets.hide(content, job.secret_values), maxsplit=1)
        content = f"{header}{guard}\n{body}"
    store.write_bytes(path, os.fsencode(content), mode=0o700)
