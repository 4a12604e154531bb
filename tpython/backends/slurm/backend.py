"""Look after jobs that SLURM has: refresh, cancel, hold and change them."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from itertools import groupby

from tpython.backends.protocol import Whereabouts
from tpython.backends.slurm import allocation, client, tracking
from tpython.base.errors import TpythonError, usage
from tpython.config import flags, settings
from tpython.config.flags import Options
from tpython.jobs import lifecycle, records, submissions
from tpython.jobs.records import Job

_AT_ONCE = 500


class SlurmBackend:
    look_every, keeps_tally = 5.0, False

    def refresh(self, jobs: Sequence[Job]) -> list[Job]:
        return tracking.refresh(jobs)

    def locate(self, job: Job) -> Whereabouts:
        reason = job.reason or ("until released" if job.state == "held" else "")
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

    def check_update(self, job: Job, asked: Options) -> None:
        _settings_for(job, asked)

    def update(self, jobs: Sequence[Job], asked: Options) -> int:
        if most := asked.get("max_parallel"):
            arrays = {job.slurm_id.partition("_")[0]: job for job in jobs}
            whole = [job._replace(slurm_id=number) for number, job in arrays.items()]
            _call_for(whole, ["scontrol", "update", f"ArrayTaskThrottle={most}"], ",", "JobId=")
            for token in {job.submission for job in jobs}:
                submissions.amend(token, max_parallel=most)
        for _, alike in groupby(jobs, lambda job: job.request.shape):
            group = list(alike)
            if words := _settings_for(group[0], asked):
                _call_for(group, ["scontrol", "update", *words], ",", "JobId=")
            for job in group:
                with lifecycle.own(job.id, job.host) as owned:
                    if owned:
                        owned.update(request=flags.changed(owned.job.request, asked))
        return len(jobs)


def _settings_for(job: Job, asked: Options) -> list[str]:
    """The words for `scontrol update`. Raises for what SLURM cannot do."""
    request, words = flags.changed(job.request, asked), []
    for name in ("gpus", "gpu_mem", "per_gpu"):
        if name in asked:
            fix = "With SLURM, update takes --priority, --ngpus and --max_parallel."
            raise usage(f"job {job.id} is SLURM's, which has nothing like --{name}.", fix)
    if "priority" in asked:
        policy = settings.load(os.getcwd()).policy
        if not (partition := policy and policy.priority.get(request.priority)):
            raise usage(
                f"the site's settings give --priority {request.priority} no partition.",
                f"Try `scontrol top {job.slurm_id}`, or `scontrol update` with Nice=.",
            )
        words.append(f"Partition={partition}")
    if "ngpus" in asked:
        if job.program.forwards_gpus or not request.ngpus:
            cause = f"--ngpus cannot change for job {job.id}, whose script is already written."
            raise usage(cause, "Kill it, and submit it again.")
        count = str(allocation.gpu_count(request))
        words.append(f"Gres={':'.join(filter(None, ['gpu', request.gpu_type, count]))}")
    return words


def _call_for(
    jobs: Sequence[Job], words: Sequence[str], separator: str = "", label: str = ""
) -> None:
    here = client.cluster_name(os.environ)
    for job in jobs:
        if not tracking.is_on(here, job):
            raise TpythonError(f"job {job.id} is on the cluster {job.cluster}.", "Log in there.")
    for at in range(0, len(jobs), _AT_ONCE):
        ids = [job.slurm_id for job in jobs[at : at + _AT_ONCE]]
        client.call([*words, *([label + separator.join(ids)] if separator else ids)], os.environ)
