"""Recover what crashes have stranded, and remove what is no longer needed."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Collection
from contextlib import suppress

from tpython import paths, store, text
from tpython.jobs import control, ending, ledger, records, submissions
from tpython.jobs.dependencies import has_succeeded
from tpython.process import tree
from tpython.workspace import closing

_UNCLAIMED_FOR = 3600
OWNER_FILE = "owner"


def recover(workspace_folders: Collection[str]) -> tuple[int, list[str]]:
    """How many files came back, and the workspaces that are left although no job needs them."""
    jobs = control.readable(control.all_active())
    busy = {job.submission for job in jobs if records.is_active(job)}
    # A job whose record cannot be read may still be running.
    unsure = set(control.all_active()) - {job.id for job in jobs}
    moved = 0
    left: list[str] = []
    tokens = set(paths.names_in(f"{paths.home()}/submissions"))
    for token in sorted(tokens):
        try:
            submission = submissions.read(token)
        except store.UnreadableError:
            continue
        if submission.host not in (paths.hostname(), paths.CLUSTER) or unsure.intersection(
            submission.ids
        ):
            continue
        if token in busy:
            if submission.host != paths.CLUSTER and submission.size > 1:
                ending.empty_workspace(submission, text.say, submission.first_id)
            continue
        with submissions.alone_with(token, submissions.IN_USE) as idle:
            # Looked at again under the lock: it may have been submitted since.
            idle = idle and not any(
                os.path.exists(records.marker(i, submission.host)) for i in submission.ids
            )
        if idle:
            moved += len(ending.close(submission, text.say))
            submissions.forget_secrets(token)
            left += filter(os.path.isdir, ending.workspaces_of(submission))
            left += ending.kept_code_of(submission)
    for parent in workspace_folders:
        for name in paths.names_in(parent):
            if name.partition("-")[0] not in tokens:
                moved += _recover_unclaimed(f"{parent}/{name}")
    return moved, left


def _recover_unclaimed(folder: str) -> int:
    """A workspace that a printed script made, whose shell has gone."""
    if folder.endswith(".done"):
        shutil.rmtree(folder, ignore_errors=True)
        return 0
    try:
        with open(f"{folder}/{OWNER_FILE}") as file:
            host, pid, born = file.read().split()
        if host != paths.hostname() or tree.birth(int(pid)) == born:
            return 0
        keep = closing.read(folder).keep
    except (OSError, ValueError, store.UnreadableError):
        return 0
    report = closing.close(folder, os.path.basename(folder), keep_copy=keep)
    for note in report.notes:
        text.say(note)
    return len(report.moved)


def remove_aborted(workspace_folders: Collection[str]) -> None:
    """What a launcher had frozen when it was killed. No job ever ran in it."""
    for token in paths.names_in(f"{paths.home()}/submissions"):
        folder = paths.submission(token)
        with suppress(FileNotFoundError):
            if (
                os.listdir(folder) == ["lock"]
                and time.time() - os.stat(folder).st_mtime > _UNCLAIMED_FOR
            ):
                made = (f"{top}/{token}{end}" for top in workspace_folders for end in ("", ".code"))
                for doomed in (*made, folder):
                    shutil.rmtree(doomed, ignore_errors=True)


def prune(older_than: float) -> int:
    """Remove finished runs with their logs, a whole submission at a time. Returns how many."""
    awaited = {i for job in control.readable(control.all_active()) for i in job.after}
    succeeded, removed = set(), 0
    for token in paths.names_in(f"{paths.home()}/submissions"):
        try:
            submission = submissions.read(token)
            jobs = [
                records.read(job_id)
                for job_id in submission.ids
                if os.path.isdir(paths.job(job_id))
            ]
        except (FileNotFoundError, store.UnreadableError):
            continue
        if any(records.is_active(job) or job.id in awaited for job in jobs):
            continue
        if any(max(job.ended, job.submitted) > time.time() - older_than for job in jobs):
            continue
        with submissions.alone_with(token, submissions.IN_USE) as idle:
            spaces = ending.workspaces_of(submission)
            if not (idle and all(closing.close(folder, token).complete for folder in spaces)):
                continue
            for folder in ending.kept_code_of(submission):
                closing.remove(folder)
        succeeded |= {job.id for job in jobs if has_succeeded(job)}
        _remember(submission.sweep, succeeded)
        for folder in (*(job.folder for job in jobs), submission.folder):
            shutil.rmtree(folder, ignore_errors=True)
        removed += len(jobs)
    return removed


def _remember(sweep: str, succeeded: Collection[int]) -> None:
    """A sweep must not run a point again only because its record has gone."""
    for found in ledger.every() if sweep else ():
        if found.name == sweep:
            with ledger.editing(found.name, found.root) as book:
                for jobs in book.points.values():
                    jobs.update(
                        {
                            point: ledger.PRUNED
                            for point, job_id in jobs.items()
                            if job_id in succeeded
                        }
                    )
                ledger.write(book)
