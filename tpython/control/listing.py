"""What `jobs` and `show` say of jobs and sweeps."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from tpython.backends import protocol
from tpython.base import secrets, store, text, units
from tpython.base.typed_json import UnixTime
from tpython.command import shell
from tpython.control import actions
from tpython.control.ids import JobSelection
from tpython.jobs import cause, changes, crashes, records, reservations, submissions, usage
from tpython.jobs.health import Symptom
from tpython.jobs.records import UNFINISHED, Job, Usage
from tpython.jobs.submissions import Submission
from tpython.process.signals import shell_code

_NEWEST = 20


class JobFilter(NamedTuple):
    every: bool
    only_failed: bool
    only_own: bool  # Leave out the jobs of other machines that share this store.


class JobRow(NamedTuple):
    """A line of the table, for a job or for a whole sweep."""

    id: str
    name: str
    state: str
    gpus: str
    time: str
    when: str
    project: str
    arguments: str
    note: str


class JobSummary(NamedTuple):
    """Its fields are those of `jobs --json`."""

    id: int
    name: str
    state: str
    reason: str
    gpus: tuple[int, ...]
    cpus: str
    exit_code: int | None
    log: str
    host: str | None
    slurm_id: str | None
    point: str | None
    pid: int | None
    cause: str | None
    health: list[Symptom]


class JobDetails(NamedTuple):
    """The fields that `show --json` adds."""

    sweep: str | None
    command: list[str]
    argv: tuple[str, ...]
    cwd: str
    submitted: UnixTime | None
    started: UnixTime | None
    ended: UnixTime | None
    attempts: int
    peak_gpu_mem_mib: int | None
    usage: Usage
    after: list[int]
    after_any: tuple[int, ...]
    experiment: str | None
    commit: str | None
    dirty: bool
    edits: str | None
    changed_configs: tuple[str, ...]
    workspace: str | None
    folder: str
    env: dict[str, str]


class SweepSummary(NamedTuple):
    """How many jobs are in each state, and each cause of failure with its jobs."""

    counts: dict[str, int]
    causes: list[tuple[str, list[int]]]
    examples: dict[str, str]  # For each cause, the values or the name of its first point.


class Shown(NamedTuple):
    """A sweep, or else a job. `origin` is the directory on the machine that sent the job."""

    sweep: SweepSummary | None = None
    job: tuple[JobSummary, JobDetails] | None = None
    origin: str = ""


def rows(selection: JobSelection, wanted: JobFilter) -> Iterator[JobRow]:
    if any(selection) or wanted.every or wanted.only_failed:
        return map(_row, _submitted(_ids(selection, wanted), wanted.only_failed))
    return _grouped_rows(_ids(selection, wanted))


def summaries(selection: JobSelection, wanted: JobFilter) -> Iterator[JobSummary]:
    return map(_summary, _submitted(_ids(selection, wanted), wanted.only_failed))


def _ids(selection: JobSelection, wanted: JobFilter) -> list[int]:
    """Without a selection, the unfinished and the newest."""
    if any(selection):
        ids = selection.ids("jobs")
    else:
        changes.revive()
        crashes.clear_killed_drafts()
        newest = records.recently_finished(50 * _NEWEST if wanted.only_failed else _NEWEST)
        ids = records.all_ids() if wanted.every else sorted({*records.all_active(), *newest})
    if wanted.only_own and set(records.hosts()).difference(protocol.reachable_hosts()):
        return actions.own(ids)
    return ids


def show(selection: JobSelection) -> Shown:
    if len(selection.words) <= 1 and selection.first_sweep():
        return Shown(summary_of_sweep(actions.current(selection.ids("show"))))
    job = selection.one_job("show").without_secrets()
    return Shown(None, (_summary(job), _details(job)), submissions.of(job).context.origin)


def summary_of_sweep(jobs: Iterable[Job]) -> SweepSummary:
    counts: Counter[str] = Counter()
    names: dict[int, str] = {}

    def counted() -> Iterator[Job]:
        for job in jobs:
            counts[job.state] += 1
            if cause.of(job):
                shown = job.without_secrets()
                names[job.id] = " ".join(map("=".join, shown.values)) or shown.point
            yield job

    causes = cause.grouped(counted())
    examples = {why: names[job_ids[0]] for why, job_ids in causes}
    return SweepSummary(dict(counts), causes, examples)


def _submitted(ids: Iterable[int], only_failed: bool = False) -> Iterator[Job]:
    """A record that was never activated belongs to a submission that did not go through."""
    problems: list[str] = []
    for job in actions.current(ids, problems):
        if only_failed and job.state not in ("failed", "lost"):
            continue
        if job.finished or records.is_active(job) or records.read(job.id).finished:
            yield job.without_secrets()
    for problem in dict.fromkeys(problems):
        text.say(problem)


def _summary(job: Job) -> JobSummary:
    reason, host, _ = actions.locate(job)
    return JobSummary(
        id=job.id,
        name=job.name,
        state=job.state,
        reason=reason,
        gpus=job.gpus,
        cpus=job.cpus,
        exit_code=None if job.exit_code is None else shell_code(job.exit_code),
        log=job.log,
        host=host,
        slurm_id=job.slurm_id or None,
        point=job.point or None,
        pid=actions.script_pid(job),
        cause=cause.of(job) or None,
        health=usage.read(job)[1],
    )


def _details(job: Job) -> JobDetails:
    from tpython.jobs import saved_code
    from tpython.workspace import in_place

    submission = submissions.of(job)
    workspace, request = submission.workspace, job.request

    edits = saved_code.edits_path(submission)
    with suppress(OSError):
        saved_code.record_edits(submission, any_size=True)
    with suppress(OSError):
        if workspace and workspace.in_place and not job.finished:
            in_place.export_code(workspace)

    return JobDetails(
        sweep=submission.sweep or None,
        command=request.command,
        argv=job.argv,
        cwd=submission.context.cwd,
        submitted=job.submitted or None,
        started=job.started or None,
        ended=job.ended or None,
        attempts=job.attempts,
        peak_gpu_mem_mib=job.peak_gpu_mem,
        usage=usage.read(job)[0],
        after=[job_id for job_id in job.after if job_id not in job.after_any],
        after_any=job.after_any,
        experiment=job.program.experiment or None,
        commit=(workspace and workspace.commit) or None,
        dirty=bool(workspace and workspace.commit and workspace.dirty),
        edits=edits if os.path.exists(edits) and os.path.getsize(edits) else None,
        changed_configs=job.changed_configs,
        workspace=workspace.code if workspace and os.path.exists(workspace.code) else None,
        folder=job.folder,
        env=secrets.split(submission.context.env)[0],
    )


def _grouped_rows(ids: Sequence[int]) -> Iterator[JobRow]:
    """One row for each job, but one for all of a sweep, whose other records are not read."""
    sweeps: dict[int, Submission] = {}
    singles, covered = [], range(0)
    for job_id in ids:
        if job_id not in covered:
            singles.append(job_id)
            with suppress(FileNotFoundError, store.UnreadableError):
                if (job := records.read(job_id)).point:
                    sweeps[job_id] = submissions.read(job.submission)
                    covered = sweeps[job_id].ids
    for job in _submitted(singles):
        yield _sweep_row(sweeps[job.id], job) if job.id in sweeps else _row(job)


def _row(job: Job) -> JobRow:
    reason, _, place = actions.locate(job)
    notes = [cause.of(job) or reason, place, *(f.text for f in usage.read(job)[1][:1])]
    request = job.request
    words = shell.join(request.command if request.name else request.args)
    if request.kind == "each":
        words = "; ".join(request.args)
    elif job.values:
        words = " ".join(f"{key}={value}" for key, value in job.values)
    elif reservations.is_reservation(job):
        words = ""
        if job.state == "running":
            notes.append(f"{units.show_time(reservations.end_of(job) - time.time())} left")
    return JobRow(
        str(job.id),
        job.name,
        job.state,
        _gpus(job.gpus),
        units.show_time(job.seconds) if job.has_run else "",
        _when(job.started or job.submitted),
        _project(submissions.read_if_whole(job.submission)),
        text.printable(words),
        "; ".join(filter(None, notes)),
    )


def _sweep_row(sweep: Submission, example: Job) -> JobRow:
    jobs, counts = actions.unfinished_points(sweep)
    letters = submissions.tally(sweep.token)
    ended = "failed" if set(letters) & set("FL") else "killed" if "K" in letters else "succeeded"
    state = next((state for state in ("running", "queued", "held") if counts[state]), ended)
    parts = [submissions.summary(letters), *(f"{counts[s]:,} {s}" for s in UNFINISHED if counts[s])]
    running = [job for job in jobs if job.state == "running"]
    left = actions.time_left(sweep, running, counts["queued"])
    notes = [
        ", ".join(filter(None, parts)),
        "" if left is None else f"about {units.show_time(max(1, left))} left",
        next((actions.locate(job).reason for job in jobs if job.state != "running"), ""),
        next(
            (f"job {text.job_label(j.id)}: {f.text}" for j in running for f in usage.read(j)[1]), ""
        ),
    ]
    for failed in actions.readable([sweep.first_id + letters.find("F")] if "F" in letters else []):
        notes.append(f"job {text.job_label(failed.id)}: {cause.of(failed)}")
    first = [*jobs, *actions.readable(sweep.ids[:_NEWEST])]
    started = min((job.started for job in first if job.started), default=0)
    until = (not counts and submissions.last_change(sweep.token)) or time.time()
    return JobRow(
        f"{sweep.ids[0]}-{sweep.ids[-1]}",
        f"sweep {sweep.sweep}",
        state,
        _gpus(sorted({gpu for job in running for gpu in job.gpus})),
        units.show_time(until - started) if started else "",
        _when(started or example.submitted),
        _project(sweep),
        text.printable(example.request.target),
        "; ".join(filter(None, notes)),
    )


def _gpus(gpus: Sequence[int]) -> str:
    return text.name_gpus(gpus).split()[1] if gpus else ""


def _when(moment: float) -> str:
    then = time.localtime(moment)
    return time.strftime("%H:%M" if then[:3] == time.localtime()[:3] else "%b %d", then)


def _project(submission: Submission | None) -> str:
    if not submission:
        return ""
    root = submission.workspace.root if submission.workspace else submission.context.cwd
    return text.printable(os.path.basename(root))
