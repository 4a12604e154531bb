"""Record a submission's code: the archive, and its diff against the commit."""

from __future__ import annotations

from contextlib import suppress

from tpython import store
from tpython.jobs import records, submissions
from tpython.jobs.submissions import Submission
from tpython.workspace import archive, layout, provenance


def record(submission: Submission) -> None:
    """Raises OSError."""
    if not submission.workspace:
        return
    manifest = layout.read_manifest(submission.workspace.folder)
    digest = archive.save(manifest)
    store.write_bytes(f"{submission.folder}/code", f"{digest}\n".encode())
    if patch := provenance.edits(manifest):
        store.write_bytes(f"{submission.folder}/edits.diff", patch)
    prune(submission.context.settings.saved_code_cap, digest)


def prune(cap_mib: int, spare: str = "") -> int:
    if not archive.exceed(cap_mib):
        return 0
    tokens = set()
    for host in records.hosts():
        for job_id in records.active_ids(host):
            with suppress(FileNotFoundError, store.UnreadableError):
                tokens.add(records.read(job_id).submission)
    return archive.prune(cap_mib, {spare, *map(submissions.code_digest, tokens)})
