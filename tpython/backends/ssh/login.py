"""On the server: give a request the environment of a login, and find the job's Python."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress

from tpython.base import paths
from tpython.base.errors import TpythonError

_MARK, _LIMIT = "--tpython-environment--", 20


def take_on_environment() -> None:
    """ssh runs a command without the profile, where a lab may have set TPYTHON_SHARED_DIR.

    If the profile never gets to our command, as when it starts another shell, ssh's stays.
    """
    with open(os.memfd_create("environment"), "w+b") as output:
        with suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(
                [os.environ.get("SHELL", "sh"), "-l", "-c", f"echo {_MARK}; exec env -0"],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                timeout=_LIMIT,
            )
        output.seek(0)
        entries = os.fsdecode(output.read()).partition(f"{_MARK}\n")[2].split("\0")[:-1]
    found = dict(entry.split("=", 1) for entry in entries if "=" in entry[1:])
    if "PATH" in found:  # A profile may set it anew, without what ssh or an rc file had added.
        folders = f"{found['PATH']}:{os.environ.get('PATH', '')}".split(":")
        found["PATH"] = ":".join(dict.fromkeys(filter(None, folders)))
    os.environ.update(found)
    paths.anchor()


def find_python(candidates: Sequence[str], server: str) -> str:
    for path in map(os.path.expanduser, candidates):
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return path
    raise TpythonError(
        f"there is no Python at {candidates[0]}." if candidates else "no Python is active here.",
        f'Set python = "~/envs/NAME/bin/python" under [hosts.{server}], or make one there: '
        f"ssh {server} python3 -m venv {os.path.dirname(os.path.dirname(candidates[0]))!r}"
        if candidates
        else f'Activate one, or set python = "~/envs/NAME/bin/python" under [hosts.{server}].',
    )


def activate(python: str) -> None:
    """Put that Python's programs first, as its environment's activation would."""
    folder = os.path.dirname(python)
    os.environ["PATH"] = f"{folder}:{os.environ.get('PATH', os.defpath)}"
    prefix = os.path.dirname(folder)
    for mark, variable in (("pyvenv.cfg", "VIRTUAL_ENV"), ("conda-meta", "CONDA_PREFIX")):
        if os.path.exists(f"{prefix}/{mark}"):
            os.environ[variable] = prefix
