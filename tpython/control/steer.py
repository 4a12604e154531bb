"""Kill, hold, change and wait for jobs, and say which machine must do it."""

from __future__ import annotations

import os
from itertools import islice
from typing import NamedTuple

from tpython.backends import protocol
from tpython.base import environment, files, text
from tpython.config.flags import FlagValues
from tpython.control import actions, update
from tpython.control.ids import JobSelection
from tpython.jobs import changes, crashes, records, reservations
from tpython.jobs.lifecycle import OwnedJob


class Located(NamedTuple):
    """`elsewhere` has the unfinished jobs of other machines that share this store, by host name."""

    here: list[int]
    is_unfinished: bool  # Whether any of those here is.
    elsewhere: dict[str, list[int]]


class Changed(NamedTuple):
    jobs: int


class Waited(NamedTuple):
    exit_code: int


def locate(verb: str, selection: JobSelection) -> Located:
    job_ids = selection.ids(verb)
    elsewhere: dict[str, list[int]] = {}
    for host in set(records.hosts()).difference(protocol.reachable_hosts()):
        for job in actions.readable(sorted(set(records.active_ids(host)).intersection(job_ids))):
            if not (job.finished or crashes.is_abandoned(job)):
                elsewhere.setdefault(host, []).append(job.id)
    others = {job_id for ids in elsewhere.values() for job_id in ids}
    here = [job_id for job_id in job_ids if job_id not in others]
    return Located(here, not set(records.all_active()).isdisjoint(here), elsewhere)


def kill(job_ids: list[int], grace: float | None) -> Changed:
    return Changed(actions.kill(job_ids, grace))


def give_up(job_ids: list[int]) -> Changed:
    """Mark as lost the jobs of a machine that does not answer, whose locks may never be freed."""
    count = 0
    for job in actions.readable(job_ids):
        if not job.finished and job.host not in protocol.reachable_hosts():
            files.write(job.stop_file)
            OwnedJob(job).move("lost", f"given up, since {job.host} did not answer")
            count += 1
    return Changed(count)


def set_held(job_ids: list[int], held: bool) -> Changed:
    wanted, done = ("held", "held") if held else ("queued", "released")
    changed = actions.set_held(job_ids, held)
    if job_ids and not changed and all(job.state != wanted for job in actions.current(job_ids)):
        raise update.not_waiting(job_ids, f"so it cannot be {done}", "See `tpython jobs`.")
    return Changed(changed)


def change(job_ids: list[int], changes: FlagValues) -> Changed:
    if isinstance(seconds := changes.get("for"), (int, float)):
        update.extend(job_ids, seconds)
        return Changed(len(job_ids))
    return Changed(update.update(job_ids, changes))


def wait(selection: JobSelection | None) -> Waited:
    """The exit code is that of the first of the jobs that did not succeed."""
    if selection is None:
        changes.revive()
        job_ids: list[int] = []
        while more := _unfinished():  # Jobs may submit others.
            job_ids += _wait(more)
    else:
        job_ids = _wait(selection.ids("wait", to_judge=True))
    failed = list(islice(filter(actions.exit_code, actions.current(job_ids)), 10))
    for job in failed:
        text.say(job.closing_line)
    return Waited(actions.exit_code(failed[0]) if failed else 0)


def _wait(job_ids: list[int]) -> list[int]:
    if held := next((job for job in actions.current(job_ids) if job.state == "held"), None):
        text.say(f"job {text.job_label(held.id)} is held, and waits for `tpython release`.")
    actions.wait(job_ids)
    return job_ids


def _unfinished() -> list[int]:
    """A job that calls this does not wait for itself."""
    caller = os.environ.get(environment.JOB_ID)
    jobs = (job for job in actions.readable(records.all_active()) if str(job.id) != caller)
    return [
        job.id for job in jobs if records.is_active(job) and not reservations.is_reservation(job)
    ]
