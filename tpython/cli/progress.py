"""`sweep --wait`: a progress bar, and a closing table."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tpython.base import text, units
from tpython.command import shell
from tpython.control import actions
from tpython.jobs import records, submissions
from tpython.jobs.records import Job
from tpython.jobs.sweep_records import SweepRecord
from tpython.process import signals

_MOST_ROWS = 60


def follow(record: SweepRecord, extra: Sequence[str], *, quiet: bool) -> list[Job]:
    """The sweep's jobs once they have ended, or been held."""
    tokens_of = {job.id: job.submission for job in actions.readable(record.current)}
    ids, tokens = list(tokens_of), set(tokens_of.values())
    try:
        with _bar(record.name, len(ids), quiet) as show:

            def progress(left: list[int]) -> bool:
                show(len(ids) - len(left))
                braked = any(map(submissions.has_braked, tokens))
                return braked and all(records.read(job_id).state == "held" for job_id in left)

            actions.wait(ids, progress)
    except signals.Stopped as stop:
        if stop.number != signal.SIGHUP:  # After a hang-up, the sweep goes on.
            signals.raise_on_ending()
            resume = shell.join([record.name, *(["--", *extra] if extra else [])])
            text.say(f"stopping the sweep. `tpython sweep --resume {resume}` continues it.")
            actions.kill(ids, None)
        raise
    jobs = list(actions.current(ids))
    if not quiet:
        _closing_table(jobs)
        letters = "".join(submissions.letter_of(job.state) for job in jobs if job.finished)
        failed = (f" See `tpython logs {job.id}`." for job in jobs if job.state == "failed")
        counts = submissions.summary(letters) or "nothing ran"
        text.say(f"sweep {record.name}: {counts}.{next(failed, '')}")
    if held := sum(job.state == "held" for job in jobs):
        text.say(
            f"{submissions.BRAKE_REASON}, so {held:,} more are held.\n"
            f"Mend the cause and run it again, or go on with `tpython release {record.name}`."
        )
    return jobs


@contextmanager
def _bar(name: str, total: int, quiet: bool) -> Iterator[Callable[[int], object]]:
    if quiet or not os.isatty(2):
        yield lambda done: None
        return
    from rich import progress

    from tpython.cli import tables

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=tables.console(stderr=True), transient=True) as bar:
        task = bar.add_task(text.printable(name), total=total)
        yield lambda done: bar.update(task, completed=done)


def _closing_table(jobs: Sequence[Job]) -> None:
    """In a long sweep, only what needs looking at."""
    shown = (
        jobs
        if len(jobs) <= _MOST_ROWS
        else [job for job in jobs if actions.exit_code(job)][:_MOST_ROWS]
    )
    if not shown:
        return
    from tpython.cli import tables

    rows = (
        (
            job.id,
            tables.state(job.state),
            "" if job.exit_code is None else signals.shell_code(job.exit_code),
            units.show_time(job.ended - job.started) if job.started and job.ended else "",
            job.request.args[0] if job.request.kind == "each" else job.point,
        )
        for job in shown
    )
    tables.console().print(
        tables.table((">JOB", "STATE", ">EXIT", ">TIME", "POINT"), rows, wrap=["POINT"])
    )
