"""`tpython sweep` on several servers: submit, and with --wait follow all of them as one."""

from __future__ import annotations

import signal
from collections.abc import Sequence

from tpython.backends.ssh import connection, places
from tpython.backends.ssh.connection import Connection
from tpython.base import text
from tpython.base.errors import CANNOT_START, usage
from tpython.base.store import Json
from tpython.cli import elsewhere, progress
from tpython.config.flags import Options
from tpython.config.hosts import Host
from tpython.control import hosts
from tpython.jobs import sweep_records
from tpython.jobs.spread_records import Spread
from tpython.process import signals
from tpython.sweeps import spread
from tpython.sweeps.spread import Outcome
from tpython.sweeps.submit import Order

_ENDING = {
    "points": elsewhere.POINTS,
    "causes": elsewhere.CAUSES,
    "states": [str],
    "succeeded": bool,
}


def _refuse(options: Options, *names: str) -> None:
    for name in names:
        if options.get(name):
            raise usage(
                f"--{name} does not work here with several servers.",
                "Use --wait and `tpython results NAME --csv`."
                if name == "archive"
                else "Give the sweep's file instead of --resume.",
            )


def start(order: Order, host_word: str, options: Options) -> int:
    _refuse(options, "archive")
    waits = options.get("wait") or order.sweep.launch.get("wait")
    outcome = spread.run(order, host_word)
    if order.sweep.advice:
        text.say(order.sweep.advice)
    return _end(outcome, order.extra, options | {"wait": waits})


def resume(record: Spread | None, options: Options, extra: Sequence[str]) -> int:
    _refuse(options, "archive", "fresh_code", "host", "list", "basic", "taskset_debug")
    assert record  # Without one, only --host leads here.
    return _end(spread.resume(record, options, extra), extra, options)


def _end(outcome: Outcome, extra: Sequence[str], options: Options) -> int:
    if not options.get("wait"):
        print(text.printable(outcome.spread.name))
        return outcome.code
    record, parts, kind = outcome.spread, outcome.parts, sweep_records.variant(extra)
    total, done = sum(map(len, parts.values())), dict[Host, int]()
    try:
        with progress.bar(record.name, total, bool(options.get("quiet"))) as show:

            def follow(line: Connection) -> Json:
                about = {"sweep": record.name, "project": places.there(line.host, record.root)}
                line.request("follow", **about, variant=kind, points=parts[line.host], total=total)
                line.greet()
                line.patience *= 3
                while (message := line.receive()).kind == "progress":
                    line.check(message.fields, {"done": int})
                    done[line.host] = message.fields["done"]
                    show(sum(list(done.values())))
                line.check(message.fields, _ENDING)
                return message.fields

            with connection.to_all(parts) as lines:
                answers, errors = connection.side_by_side(lines, follow)
    except signals.Stopped as stop:
        if stop.number != signal.SIGHUP:  # After a hang-up, the sweep goes on.
            progress.say_stopping(record.name, extra)
            elsewhere.run("kill", [record.name])
        raise
    states = [state for answer in answers.values() for state in answer["states"]]
    if not options.get("quiet"):
        rows = elsewhere.merged_rows(answers, list(record.points[kind]))[: progress.MOST_ROWS]
        progress.close(record.name, rows, elsewhere.merged_causes(answers), states)
    progress.say_held(record.name, states)
    failed = not all(answer["succeeded"] for answer in answers.values())
    unknown = CANNOT_START * (total < outcome.size)
    return hosts.complain(errors) or outcome.code or int(failed) or unknown
