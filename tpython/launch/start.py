"""A job that may start now, and all that must be settled before its first process."""

from __future__ import annotations

import os
import resource
from contextlib import suppress
from typing import NamedTuple

from topology import cpulist
from topology.machine import Machine
from tpython import environment, paths, text
from tpython.command import build, interpreter, ranks
from tpython.errors import TpythonError
from tpython.jobs.records import Job
from tpython.jobs.submissions import Context, Submission
from tpython.launch import code, demand, placement, surroundings
from tpython.plan import Placement, Plan
from tpython.sharing.broker import Grant
from tpython.workspace.layout import Workspace


class Start(NamedTuple):
    """`owner` holds the job's lock, and `held` its experiment's. If `late`, the job has waited."""

    job: Job
    submission: Submission
    machine: Machine
    grant: Grant
    owner: int
    notes: tuple[str, ...] = ()
    held: tuple[int, ...] = ()
    late: bool = False

    @property
    def locks(self) -> list[int]:
        return [self.owner, *(self.grant.posted.fds if self.grant.posted else ()), *self.held]


class Ready(NamedTuple):
    job: Job
    placement: Placement
    plan: Plan
    env: environment.Env
    executable: str
    begun: code.Begun


def become(context: Context) -> None:
    """Take on what a process would have inherited from the submitter."""
    os.umask(context.umask)
    with suppress(OSError, ValueError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (context.open_files or 1024, hard))
    with suppress(OSError):
        os.sched_setaffinity(0, cpulist.parse(context.allowed_cpus))


def get_ready(start: Start, job: Job, workspace: Workspace | None) -> Ready:
    """Plan the job, and change to its directory."""
    request, program, submission = job.request, job.program, start.submission
    context = submission.context
    if not os.path.isdir(context.cwd):
        raise TpythonError(f"the directory {context.cwd} is gone.")
    granted = demand.granted_elsewhere(request, context)
    among = min(submission.max_parallel or 1, submission.size)
    placed = placement.place(request, start.machine, start.grant, granted=granted, among=among)
    begun = code.begin_run(job, context, workspace, late=start.late) if workspace else code.Begun()
    where = code.locate(request, program, context, workspace)._replace(configs=begun.arguments)
    plan = build.build(
        request, program, placed, where, context.env, port=surroundings.free_port(program)
    )
    cpus = cpulist.render(placed.share.cpus) if placed.share and placed.pinned else ""
    job = job._replace(cpus=cpus, argv=plan.argv, changed_configs=tuple(begun.changed))
    env = _environment(job, plan, context)
    if plan.cwd != context.cwd:
        os.makedirs(plan.cwd, exist_ok=True)
    os.chdir(plan.cwd)
    return Ready(job, placed, plan, env, interpreter.locate(plan.argv[0], env, plan.cwd), begun)


def _environment(job: Job, plan: Plan, context: Context) -> environment.Env:
    ours = {environment.JOB_ID: str(job.id), environment.RUN_TAG: job.tag}
    if plan.ranked:
        ours[ranks.RANK_EXITS] = f"{job.folder}/rank_exits"
    # A launch from within the job must see the job's GPUs, but none of our other additions.
    kept = {*context.env, "CUDA_VISIBLE_DEVICES", "PYTHONPATH"}
    added = [name for name in plan.env if name not in kept]
    ours[environment.SET_FOR_JOB] = " ".join([*added, ranks.RANK_EXITS])
    moved = {"PWD": plan.cwd} if plan.cwd != context.cwd else {}
    return context.env | plan.env | ours | moved


def start_line(start: Start, ready: Ready, workspace: Workspace | None) -> str:
    job, cwd = ready.job, start.submission.context.cwd
    crowded = start.machine.crowded and job.gpus and job.request.cpu_range == "parse_gpus"
    shared = " (shared: fewer cores than GPUs)" if crowded else ""
    parts = [text.name_gpus(job.gpus)] if job.gpus else []
    parts += [
        f"CPUs {job.cpus}{shared}" if job.cpus else "any CPU",
        code.describe(job.request, job.program, workspace),
    ]
    parts.append(f"log {os.path.relpath(job.log, cwd) if paths.inside(job.log, cwd) else job.log}")
    changes = f"; arguments: {', '.join(ready.plan.changes)}" if ready.plan.changes else ""
    return f"job {job.id} on {', '.join(parts)}{changes}"
