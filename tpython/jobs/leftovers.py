"""Clear up a submission's workspaces: bring outputs back from a copy, and remove what is done."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress

from tpython.base import paths
from tpython.base.errors import TpythonError
from tpython.jobs import submissions
from tpython.jobs.records import Job
from tpython.jobs.submissions import Submission
from tpython.model import Workspace
from tpython.workspace import closing
from tpython.workspace.running import Run

Say = Callable[[str], None]


def after_job(job: Job, submission: Submission, say: Say) -> None:
    """Deal with what one job has left, while others of its submission may still need the code."""
    if job.host == paths.CLUSTER or job.state == "lost":  # No keeper has passed the notes on.
        with suppress(OSError, TpythonError):
            run_of(job, workspace_of(job, submission)).end(say)
    if submission.metrics_from:
        from tpython.jobs import written_files

        written_files.store_metrics(job)
    if submission.size > 1:
        bring_outputs_back(submission, say, job.id)


def run_of(job: Job, workspace: Workspace | None) -> Run:
    return Run(workspace, f"{job.folder}/library", str(job.id))


def workspace_of(job: Job, submission: Submission) -> Workspace | None:
    """The submission's, or the job's own if it is a point that resumed saved code."""
    shared = submission.workspace
    own = shared and f"{os.path.dirname(shared.folder)}/{submission.token}-{job.id}"
    return closing.read(own) if own and os.path.isdir(own) else submission.workspace


def bring_outputs_back(submission: Submission, say: Say, job_id: int) -> bool:
    """Empty the submission's copies, if it has any. False if a job is running in one."""
    folders = (space.folder for space in submission.all_workspaces if not space.in_place)
    if not (copies := list(filter(os.path.isdir, folders))):
        return True
    from tpython.workspace.copy_mode import outputs

    if submission.host == paths.CLUSTER and "r" in submissions.tally(submission.token):
        return False  # Locks do not always reach from one node to another.
    with submissions.alone_with(submission.token, submissions.RUNNING) as alone:
        for folder in copies if alone else ():
            for note in outputs.bring_back(folder, str(job_id)).notes:
                say(note)
    return alone


def close(submission: Submission, say: Say) -> list[str]:
    """Empty and remove the workspaces of a submission that is over. Returns what came back."""
    moved: list[str] = []
    keep = any(workspace.keep for workspace in submission.all_workspaces)
    with submissions.alone_with(submission.token, submissions.IN_USE) as alone:
        for folder in workspaces_of(submission):
            report = closing.close(folder, str(submission.first_id), keep or not alone, say)
            moved += report.moved
    return moved


def workspaces_of(submission: Submission) -> list[str]:
    """The folders of its own, and of those of the points that resumed saved code."""
    folders = [workspace.folder for workspace in submission.all_workspaces]
    for parent in set(map(os.path.dirname, folders)) if submission.sweep else ():
        names = (name for name in paths.names_in(parent) if name.startswith(submission.token))
        folders += [f"{parent}/{name}" for name in names if "." not in name]
    return list(dict.fromkeys(folders))


def kept_code_of(submission: Submission) -> list[str]:
    """The folders that --remove_temp_dir 0 has left of jobs that ran in their project."""
    kept = filter(None, (workspace.kept_code for workspace in submission.all_workspaces))
    return [
        f"{parent}/{name}"
        for parent in set(map(os.path.dirname, kept))
        for name in paths.names_in(parent)
        if name.startswith(submission.token) and name.endswith(".code")
    ]
