"""Find, record and compare the code that a submission ran."""

from __future__ import annotations

import os
import re
from contextlib import suppress

from tpython.base import files, store, typed_json
from tpython.base.errors import TpythonError
from tpython.jobs import records, submissions
from tpython.jobs.records import Job
from tpython.jobs.submissions import Submission
from tpython.model import Workspace
from tpython.workspace import in_place, kinds, snapshot

_SHORT_DIFF = 32 << 10
_POINT_NAME = r"_[0-9a-f]{10}\b"  # Its end.


def path_of(submission: Submission) -> str:
    """Its snapshot's folder, which may have been pruned. Empty if it has none."""
    if submission.workspace and submission.workspace.snapshot:
        return f"{snapshot.folder()}/{submission.workspace.snapshot}"
    return ""


def read(submission: Submission) -> dict[str, bytes]:
    """The files, by their path under the root. Raises FileNotFoundError if any has been pruned."""
    workspace = submission.workspace
    if not (workspace and workspace.snapshot):
        raise FileNotFoundError
    taken = snapshot.read(workspace.snapshot)
    return {name: files.read(taken.copy_of(name)) for name in taken.under_root()}


def to_restore(
    submission: Submission, what: str, fix: str = "Add --fresh_code to run today's code."
) -> Workspace:
    """The submission's workspace, as one to make again from its saved code."""
    if not submission.workspace:
        raise TpythonError(f"{what} ran without frozen code, so none was saved.", fix)
    if not os.path.exists(path_of(submission)):
        raise TpythonError(f"the code of {what} is no longer kept (see saved_code_cap).", fix)
    return submission.workspace._replace(restored=path_of(submission))


def differences(saved: dict[str, bytes], root: str) -> dict[str, tuple[bytes, bytes | None]]:
    """Each saved file that is not today's: its content then, and now if it is still there."""
    found: dict[str, tuple[bytes, bytes | None]] = {}
    for name, then in saved.items():
        now = None
        with suppress(OSError), open(f"{root}/{name}", "rb") as file:
            now = file.read()
        if now != then:
            found[name] = (then, now)
    return found


def changed_since(submission: Submission) -> list[str]:
    """The code and configs that differ today. JSON is left out: a sweep's results would count."""
    endings = (kinds.CODE | kinds.CONFIG) - {"json"}
    changed: list[str] = []
    for own in submission.with_each_workspace():
        with suppress(FileNotFoundError):
            changed += differences(read(own), own.workspace.root if own.workspace else "")
    return [name for name in dict.fromkeys(changed) if kinds.suffix(name) in endings]


def workspace_of(job: Job) -> Workspace | None:
    """The one that had the job's code."""
    with suppress(store.UnreadableError):
        return in_place.read(job.folder) or submissions.of(job).workspace
    return None


def note_own(job: Job, workspace: Workspace) -> None:
    """For a job that runs other code than its submission's."""
    store.write(f"{job.folder}/workspace.json", typed_json.encode(workspace))
    identity(job)


def identity(job: Job) -> str:
    """A short text that is equal for equal code. Empty if the job's code was not frozen."""
    with suppress(store.UnreadableError):
        return identity_of(submissions.of(job)._replace(workspace=workspace_of(job)))
    return ""


def identity_of(submission: Submission) -> str:
    """It is worked out once, and then outlives the code."""
    if not ((workspace := submission.workspace) and workspace.snapshot):
        return ""
    path = f"{submission.folder}/code-id-{workspace.snapshot}"
    if not (found := files.read_if_there(path).decode()):
        found = _digest(workspace.snapshot)
        files.attempt(store.write_bytes, path, found.encode())
    return found


def _digest(snapshot_name: str) -> str:
    import hashlib

    try:
        parts = [
            # A file outside the project may lie elsewhere on another server.
            os.fsencode(os.path.basename(name) if name[0] == "/" else name)
            + hashlib.sha256(content).digest()
            for name, copy in snapshot.read(snapshot_name).copies().items()
            if _is_code(name)
            and not (_is_sweep_file(content := files.read(copy)) and name.endswith(".toml"))
        ]
    except FileNotFoundError:  # It was pruned, so it is only known to equal itself.
        parts = [snapshot_name.encode()]
    return hashlib.sha256(b"".join(sorted(parts))).hexdigest()[:7]


def _is_code(name: str) -> bool:
    """Source and the project's configs count. What a point has written does not."""
    ending = kinds.suffix(name)
    if kinds.stays_on_its_machine(name) or re.search(_POINT_NAME, name):
        return False
    is_config = ending in kinds.CONFIG and (ending != "json" or "conf" in name or "cfg" in name)
    return ending in kinds.CODE or (is_config and name[0] != "/")


def _is_sweep_file(content: bytes) -> bool:
    return bool(re.search(rb"(?m)^\W*command\s*=", content))


def edits_path(submission: Submission) -> str:
    """The file for its workspace's diff against the commit."""
    name = os.path.basename(submission.workspace.folder) if submission.workspace else ""
    return f"{submission.folder}/edits{name.removeprefix(submission.token)}.diff"


def lacks_edits(submission: Submission) -> bool:
    """Whether its diff against the commit is yet to be recorded."""
    workspace = submission.workspace
    edited = workspace and workspace.snapshot and workspace.commit and workspace.dirty
    if not (workspace and edited and os.path.lexists(f"{workspace.root}/.git")):
        return False  # Code that was sent may have come from a repository that is not here.
    return not os.path.exists(edits_path(submission))


def record_edits(submission: Submission, *, any_size: bool = False) -> None:
    """Raises OSError. A long diff, which every launch would repeat, waits until it is asked for."""
    if submission.workspace and lacks_edits(submission):
        from tpython.workspace import provenance

        with snapshot.locked():
            taken = snapshot.read(submission.workspace.snapshot)
            patch = provenance.edits(submission.workspace, taken)
        if any_size or len(patch) <= _SHORT_DIFF:
            store.write_bytes(edits_path(submission), patch)


def prune(cap_mib: int, spare: Submission | None = None) -> int:
    """Returns how many snapshots went. The code of `spare` stays."""
    from tpython.workspace import pruning

    return pruning.prune(cap_mib, lambda: _needed(spare))


def _needed(spare: Submission | None) -> set[str]:
    """The saved code of unfinished jobs."""
    covered, needed = range(0), set(map(path_of, spare.with_each_workspace() if spare else ()))
    for job_id in records.all_active():
        with suppress(FileNotFoundError, store.UnreadableError):
            if job_id not in covered:
                submission = submissions.read(records.read(job_id).submission)
                needed.update(map(path_of, submission.with_each_workspace()))
                covered = submission.ids
    return needed - {""}
