"""Compare frozen code with the project when a job starts, and say how it stands."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tpython.base import paths, text
from tpython.jobs.records import Job
from tpython.launch.code import typed_command
from tpython.model import Context, Program, Request, Workspace
from tpython.workspace.in_job import commands
from tpython.workspace.job_files import JobFiles


class Begun(NamedTuple):
    """How a job's frozen code stands when it starts."""

    files: JobFiles | None = None  # For a job that runs in its project.
    arguments: Mapping[int, str] = {}  # For one in a copy: those to point at it, by position.
    changed: Sequence[str] = ()
    note: str = ""


def _catch_up(request: Request, cwd: str, workspace: Workspace) -> tuple[dict[int, str], list[str]]:
    """For a copy that was made earlier: link what has appeared since, and compare its configs.

    Returns the arguments to point at the copy, by position, and the files that have changed.
    """
    from tpython.workspace.copy_mode import arguments, links
    from tpython.workspace.copy_mode.manifest import read_manifest

    manifest = read_manifest(workspace.folder)
    links.add(workspace, manifest.files, with_code=False)
    frozen, changed = arguments.frozen_arguments(
        manifest, () if request.kind == "each" else request.args, cwd
    )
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
    was_sent = request.origin and paths.inside(workspace.restored, paths.home())
    if workspace.restored and not was_sent:
        return f"saved {what}"
    at = f" at {workspace.commit[:7]}{' + edits' * workspace.dirty}" if workspace.commit else ""
    return f"{what} {'as sent' if was_sent else 'frozen'}{at}"


def begin_run(job: Job, context: Context, workspace: Workspace, *, late: bool) -> Begun:
    """Get the frozen code ready for a job that is about to start. If `late`, it has waited."""
    request, compares = job.request, late or bool(workspace.restored)
    if not workspace.in_place:
        frozen, changed = _catch_up(request, context.cwd, workspace) if compares else ({}, [])
        return Begun(None, frozen, changed, _copy_note(changed) if changed else "")
    files, command = JobFiles(workspace, str(job.id)), typed_command(request, job.program)
    files.begin(runs_programs=files.may_change_files(command, context.cwd))
    changed = files.changed() if compares else []
    return Begun(files, {}, changed, files.changed_note(changed) if changed else "")


def _copy_note(changed: Sequence[str]) -> str:
    return (
        f"changed since the code was frozen: {text.some(changed)}. The job reads the frozen "
        "form of a file that its arguments name or that it finds beside its code, and today's form "
        "of one that it opens or starts by a relative path."
    )
