"""End a job's attempt early: when it must give way, or has been silent for too long."""

from __future__ import annotations

import time
from contextlib import suppress

from tpython.backends.local.start import Start
from tpython.base import units
from tpython.gpus import admission
from tpython.gpus.claims import LONGEST_GRACE
from tpython.gpus.shared_folder import SharedFolder
from tpython.jobs.lifecycle import OwnedJob
from tpython.process.supervisor import Supervisor


class Interruptions:
    """Once it has ended an attempt, either `silence` says why, or the job has a `gives_way_by`."""

    def __init__(self, start: Start, supervisor: Supervisor, owned: OwnedJob) -> None:
        self.grant, self.supervisor, self.owned = start.grant, supervisor, owned
        self.request, self.folder = start.job.request, SharedFolder(start.machine.gpus)
        if self.request.kill_silent:
            supervisor.on_tick.append(self._stop_if_silent)
        if self.request.preemptible and self.grant.since:
            supervisor.on_tick.append(self._give_way_if_asked)

    def reset(self) -> None:
        """Before each attempt."""
        self.silence, self.moved, self.moved_at = (
            "",
            self.supervisor.streams.moved,
            time.monotonic(),
        )

    def _stop_if_silent(self) -> None:
        supervisor, limit = self.supervisor, self.request.kill_silent
        if supervisor.streams.moved != self.moved or supervisor.suspended:
            self.moved, self.moved_at = supervisor.streams.moved, time.monotonic()
        elif (
            time.monotonic() - self.moved_at >= limit
            and supervisor.main
            and not supervisor.terminated
        ):
            self.silence = f"it printed nothing for {units.show_time(limit)} (--kill_silent)"
            self.owned.say(f"stopping the job: {self.silence}.")
            supervisor.terminate(supervisor.grace())

    def _give_way_if_asked(self) -> None:
        supervisor, waiters = self.supervisor, self.folder.read(only_waiters=True)[1]
        if not (
            supervisor.main and admission.is_asked_for(self.grant.gpus, self.grant.since, waiters)
        ):
            return
        grace = min(self.request.grace, LONGEST_GRACE)
        if not supervisor.terminated:
            # Recorded first, so that the job waits again even if its keeper is killed now.
            self.owned.job = self.owned.job._replace(gives_way_by=time.time() + grace)
            with suppress(OSError):
                self.owned.update(reason="giving way")
            self.owned.say(
                f"another job needs its GPUs, so it has {units.show_time(grace)} to save."
            )
        supervisor.terminate(grace)
