"""`tpython sweep`."""

from __future__ import annotations

import os
from collections.abc import Sequence

from tpython.base import store, text
from tpython.base.errors import usage
from tpython.cli import common
from tpython.command import shell
from tpython.command.split import split_verb
from tpython.config import flags, settings
from tpython.config.files import read_text
from tpython.config.flags import Flag, Options, switch
from tpython.control import actions, submit
from tpython.control.rerun import environment_of
from tpython.jobs import notify, saved_code, spread_records, submissions, sweep_records
from tpython.jobs.sweep_records import SweepRecord
from tpython.model import Request
from tpython.sweeps import file, grid
from tpython.sweeps import submit as points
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
    common.MAX_PARALLEL,
    switch("again", "also the points that have succeeded"),
    switch("archive", "wait, then pack up code, logs and results"),
    Flag("resume", "NAME", flags.line, "from the stored specification and code"),
)
FLAGS = flags.FLAGS | _OWN
_NOT_STORED = (
    "list",
    "again",
    "archive",
    "resume",
    "wait",
    "hold",
    "after",
    "after_any",
    "reservation",
    "notify",
    "workdir",
    "fresh_code",
    "host",
    "env",
)


def run(words: list[str]) -> int:
    options, bare, extra = split_verb(words, FLAGS)
    if len(bare) != ("resume" not in options):
        raise usage(
            "sweep takes one FILE, or --resume NAME.", "Arguments for every point go after --."
        )
    if "resume" in options:
        if (spread := spread_records.find(options["resume"])) or "host" in options:
            from tpython.cli import spread as several

            return several.resume(spread, options, extra)
        order = resumed(sweep_records.find(options["resume"]), options, extra)
    else:
        order = order_of(options, bare[0], read_text(bare[0]), extra)
        if host := _servers(order, options):
            from tpython.cli import spread as several

            return several.start(order, host, options)
    order = order._replace(typed=order.typed | {"host": ""})
    if options.get("list"):
        for spec in points.specs(order):
            print(_command(spec.request))
        if order.sweep.advice:
            text.say(order.sweep.advice)
        return 0
    if order.typed.get("basic") or order.typed.get("taskset_debug"):
        here = os.getcwd()
        for spec in points.specs(order):
            print(submit.render(spec, here), end="")
        return 0
    record = points.run(order)
    if not (options.get("wait") or options.get("archive") or order.sweep.launch.get("wait")):
        print(text.printable(record.name))
        return 0
    from tpython.cli import progress

    jobs = progress.follow(record, extra, quiet=bool(options.get("quiet")))
    if options.get("archive"):
        from tpython.sweeps import archive

        print(archive.write(record, sweep_records.variant(extra), jobs))
    return int(any(map(actions.exit_code, jobs)))


def _servers(order: Order, options: Options) -> str:
    """The value of --host. A sweep that has been on other servers must ask them, even without."""
    if any(options.get(name) for name in ("list", "basic", "taskset_debug")):
        return ""
    given = flags.overlay(order.sweep.launch, order.typed)
    cwd = os.path.realpath(os.path.expanduser(given.get("workdir", ".")))
    host = str((settings.load(cwd).launch | given).get("host", "local"))
    is_spread = spread_records.read(order.sweep.name, settings.project_root(cwd))
    return host if host != "local" or is_spread else ""


def order_of(options: Options, path: str, content: str, extra: Sequence[str]) -> Order:
    stored = {name: value for name, value in options.items() if name not in _NOT_STORED}
    kept = notify.without_urls(content)
    return Order(
        file.read(content, path, grid.choice_of(options, extra)),
        {name: value for name, value in options.items() if name not in _OWN},
        tuple(extra),
        {"file": os.path.abspath(path), "text": kept, "options": stored},
        again=options.get("again", False),
        max_parallel=options.get("max_parallel", 0),
        file_is_secret=kept != content,
    )


def resumed(record: SweepRecord | None, options: Options, extra: Sequence[str]) -> Order:
    name = options["resume"]
    if not record or not (
        given := record.runs.get(sweep_records.variant(extra)) or record.runs.get("")
    ):
        how = " with these extra arguments" if record else ""
        raise usage(f"no sweep {name} has been run{how}.", "Start it with: tpython sweep FILE")
    with store.understanding(f"the record of the sweep {name}"):
        submission = submissions.read(given["submission"])
        before = {key: store.frozen(value) for key, value in given["options"].items()}
        order = order_of(flags.overlay(before, options), given["file"], given["text"], extra)
    saved = None
    if submission.workspace and not options.get("fresh_code"):
        saved = saved_code.to_restore(submission, f"the sweep {name}")
        if changed := saved_code.changed_since(submission):
            text.say(
                f"the code has changed since ({text.some(changed, 3)}); the stored code runs, "
                "unless you add --fresh_code."
            )
    typed = order.typed | {"workdir": submission.context.cwd}
    return order._replace(typed=typed, saved=saved, env=environment_of(submission))


def _command(request: Request) -> str:
    if request.kind == "each":
        return "\n".join(map(text.printable, request.args))
    start = {"module": ["-m"], "exec": ["exec"]}.get(request.kind, [])
    program = f"tpython_ddp{request.ddp}" if request.ddp else "tpython"
    return shell.join([program, *request.python_flags, *start, request.target, *request.args])
