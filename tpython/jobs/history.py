"""Go back to an earlier submission: its environment, and its code against today's."""

from __future__ import annotations

import os

from tpython import environment, text
from tpython.errors import TpythonError
from tpython.jobs import submissions
from tpython.jobs.submissions import Submission
from tpython.workspace import archive, kinds
from tpython.workspace.layout import Workspace


def environment_of(submission: Submission) -> environment.Env:
    """As it was, with the caller's secrets in place of those that were not kept."""
    _, secrets = environment.split_secrets(environment.of_caller())
    plain, _ = environment.split_secrets(submission.context.env)
    if missing := [name for name in submission.secret_names if name not in secrets]:
        text.say(f"secrets are not kept, and this shell does not set {text.some(missing)}.")
    return plain | secrets


def saved_code(submission: Submission, what: str, fix: str) -> str:
    """The digest of the submission's code."""
    if not submission.workspace:
        raise TpythonError(f"{what} ran without frozen code, so none was saved.", fix)
    digest = submissions.code_digest(submission.token)
    if not digest and os.path.isdir(submission.workspace.folder):
        from tpython.jobs import code

        code.record(submission)  # The job has only just started, or its disk was full.
        digest = submissions.code_digest(submission.token)
    if not os.path.exists(archive.path_of(digest)):
        raise TpythonError(f"the code of {what} is no longer kept (see saved_code_cap).", fix)
    return digest


def to_restore(submission: Submission, what: str) -> Workspace:
    """The submission's workspace, as one to make again from its archive."""
    digest = saved_code(submission, what, "Add --fresh_code to run today's code.")
    assert submission.workspace
    return submission.workspace._replace(restored=archive.path_of(digest))


def differences(digest: str, root: str) -> dict[str, tuple[bytes, bytes | None]]:
    """Each saved file that is not today's: its content then, and now if it is still there."""
    found: dict[str, tuple[bytes, bytes | None]] = {}
    for name, then in archive.read(digest).items():
        try:
            with open(f"{root}/{name}", "rb") as file:
                if (now := file.read()) != then:
                    found[name] = (then, now)
        except OSError:
            found[name] = (then, None)
    return found


def changed_code(submission: Submission) -> list[str]:
    """JSON is left out: a sweep's own results would count."""
    digest = submissions.code_digest(submission.token)
    if not (submission.workspace and os.path.exists(archive.path_of(digest))):
        return []
    endings = (kinds.CODE | kinds.CONFIG) - {"json"}
    return [
        name
        for name in differences(digest, submission.workspace.root)
        if kinds.suffix(name) in endings
    ]
