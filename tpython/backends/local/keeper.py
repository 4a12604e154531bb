"""Run one job to its end. The keeper is a detached process that owns its log and its claim."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from topology import driver
from tpython.backends.local import run_and_retry
from tpython.backends.local.run_and_retry import Ending
from tpython.backends.local.start import Start, apply_submitter_limits, get_ready, start_line
from tpython.base import locks, paths, runtime, text
from tpython.base.errors import TpythonError, from_os
from tpython.gpus import cores
from tpython.gpus.claims import Claim
from tpython.jobs import changes, leftovers, reservations, submissions
from tpython.jobs.lifecycle import OwnedJob
from tpython.jobs.records import Job
from tpython.launch import probes
from tpython.process import guard, log, signals, streams, tree
from tpython.process.guard import Guard
from tpython.process.streams import Pty, Streams
from tpython.process.supervisor import Supervisor
from tpython.workspace import closing, experiment
from tpython.workspace.running import Run

if TYPE_CHECKING:
    from tpython.process.attach import Listener


class FrontLink(NamedTuple):
    """The pipes and the pty that join a keeper to the process which the user started."""

    pty: Pty | None
    from_front: int
    to_front: int


def begin(start: Start, work: Callable[[Guard], object], not_its: Iterable[int] = ()) -> int:
    """Hand the job's locks to a new keeper, which does `work`. Returns the pid of its guard."""

    def keep(its_guard: Guard) -> None:
        for fd in not_its:
            os.close(fd)
        work(its_guard)

    driver.current().let_go()  # The keeper would inherit every GPU, open.
    pid = guard.start(keep, start.job.tag)
    for fd in start.locks:
        os.close(fd)
    return pid


class Keeper:
    def __init__(self, start: Start, its_guard: Guard, front_link: FrontLink | None = None) -> None:
        start = start._replace(submission=submissions.as_seen_by(start.job, start.submission))
        self.start, self.guard, self.front_link = start, its_guard, front_link
        self.owned, self.workspace = (
            OwnedJob(start.job, start.submission),
            leftovers.workspace_of(start.job, start.submission),
        )
        self.owned.say, self.owned.say_outcome = self._say, partial(self._say, routine=True)
        self.notes = [*start.notes, start.grant.notice]
        self.held = list(start.held)
        self.streams: Streams | None = None
        self.supervisor: Supervisor | None = None
        self.code: Run | None = None
        self.listener: Listener | None = None

    @property
    def job(self) -> Job:
        return self.owned.job

    def run(self, on_free: Callable[[], object] | None = None) -> None:
        """`on_free` is called as soon as the job's processes and its claim have all gone."""
        submission = self.start.submission
        in_use = submissions.enter(submission.token, submissions.IN_USE)
        self.held.append(submissions.enter(submission.token, submissions.RUNNING))
        try:
            self._claim_cpus()
            self._entrust()
            runtime.keep_for(submission.folder)
            ending = self._run()
        except signals.Stopped:
            ending = Ending("killed", "stopped by request")
        except Exception as error:
            ending = self._fail(error)
        # Before the GPUs are free, so that a failing sweep is held in time.
        submissions.mark(submission, self.job.id, submissions.letter_of(ending.state).lower())
        if self.start.grant.published:
            self.start.grant.published.withdraw()
        if not ending.staying:
            self.held.append(in_use)
            if on_free:
                on_free()
        for fd in self.held:
            locks.release(fd)
        self._finish(ending)
        if ending.staying:
            self._linger(in_use)
        if self.streams:
            self.streams.close()
        while self.supervisor and self.supervisor.helpers:  # Nobody waits for us any more.
            self.supervisor.step(None)

    def _claim_cpus(self) -> None:
        """Choose the --cpus of a job without GPUs. Those of any other came with its GPUs."""
        job, start = self.job, self.start
        if job.request.cpus and not start.grant.published:
            claim = Claim((), job.id, start.submission.sweep or job.name, tag=job.tag)
            share, published = cores.claim_without_gpus(
                start.machine.cores, job.request.cpus, claim
            )
            grant = start.grant._replace(shares=(share,), published=published)
            self.start = start._replace(grant=grant)

    def _run(self) -> Ending:
        start, link, job = self.start, self.front_link, self.job
        if not link:
            streams.silence()
            apply_submitter_limits(start.submission.context)
        if start.submission.completed_flag or job.program.probes:
            self._mark_running(job)
            with signals.raising():
                if probes.is_complete(job, start.submission, start.grant.gpus):
                    return Ending("skipped", "already complete", {"exit_code": 0, "started": 0})
                gpus = start.grant.gpus
                job, self.workspace, notes = probes.prepare_point(
                    job, start.submission, gpus, len(gpus)
                )
            self.notes += notes
        follows = any(link.to_first for link in start.links)  # Then the first node has the lock.
        if job.program.experiment and not (start.held or follows):
            self.held.append(experiment.lock(job.program.experiment, job.program.script))
        self.code = leftovers.run_of(job, self.workspace)
        ready = get_ready(start, job._replace(gpus=start.grant.gpus), self.code)
        log_fd = log.open_log(job.log)
        # A job that has given way goes on with its own part of the log.
        log_start = job.log_start if job.gives_way_by else os.fstat(log_fd).st_size
        self._keep_claim()
        starting = ready.job._replace(log_start=log_start)
        self._mark_running(starting, attempts=job.attempts + 1, gives_way_by=0, log_end=0)
        self.streams = Streams(
            log_fd, job.folder, attended=bool(link), pty=link.pty if link else None
        )
        self._entrust()
        self.supervisor = Supervisor(
            self.streams, self.guard.pipe, link.from_front if link else None, self._grace
        )
        self.supervisor.on_suspend = self._note_suspension
        self.supervisor.on_tick.append(self._keep_claim)
        for note in filter(None, [*self.notes, *ready.notes]):
            self._say(note)
        self._say(start_line(start, ready, self.workspace), routine=True)
        return run_and_retry.run(start, ready, self.code, self.supervisor, self.owned, self._listen)

    def _listen(self) -> None:
        from tpython.process.attach import Listener

        if self.supervisor and not self.listener:
            self.listener = Listener(self.supervisor, self.job.tag, self.job.id)

    def _mark_running(self, job: Job, **fields: Any) -> None:
        """Record the start, and what has been settled for `job` so far."""
        fields |= {
            name: getattr(job, name)
            for name in ("program", "log", "log_start", "cpus", "argv", "changed_configs")
        }
        # Durable, or after a power cut a queued job could run a second time.
        fields |= {"gpus": self.start.grant.gpus, "durable": not job.foreground}
        if self.job.state == "running":
            self.owned.update(**fields)
        else:
            fields |= {"started": time.time(), "pid": os.getpid(), "born": tree.birth(os.getpid())}
            self.owned.move("running", **fields)

    def _keep_claim(self) -> None:
        if not (published := self.start.grant.published):
            return
        if published.restore():
            self._entrust()
        if reservations.is_reservation(self.job):
            published.mark_end(reservations.end_of(self.job))

    def _entrust(self) -> None:
        """Give the guard what it needs to end the job, should we be killed."""
        outputs = self.streams.sources if self.streams else ()
        self.guard.entrust(self.job.id, [*self.start.locks, *outputs])

    def _note_suspension(self, suspended: bool) -> None:
        with suppress(OSError):
            self.owned.update(reason="suspended with Ctrl-Z" if suspended else "")

    def _grace(self) -> float:
        with suppress(OSError, ValueError), open(self.job.stop_file) as file:
            return float(file.read())
        return self.job.request.grace

    def _say(self, words: str, *, routine: bool = False) -> None:
        if self.streams:
            self.streams.say(words, shown=not (routine and self.job.request.quiet))
            return
        text.to_log(self.job.log, words)
        text.say(words)

    def _fail(self, error: Exception) -> Ending:
        if isinstance(error, OSError):
            error = from_os(error)
        if not isinstance(error, TpythonError):
            error = TpythonError(f"internal error: {error!r}.", "Please report it.")
        tree.end_all(self.job.request.grace)
        if self.supervisor:
            self.supervisor.helpers.clear()
        if self.code:
            self.code.end(self._say)
        self._say(str(error))
        return Ending("failed", error.cause.rstrip("."), {"exit_code": error.code, "started": 0})

    def _finish(self, ending: Ending) -> None:
        workspace, submission = self.workspace, self.start.submission
        over = ending.state != "queued"
        if ending.staying:
            names = text.some(tree.name_of(process.pid) for process in ending.staying)
            self._say(f"left running, since they detached themselves and hold no GPU: {names}.")
        elif over and workspace and workspace != submission.workspace:
            closing.close(workspace.folder, str(self.job.id), workspace.keep, self._say)
        if over and workspace and (workspace.kept_code or workspace.keep):
            self._say(f"the job's code is kept in {workspace.code}.", routine=True)
        fields = {**ending.fields, "ended": time.time() * over}
        if self.streams and not paths.inside(self.job.log, self.job.folder):
            fields["log_end"] = os.fstat(self.streams.log.fd).st_size
        recorded = self._record(ending, fields, complain=True)
        if recorded:
            self._release(over)
        if self.listener:
            self.listener.close()
        if self.front_link:
            if self.supervisor:
                self.supervisor.deliver()
            with suppress(OSError):
                os.write(self.front_link.to_front, b"%d" % fields.get("exit_code", 0))
        if not recorded:
            streams.silence()
            while os.path.isdir(self.job.folder) and not self._record(ending, fields):
                time.sleep(1)
            self._release(over)

    def _record(self, ending: Ending, fields: Mapping[str, Any], *, complain: bool = False) -> bool:
        try:
            self.owned.move(ending.state, ending.reason, **fields)
        except OSError as error:
            if complain and not self.job.finished:
                self._say(f"cannot record the end of job {self.job.id} yet: {error.strerror}.")
        return self.job.state == ending.state

    def _release(self, over: bool) -> None:
        locks.release(self.start.owner)
        with suppress(OSError):
            if not over:
                changes.announce([self.job.id])
            elif not self.start.submission.sweep:  # A sweep's keeper does this when it leaves.
                changes.revive()

    def _linger(self, in_use: int) -> None:
        """Log what the detached processes print, and keep their code until they have gone."""
        assert self.supervisor and self.streams
        while tree.family(self.supervisor.helpers):
            self.supervisor.step(5)
        self.streams.flush()
        locks.release(in_use)
        if submissions.is_over(self.job.submission):
            leftovers.close(self.start.submission, self._say)
