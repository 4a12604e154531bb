"""`tpython jobs`."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from tpython.backends import protocol
from tpython.base import store, text, units
from tpython.cli import common
from tpython.command import shell
from tpython.command.split import split_verb
from tpython.config.flags import Options, switch
from tpython.control import actions
from tpython.jobs import changes, failures, records, reservations, submissions, usage
from tpython.jobs.records import UNFINISHED, Job
from tpython.jobs.submissions import Submission
from tpython.process.signals import shell_code

FLAGS = common.table_of(
    switch("all", "every finished job, not only the newest 20"),
    switch("failed", "only the jobs that failed or were lost"),
    common.JSON,
    common.HOSTS,
)
_NEWEST = 20


class Row(NamedTuple):
    id: str
    name: str
    state: str
    gpus: str
    time: str
    when: str
    project: str
    arguments: str
    note: str


def run(words: list[str]) -> int:
    options, bare, _ = split_verb(words, FLAGS)
    if "host" in options:
        from tpython.cli import lab
        from tpython.control import hosts

        named = hosts.named(options["host"])
        return lab.jobs({host: hosts.Selection(bare, []) for host in named}, options)
    problems: list[str] = []
    if options.get("json"):
        common.print_json_list("jobs", map(as_json, chosen(bare, options, problems)))
    elif not print_table(rows(bare, options, problems)):
        text.say("no job has failed lately." if options.get("failed") else "no jobs yet.")
    for problem in dict.fromkeys(problems):
        text.say(problem)
    return 0


def print_table(table: Iterable[Row]) -> bool:
    from tpython.cli import tables
    from tpython.cli.tables import Column

    columns = (
        Column("ID", right=True),
        Column("NAME", least=12),
        Column("STATE"),
        Column("GPUS", least=7, wraps=True),
        Column("TIME", right=True),
        Column("WHEN", spare=2),
        Column("PROJECT", least=10, spare=3),
        Column("ARGUMENTS", least=16, spare=1),
        Column("NOTE", least=30, wraps=True),
    )
    cells = ((job, name, tables.State(state), *rest) for job, name, state, *rest in table)
    return tables.print_rows(columns, cells)


def _ids(bare: Sequence[str], options: Options) -> list[int]:
    if bare:
        return common.ids_named("jobs", bare)
    changes.revive()
    newest = records.recently_finished(50 * _NEWEST if options.get("failed") else _NEWEST)
    ids = records.all_ids() if options.get("all") else sorted({*records.all_active(), *newest})
    if options.get("own") and set(records.hosts()).difference(protocol.reachable_hosts()):
        return actions.own(ids)  # Each server that shares this home lists its own.
    return ids


def chosen(bare: Sequence[str], options: Options, problems: list[str]) -> Iterator[Job]:
    jobs = _submitted(_ids(bare, options), problems)
    return (job for job in jobs if not options.get("failed") or job.state in ("failed", "lost"))


def rows(bare: Sequence[str], options: Options, problems: list[str]) -> Iterator[Row]:
    if bare or options.get("all") or options.get("failed"):
        return map(_row, chosen(bare, options, problems))
    return _grouped_rows(_ids(bare, options), problems)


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
        "pid": actions.script_pid(job),
        "cause": failures.cause_of(job) or None,
        "health": [finding._asdict() for finding in usage.read(job)[1]],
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
        yield _sweep_row(sweeps[job.id], job) if job.id in sweeps else _row(job)


def _row(job: Job) -> Row:
    reason, _, place = actions.locate(job)
    notes = [failures.cause_of(job) or reason, place, *(f.text for f in usage.read(job)[1][:1])]
    request = job.request
    words = shell.join(request.command if request.name else request.args)
    if request.kind == "each":
        words = "; ".join(request.args)
    elif job.values:
        words = " ".join(f"{key}={value}" for key, value in job.values)
    elif reservations.is_reservation(job):
        left = reservations.end_of(job) - time.time()
        words, notes = "", [*notes, f"{units.show_time(left)} left" * (job.state == "running")]
    return Row(
        str(job.id),
        job.name,
        job.state,
        _gpus(job.gpus),
        _time(job.started, job.ended),
        _when(job.started or job.submitted),
        _project(submissions.read_if_whole(job.submission)),
        text.printable(words),
        "; ".join(filter(None, notes)),
    )


def _sweep_row(sweep: Submission, example: Job) -> Row:
    jobs, counts = actions.unfinished_points(sweep)
    letters = submissions.tally(sweep.token)
    ended = "failed" if set(letters) & set("FL") else "killed" if "K" in letters else "succeeded"
    state = next((state for state in ("running", "queued", "held") if counts[state]), ended)
    parts = [submissions.summary(letters), *(f"{counts[s]:,} {s}" for s in UNFINISHED if counts[s])]
    running = [job for job in jobs if job.state == "running"]
    left = actions.time_left(sweep, running, counts["queued"])
    notes = [
        ", ".join(filter(None, parts)),
        "" if left is None else f"about {units.show_time(max(1, left))} left",
        next((actions.locate(job).reason for job in jobs if job.state != "running"), ""),
        next((f"job {j.id}: {f.text}" for j in running for f in usage.read(j)[1]), ""),
    ]
    for failed in actions.readable([sweep.first_id + letters.find("F")] * ("F" in letters)):
        notes.append(f"job {failed.id}: {failures.cause_of(failed)}")
    first = [*jobs, *actions.readable(sweep.ids[:_NEWEST])]
    started = min((job.started for job in first if job.started), default=0)
    return Row(
        f"{sweep.ids[0]}-{sweep.ids[-1]}",
        f"sweep {sweep.sweep}",
        state,
        _gpus(sorted({gpu for job in running for gpu in job.gpus})),
        _time(started, 0 if counts else submissions.last_change(sweep.token)),
        _when(started or example.submitted),
        _project(sweep),
        text.printable(example.request.target),
        "; ".join(filter(None, notes)),
    )


def _gpus(gpus: Sequence[int]) -> str:
    return text.name_gpus(gpus).split()[1] if gpus else ""


def _time(started: float, ended: float) -> str:
    return units.show_time((ended or time.time()) - started) if started else ""


def _when(moment: float) -> str:
    then = time.localtime(moment)
    return time.strftime("%H:%M" if then[:3] == time.localtime()[:3] else "%b %d", then)


def _project(submission: Submission | None) -> str:
    if not submission:
        return ""
    root = submission.workspace.root if submission.workspace else submission.context.cwd
    return text.printable(os.path.basename(root))
