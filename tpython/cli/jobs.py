"""`tpython jobs`."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from tpython.base import store, text, units
from tpython.cli import common
from tpython.config.flags import switch
from tpython.control import actions
from tpython.jobs import changes, records, submissions
from tpython.jobs.records import UNFINISHED, Job
from tpython.jobs.submissions import Submission
from tpython.process.signals import shell_code

FLAGS = common.table_of(switch("all", "every finished job, not only the newest 20"), common.JSON)
_NEWEST = 20
_HEADERS = (">ID", "NAME", "STATE", "GPUS", ">TIME", "NOTE")
Row = tuple[str, ...]


def run(words: list[str]) -> int:
    options = common.only_flags("jobs", words, FLAGS)
    changes.revive()
    problems: list[str] = []
    active = records.all_active()
    if options.get("all"):
        ids = records.all_ids()
    else:
        ids = sorted({*active, *records.recently_finished(_NEWEST)})
    if options.get("json"):
        common.print_json_list("jobs", map(as_json, _submitted(ids, problems)))
    else:
        from tpython.cli import tables

        every = options.get("all")
        rows = map(_row, _submitted(ids, problems)) if every else _grouped_rows(ids, problems)
        if not tables.print_rows(_HEADERS, rows, wrap=("NAME", "NOTE")):
            text.say("no jobs yet.")
    for problem in dict.fromkeys(problems):
        text.say(problem)
    return 0


def _submitted(ids: Iterable[int], problems: list[str]) -> Iterator[Job]:
    """A record that was never activated belongs to a submission that did not go through."""
    jobs = actions.current(ids, problems)
    return (j for j in jobs if j.finished or records.is_active(j) or records.read(j.id).finished)


def as_json(job: Job) -> store.Json:
    reason, host, _ = actions.locate(job)
    return {
        "id": job.id,
        "name": job.name,
        "state": job.state,
        "reason": reason,
        "gpus": job.gpus,
        "cpus": job.cpus,
        "exit_code": None if job.exit_code is None else shell_code(job.exit_code),
        "log": job.log,
        "host": host,
        "slurm_id": job.slurm_id or None,
        "point": job.point or None,
    }


def _grouped_rows(ids: Sequence[int], problems: list[str]) -> Iterator[Row]:
    """One row for each job, but one for all of a sweep, whose other records are not read."""
    sweeps: dict[int, Submission] = {}
    singles, covered = [], range(0)
    for job_id in ids:
        if job_id not in covered:
            singles.append(job_id)
            with suppress(FileNotFoundError, store.UnreadableError):
                if (job := records.read(job_id)).point:
                    sweeps[job_id] = submissions.read(job.submission)
                    covered = sweeps[job_id].ids
    for job in _submitted(singles, problems):
        yield _sweep_row(sweeps[job.id]) if job.id in sweeps else _row(job)


def _row(job: Job) -> Row:
    reason, _, place = actions.locate(job)
    code = (
        f"exit code {shell_code(job.exit_code)}" if job.state == "failed" and job.exit_code else ""
    )
    note = "; ".join(filter(None, [code, reason, place]))
    return str(job.id), job.name, job.state, _gpus(job.gpus), _time(job.started, job.ended), note


def _sweep_row(sweep: Submission) -> Row:
    jobs, counts = actions.unfinished_points(sweep)
    letters = submissions.tally(sweep.token)
    ended = "failed" if set(letters) & set("FL") else "killed" if "K" in letters else "succeeded"
    state = next((state for state in ("running", "queued", "held") if counts[state]), ended)
    parts = [submissions.summary(letters), *(f"{counts[s]:,} {s}" for s in UNFINISHED if counts[s])]
    waiting = next((actions.locate(job).reason for job in jobs if job.state != "running"), "")
    note = "; ".join(filter(None, [", ".join(filter(None, parts)), waiting]))
    gpus = sorted({gpu for job in jobs if job.state == "running" for gpu in job.gpus})
    first = [*jobs, *actions.readable(sweep.ids[:_NEWEST])]
    started = min((job.started for job in first if job.started), default=0)
    took = _time(started, 0 if counts else submissions.last_change(sweep.token))
    return f"{sweep.ids[0]}-{sweep.ids[-1]}", f"sweep {sweep.sweep}", state, _gpus(gpus), took, note


def _gpus(gpus: Sequence[int]) -> str:
    return text.name_gpus(gpus).split()[1] if gpus else ""


def _time(started: float, ended: float) -> str:
    return units.show_time((ended or time.time()) - started) if started else ""
