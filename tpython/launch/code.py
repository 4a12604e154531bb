"""Freeze a job's code, and say where the job finds it."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tpython.base import environment, paths
from tpython.command import interpreter, shell
from tpython.model import Code, Context, JobSpec, Program, Request, Workspace
from tpython.workspace import configs, experiment
from tpython.workspace.in_job import commands

if TYPE_CHECKING:
    from tpython.workspace.freeze import Source


def source_of(spec: JobSpec) -> Source:
    """What to freeze for a job."""
    from tpython.workspace import freeze

    request, program, context, _, saved = spec[:5]
    root, wide = freeze.find_root(context.cwd, program.script if request.kind == "script" else "")
    source = freeze.Source(root, wide, experiment=program.experiment, sent=bool(request.origin))
    if saved:
        source = source._replace(
            root=saved.root, saved=saved.restored, commit=saved.commit, dirty=saved.dirty
        )
    resumes = (
        program.experiment and not request.fresh_code and (not saved or saved.has_just_arrived)
    )
    if resumes and (own := experiment.saved_code(program.experiment)):
        source = source._replace(saved=own, commit="", dirty=False)
    return with_files_of(spec, source)


def with_files_of(spec: JobSpec, source: Source) -> Source:
    """`source` with the job's script, and the configs that its arguments name."""
    script = spec.program.script
    if script and script not in source.scripts and paths.inside(script, source.root):
        source = source._replace(scripts=(*source.scripts, script))
    named = dict.fromkeys(configs.present(_words(spec.request), spec.context.cwd))
    new = [path for path in named if path not in source.configs]
    return source._replace(configs=(*source.configs, *new)) if new else source


def _words(request: Request) -> Sequence[str]:
    return () if request.kind == "each" else request.args


def freeze_for(spec: JobSpec, source: Source, name: str) -> Workspace:
    from tpython.workspace import freeze

    request, context = spec.request, spec.context
    in_place, keep = request.cwd != "copy", not request.remove_temp_dir
    use = freeze.Use(name, context.env, in_place, keep, request.quiet, spec.after)
    return freeze.freeze(source, context.settings, use)


def notes_on(workspace: Workspace | None, program: Program) -> list[str]:
    """Mark the experiment's folder with the commit. Returns what the user should know."""
    if not (workspace and program.experiment):
        return []
    if workspace.restored and paths.inside(workspace.restored, program.experiment):
        return [f"resuming with the code saved in {workspace.restored}; --fresh_code runs today's."]
    return list(filter(None, [experiment.note_commit(program.experiment, workspace.commit)]))


def locate(spec: JobSpec, workspace: Workspace | None) -> Code:
    """Say where a job finds its code."""
    request, program, context = spec[:3]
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
