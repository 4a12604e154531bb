"""Settle all that a job needs before its first process: placement, plan and environment."""

from __future__ import annotations

import os
import resource
from contextlib import suppress
from typing import NamedTuple

from topology import cpulist
from topology.machine import Machine
from tpython.base import paths, text
from tpython.base.errors import TpythonError
from tpython.command import interpreter
from tpython.gpus.claiming import Grant
from tpython.jobs.records import Job
from tpython.jobs.submissions import Submission
from tpython.launch import code, placement
from tpython.launch.plan import make_plan
from tpython.model import Context, NodeLink, Placement, Plan, Workspace
from tpython.workspace import library
from tpython.workspace.running import Run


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
    executable: str
    notes: tuple[str, ...]


def apply_submitter_limits(context: Context) -> None:
    """Set the submitter's umask, open-file limit and CPU mask."""
    os.umask(context.umask)
    with suppress(OSError, ValueError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (context.open_files or 1024, hard))
    with suppress(OSError):
        os.sched_setaffinity(0, cpulist.parse(context.allowed_cpus))


def get_ready(start: Start, job: Job, run: Run) -> Ready:
    """Plan the job, and change to its directory."""
    submission, context = start.submission, start.submission.context
    spec, among = submission.spec_of(job), min(submission.max_parallel or 1, submission.size)
    placed = placement.place(spec, start.machine, start.grant, among)
    begun = run.begin(job.request, context.cwd, late=start.late)
    if not os.path.isdir(context.cwd):
        raise TpythonError(f"the directory {context.cwd} is gone.")
    python = ""
    if job.request.is_python:
        python = interpreter.locate(job.program.python, context.env, context.cwd)
    loads = library.loads(python, context.env, needed=bool(run.preload.frozen))
    where = code.locate(spec, run.workspace, run.preload if loads else None)
    plan = make_plan(spec, placed, where._replace(configs=begun.arguments), job)
    cpus = cpulist.render(placed.share.cpus) if placed.share and placed.pinned else ""
    job = job._replace(cpus=cpus, argv=plan.argv, changed_configs=tuple(begun.changed))
    if plan.cwd != context.cwd:
        os.makedirs(plan.cwd, exist_ok=True)
    os.chdir(plan.cwd)
    notes = (*plan.notes, begun.note)
    if not loads:
        notes += ("tpython's library does not load here, so nothing keeps the job on its GPUs.",)
    return Ready(job, placed, plan, interpreter.locate(plan.argv[0], plan.env, plan.cwd), notes)


def start_line(start: Start, ready: Ready, workspace: Workspace | None) -> str:
    job, cwd = ready.job, start.submission.context.cwd
    crowded = start.machine.crowded and job.gpus and job.request.cpu_range == "parse_gpus"
    shared = " (shared: this machine has fewer cores than GPUs)" if crowded else ""
    parts = [text.name_gpus(job.gpus)] if job.gpus else []
    parts += [
        f"CPUs {job.cpus}{shared}" if job.cpus else "any CPU",
        code.describe(workspace, was_sent=bool(start.submission.context.origin)),
    ]
    parts.append(f"log {os.path.relpath(job.log, cwd) if paths.inside(job.log, cwd) else job.log}")
    changes = f"; arguments: {', '.join(ready.plan.changes)}" if ready.plan.changes else ""
    return f"job {text.job_label(job.id)} on {', '.join(parts)}{changes}"
