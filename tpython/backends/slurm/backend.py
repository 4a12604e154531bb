"""Look after jobs that SLURM has: refresh, cancel and hold them."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence

from tpython.backends.protocol import Whereabouts
from tpython.backends.slurm import client, tracking
from tpython.base.errors import TpythonError
from tpython.jobs import records
from tpython.jobs.records import Job

_AT_ONCE = 500


class SlurmBackend:
    look_every, keeps_tally = 5.0, False

    def refresh(self, jobs: Sequence[Job]) -> list[Job]:
        return tracking.refresh(jobs)

    def locate(self, job: Job) -> Whereabouts:
        reason = job.reason or "until released" * (job.state == "held")
        return Whereabouts(reason, None, job.slurm_id and f"SLURM {job.slurm_id}")

    def kill(self, jobs: Sequence[Job], grace: float | None, reason: str) -> None:
        """SLURM has a grace time of its own. Returns when the jobs have ended."""
        _call_for(jobs, ["scancel", "--quiet"])
        pause = 0.2
        while jobs := [job for job in self.refresh(jobs) if records.is_active(job)]:
            time.sleep(pause := min(self.look_every, pause * 1.3))

    def set_held(self, jobs: Sequence[Job], held: bool) -> int:
        _call_for(jobs, ["scontrol", "uhold" if held else "release"], ",")
        return len(self.refresh(jobs))


def _call_for(jobs: Sequence[Job], words: Sequence[str], separator: str = "") -> None:
    here = client.cluster_name(os.environ)
    for job in jobs:
        if not tracking.is_on(here, job):
            raise TpythonError(f"job {job.id} is on the cluster {job.cluster}.", "Log in there.")
    for at in range(0, len(jobs), _AT_ONCE):
        ids = [job.slurm_id for job in jobs[at : at + _AT_ONCE]]
        client.call([*words, *([separator.join(ids)] if separator else ids)], os.environ)
