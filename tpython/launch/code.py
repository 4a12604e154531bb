"""Ready a job's code: ask for its metadata, freeze it, and say where the job finds it."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tpython import environment, paths, text
from tpython.command import interpreter, shell
from tpython.command.build import Code
from tpython.command.program import Program
from tpython.jobs.records import Job
from tpython.jobs.submissions import Context
from tpython.request import Request
from tpython.workspace import configs, experiment
from tpython.workspace.in_job import commands
from tpython.workspace.job_files import JobFiles
from tpython.workspace.layout import Workspace

if TYPE_CHECKING:
    from tpython.workspace.freeze import Source


class Begun(NamedTuple):
    """How a job's frozen code stands when it starts."""

    files: JobFiles | None = None  # For a job that runs in its project.
    arguments: Mapping[int, str] = {}  # For one in a copy: those to point at it, by position.
    changed: Sequence[str] = ()
    note: str = ""


def probed(
    request: Request, program: Program, context: Context, gpus: Sequence[int], count: int
) -> Program:
    """Ask the script, on the first of the `gpus` that it holds. It is going to have `count`."""
    if not program.probes:
        return program
    from tpython.command import metadata

    env = side_environment(context, gpus)
    return metadata.probe(request, program, count, context.cwd, env, context.settings.probe_time)


def side_environment(context: Context, gpus: Sequence[int]) -> dict[str, str]:
    first = "".join(map(str, gpus[:1]))
    return context.env | {"CUDA_VISIBLE_DEVICES": first, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def hook_variables(workspace: Workspace | None, context: Context, job_id: int) -> dict[str, str]:
    """What makes a question to the job's script reach its frozen form."""
    if not (workspace and workspace.in_place):
        return {}
    path = ":".join(filter(None, [workspace.hook, context.env.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, environment.JOB_ID: str(job_id)}


def source_of(
    jobs: Sequence[tuple[Request, Program]], context: Context, saved: Workspace | None = None
) -> Source:
    """What to freeze for these jobs, which share a workspace."""
    from tpython.workspace import freeze

    request, program = jobs[0]
    root, wide = freeze.find_root(context.cwd, program.script if request.kind == "script" else "")
    scripts = dict.fromkeys(p.script for _, p in jobs if p.script and paths.inside(p.script, root))
    # Only what names a config is looked at, since a sweep may have 100,000 jobs.
    words = dict.fromkeys(tuple(_words(r)) for r, _ in jobs)
    named = dict.fromkeys(path for args in words for path in configs.present(args, context.cwd))
    source = freeze.Source(root, wide, tuple(scripts), program.experiment, tuple(named))
    if saved:
        return source._replace(
            root=saved.root, saved=saved.restored, commit=saved.commit, dirty=saved.dirty
        )
    if program.experiment and not request.fresh_code:
        return source._replace(saved=experiment.saved_code(program.experiment))
    return source


def _words(request: Request) -> Sequence[str]:
    return () if request.kind == "each" else request.args


def freeze_for(
    request: Request, source: Source, context: Context, name: str, after: Sequence[int] = ()
) -> Workspace:
    from tpython.workspace import freeze

    in_place, keep = request.cwd != "copy", not request.remove_temp_dir
    use = freeze.Use(name, context.env, in_place, keep, request.quiet, tuple(after))
    return freeze.freeze(source, context.settings, use)


def notes_on(workspace: Workspace | None, program: Program) -> list[str]:
    """Marks the experiment's folder with the commit. Returns what the user should know."""
    if not (workspace and program.experiment):
        return []
    if workspace.restored and paths.inside(workspace.restored, program.experiment):
        return [f"resuming with the code saved in {workspace.restored}; --fresh_code runs today's."]
    return list(filter(None, [experiment.note_commit(program.experiment, workspace.commit)]))


def locate(
    request: Request, program: Program, context: Context, workspace: Workspace | None
) -> Code:
    if not workspace:
        return Code(context.cwd)
    if workspace.in_place:
        return _in_place(request, program, context, workspace)
    cwd, script = context.cwd, ""
    if request.cwd == "copy":
        cwd = workspace.copy_of(cwd if paths.inside(cwd, workspace.root) else workspace.root)
    if request.kind != "module" and program.script and paths.inside(program.script, workspace.root):
        whole_folder = os.path.isdir(os.path.join(context.cwd, request.target))
        script = workspace.copy_of(
            os.path.dirname(program.script) if whole_folder else program.script
        )
    return Code(cwd, script, workspace.hook, workspace.commit)


def _in_place(request: Request, program: Program, context: Context, workspace: Workspace) -> Code:
    code = Code(context.cwd, hook=workspace.hook, commit=workspace.commit)
    command = typed_command(request, program)
    # A node may lack the Python that tpython runs in.
    theirs = request.slurm and interpreter.find_python(context.env, context.cwd)
    runner = commands.runner_words(theirs or sys.executable, workspace.folder)
    is_python = request.is_python or (request.kind == "exec" and commands.is_python(request.target))
    if not is_python and context.env.get("PATH"):
        path = f"{workspace.shims}:{context.env['PATH']}"
        code = code._replace(env={"PATH": path, environment.HOOK_VARIABLE: workspace.hook})
    if request.kind == "each":
        last = f'"${environment.HOOK_VARIABLE}"/../{commands.RUNNER}'
        prefix = f"{shell.join(runner[:-1])} {last}"
        lines = (commands.before_each_script(line, prefix) for line in request.args)
        return code._replace(shell_lines=tuple(lines))
    needs_runner = commands.skips_hook(command) or (
        not is_python
        and (
            "/" in request.target
            or any(commands.shell_input(command))
            or bool(commands.named_inputs(request.args, configs.ENDINGS))
        )
    )
    return code._replace(runner=tuple(runner)) if needs_runner else code


def typed_command(request: Request, program: Program) -> list[str]:
    """The job's command without its launcher, to judge what kind of program it starts."""
    if request.kind == "each":
        return ["sh", "-c", "\n".join(request.args)]
    if request.kind == "exec":
        return [request.target, *request.args]
    return [program.python, *request.python_flags]


def catch_up(request: Request, cwd: str, workspace: Workspace) -> tuple[dict[int, str], list[str]]:
    """For a copy that was made earlier: link what has appeared since, and compare its configs.

    Returns the arguments to point at the copy, by position, and the files that have changed.
    """
    from tpython.workspace.copy_mode import arguments, links
    from tpython.workspace.copy_mode.manifest import read_manifest

    manifest = read_manifest(workspace.folder)
    links.add(workspace, manifest.files, with_code=False)
    frozen, changed = arguments.frozen_arguments(manifest, _words(request), cwd)
    if request.kind == "each" and request.cwd != "copy":
        # Shell text is never rewritten, so the scripts that it names are today's.
        scripts = re.findall(r"[\w./-]+\.(?:py|sh)\b", " ".join(request.args))
        changed += arguments.edited(manifest, scripts, cwd)
    return frozen, changed


def describe(request: Request, program: Program, workspace: Workspace | None) -> str:
    if not workspace:
        return "code not frozen"
    if workspace.in_place and commands.skips_hook(typed_command(request, program)):
        return "code not frozen (-I, -E and -S need --cwd copy for that)"
    # Other programs read the project's files.
    what = "Python code" if workspace.in_place and not request.is_python else "code"
    if workspace.restored:
        return f"saved {what}"
    at = f" at {workspace.commit[:7]}{' + edits' * workspace.dirty}" if workspace.commit else ""
    return f"{what} frozen{at}"


def begin_run(job: Job, context: Context, workspace: Workspace, *, late: bool) -> Begun:
    """Get the frozen code ready for a job that is about to start. If `late`, it has waited."""
    request, compares = job.request, late or bool(workspace.restored)
    if not workspace.in_place:
        frozen, changed = catch_up(request, context.cwd, workspace) if compares else ({}, [])
        return Begun(None, frozen, changed, changed_note(changed) if changed else "")
    files, command = JobFiles(workspace, str(job.id)), typed_command(request, job.program)
    files.begin(runs_programs=files.may_change_files(command, context.cwd))
    changed = files.changed() if compares else []
    return Begun(files, {}, changed, files.changed_note(changed) if changed else "")


def changed_note(changed: Sequence[str]) -> str:
    return (
        f"changed since the code was frozen: {text.some(changed)}. The job reads the frozen "
        "form of a file that its arguments name or that it finds beside its code, and today's form "
        "of one that it opens or starts by a relative path."
    )
