"""Go back to an earlier submission: its environment, and its code against today's."""

from __future__ import annotations

import os

from tpython import environment, text
from tpython.errors import TpythonError
from tpython.jobs import code
from tpython.jobs.submissions import Submission
from tpython.workspace import kinds
from tpython.workspace.layout import Workspace


def environment_of(submission: Submission) -> environment.Env:
    """As it was, with the caller's secrets in place of those that were not kept."""
    _, secrets = environment.split_secrets(environment.of_caller())
    plain, _ = environment.split_secrets(submission.context.env)
    if missing := [name for name in submission.secret_names if name not in secrets]:
        text.say(f"secrets are not kept, and this shell does not set {text.some(missing)}.")
    return plain | secrets


def saved_code(submission: Submission, what: str, fix: str) -> dict[str, bytes]:
    """The submission's files, by their path under the root."""
    _check_kept(submission, what, fix)
    try:
        return code.read(submission)
    except FileNotFoundError:
        raise _no_longer_kept(what, fix) from None


def _check_kept(submission: Submission, what: str, fix: str) -> None:
    if not submission.workspace:
        raise TpythonError(f"{what} ran without frozen code, so none was saved.", fix)
    if not os.path.exists(code.path_of(submission)):
        raise _no_longer_kept(what, fix)


def _no_longer_kept(what: str, fix: str) -> TpythonError:
    return TpythonError(f"the code of {what} is no longer kept (see saved_code_cap).", fix)


def to_restore(submission: Submission, what: str) -> Workspace:
    """The submission's workspace, as one to make again from its saved code."""
    _check_kept(submission, what, "Add --fresh_code to run today's code.")
    assert submission.workspace
    return submission.workspace._replace(restored=code.path_of(submission))


def differences(saved: dict[str, bytes], root: str) -> dict[str, tuple[bytes, bytes | None]]:
    """Each saved file that is not today's: its content then, and now if it is still there."""
    found: dict[str, tuple[bytes, bytes | None]] = {}
    for name, then in saved.items():
        try:
            with open(f"{root}/{name}", "rb") as file:
                if (now := file.read()) != then:
                    found[name] = (then, now)
        except OSError:
            found[name] = (then, None)
    return found


def changed_code(submission: Submission) -> list[str]:
    """JSON is left out: a sweep's own results would count."""
    try:
        saved = code.read(submission)
    except FileNotFoundError:
        return []
    endings = (kinds.CODE | kinds.CONFIG) - {"json"}
    root = submission.workspace.root if submission.workspace else ""
    return [name for name in differences(saved, root) if kinds.suffix(name) in endings]
