"""Make a job's plan. The real run, both printed forms, run.sh and sbatch all get theirs here."""

from __future__ import annotations

import os

from tpython.base import environment
from tpython.command.build import build
from tpython.model import Code, JobSpec, Placement, Plan


def make_plan(spec: JobSpec, placement: Placement, code: Code) -> Plan:
    needs_port = spec.program.old_torch or spec.program.static_rendezvous
    plan = build(spec, placement, code, _free_port() if needs_port else 0)
    if not (spec.request.shell or spec.request.conda_env):
        return plan
    # A printed plan must also set what those two flags have changed.
    plain, _ = environment.split_secrets(spec.context.env)
    changed = {name: value for name, value in plain.items() if os.environ.get(name) != value}
    return plan._replace(env=changed | plan.env)


def _free_port() -> int:
    import socket

    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])
