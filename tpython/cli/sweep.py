"""`tpython sweep`."""

from __future__ import annotations

import os
import re
import signal
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tpython.base import text
from tpython.base.errors import CANNOT_START, usage
from tpython.cli import common
from tpython.command import shell
from tpython.command.split import split_verb
from tpython.config import flags
from tpython.config.files import read_text
from tpython.config.flags import Flag, Options, switch
from tpython.control.submit import render
from tpython.jobs import submissions, sweep_records
from tpython.model import Request
from tpython.process import signals
from tpython.servers import sweep
from tpython.servers.ask import Server, Servers, SweepRun
from tpython.sweeps import file, points, resume, submit
from tpython.sweeps.points import Progress
from tpython.sweeps.submit import Order


def _pair(word: str) -> tuple[str, str]:
    key, equals, value = word.partition("=")
    if not (key and equals):
        raise ValueError("KEY=VALUE")
    return key, value


_OWN = common.table_of(
    switch("list", "print the commands, and stop"),
    Flag("collection", "NAME", flags.line, "lay that collection over the file"),
    Flag("set", "KEY=VALUE", _pair, "give a key this value; repeat for several", "repeated"),
    Flag("only", "KEY=VALUE", _pair, "only the points with this value", "repeated"),
    Flag("arg_style", "flags|equals|hydra", flags.line, "--lr 1, --lr=1 or lr=1"),
    common.MAX_PARALLEL,
    switch("again", "also the points that have succeeded"),
    switch("archive", "wait, then pack up code, logs and results"),
    Flag("resume", "NAME", flags.line, "from the stored specification and code"),
)
FLAGS = flags.FLAGS | _OWN


def run(words: list[str]) -> int:
    options, bare, extra = split_verb(words, FLAGS)
    if len(bare) != (0 if "resume" in options else 1):
        raise usage(
            "sweep takes one FILE, a SCRIPT.py with --set, or --resume NAME.",
            "Arguments for every point go after --.",
        )
    order = submit.order_of(options, bare[0], _content(bare[0], options), extra) if bare else None
    for key, value in options.get("set", ()):
        if several := re.fullmatch(r"([^\s,\[({]+),([^\s,]+)\S*", value):
            two = shell.join(["--set", f"{key}={several[1]}", "--set", f"{key}={several[2]}"])
            text.say(f"{key} gets the one value {value}. For several, write: {two}")
    if any(options.get(name) for name in ("list", "basic", "taskset_debug")):
        _print(order or resume.order_of(sweep.to_resume(options), options, extra), options)
        return 0
    with Servers() as servers:
        started = (
            sweep.run(servers, order, options) if order else sweep.resume(servers, options, extra)
        )
        servers.errors.update(started.failures)
        code = servers.complain()
        if not options.get("quiet"):
            _report(started)
        if not (options.get("wait") or options.get("archive") or started.file_waits):
            print(text.printable(started.name))
            return code
        outcome = _follow(servers, started, extra, quiet=options.get("quiet", False))
    if options.get("archive"):
        from tpython.sweeps import archive

        record = sweep_records.read(started.name, started.root)
        print(archive.pack(record, sweep_records.variant(extra), words))
    return code or outcome


def _content(path: str, options: Options) -> str:
    if not (path.endswith(".py") and "set" in options):
        return read_text(path)
    return file.for_script(path, options.get("name") or os.path.basename(path).removesuffix(".py"))


def _print(order: Order, options: Options) -> None:
    here = os.getcwd()
    for spec in submit.specs(order._replace(typed=order.typed | {"host": ""})):
        if options.get("list"):
            print(_command(spec.request))
        else:
            print(render(spec, here), end="")


def _command(request: Request) -> str:
    if request.kind == "each":
        return "\n".join(map(text.printable, request.args))
    start = {"module": ["-m"], "exec": ["exec"]}.get(request.kind, [])
    program = f"tpython_ddp{request.ddp}" if request.ddp else "tpython"
    return shell.join([program, *request.python_flags, *start, request.target, *request.args])


def _report(started: SweepRun) -> None:
    new = {server: part for server, part in started.submitted.items() if part.jobs}
    ranges = [
        server.host.label(
            f"{part.first_id}-{part.first_id + part.jobs - 1}" if part.jobs > 1 else part.first_id
        )
        for server, part in new.items()
    ]
    parts = ["nothing to run"]
    if count := sum(part.jobs for part in new.values()):
        jobs = "job" if count == 1 else "jobs"
        parts = [f"{text.count(count, 'point')} submitted as {jobs} {', '.join(ranges)}"]
    if started.succeeded:
        parts.append(f"{started.succeeded:,} already succeeded")
    if started.active:
        parts.append(f"{started.active:,} still queued, held or running")
    text.say(f"sweep {started.name}: {'; '.join(parts)}.")


def _follow(servers: Servers, started: SweepRun, extra: Sequence[str], *, quiet: bool) -> int:
    """Wait until the points have ended or been held, and print how. Returns the exit code."""
    name, variant, ended = started.name, sweep_records.variant(extra), Counter[Server]()

    def follow(server: Server) -> Progress:
        root, names = server.place_of(started.root), started.to_follow[server]
        progress = Progress(0)
        for progress in server.ask(points.follow, name, root, variant, names, started.total):
            ended[server] = progress.ended
            show(sum(list(ended.values())))
        return progress

    try:
        with _bar(name, started.total, quiet) as show:
            parts = servers.each(started.to_follow, follow)
    except signals.Stopped as stop:
        if stop.number != signal.SIGHUP:  # After a hang-up, the sweep goes on.
            signals.raise_on_ending()
            again = shell.join([name, "--", *extra] if extra else [name])
            text.say(f"stopping the sweep. `tpython sweep --resume {again}` continues it.")
            sweep.stop(started)
        raise
    _close(started, parts, quiet=quiet)
    if code := servers.complain():
        return code
    if not all(part.succeeded for part in parts.values()):
        return 1
    return CANNOT_START if started.left_alone else 0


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
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
    )
    with progress.Progress(
        *columns, console=tables.console(stderr=True), transient=True, speed_estimate_period=1e9
    ) as display:
        task = display.add_task(text.printable(name), total=total)
        yield lambda done: display.update(task, completed=done)


def _close(started: SweepRun, parts: dict[Server, Progress], *, quiet: bool) -> None:
    """Print the closing table, the counts, and the most frequent causes."""
    name = started.name
    counts, causes = common.merge_summaries({s: p.summary for s, p in parts.items() if p.summary})
    if not quiet:
        from tpython.cli import results
        from tpython.sweeps import groups

        record = sweep_records.read(name, started.root)
        table = results.merge({server: part.rows or [] for server, part in parts.items()}, record)
        repeat = [key for part in parts.values() for key in part.repeat]
        summed = groups.over(table, repeat) if repeat else []
        results.print_table(table[: points.MOST_ROWS], summed[: points.MOST_ROWS])
        if len(summed) > points.MOST_ROWS:
            text.say(
                f"these are {points.MOST_ROWS} of {len(summed):,} groups: see `tpython results`."
            )
        results.explain(table)
        outcomes = ("succeeded", "failed", "killed", "lost", "skipped")
        summary = ", ".join(f"{counts[state]:,} {state}" for state in outcomes if state in counts)
        lines = [f"sweep {name}: {summary or 'nothing ran'}."]
        lines += [f"{len(ids):,} like job {ids[0]}: {why}" for why, ids in causes[:5]]
        if causes:
            lines.append(f"See `tpython logs {shell.quote(name)} --failed`.")
        text.say("\n".join(lines))
    if held := counts.get("held"):
        text.say(
            f"{submissions.BRAKE_REASON}, so {held:,} more are held.\n"
            f"Mend the cause and run it again, or go on with `tpython release {name}`."
        )
