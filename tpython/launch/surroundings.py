"""What a plan needs to know of the world, beyond the request and the program."""

from __future__ import annotations

import os

from tpython import environment
from tpython.command.program import Program
from tpython.jobs.submissions import Context
from tpython.plan import Plan
from tpython.request import Request


def free_port(program: Program) -> int:
    """Only torch before 1.9 cannot find its own."""
    if not program.old_torch:
        return 0
    import socket

    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def activated(plan: Plan, request: Request, context: Context) -> Plan:
    """The plan for printing: it also sets what --shell and --conda_env changed, less secrets."""
    if not (request.shell or request.conda_env):
        return plan
    plain, _ = environment.split_secrets(context.env)
    changed = {name: value for name, value in plain.items() if os.environ.get(name) != value}
    return plan._replace(env=changed | plan.env)
