"""What a plan needs to know of the world, beyond the request and the program."""

from __future__ import annotations

import os
from collections.abc import Mapping

from tpython import environment
from tpython.command.program import Program
from tpython.jobs.submissions import Context
from tpython.request import Request


def free_port(program: Program) -> int:
    """Only torch before 1.9 cannot find its own."""
    if not program.old_torch:
        return 0
    import socket

    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def activated(request: Request, context: Context) -> Mapping[str, str]:
    """What --shell and --conda_env changed, less any secrets."""
    if not (request.shell or request.conda_env):
        return {}
    plain, _ = environment.split_secrets(context.env)
    return {name: value for name, value in plain.items() if os.environ.get(name) != value}
