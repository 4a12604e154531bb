"""Recover what crashes have stranded, and remove what is no longer needed."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from tpython.backends import protocol
from tpython.base import paths, runtime, store, text
from tpython.control import actions
from tpython.jobs import crashes, leftovers, records, submissions
from tpython.jobs.records import Job
from tpython.process import tree
from tpython.workspace import closing

_UNCLAIMED_FOR = 3600
OWNER_FILE = "owner"


def recover(workspace_folders: Collection[str]) -> tuple[int, list[str]]:
    """Close the workspaces of ended jobs. Returns how many files came back, and what is kept."""
    crashes.clear_killed_drafts()
    jobs = list(actions.readable(records.all_active()))
    busy = {job.submission for job in jobs if records.is_active(job)}
    # A job whose record cannot be read may still be running.
    unsure = set(records.all_active()) - {job.id for job in jobs}
    moved = 0
    left: list[str] = []
    tokens = set(paths.names_in(f"{paths.home()}/submissions"))
    for token in sorted(tokens):
        try:
            submission = submissions.read(token)
        except store.UnreadableError:
            continue
        if submission.host not in protocol.reachable_hosts() or unsure.intersection(submission.ids):
            continue
        if token in busy:
            if submission.size > 1:
                leftovers.bring_outputs_back(submission, text.say, submission.first_id)
            continue
        with submissions.alone_with(token, submissions.IN_USE) as idle:
            # Looked at again under the lock: it may have been submitted since.
            idle = idle and not any(
                os.path.exists(records.marker(i, submission.host)) for i in submission.ids
            )
        if idle:
            moved += len(leftovers.close(submission, text.say))
            submissions.delete_secrets(token)
            left += filter(os.path.isdir, leftovers.workspaces_of(submission))
            left += leftovers.kept_code_of(submission)
    for parent in workspace_folders:
        for name in paths.names_in(parent):
            if name.partition("-")[0] not in tokens:
                moved += _recover_unclaimed(f"{parent}/{name}")
    return moved, left


def _recover_unclaimed(folder: str) -> int:
    """Close a workspace that a printed script made, if its shell has gone."""
    if folder.endswith(closing.REMOVED):
        paths.remove_tree(folder)
        return 0
    try:
        with open(f"{folder}/{OWNER_FILE}") as file:
            host, pid, born = file.read().split()
        if host != paths.hostname() or tree.birth(int(pid)) == born:
            return 0
        keep = closing.read(folder).keep
    except (OSError, ValueError, store.UnreadableError):
        return 0
    return len(closing.close(folder, os.path.basename(folder), keep, text.say).moved)


def remove_aborted(workspace_folders: Collection[str]) -> None:
    """Remove what a launcher had frozen when it was killed, and copies of tpython nobody needs."""
    runtime.remove_unused()
    for token in paths.names_in(f"{paths.home()}/submissions"):
        folder = paths.submission(token)
        with suppress(FileNotFoundError):
            if (
                os.listdir(folder) == ["lock"]
                and time.time() - os.stat(folder).st_mtime > _UNCLAIMED_FOR
            ):
                made = (f"{top}/{token}{end}" for top in workspace_folders for end in ("", ".code"))
                for doomed in (*made, folder):
                    paths.remove_tree(doomed)


def prune(older_than: float, keep_rows: Callable[[str, list[Job]], None]) -> int:
    """Remove finished runs with their logs, a whole submission at a time. Returns how many.

    `keep_rows` first gets a sweep's name and the jobs that it is about to lose.
    """
    awaited = {i for job in actions.readable(records.all_active()) for i in job.after}
    awaited |= {int(j.request.reservation or 0) for j in actions.readable(records.all_active())}
    removed = 0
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
            spaces = leftovers.workspaces_of(submission)
            if not (
                idle
                and all(closing.close(folder, token, False, text.say).complete for folder in spaces)
            ):
                continue
            for folder in leftovers.kept_code_of(submission):
                closing.remove(folder)
        if submission.sweep:
            keep_rows(submission.sweep, jobs)
        for folder in (*(job.folder for job in jobs), submission.folder):
            paths.remove_tree(folder)
        removed += len(jobs)
    runtime.remove_unused()
    return removed
