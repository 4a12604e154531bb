"""The one sequence that submits jobs: check, admit, ask, freeze, store, and hand over."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from tpython.backends.protocol import Receipt
from tpython.backends.submitters import submitter_for
from tpython.base import paths, runtime, secrets, text
from tpython.base.errors import TpythonError, usage
from tpython.jobs.submissions import Submission
from tpython.launch import check_program, resolve
from tpython.model import Context, Env, JobSpec, Program, Request, Workspace

if TYPE_CHECKING:
    from tpython.jobs.records import Job


class SweepOptions(NamedTuple):
    name: str = ""
    size: int = 1
    max_parallel: int = 0
    completed_flag: str = ""
    on_commit: Callable[[Submission], object] | None = None
    metrics_from: str = ""


def spec_of(request: Request, context: Context, saved: Workspace | None = None) -> JobSpec:
    """A resolved request as a job to submit or print. Its program is checked then."""
    if request.host:
        raise usage("--host is for a whole sweep, and not for one point.", "Put it after FILE.")
    for name in ("resume_with", "sbatch"):
        if secrets.HIDDEN in str(getattr(request, name)):
            raise usage(f"that job's --{name} had a secret, which is not kept.", "Give it again.")
    resolve.refuse_on_slurm(request, os.environ)
    if request.reservation:
        request = request._replace(reservation=str(_reservation(request.reservation)))
    if request.code:
        saved = code_of(request.code, context.cwd)
    after = [job.id for job in _jobs(request.after)]
    after_any = tuple(job.id for job in _jobs(request.after_any) if job.id not in after)
    return JobSpec(request, Program(), context, (*after, *after_any), saved, after_any=after_any)


def code_of(word: str, cwd: str) -> Workspace:
    """The saved code that --code names."""
    from tpython.control.ids import JobSelection
    from tpython.jobs import saved_code, submissions

    job = JobSelection((word,)).one_job("--code")
    own, what = submissions.of(job), f"job {text.job_label(job.id)}"
    saved = saved_code.to_restore(own, what, "Leave out --code to run today's.")
    if not (paths.inside(cwd, saved.root) or cwd == own.context.cwd):
        raise usage(f"the code of {what} is that of {saved.root}.", "Run this from there.")
    return saved


def _jobs(words: Sequence[str]) -> Iterable[Job]:
    if not words:
        return ()
    from tpython.control import actions, ids

    for word in words:
        if (record := ids.sweep_named(word)) and record.is_divided:
            others = record.other_servers or ["a server that was given up"]
            raise usage(
                f"the sweep {word} has points on {text.some(others)}, and a job can only wait "
                "for jobs of its own server.",
                f"Use: tpython wait {word} && tpython ...",
            )
    return actions.current(ids.resolve(words, to_judge=True))


def _reservation(word: str) -> int:
    from tpython.jobs import reservations

    job, fix = next(iter(_jobs([word])), None), "Make one with `tpython reserve`."
    if not (job and reservations.is_reservation(job)):
        raise usage(f"job {word} is no reservation.", fix)
    if job.state != "running" or job.host != paths.hostname():
        why = "has ended" if job.finished else "is not in force on this machine"
        raise TpythonError(f"reservation {text.job_label(job.id)} {why}.", fix)
    return job.id


def render(spec: JobSpec, here: str) -> str:
    """What --basic or --taskset_debug prints. Nothing is created or reserved."""
    program = check_program.check(spec)()
    return submitter_for(spec.request).render(spec._replace(program=program), here)


def shell_command(spec: JobSpec) -> tuple[list[str], Env]:
    """The command and environment of an interactive shell with the job's resources."""
    return submitter_for(spec.request).shell_command(spec)


def submit(specs: Iterable[JobSpec], sweep: SweepOptions | None = None) -> Receipt:
    """Submit all of the jobs, or none. `specs` is read once, so it need not fit in memory."""
    from tpython.jobs import records
    from tpython.launch import probes
    from tpython.launch.draft import draft

    sweep, rest = sweep or SweepOptions(), iter(specs)
    first = next(rest)
    runtime.enter()
    submitter, ids = submitter_for(first.request), cache(lambda: records.new_ids(sweep.size))
    programs: dict[tuple[Request, str], Program] = {}

    def admitted(spec: JobSpec) -> JobSpec:
        if (key := (spec.request.shape, spec.context.cwd)) not in programs:
            if submitter_for(spec.request).host != submitter.host:
                raise usage(
                    "some points have --slurm and others do not.", "Give it to the whole sweep."
                )
            program = check_program.check(spec)  # The job's Python answers meanwhile.
            gpus, count = submitter.admit(spec, lambda: ids()[0])
            spec = spec._replace(program=program())
            # A sweep's points are asked for their metadata later, one by one.
            programs[key] = (
                spec if sweep.name else probes.with_metadata(spec, gpus, count)
            ).program
        return spec._replace(program=programs[key])

    try:
        first = admitted(first)
        submission = Submission(
            paths.token(),
            first.context,
            submitter.host,
            ids()[0],
            sweep.size,
            None,
            sweep.name,
            sweep.max_parallel,
            sweep.completed_flag,
            metrics_from=sweep.metrics_from,
        )
        with draft(submission, first, map(admitted, rest), sweep.on_commit) as made:
            return submitter.submit(made)
    except BaseException:
        submitter.abandon()
        raise
