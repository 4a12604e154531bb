"""Make a job's plan. The real run, both printed forms, run.sh and sbatch all get theirs here."""

from __future__ import annotations

import json
import os

from topology.driver import DEVICE_VARIABLES
from tpython.base import environment
from tpython.command import ranks
from tpython.command.build import build
from tpython.jobs.records import Job
from tpython.model import Code, Context, Env, JobSpec, Placement, Plan
from tpython.workspace import library


def make_plan(spec: JobSpec, placement: Placement, code: Code, job: Job | None = None) -> Plan:
    """`job` is given for a run that a keeper is about to start."""
    needs_port = spec.program.old_torch or spec.program.static_rendezvous
    plan, caller = build(spec, placement, code, _free_port() if needs_port else 0), spec.context.env
    if code.preload:
        added = library.variables(code.preload, caller) | library.fence(placement, caller)
        plan = plan._replace(env=plan.env | added)
    if job:
        return plan._replace(env=caller | plan.env | _job_variables(job, plan, spec.context))
    if spec.context.python:  # No environment is active in the shell that gets a server's plan.
        plan = plan._replace(env={"PATH": caller["PATH"]} | plan.env)
    request = spec.request
    if not (request.shell or request.conda_env or request.env or request.python):
        return plan
    # A printed plan must also set what those flags have changed.
    changed = {name: value for name, value in caller.items() if os.environ.get(name) != value}
    return plan._replace(env=changed | plan.env)


def _job_variables(job: Job, plan: Plan, context: Context) -> Env:
    """What tells a running job's processes, and a tpython among them, whose they are."""
    ours = {environment.JOB_ID: str(job.id), environment.RUN_TAG: job.tag}
    if plan.ranked:
        ours[ranks.RANK_EXITS] = f"{job.folder}/rank_exits"
    # A launch from within the job must see the job's GPUs, but none of our other additions.
    kept = {*context.env, *DEVICE_VARIABLES, "PYTHONPATH", "LD_PRELOAD"}
    added = [name for name in plan.env if name not in kept]
    ours[environment.SET_FOR_JOB] = " ".join([*added, ranks.RANK_EXITS])
    if replaced := [name for name in DEVICE_VARIABLES if name in plan.env]:
        outside = environment.outside_job(context.env)
        ours[environment.CALLERS_GPUS] = json.dumps({name: outside.get(name) for name in replaced})
        ours[environment.GIVEN_GPUS] = plan.env[replaced[0]]
    ours[environment.CALLERS_CPUS] = context.env.get(environment.CALLERS_CPUS, context.allowed_cpus)
    if plan.cwd != context.cwd:
        ours["PWD"] = plan.cwd
    return ours


def _free_port() -> int:
    import socket

    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])
