"""See a job out: outputs back, the record closed, and after the last job, its submission too."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from tpython import locks, paths, store, text, units
from tpython.errors import TpythonError
from tpython.jobs import queue, records, submissions
from tpython.jobs.records import Job
from tpython.jobs.submissions import Submission
from tpython.process import tree
from tpython.workspace import closing
from tpython.workspace.layout import Workspace

Say = Callable[[str], None]
_STATES = ("succeeded", "failed", "killed", "lost", "skipped")
_OLDEST = 64  # A launch looks no further, since thousands of jobs may wait behind those that ran.


def outcome(job: Job) -> str:
    """As in `job 17 failed (exit code 3) after 2h5m`."""
    details = [job.reason] if job.reason else []
    if job.exit_code and job.exit_code < 0:
        import signal

        details.append(signal.strsignal(-job.exit_code) or f"signal {-job.exit_code}")
    elif job.exit_code:
        details.append(f"exit code {job.exit_code}")
    state = f"was {job.state}" if job.state in ("killed", "lost", "skipped") else job.state
    why = f" ({'; '.join(details)})" if details else ""
    took = f" after {units.show_time(job.ended - job.started)}" if job.started else ""
    return f"job {job.id} {state}{why}{took}"


def to_log(job: Job) -> Say:
    def say(words: str) -> None:
        with suppress(OSError), open(job.log, "ab") as file:
            file.write(text.message(words))

    return say


def conclude(job: Job, say: Say | None = None, submission: Submission | None = None) -> Job:
    """Close a job whose final state is set. The caller owns it. Safe to repeat after a crash."""
    say = say or to_log(job)
    job = job._replace(ended=job.ended or time.time(), pid=0, born="")
    try:
        submission = submission or submissions.read(job.submission)
    except store.UnreadableError:
        submission = None
    if submission and job.started and (job.host == paths.CLUSTER or job.state == "lost"):
        _report_files(job, submission, say)
    if submission and job.started and submission.size > 1:
        submissions.mark(submission, job.id, submissions.letter_of(job.state).lower())
        empty_workspace(submission, say, job.id)
    try:
        records.write(job)
    except OSError as error:
        say(f"cannot record the end of job {job.id}: {error.strerror}.")
    if submission:
        submissions.mark(submission, job.id, submissions.letter_of(job.state))
        if submissions.is_over(submission.token):
            if (moved := close(submission, say)) and not job.request.quiet:
                say(_came_back(moved))
            if submissions.forget_secrets(submission.token) and submission.context.notify:
                _notify(job, submission)
    records.retire(job)
    queue.mention([job.id])
    return job


def _report_files(job: Job, submission: Submission, say: Say) -> None:
    """Put the hook's notes in the log of a job that had no keeper to do so."""
    from tpython.workspace.job_files import JobFiles

    with suppress(OSError, TpythonError):
        if (workspace := workspace_of(job, submission)) and workspace.in_place:
            files = JobFiles(workspace, str(job.id))
            files.reported.update(job.changed_configs)
            files.end(say)


def workspace_of(job: Job, submission: Submission) -> Workspace | None:
    """The submission's, or the job's own if it is a point that resumed saved code."""
    if not submission.workspace:
        return None
    own = f"{submission.workspace.folder}-{job.id}"
    return closing.read(own) if os.path.isdir(own) else submission.workspace


def empty_workspace(submission: Submission, say: Say, job_id: int) -> bool:
    """Bring outputs back, unless a job is running in the workspace. False if one is."""
    workspace = submission.workspace
    if not workspace or workspace.in_place or not os.path.isdir(workspace.folder):
        return True
    from tpython.workspace.copy_mode import outputs

    if submission.host == paths.CLUSTER and "r" in submissions.tally(submission.token):
        return False  # Locks do not always reach from one node to another.
    with submissions.alone_with(submission.token, submissions.RUNNING) as alone:
        if alone:
            for note in outputs.bring_back(workspace.folder, str(job_id)).notes:
                say(note)
    return alone


def close(submission: Submission, say: Say) -> list[str]:
    """Empty and remove the workspace of a submission that is over. Returns what came back."""
    if not (workspace := submission.workspace):
        return []
    with submissions.alone_with(submission.token, submissions.IN_USE) as alone:
        reports = [
            closing.close(
                folder, str(submission.first_id), keep_copy=workspace.keep, in_use=not alone
            )
            for folder in workspaces_of(submission)
        ]
    for report in reports:
        for note in report.notes:
            say(note)
    return [path for report in reports for path in report.moved]


def _came_back(moved: list[str]) -> str:
    """The paths that the job printed for them lead nowhere now."""
    where = moved[0] if len(moved) == 1 else f"under {os.path.commonpath(moved)}"
    return f"brought {text.count(len(moved), 'file')} back from the copy: {where}"


def workspaces_of(submission: Submission) -> list[str]:
    """Its own, and those of the points that resumed saved code."""
    if not submission.workspace:
        return []
    parent, name = os.path.split(submission.workspace.folder)
    beside = paths.names_in(parent) if submission.sweep else []
    own = (other for other in beside if other.startswith(f"{name}-") and "." not in other)
    return [f"{parent}/{other}" for other in (name, *own)]


def kept_code_of(submission: Submission) -> list[str]:
    """The folders that --remove_temp_dir 0 has left of jobs that ran in their project."""
    if not (submission.workspace and submission.workspace.kept_code):
        return []
    parent = os.path.dirname(submission.workspace.kept_code)
    names = (name for name in paths.names_in(parent) if name.startswith(submission.token))
    return [f"{parent}/{name}" for name in names if name.endswith(".code")]


def summary(letters: str) -> str:
    counts = Counter(letters)
    found = ((counts[submissions.letter_of(state)], state) for state in _STATES)
    return ", ".join(f"{number:,} {state}" for number, state in found if number)


def _notify(job: Job, submission: Submission) -> None:
    from tpython.jobs import notify

    if submission.sweep:
        title = f"sweep {submission.sweep} ended: {summary(submissions.tally(submission.token))}"
        body = f"{title}, on {paths.hostname()}."
    else:
        title = f"{job.name} {job.state}"
        body = f"{outcome(job)}, on {paths.hostname()}. Log: {job.log}"
    context = submission.context
    notify.send(context.notify, context.env, f"tpython: {title}", body, job.log)


def tell_of_brake(submission: Submission) -> None:
    from tpython.jobs import notify

    title = f"tpython: sweep {submission.sweep} is held"
    body = f"{submissions.BRAKE_REASON}, so the rest are held, on {paths.hostname()}."
    if (context := submission.context).notify:
        notify.send(context.notify, context.env, title, body, records.read(submission.first_id).log)


def settle(job_id: int, why: str = "its keeper died, or the machine restarted") -> Job:
    """A job's record, put right if it is this host's and its owner has died."""
    job = records.read(job_id)
    waits = job.state in ("queued", "held") and not job.foreground
    if waits or job.host != paths.hostname() or (job.finished and not records.is_active(job)):
        return job
    with records.owning(job_id) as orphan:
        return _abandon(orphan, why) if orphan else records.read(job_id)


def settle_crashed() -> None:
    """Bring back the outputs of jobs of which nothing is left, since a new job may resume them."""
    for job_id in records.active_ids()[:_OLDEST]:
        with suppress(OSError, store.UnreadableError):
            if not locks.path_is_held(records.marker(job_id)):
                job = records.read(job_id)
                dead = job.state == "running" and not tree.tagged(job.tag)
                if dead and (job := settle(job_id)).finished:
                    text.say(f"{outcome(job._replace(started=0))}.")


def _abandon(job: Job, why: str) -> Job:
    """For a job that has lost its owner. One that never started stays in the queue."""
    if job.state == "running":
        tree.end_tagged(job.tag)
        job = job._replace(state="lost", reason=why)
        to_log(job)(f"{outcome(job._replace(ended=time.time()))}.")
    elif not job.finished:
        if not job.foreground:
            return job
        job = job._replace(state="killed", reason="its launcher ended before it started")
    return conclude(job)
