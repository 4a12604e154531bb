"""Settle all that a job needs before its first process: placement, plan and environment."""

from __future__ import annotations

import json
import os
import resource
from contextlib import suppress
from typing import NamedTuple

from topology import cpulist
from topology.driver import DEVICE_VARIABLES
from topology.machine import Machine
from tpython.base import environment, paths, text
from tpython.base.errors import TpythonError
from tpython.command import interpreter, ranks
from tpython.gpus.reserve import Grant
from tpython.jobs.records import Job
from tpython.jobs.submissions import Submission
from tpython.launch import changed_code, code, placement
from tpython.launch.changed_code import Begun
from tpython.launch.plan import make_plan
from tpython.model import Context, Env, NodeLink, Placement, Plan, Workspace


class Start(NamedTuple):
    """A job that may start now.

    `owner` holds its lock, and `held` that of its experiment. If `late`, it has waited.
    """

    job: Job
    submission: Submission
    machine: Machine
    grant: Grant
    owner: int
    notes: tuple[str, ...] = ()
    held: tuple[int, ...] = ()
    late: bool = False
    links: tuple[NodeLink, ...] = ()

    @property
    def locks(self) -> list[int]:
        return [self.owner, *(self.grant.published.fds if self.grant.published else ()), *self.held]


class Ready(NamedTuple):
    job: Job
    placement: Placement
    plan: Plan
    env: Env
    executable: str
    begun: Begun


def apply_submitter_limits(context: Context) -> None:
    """Set the submitter's umask, open-file limit and CPU mask."""
    os.umask(context.umask)
    with suppress(OSError, ValueError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (context.open_files or 1024, hard))
    with suppress(OSError):
        os.sched_setaffinity(0, cpulist.parse(context.allowed_cpus))


def get_ready(start: Start, job: Job, workspace: Workspace | None) -> Ready:
    """Plan the job, and change to its directory."""
    submission, context = start.submission, start.submission.context
    if not os.path.isdir(context.cwd):
        raise TpythonError(f"the directory {context.cwd} is gone.")
    spec, among = submission.spec_of(job), min(submission.max_parallel or 1, submission.size)
    placed = placement.place(spec, start.machine, start.grant, among)
    begun = (
        changed_code.begin_run(job, context, workspace, late=start.late) if workspace else Begun()
    )
    plan = make_plan(spec, placed, code.locate(spec, workspace)._replace(configs=begun.arguments))
    cpus = cpulist.render(placed.share.cpus) if placed.share and placed.pinned else ""
    job = job._replace(cpus=cpus, argv=plan.argv, changed_configs=tuple(begun.changed))
    env = _environment(job, plan, context)
    if plan.cwd != context.cwd:
        os.makedirs(plan.cwd, exist_ok=True)
    os.chdir(plan.cwd)
    return Ready(job, placed, plan, env, interpreter.locate(plan.argv[0], env, plan.cwd), begun)


def _environment(job: Job, plan: Plan, context: Context) -> Env:
    ours = {environment.JOB_ID: str(job.id), environment.RUN_TAG: job.tag}
    if plan.ranked:
        ours[ranks.RANK_EXITS] = f"{job.folder}/rank_exits"
    # A launch from within the job must see the job's GPUs, but none of our other additions.
    kept = {*context.env, *DEVICE_VARIABLES, "PYTHONPATH"}
    added = [name for name in plan.env if name not in kept]
    ours[environment.SET_FOR_JOB] = " ".join([*added, ranks.RANK_EXITS])
    if hidden := [name for name in DEVICE_VARIABLES if plan.env.get(name) == ""]:
        ours[environment.HIDDEN_FOR_JOB] = json.dumps({n: context.env.get(n) for n in hidden})
    moved = {"PWD": plan.cwd} if plan.cwd != context.cwd else {}
    return context.env | plan.env | ours | moved


def start_line(start: Start, ready: Ready, workspace: Workspace | None) -> str:
    job, cwd = ready.job, start.submission.context.cwd
    crowded = start.machine.crowded and job.gpus and job.request.cpu_range == "parse_gpus"
    shared = " (shared: fewer cores than GPUs)" if crowded else ""
    parts = [text.name_gpus(job.gpus)] if job.gpus else []
    parts += [
        f"CPUs {job.cpus}{shared}" if job.cpus else "any CPU",
        changed_code.describe(job.request, job.program, workspace),
    ]
    parts.append(f"log {os.path.relpath(job.log, cwd) if paths.inside(job.log, cwd) else job.log}")
    changes = f"; arguments: {', '.join(ready.plan.changes)}" if ready.plan.changes else ""
    return f"job {job.id} on {', '.join(parts)}{changes}"
