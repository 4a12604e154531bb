"""List, kill, hold and wait for jobs, whichever backend has them."""

from __future__ import annotations

import signal
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice

from tpython.backends import lookup, protocol
from tpython.backends.protocol import Whereabouts
from tpython.base import paths, store
from tpython.base.errors import CANNOT_START, TpythonError
from tpython.jobs import crashes, lifecycle, records, submissions
from tpython.jobs.records import Job
from tpython.jobs.submissions import Submission
from tpython.process import tree

_AT_ONCE = 2000  # Records in memory. A sweep may have 100,000.


def current(job_ids: Iterable[int], problems: list[str] | None = None) -> Iterator[Job]:
    """Up-to-date records. An unreadable one is an error, unless `problems` is there to take it."""
    rest = iter(job_ids)
    while some := list(islice(rest, _AT_ONCE)):
        jobs = []
        for job_id in some:
            try:
                jobs.append(records.read(job_id))
            except (FileNotFoundError, store.UnreadableError) as error:
                missing = store.damaged(f"{paths.job(job_id)}/job.json")
                problem = error if isinstance(error, TpythonError) else missing
                if problems is None:
                    raise problem from None
                if isinstance(error, TpythonError) or job_id in records.all_active():
                    problems.append(str(problem))
        yield from lookup.refresh(jobs)


def readable(job_ids: Iterable[int]) -> Iterator[Job]:
    return current(job_ids, [])


def own(job_ids: Iterable[int]) -> list[int]:
    """Less the jobs of other machines that share this home."""
    return [job.id for job in readable(job_ids) if job.host in protocol.reachable_hosts()]


def locate(job: Job) -> Whereabouts:
    return lookup.backend_of(job.host).locate(job)


def script_pid(job: Job) -> int | None:
    """Of a job that runs on this machine. With ranks, it is rank 0's."""
    if job.state != "running" or job.host != paths.hostname() or tree.birth(job.pid) != job.born:
        return None
    return tree.script_under(job.pid, ranked=bool(job.request.ddp))


def time_left(sweep: Submission, running: Sequence[Job], waiting: int) -> float | None:
    """A sweep's, from its last points to succeed and the number that run now."""
    letters = submissions.tally(sweep.token)
    done = [job_id for job_id, letter in zip(sweep.ids, letters, strict=False) if letter == "S"]
    times = [job.ended - job.started for job in readable(done[-20:] if running else ())]
    if not times:
        return None
    usual = sum(times) / len(times)
    rest = [max(0, usual - (time.time() - job.started)) for job in running]
    return max(*rest, usual if waiting else 0, (sum(rest) + usual * waiting) / len(running))


def unfinished_points(submission: Submission) -> tuple[list[Job], Counter[str]]:
    """A sweep's running jobs and some waiting ones, and how many jobs are in each state.

    The tally stands in for the records of the others.
    """
    letters, jobs = submissions.tally(submission.token), list[Job]()
    quick = lookup.backend_of(submission.host).keeps_tally
    counts: Counter[str] = Counter()
    for letter in {letter for letter in set(letters) if not letter.isupper()}:
        ids = [
            job_id for job_id, its in zip(submission.ids, letters, strict=False) if its == letter
        ]
        for at, job in enumerate(chain(readable(ids[:20]), readable(ids[20:]))):
            stands_for_rest = (
                quick and letter in ".h" and submissions.letter_of(job.state) == letter
            )
            if not job.finished and records.is_active(job):
                counts[job.state] += len(ids) - at if stands_for_rest else 1
                if job.state == "running" or stands_for_rest or len(jobs) < 20:
                    jobs.append(job)
            if stands_for_rest:
                break
    return jobs, counts


def _waiting_points(job_ids: Sequence[int]) -> Iterator[tuple[Submission, list[int]]]:
    """Each sweep among these jobs whose tally can be trusted, with those of them that wait."""
    seen, wanted = range(0), set(job_ids)
    for job_id in job_ids:
        if job_id in seen:
            continue
        with suppress(FileNotFoundError, store.UnreadableError):
            sweep = submissions.read_cached(records.read(job_id).submission)
            seen = sweep.ids
            if sweep.size > 1 and lookup.backend_of(sweep.host).keeps_tally:
                letters = zip(sweep.ids, submissions.tally(sweep.token), strict=False)
                yield sweep, [i for i, letter in letters if letter in ".h" and i in wanted]


def kill(job_ids: Sequence[int], grace: float | None, reason: str = "stopped by request") -> int:
    """Returns how many were unfinished, once they have ended."""
    # The waiting ones first and from the back, or each would start as the one before it ends.
    left, count = set(job_ids), 0
    for sweep, waiting in _waiting_points(sorted(left, reverse=True)):
        if sweep.host == paths.hostname():
            left -= (killed := set(lifecycle.kill_waiting_points(sweep, waiting, reason)))
            count += len(killed)
    unfinished = (job for job in current(sorted(left, reverse=True)) if not job.finished)
    running: list[Job] = []
    while some := list(islice(unfinished, _AT_ONCE)):
        count += len(some)
        running += (job for job in some if job.state == "running")
        for backend, jobs in lookup.by_backend(j for j in some if j.state != "running").items():
            backend.kill(jobs, grace, reason)
    for backend, jobs in lookup.by_backend(running).items():
        backend.kill(jobs, grace, reason)
    return count


def set_held(job_ids: Sequence[int], held: bool) -> int:
    """Returns how many have changed."""
    others = (job for job in current(job_ids) if _changes_with(job, held))
    count = 0
    while some := list(islice(others, _AT_ONCE)):
        count += sum(
            backend.set_held(jobs, held) for backend, jobs in lookup.by_backend(some).items()
        )
    return count


def _changes_with(job: Job, held: bool) -> bool:
    if job.state == "queued" and not held and job.host not in protocol.reachable_hosts():
        return crashes.is_abandoned(job)  # Releasing it takes it over.
    return job.state == ("queued" if held else "held")


def wait(job_ids: Sequence[int]) -> None:
    for _ in while_unfinished(job_ids, longest_pause=0.5):
        pass


def while_unfinished(job_ids: Sequence[int], longest_pause: float) -> Iterator[list[int]]:
    """Yield those that have not ended, again and again, until all have."""
    left, started, checked, pause = list(job_ids), time.monotonic(), -1e9, 0.0
    while True:
        # Looking closer finds a job whose keeper died, or which was cancelled from outside.
        # Of a sweep's waiting points, one stands for all.
        if time.monotonic() - checked > pause:
            alike = {i for _, waiting in _waiting_points(left[:_AT_ONCE]) for i in waiting[1:]}
            backends = lookup.by_backend(current(i for i in left[:_AT_ONCE] if i not in alike))
            slowest = max((backend.look_every for backend in backends), default=1)
            checked = time.monotonic()
            pause = min(5 * slowest, 1 + (checked - started) / 5)
        active = set(records.all_active())
        if not (left := [job_id for job_id in left if job_id in active]):
            return
        yield left
        waited = time.monotonic() - started
        time.sleep(min(longest_pause, 0.01 + waited / 20) + len(left) / 50_000)


def exit_code(job: Job) -> int:
    """As the job exited. One that never did so by itself has failed."""
    if job.succeeded:
        return 0
    return job.exit_code or (128 + signal.SIGTERM if job.state == "killed" else CANNOT_START)
