"""On the server: take on the environment of a login there, with the job's Python activated."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache

from tpython.base import paths
from tpython.base.errors import TpythonError
from tpython.command import shell
from tpython.command.activate import with_python
from tpython.process import programs
from tpython.servers.ssh import bootstrap

_MARK = "--tpython-environment--"
_PRINT_ENVIRONMENT = f"echo {_MARK}; exec /usr/bin/env -0"
_TIME_LIMIT = 20


def take_on_environment() -> None:
    """ssh runs a command without the profile, and most rc files return early unless interactive.

    tcsh takes no flag beside -l, and an rc file may start tmux in place of our command. Then the
    command goes to a plain login shell's stdin. If that fails too, ssh's environment stays.
    """
    program = os.environ.get("SHELL", "sh")
    found = _environment_of([program, "-l", "-i", "-c", _PRINT_ENVIRONMENT])
    on_stdin = ["/bin/sh", "-c", 'echo "$1" | "$0" -l', program, _PRINT_ENVIRONMENT]
    if found := found or _environment_of(on_stdin):
        # A profile may set PATH anew, without what ssh or an rc file had added.
        folders = f"{found.get('PATH', '')}:{os.environ.get('PATH', '')}".split(":")
        _switch_to(found | {"PATH": ":".join(dict.fromkeys(filter(None, folders)))})


def find_python(candidates: Sequence[str], server: str) -> str:
    """The first of these paths that is a program here."""
    for path in map(os.path.expanduser, candidates):
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return path
    setting = f'python = "~/envs/NAME/bin/python" under [hosts.{server}]'
    if not candidates:
        raise TpythonError("no Python is active here.", f"Activate one, or set {setting}.")
    prefix = os.path.dirname(os.path.dirname(os.path.expanduser(candidates[0])))
    line = bootstrap.line_for(server, shell.join(["python3", "-m", "venv", prefix]))
    raise TpythonError(
        f"there is no Python at {candidates[0]}.", f"Set {setting}, or make one there: {line}"
    )


@cache
def activate(python: str) -> None:
    _switch_to(with_python(python, dict(os.environ), os.getcwd()))


def _environment_of(shell_argv: Sequence[str]) -> dict[str, str]:
    """What a shell that runs _PRINT_ENVIRONMENT prints. Empty if it never gets that far."""
    try:
        reply = programs.run(shell_argv, env=os.environ, limit=_TIME_LIMIT, cwd=os.getcwd())
    except OSError:  # A time-out is one too.
        return {}
    entries = reply.out.partition(f"{_MARK}\n")[2].split("\0")[:-1]
    return dict(entry.split("=", 1) for entry in entries if "=" in entry[1:])


def _switch_to(environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)
    paths.anchor()
