"""`sweep --wait`: a progress bar, and a closing table."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from tpython.base import text
from tpython.command import shell
from tpython.control import actions
from tpython.jobs import failures, records, submissions
from tpython.jobs.records import Job
from tpython.jobs.sweep_records import SweepRecord
from tpython.process import signals
from tpython.sweeps import results
from tpython.sweeps.results import Row

MOST_ROWS = 60


def follow(record: SweepRecord, extra: Sequence[str], *, quiet: bool) -> list[Job]:
    """The sweep's jobs once they have ended, or been held."""
    try:
        with bar(record.name, len(record.current), quiet) as show:
            jobs = wait(record.current, show)
    except signals.Stopped as stop:
        if stop.number != signal.SIGHUP:  # After a hang-up, the sweep goes on.
            say_stopping(record.name, extra)
            actions.kill([job.id for job in actions.readable(record.current)], None)
        raise
    states = [job.state for job in jobs]
    if not quiet:
        close(record.name, closing_rows(jobs, record, len(jobs)), failures.grouped(jobs), states)
    say_held(record.name, states)
    return jobs


def wait(job_ids: Sequence[int], show: Callable[[int], object]) -> list[Job]:
    """`show` hears how many have ended."""
    tokens_of = {job.id: job.submission for job in actions.readable(job_ids)}
    ids, tokens = list(tokens_of), set(tokens_of.values())

    def progress(left: list[int]) -> bool:
        show(len(ids) - len(left))
        braked = any(map(submissions.has_braked, tokens))
        return braked and all(records.read(job_id).state == "held" for job_id in left)

    actions.wait(ids, progress)
    return list(actions.current(ids))


def say_stopping(name: str, extra: Sequence[str]) -> None:
    signals.raise_on_ending()
    resume = shell.join([name, *(["--", *extra] if extra else [])])
    text.say(f"stopping the sweep. `tpython sweep --resume {resume}` continues it.")


def say_held(name: str, states: list[str]) -> None:
    if held := states.count("held"):
        text.say(
            f"{submissions.BRAKE_REASON}, so {held:,} more are held.\n"
            f"Mend the cause and run it again, or go on with `tpython release {name}`."
        )


@contextmanager
def bar(name: str, total: int, quiet: bool) -> Iterator[Callable[[int], object]]:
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
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
    )
    with progress.Progress(
        *columns, console=tables.console(stderr=True), transient=True, speed_estimate_period=1e9
    ) as display:
        task = display.add_task(text.printable(name), total=total)
        yield lambda done: display.update(task, completed=done)


def closing_rows(jobs: Sequence[Job], record: SweepRecord, total: int) -> list[Row]:
    """In a long sweep, only what needs looking at."""
    if total > MOST_ROWS:
        jobs = [job for job in jobs if actions.exit_code(job)][:MOST_ROWS]
    return list(results.rows(jobs, record.metrics, record))


def close(
    name: str,
    table: Sequence[Row],
    causes: Sequence[tuple[str, Sequence[object]]],
    states: Iterable[str],
) -> None:
    """Print the closing table, the counts, and the most frequent causes."""
    from tpython.cli.results import print_table

    print_table(table)
    sys.stdout.flush()
    letters = "".join(submissions.letter_of(state) for state in states)
    lines = [f"sweep {name}: {submissions.summary(letters) or 'nothing ran'}."]
    lines += [f"{len(ids):,} like job {ids[0]}: {why}" for why, ids in causes[:5]]
    lines += [f"See `tpython logs {shell.quote(name)} --failed`."] * bool(causes)
    text.say("\n".join(lines))
