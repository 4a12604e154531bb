"""A submission's saved code: where it is, its diff against the commit, and the size cap."""

from __future__ import annotations

import os
from contextlib import suppress

from tpython import store
from tpython.jobs import records, submissions
from tpython.jobs.submissions import Submission
from tpython.workspace import archive, snapshot

_SHORT_DIFF = 32 << 10


def path_of(submission: Submission) -> str:
    """Its snapshot's folder, or its archive. That may have been pruned. Empty if it has none."""
    if submission.workspace and submission.workspace.snapshot:
        return f"{snapshot.folder()}/{submission.workspace.snapshot}"
    with suppress(OSError), open(f"{submission.folder}/code") as file:
        return archive.path_of(file.read().strip())
    return ""


def read(submission: Submission) -> dict[str, bytes]:
    """The files, by their path under the root. Raises FileNotFoundError if any has been pruned."""
    if not (submission.workspace and submission.workspace.snapshot):
        return archive.read(path_of(submission))
    taken, contents = snapshot.read(submission.workspace.snapshot), {}
    for name in taken.under_root():
        with open(taken.copy_of(name), "rb") as file:
            contents[name] = file.read()
    return contents


def lacks_edits(submission: Submission) -> bool:
    """Whether its diff against the commit is yet to be recorded."""
    workspace = submission.workspace
    edited = workspace and workspace.snapshot and workspace.commit and workspace.dirty
    return bool(edited) and not os.path.exists(f"{submission.folder}/edits.diff")


def record_edits(submission: Submission, *, any_size: bool = False) -> None:
    """Raises OSError. A long diff, which every launch would repeat, waits until it is asked for."""
    if submission.workspace and lacks_edits(submission):
        from tpython.workspace import provenance

        with snapshot.locked():
            taken = snapshot.read(submission.workspace.snapshot)
            patch = provenance.edits(submission.workspace, taken)
        if any_size or len(patch) <= _SHORT_DIFF:
            store.write_bytes(f"{submission.folder}/edits.diff", patch)


def prune(cap_mib: int, spare: Submission | None = None) -> int:
    """Returns how many snapshots and archives went. The code of `spare` stays."""
    from tpython.workspace import pruning

    return pruning.prune(cap_mib, lambda: _needed(spare))


def _needed(spare: Submission | None) -> set[str]:
    """The saved code of unfinished jobs."""
    tokens, needed = set(), {path_of(spare) if spare else ""}
    for host in records.hosts():
        for job_id in records.active_ids(host):
            with suppress(FileNotFoundError, store.UnreadableError):
                tokens.add(records.read(job_id).submission)
    for token in tokens:
        with suppress(store.UnreadableError):
            needed.add(path_of(submissions.read(token)))
    return needed - {""}
