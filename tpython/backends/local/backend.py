"""Look after jobs that run on a machine of their own: refresh, kill and hold them."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Sequence
from functools import cache, partial

from tpython.backends.protocol import Whereabouts
from tpython.base import files, paths, store, text
from tpython.base.errors import TpythonError
from tpython.config import flags
from tpython.config.flags import Options
from tpython.jobs import changes, crashes, lifecycle, records, submissions
from tpython.jobs.lifecycle import OwnedJob
from tpython.jobs.records import Job
from tpython.process import tree


class LocalBackend:
    """A home folder may be shared, so `host` can be another machine, whose jobs are only shown.

    If that host has gone, its jobs can be ended, or taken over by `release`.
    """

    look_every, keeps_tally = 1.0, True

    def __init__(self, host: str) -> None:
        self.host, self.is_here = host, host == paths.hostname()
        self.reasons = cache(changes.reasons)

    def refresh(self, jobs: Sequence[Job]) -> list[Job]:
        jobs = list(map(crashes.settle, jobs))
        if self.is_here and any(job.state == "queued" and not job.foreground for job in jobs):
            changes.expect()
        return jobs

    def locate(self, job: Job) -> Whereabouts:
        reason, place = job.reason, "" if self.is_here else f"on {self.host}"
        if not self.is_here and job.state == "queued" and crashes.is_abandoned(job):
            reason, place = f"{self.host} is gone; `tpython release {job.id}` runs it here", ""
        elif job.state == "held":
            reason = reason or "until released"
        elif job.state == "queued" and not job.foreground:
            reason, place = place or self.reasons().get(job.submission) or changes.idle_reason(), ""
        return Whereabouts(reason, self.host, place)

    def _refuse_elsewhere(self, jobs: Sequence[Job], doing: str) -> None:
        for job in () if self.is_here else jobs:
            if not crashes.is_abandoned(job):
                cause = f"job {job.id} is on the host {self.host}."
                raise TpythonError(cause, f"Log in there to {doing} it.")

    def kill(self, jobs: Sequence[Job], grace: float | None, reason: str) -> None:
        """Returns when every process of theirs has gone."""
        self._refuse_elsewhere(jobs, "stop")
        stops = [_Stop(job, grace, reason) for job in jobs]
        while stops := [stop for stop in stops if not stop.advance()]:
            time.sleep(0.02)

    def set_held(self, jobs: Sequence[Job], held: bool) -> int:
        self._refuse_elsewhere(jobs, "hold" if held else "release")
        before, after = ("queued", "held") if held else ("held", "queued")
        changed = []
        if not self.is_here and not held:
            for job in {job.submission: job for job in jobs}.values():
                crashes.take_over(job)
            changed = [job.id for job in jobs if job.state == after]
        for job in jobs:
            with lifecycle.own(job.id, self.host if held else "") as owned:
                if owned and owned.job.state == before and not job.foreground:
                    owned.move(after)
                    changed.append(job.id)
        if changed:
            changes.announce(changed)
        return len(changed)

    def check_update(self, job: Job, asked: Options) -> None:
        from tpython.launch import gpu_needs

        if not self.is_here:
            cause = f"job {job.id} is on the host {self.host}."
            raise TpythonError(cause, "Log in there to change it.")
        context = submissions.of(job).context
        gpu_needs.survey(flags.changed(job.request, asked), context)

    def update(self, jobs: Sequence[Job], asked: Options) -> int:
        for token in {job.submission for job in jobs if "max_parallel" in asked}:
            submissions.amend(token, max_parallel=asked["max_parallel"])
        changed = 0
        for job in jobs:
            with lifecycle.own(job.id) as owned:
                if owned and owned.job.state in ("queued", "held"):
                    owned.update(request=flags.changed(owned.job.request, asked))
                    changed += 1
        changes.announce([job.id for job in jobs])
        return changed


class _Stop:
    """The ending of one job, step by step, so that many can end side by side."""

    def __init__(self, job: Job, grace: float | None, reason: str) -> None:
        self.job, self.grace, self.reason = job, grace, reason
        self.told = 0  # The pid of the keeper that has been told.
        self.kill_at = self.give_up_at = float("inf")

    def advance(self) -> bool:
        """Returns whether the job is over."""
        with lifecycle.own(self.job.id, self.job.host) as owned:
            if owned:
                self._end(owned)
                return True
        job = self.job = records.read(self.job.id)
        if job.host == paths.hostname() and job.pid and job.pid != self.told:
            self._tell_keeper()
        if time.monotonic() > self.kill_at:
            tree.send(tree.tagged(job.tag, job.id), signal.SIGKILL)
        return not records.is_active(job) or self._cannot_be_recorded()

    def _end(self, owned: OwnedJob) -> None:
        """End a job that has no keeper."""
        if (job := owned.job).finished:
            owned.clean_up()
            return
        if job.state == "running":
            grace = job.request.grace if self.grace is None else self.grace
            tree.end_all(grace, partial(tree.tagged, job.tag, job.id))
        owned.move("killed", self.reason)

    def _write_stop_file(self) -> bool:
        content = b"" if self.grace is None else b"%f\n" % self.grace
        return files.attempt(store.write_bytes, self.job.stop_file, content)

    def _tell_keeper(self) -> None:
        self.told = self.job.pid
        if not self._write_stop_file() and self.grace is not None:
            self.kill_at = time.monotonic() + self.grace  # The keeper cannot learn of it.
        # Read again: a keeper goes on to another job only if it saw no such file after this one.
        job = records.read(self.job.id)
        if tree.signal_if_same(job.pid, job.born, signal.SIGTERM):
            tree.signal_if_same(job.pid, job.born, signal.SIGCONT)

    def _cannot_be_recorded(self) -> bool:
        """Whether its processes have gone, and a full disk keeps its keeper from saying so."""
        job, submission = self.job, submissions.read_if_whole(self.job.submission)
        if not submission or job.finished or not submissions.has_ended(submission, job.id):
            return False
        self.give_up_at = min(self.give_up_at, time.monotonic() + 2)
        probe = f"{job.folder}/room"
        if time.monotonic() < self.give_up_at or files.attempt(store.write_bytes, probe, b"\n"):
            files.attempt(os.unlink, probe)
            return False
        text.say(
            f"job {job.id} has stopped, but that cannot be recorded in {paths.home()}.\n"
            "It is listed as running until there is room on that disk."
        )
        return True
