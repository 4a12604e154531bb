"""Divide the points of a sweep that have not succeeded among several servers, once.

Where a point goes is on disk before that server hears of it. It moves only when its server has
said that it is not running there, so no cut connection can make it run twice.
"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from tpython.backends.ssh import connection, parcel, places, shapes
from tpython.backends.ssh.connection import Connection, LostError
from tpython.backends.ssh.parcel import Parcel
from tpython.base import text
from tpython.base.errors import TpythonError
from tpython.base.store import Json
from tpython.config import flags
from tpython.config.hosts import Host
from tpython.config.settings import project_root
from tpython.control import hosts, remote_launch
from tpython.control.errand import Errand, beside_awaited, without_server
from tpython.jobs import spread_records, sweep_records
from tpython.jobs.spread_records import Spread
from tpython.launch import resolve
from tpython.model import Request
from tpython.sweeps.submit import Order

_Key = TypeVar("_Key")
_STANDING = {"points": {shapes.EVERY_KEY: str}, "room": (remote_launch.ROOM, None), "why": str}


class Outcome(NamedTuple):
    """The points of this run that each server has. `code` is not 0 if some are in doubt."""

    spread: Spread
    parts: dict[Host, list[str]]
    code: int
    size: int  # With the points of servers that do not answer.


def deal(count: int, weights: Mapping[_Key, int]) -> list[_Key]:
    """The server of each of `count` points. Every stretch of them is in proportion."""
    turns = [(0.5 / weight, at, key) for at, (key, weight) in enumerate(weights.items()) if weight]
    heapq.heapify(turns)
    dealt = []
    for _ in range(count):
        due, at, key = turns[0]
        heapq.heapreplace(turns, (due + 1 / weights[key], at, key))
        dealt.append(key)
    return dealt


def weights_of(rooms: Mapping[_Key, Json], most: int = 0) -> dict[_Key, int]:
    """Free GPUs, or all GPUs if none is free. With `most` points at once, its share of those."""
    options = ({key: room[kind] for key, room in rooms.items()} for kind in ("free", "gpus"))
    weights = next((found for found in options if any(found.values())), dict.fromkeys(rooms, 1))
    weights = {key: max(0, weight) for key, weight in weights.items()}
    return dict(Counter(deal(most, weights))) if most else weights


def run(order: Order, host_word: str) -> Outcome:
    first = next(order.sweep.points())
    beneath = flags.overlay(order.sweep.launch, first.options())
    typed = order.typed | {"queue": True, "wait": False}
    request, context = resolve.resolve(typed | {"host": host_word}, beneath=beneath)
    errand = Errand(request, context, typed)
    wanted = beside_awaited(request._asdict(), hosts.named(host_word))
    names, kind = [point.name for point in order.sweep.points()], sweep_records.variant(order.extra)
    code = _code(order, errand)
    with spread_records.editing(order.sweep.name, project_root(context.cwd)) as spread:
        where = spread.points.setdefault(kind, {})
        sample = errand._replace(inherited=beneath)
        answers, errors = _standing(spread, kind, wanted, sample)
        states = _settle(where, answers, errors)
        kept = ("active", "silent") if order.again else ("active", "silent", "succeeded")
        todo = [name for name in names if states.get(name) not in kept]
        rooms = {host: answer["room"] for host, answer in answers.items() if answer["room"]}
        if errors and not any(room["gpus"] for room in rooms.values()) and request.ngpus != 0:
            rooms = {host: room for host, room in rooms.items() if not host.is_local}
        hosts.complain(errors)
        if todo and not rooms:
            raise TpythonError("no server can take the sweep.", "See `tpython doctor --host all`.")
        weights = weights_of(rooms, order.max_parallel) if rooms else {}
        # With extra arguments, such as --evaluate, a point needs the outputs of its plain run.
        plain, usable = spread.points.get("", {}) if kind else {}, {host.name for host in rooms}
        staying = {name: plain[name] for name in todo if plain.get(name) in usable}
        loose = [name for name in todo if name not in staying]
        where |= staying
        where |= zip(loose, (host.name for host in deal(len(loose), weights)), strict=True)
        if spread.servers:
            spread_records.write(spread)
        parts = {host: [n for n in names if where.get(n) == host.name] for host in answers}
        moved = {
            host: [name for name in answer["points"] if where.get(name, host.name) != host.name]
            for host, answer in answers.items()
        }
        given = {**order.given, "extra": order.extra}

        def submit(line: Connection) -> None:
            host = line.host
            fields = errand.fields(host, code if parts[host] else None) | _about(spread, kind, host)
            fields["launch"] = errand.flags_for(host, order.sweep.launch)
            fields.pop("script", None)  # Each point names its own.
            limit = weights.get(host, 1) if order.max_parallel else 0
            share = {"points": parts[host], "moved": moved[host], "max_parallel": limit}
            line.request("sweep", **fields, **share, given=given, again=order.again)
            if code and "root" in fields:
                parcel.send(line, code)
            _finish(line)

        live = {*todo, *(name for name, state in states.items() if state == "active")}
        busy = [host for host in answers if moved[host] or not live.isdisjoint(parts[host])]
        with connection.to_all(busy) as lines:
            failed = connection.side_by_side(lines, submit)[1]
    return _report(spread, names, where, states, todo, parts, failed, quiet=request.quiet)


def _code(order: Order, errand: Errand) -> Parcel | None:
    if not errand.request.new_dir:
        return None
    own = ("kind", "target", "args")
    every = (point.options() for point in order.sweep.points())
    requests = (
        Request(**{key: options[key] for key in own if key in options}) for options in every
    )
    code = parcel.of_project(requests, errand.context)
    if order.file_is_secret:  # It holds a notification URL.
        code.files.pop(order.given["file"].removeprefix(f"{code.root}/"), None)
    return code


def _about(spread: Spread, kind: str, host: Host) -> Json:
    return {"sweep": spread.name, "project": places.there(host, spread.root), "variant": kind}


def _standing(
    spread: Spread, kind: str, wanted: Sequence[Host], sample: Errand
) -> tuple[dict[Host, Json], dict[Host, TpythonError]]:
    """Ask each server that has or may get points. A wanted one also says how much room it has."""
    earlier = set(spread.points[kind].values())
    if sweep_records.read(spread.name, spread.root).points.get(kind):
        earlier.add("local")
    asked = dict.fromkeys([*wanted, *(hosts.named(",".join(sorted(earlier))) if earlier else ())])

    def fields(host: Host) -> Json:
        return sample.fields(host, None) | _about(spread, kind, host) | {"wanted": host in wanted}

    answers, errors = hosts.ask(asked, "standing", _STANDING, fields, patient=True)
    for host, answer in answers.items():
        if answer["why"]:
            text.say(f"{host.name} gets no points: {answer['why']}")
    return answers, errors


def _settle(
    where: dict[str, str], answers: Mapping[Host, Json], errors: Mapping[Host, TpythonError]
) -> dict[str, str]:
    """Each point's state, with `where` brought up to date."""
    silent = {host.name for host in errors}
    states = {name: "silent" for name, server in where.items() if server in silent}
    for state in ("succeeded", "active"):
        for host, answer in answers.items():
            for name in (name for name, its in answer["points"].items() if its == state):
                states[name], where[name] = state, host.name
    return states


def _finish(line: Connection) -> None:
    while (message := line.receive()).kind != "exit":
        if message.kind == "ready":
            line.send("go")
        else:
            line.show(message)


def _report(
    spread: Spread,
    names: Sequence[str],
    where: Mapping[str, str],
    states: Mapping[str, str],
    todo: Sequence[str],
    parts: Mapping[Host, list[str]],
    failed: Mapping[Host, TpythonError],
    *,
    quiet: bool,
) -> Outcome:
    silent = [name for name in names if states.get(name) == "silent"]
    for server in sorted({where[name] for name in silent}):
        own = [name for name in silent if where[name] == server]
        text.say(f"left alone, since {server} does not answer: {text.some(own)}.")
    for host, error in failed.items():
        doubt = "may not have been" if isinstance(error, LostError) else "were not"
        text.say(
            f"{error}\nThe points for {host.name} {doubt} submitted. "
            "Run the sweep again: no point runs twice."
        )
    counts = Counter(where[name] for name in todo)
    sent = [f"{counts[h.name]:,} on {h.name}" for h in parts if counts[h.name] and h not in failed]
    words = [f"submitted {', '.join(sent)}" if sent else "nothing was submitted"]
    earlier = Counter(states.get(name) for name in set(names).difference(todo))
    for state, what in (("succeeded", "already succeeded"), ("active", "still unfinished")):
        words += [f"{earlier[state]:,} {what}"] * bool(earlier[state])
    if not quiet:
        text.say(f"sweep {spread.name}: {'; '.join(words)}.")
    code = next((error.code for error in failed.values()), 0)
    usable = {host: own for host, own in parts.items() if own and host not in failed}
    return Outcome(spread, usable, code, len(names))


def resume(spread: Spread, order_flags: Json, extra: Sequence[str]) -> Outcome:
    """Have each server go on with its own points, from the specification and code that it keeps."""
    kind = sweep_records.variant(extra)
    with spread_records.editing(spread.name, spread.root) as spread:
        if not (where := spread.points.get(kind)):
            cause = f"the sweep {spread.name} has not been run with these extra arguments."
            raise TpythonError(cause, "Start it with: tpython sweep FILE --host all", 2)
        named = hosts.named(",".join(sorted(set(where.values()))))
        parts = {host: [name for name in where if where[name] == host.name] for host in named}

        def submit(line: Connection) -> None:
            fields = _about(spread, kind, line.host) | {"points": parts[line.host], "extra": extra}
            line.request("resume", **fields, options=without_server(order_flags))
            _finish(line)

        with connection.to_all(named) as lines:
            failed = connection.side_by_side(lines, submit)[1]
    usable = {host: own for host, own in parts.items() if host not in failed}
    return Outcome(spread, usable, hosts.complain(failed), len(where))
