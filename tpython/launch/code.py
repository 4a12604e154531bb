"""Freeze a job's code, and say where the job finds it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from tpython.base import paths, store
from tpython.jobs import records
from tpython.model import Code, JobSpec, Preload, Program, Request, Workspace
from tpython.workspace import configs, experiment

if TYPE_CHECKING:
    from tpython.workspace.freeze import Source


def source_of(spec: JobSpec) -> Source:
    """What to freeze for a job."""
    from tpython.workspace import freeze

    request, program, context, _, saved = spec[:5]
    root, wide = freeze.find_root(context.cwd, program.script if request.kind == "script" else "")
    source = freeze.Source(root, wide, experiment=program.experiment, sent=bool(context.origin))
    if saved:
        source = source._replace(
            root=saved.root, saved=saved.restored, commit=saved.commit, dirty=saved.dirty
        )
    resumes = program.experiment and not request.fresh_code and (not saved or saved.is_sent_code)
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
    use = freeze.Use(name, context.env, in_place, keep, request.quiet, _awaited(spec.after))
    return freeze.freeze(source, context.settings, use)


def _awaited(after: Sequence[int]) -> tuple[int, ...]:
    """The jobs of --after, those that they waited for, and so on."""
    found, unread = set(after), list(after)
    while unread:
        with suppress(FileNotFoundError, store.UnreadableError):
            earlier = set(records.read(unread.pop()).after) - found
            found |= earlier
            unread += earlier
    return tuple(found)


def notes_on(workspace: Workspace | None, program: Program) -> list[str]:
    """Mark the experiment's folder with the commit. Returns what the user should know."""
    if not (workspace and program.experiment):
        return []
    if workspace.restored and paths.inside(workspace.restored, program.experiment):
        return [f"resuming with the code saved in {workspace.restored}; --fresh_code runs today's."]
    return list(filter(None, [experiment.note_commit(program.experiment, workspace.commit)]))


def locate(spec: JobSpec, workspace: Workspace | None, preload: Preload | None) -> Code:
    """Say where a job finds its code."""
    request, program, context = spec[:3]
    if not workspace or workspace.in_place:
        return Code(context.cwd, commit=workspace.commit if workspace else "", preload=preload)
    cwd, script = context.cwd, ""
    if request.cwd == "copy":
        cwd = workspace.copy_of(cwd if paths.inside(cwd, workspace.root) else workspace.root)
    if request.kind != "module" and program.script and paths.inside(program.script, workspace.root):
        whole_folder = os.path.isdir(os.path.join(context.cwd, request.target))
        script = workspace.copy_of(
            os.path.dirname(program.script) if whole_folder else program.script
        )
    return Code(cwd, script, workspace.hook, workspace.commit, preload=preload)


def describe(workspace: Workspace | None, *, was_sent: bool) -> str:
    """How the job's code stands, for its start line."""
    if not workspace:
        return "code not frozen"
    was_sent = was_sent and paths.inside(workspace.restored, paths.home())
    if workspace.restored and not was_sent:
        return "saved code"
    words = "code as sent" if was_sent else "code frozen"
    if workspace.commit:
        words += f" at {workspace.commit[:7]}{' + edits' if workspace.dirty else ''}"
    return words
