"""Change work that waits, and the end of a reservation."""

from __future__ import annotations

import time
from collections.abc import Sequence
from itertools import islice

from tpython.backends import lookup
from tpython.base import text
from tpython.base.errors import TpythonError, usage
from tpython.config.flags import Options
from tpython.control import actions
from tpython.jobs import reservations
from tpython.jobs.records import Job

FLAG_NAMES = ("priority", "max_parallel", "gpus", "ngpus", "gpu_mem", "per_gpu")
LISTED = ", ".join(f"--{name}" for name in FLAG_NAMES)


def update(job_ids: Sequence[int], changes: Options) -> int:
    """Change the jobs that still wait, or none if one refuses. Returns how many have changed."""
    examples = {
        (job.submission, job.request.shape): job for job in actions.current(job_ids) if _waits(job)
    }
    if not examples:
        fix = "`tpython rerun ID` runs a job again with other flags."
        raise not_waiting(job_ids, "and only queued or held work can be changed", fix)
    for job in examples.values():
        if "max_parallel" in changes and not job.point:
            raise usage(
                f"job {text.job_label(job.id)} is no point of a sweep.", "Leave out --max_parallel."
            )
        lookup.backend_of(job.host).check_update(job, changes)
    waiting, count = filter(_waits, actions.current(job_ids)), 0
    while some := list(islice(waiting, 2000)):
        for backend, jobs in lookup.by_backend(some).items():
            count += backend.update(jobs, changes)
    return count


def not_waiting(job_ids: Sequence[int], consequence: str, fix: str) -> TpythonError:
    """The refusal for jobs of which none waits in the queue."""
    if not (job := next(actions.current(job_ids), None)):
        cause = "no job of that sweep is left: `tpython clean` has removed them."
        return TpythonError(cause, "Run its file again.", kind="nothing_waits")
    state = f"has ended ({job.state})" if job.finished else f"is {job.state}"
    if job.state == "queued":
        state = "waits in the foreground"
    cause = f"job {text.job_label(job.id)} {state}, {consequence}."
    return TpythonError(cause, fix, kind="nothing_waits")


def _waits(job: Job) -> bool:
    return job.state in ("queued", "held") and not job.foreground


def extend(job_ids: Sequence[int], seconds: float) -> None:
    """Have these reservations end `seconds` from now."""
    for job in actions.current(job_ids):
        if not reservations.is_reservation(job):
            raise usage(
                f"job {text.job_label(job.id)} is no reservation.",
                "--for is only for reservations.",
            )
        if job.state != "running":
            raise TpythonError(
                f"reservation {text.job_label(job.id)} is not in force, "
                "so its end cannot be changed.",
                "Make another with `tpython reserve`.",
            )
    for job_id in job_ids:
        reservations.set_end(job_id, time.time() + seconds)
