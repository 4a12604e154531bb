"""Run, resume or stop a sweep: on this machine alone, or divided among several."""

from __future__ import annotations

import os

from tpython.backends import protocol
from tpython.base.errors import usage
from tpython.config import flags, settings
from tpython.config.flags import Options
from tpython.jobs import records, sweep_records
from tpython.jobs.sweep_records import SweepRecord
from tpython.servers import ask
from tpython.servers.ask import Servers, SweepRun
from tpython.servers.kill_and_hold import LocatedJobs
from tpython.sweeps import points, submit
from tpython.sweeps import resume as stored
from tpython.sweeps.submit import Order


def run(servers: Servers, order: Order, options: Options) -> SweepRun:
    """A sweep that has been on other servers must ask them, even without --host."""
    given = flags.overlay(order.sweep.launch, order.typed)
    cwd = os.path.realpath(os.path.expanduser(given.get("workdir", ".")))
    host = (settings.load(cwd).launch | given).get("host", "local")
    record = sweep_records.read(order.sweep.name, settings.project_root(cwd))
    if host == "local" and not _needs_others(record, ("active",)):
        return _here(servers, order)
    from tpython.servers import divide_sweep

    _refuse(options, "archive")
    started = divide_sweep.run(servers, order, host)
    return started._replace(file_waits=bool(order.sweep.launch.get("wait")))


def resume(servers: Servers, options: Options, extra: list[str]) -> SweepRun:
    _refuse(options, "host")
    record = sweep_records.find(options["resume"])
    if not (record and _needs_others(record, ("active", "missing", "braked", "succeeded"))):
        return _here(servers, stored.order_of(record, options, extra))
    from tpython.servers import divide_sweep

    _refuse(options, "archive", "fresh_code", "code")
    return divide_sweep.resume(servers, record, options, extra)


def to_resume(options: Options) -> SweepRecord | None:
    """The record of a sweep whose commands are to be printed."""
    if (record := sweep_records.find(options["resume"])) and record.is_divided:
        _refuse(options, "list", "basic", "taskset_debug")
    return record


def stop(started: SweepRun) -> None:
    """With logins of its own, since those that follow the sweep are busy."""
    with Servers() as servers:
        record = sweep_records.read(started.name, started.root)
        LocatedJobs(servers, "kill", servers.select_sweep(record)).kill(None)
    servers.complain()


def _here(servers: Servers, order: Order) -> SweepRun:
    here = servers.only(ask.LOCAL)
    new = submit.run(order._replace(typed=order.typed | {"host": ""}))
    succeeded = 0 if order.again else new.succeeded
    total = new.jobs + succeeded + new.active
    started = SweepRun(
        order.sweep.name, new.root, total, {here: new}, {here: None}, succeeded, new.active
    )
    return started._replace(file_waits=bool(order.sweep.launch.get("wait")))


def _needs_others(record: SweepRecord, states: tuple[str, ...]) -> bool:
    """Whether another store has points, or another server of this one has some in these states."""
    if record.is_divided:
        return True
    if set(records.hosts()) <= set(protocol.reachable_hosts()) or len(ask.known()) == 1:
        return False
    found = (point for kind in record.points for point in points.states_of(record, kind).values())
    return any(point.hostname and point.state in states for point in found)


def _refuse(options: Options, *names: str) -> None:
    for name in names:
        if options.get(name):
            fix = "Give the sweep's file instead of --resume."
            if name == "archive":
                fix = "Use --wait and `tpython results NAME --csv`."
            raise usage(f"--{name} does not work here with several servers.", fix)
