"""The keeper: the detached process that owns a job, its log and its claim, from start to end."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from tpython import locks, text
from tpython.errors import TpythonError, from_os
from tpython.jobs import code as saved_code
from tpython.jobs import ending, queue, records, submissions
from tpython.jobs.submissions import Submission
from tpython.launch import attempts
from tpython.launch import start as starting
from tpython.launch.start import Start
from tpython.process import guard, log, signals, streams, tree
from tpython.process.guard import Guard
from tpython.process.streams import Pty, Streams
from tpython.process.supervisor import Supervisor
from tpython.workspace import closing, experiment

if TYPE_CHECKING:
    from psutil import Process

    from tpython.workspace.job_files import JobFiles


class Attendance(NamedTuple):
    """The link to a front."""

    pty: Pty | None
    from_front: int
    to_front: int


def begin(start: Start, work: Callable[[Guard], object], not_its: Iterable[int] = ()) -> int:
    """Hand the job's locks to a new keeper, which does `work`. Returns the pid of its guard."""

    def keep(its_guard: Guard) -> None:
        for fd in not_its:
            os.close(fd)
        work(its_guard)

    pid = guard.start(keep, start.job.tag)
    for fd in start.locks:
        os.close(fd)
    return pid


class Keeper:
    def __init__(
        self, start: Start, its_guard: Guard, attendance: Attendance | None = None
    ) -> None:
        self.start, self.guard, self.attendance = start, its_guard, attendance
        self.job, self.workspace = start.job, start.submission.workspace
        self.notes = [*start.notes, *filter(None, [start.grant.notice])]
        self.held = list(start.held)
        self.streams: Streams | None = None
        self.supervisor: Supervisor | None = None
        self.files: JobFiles | None = None
        self.staying: list[Process] = []

    def run(self, on_free: Callable[[], object] = bool) -> None:
        """`on_free` is called as soon as the job's processes and its claim have all gone."""
        submission = self.start.submission
        in_use = submissions.enter(submission.token, submissions.IN_USE)
        self.held.append(submissions.enter(submission.token, submissions.RUNNING))
        try:
            self.guard.entrust(self.job.id, self.start.locks)
            self._run()
        except signals.Stopped:
            self.job = self.job._replace(state="killed", reason="stopped by request")
        except Exception as error:
            self._fail(error)
        if self.job.finished:  # Before the GPUs are free, so that a failing sweep is held in time.
            submissions.mark(submission, self.job.id, submissions.letter_of(self.job.state).lower())
        if self.start.grant.posted:
            self.start.grant.posted.withdraw()
        if not self.staying:
            self.held.append(in_use)
            on_free()
        for fd in self.held:
            locks.release(fd)
        self._finish()
        if self.staying:
            self._linger(in_use)
        if self.streams:
            self.streams.close()
        while self.supervisor and self.supervisor.helpers:  # Nobody waits for us any more.
            self.supervisor.step(None)

    def _run(self) -> None:
        if not self.attendance:
            streams.silence()
            starting.become(self.start.submission.context)
        self.job = self.job._replace(
            state="running",
            reason="",
            started=time.time(),
            gpus=self.start.grant.gpus,
            pid=os.getpid(),
            born=tree.birth(os.getpid()),
        )
        if (self.start.submission.completed_flag or self.job.program.probes) and not self._ask():
            return
        program = self.job.program
        if program.experiment and not self.start.held:
            self.held.append(experiment.lock(program.experiment, program.script))
        ready = starting.get_ready(self.start, self.job, self.workspace)
        self.job, link = ready.job, self.attendance
        log_fd = log.open_log(self.job.log)
        # Durable, or after a power cut a queued job could run a second time.
        records.write(self.job, durable=not self.job.foreground)
        self.files = ready.begun.files
        self.streams = Streams(
            log_fd, self.job.folder, attended=bool(link), pty=link.pty if link else None
        )
        self.supervisor = Supervisor(
            self.streams, self.guard.pipe, link.from_front if link else None, self._grace
        )
        self.supervisor.on_suspend = self._note_suspension
        if self.job.foreground and saved_code.lacks_edits(self.start.submission):
            self.supervisor.helpers.add(_record_edits_aside(self.start.submission))
        for note in filter(None, [*self.notes, ready.begun.note]):
            self._say(note)
        self._say(starting.start_line(self.start, ready, self.workspace), routine=True)
        self.job, self.staying = attempts.run(
            self.start, ready, self.workspace, self.supervisor, self._say
        )

    def _ask(self) -> bool:
        """Put a sweep's questions to the script. False if it says that the point is complete."""
        from tpython.launch import prelude

        submission, gpus = self.start.submission, self.start.grant.gpus
        records.write(self.job)
        with signals.raising():
            if prelude.is_complete(self.job, submission, gpus, len(gpus)):
                self.job = self.job._replace(
                    state="skipped", reason="already complete", exit_code=0, started=0
                )
                return False
            self.job, self.workspace, notes = prelude.with_metadata(
                self.job, submission, gpus, len(gpus)
            )
        self.notes += notes
        return True

    def _note_suspension(self, suspended: bool) -> None:
        with suppress(OSError):
            records.write(self.job._replace(reason="suspended with Ctrl-Z" * suspended))

    def _grace(self) -> float:
        with suppress(OSError, ValueError), open(self.job.stop_file) as file:
            return float(file.read())
        return self.job.request.grace

    def _say(self, words: str, *, routine: bool = False) -> None:
        if self.streams:
            self.streams.say(words, shown=not (routine and self.job.request.quiet))
            return
        ending.to_log(self.job)(words)
        text.say(words)

    def _fail(self, error: Exception) -> None:
        if isinstance(error, OSError):
            error = from_os(error)
        if not isinstance(error, TpythonError):
            error = TpythonError(f"internal error: {error!r}.", "Please report it.")
        tree.end_family(self.job.request.grace)
        if self.supervisor:
            self.supervisor.helpers.clear()
        self._say(str(error))
        reason = error.cause.rstrip(".")
        self.job = self.job._replace(state="failed", reason=reason, exit_code=error.code, started=0)

    def _finish(self) -> None:
        job, workspace, submission = self.job, self.workspace, self.start.submission
        if workspace and workspace != submission.workspace and not self.staying:
            for note in closing.close(
                workspace.folder, str(job.id), keep_copy=workspace.keep
            ).notes:
                self._say(note)
        if self.files and job.finished and submission.size > 1 and not self.staying:
            closing.remove(self.files.folder)
        if self.staying:
            names = text.some(tree.name_of(process.pid) for process in self.staying)
            self._say(f"left running, since they detached themselves and hold no GPU: {names}.")
        if job.finished:
            kept = f"; its code is kept in {workspace.code}" if workspace and workspace.keep else ""
            if job.started:
                self._say(f"{ending.outcome(job._replace(ended=time.time()))}{kept}.", routine=True)
            ending.conclude(job, self._say, submission)
            locks.release(self.start.owner)
        else:
            records.write(job)
            locks.release(self.start.owner)
            queue.announce([job.id])
        if self.attendance:
            if self.supervisor:
                self.supervisor.deliver()
            with suppress(OSError):
                os.write(self.attendance.to_front, b"%d" % (job.exit_code or 0))

    def _linger(self, in_use: int) -> None:
        """Log what the detached processes print, and keep their code until they have gone."""
        assert self.supervisor and self.streams
        while tree.family(self.supervisor.helpers):
            self.supervisor.step(5)
        self.streams.flush()
        locks.release(in_use)
        if submissions.is_over(self.job.submission):
            ending.close(self.start.submission, self._say)


def _record_edits_aside(submission: Submission) -> int:
    """Record the diff against the commit in another process, whose imports we never carry."""
    if pid := os.fork():
        return pid
    try:
        streams.silence()
        os.closerange(3, 1024)
        os.nice(5)
        time.sleep(0.02)  # Let the job start first.
        saved_code.record_edits(submission)
    finally:
        os._exit(0)
