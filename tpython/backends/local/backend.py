"""Look after jobs that run on a machine of their own: refresh, kill and hold them."""

from __future__ import annotations

import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial

from tpython.backends.protocol import Whereabouts
from tpython.base import paths, store
from tpython.base.errors import TpythonError
from tpython.config import flags
from tpython.config.flags import Options
from tpython.jobs import changes, former_hosts, lifecycle, records, recovery, submissions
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
        jobs = list(map(recovery.settle, jobs))
        if self.is_here and any(job.state == "queued" and not job.foreground for job in jobs):
            changes.expect()
        return jobs

    def locate(self, job: Job) -> Whereabouts:
        reason, place = job.reason, "" if self.is_here else f"on {self.host}"
        if not self.is_here and job.state == "queued" and former_hosts.is_abandoned(job):
            reason, place = f"{self.host} is gone; `tpython release {job.id}` runs it here", ""
        elif job.state == "held":
            reason = reason or "until released"
        elif job.state == "queued" and not job.foreground:
            reason, place = place or self.reasons().get(job.submission) or changes.idle_reason(), ""
        return Whereabouts(reason, self.host, place)

    def _refuse_elsewhere(self, jobs: Sequence[Job], doing: str) -> None:
        for job in () if self.is_here else jobs:
            if not former_hosts.is_abandoned(job):
                cause = f"job {job.id} is on the host {self.host}."
                raise TpythonError(cause, f"Log in there to {doing} it.")

    def kill(self, jobs: Sequence[Job], grace: float | None, reason: str) -> None:
        """Returns when every process of theirs has gone."""
        self._refuse_elsewhere(jobs, "stop")
        told: set[tuple[int, int]] = set()
        while jobs := [job for job in jobs if not _kill(job, grace, reason, told)]:
            time.sleep(0.02)

    def set_held(self, jobs: Sequence[Job], held: bool) -> int:
        self._refuse_elsewhere(jobs, "hold" if held else "release")
        before, after = ("queued", "held") if held else ("held", "queued")
        changed = []
        if not self.is_here and not held:
            for job in {job.submission: job for job in jobs}.values():
                former_hosts.take_over(job)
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
        changes.announce(job.id for job in jobs)
        return changed


def _kill(job: Job, grace: float | None, reason: str, told: set[tuple[int, int]]) -> bool:
    """Take one step towards a job's end. Returns whether it is over."""
    job_id = job.id
    with lifecycle.own(job_id, job.host) as owned:
        if owned and owned.job.finished:
            owned.clean_up()
        elif owned:
            if (job := owned.job).state == "running":  # It has no keeper to do this.
                seconds = job.request.grace if grace is None else grace
                tree.end_all(seconds, partial(tree.tagged, job.tag, job_id))
            owned.move("killed", reason)
        if owned:
            return True
    job = records.read(job_id)
    if job.host == paths.hostname() and job.pid and (job.id, job.pid) not in told:
        told.add((job.id, job.pid))
        with suppress(OSError):
            store.write_bytes(job.stop_file, b"" if grace is None else b"%f\n" % grace)
        # Read again: a keeper goes on to another job only if it saw no such file after this one.
        job = records.read(job_id)
        if tree.signal_if_same(job.pid, job.born, signal.SIGTERM):
            tree.signal_if_same(job.pid, job.born, signal.SIGCONT)
    return not records.is_active(job)
