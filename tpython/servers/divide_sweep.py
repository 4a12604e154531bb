"""Divide among machines the points of a sweep that have not succeeded.

A point belongs to a store, which several machines may share. Where it goes is on disk before that
server hears of it. It moves only when its store has said that it is not running, so no cut
connection can make it run twice.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from tpython.base import text
from tpython.base.errors import TpythonError, usage
from tpython.config import flags
from tpython.config.flags import Options
from tpython.config.hosts import Host
from tpython.config.settings import project_root
from tpython.jobs import sweep_records
from tpython.jobs.sweep_records import SweepRecord
from tpython.launch import resolve
from tpython.model import Request
from tpython.servers import ask, launch_client, messages, send_code, take_share
from tpython.servers.ask import Server, Servers, SweepRun
from tpython.servers.launch_client import RemoteLaunch
from tpython.servers.launch_server import Room
from tpython.servers.send_code import ProjectCode
from tpython.servers.ssh.connection import LostError
from tpython.servers.take_share import Share
from tpython.sweeps import points, review
from tpython.sweeps.points import Points
from tpython.sweeps.review import PointState, Review
from tpython.sweeps.submit import Order, Submitted, is_to_run, review_of

_Key = TypeVar("_Key")


class _Place(NamedTuple):
    """A point's state, a server of the store that has it, and the machine of its job."""

    state: str
    store: Server | None = None
    hostname: str = ""


def deal(count: int, weights: Mapping[_Key, int], had: Sequence[_Key] = ()) -> list[_Key]:
    """The server of each of `count` points, after those it `had`. Any stretch is in proportion."""
    shares, dealt = Counter(had), []
    takers = [key for key in weights if weights[key]]
    for _ in range(count):
        dealt.append(min(takers, key=lambda key: (shares[key] + 0.5) / weights[key]))
        shares[dealt[-1]] += 1
    return dealt


def share_out(most: int, weights: Mapping[_Key, int], busy: Sequence[_Key]) -> dict[_Key, int]:
    """Divide --max_parallel. Each of the `busy` machines has points already, and needs one."""
    if len(busy) > most:
        raise usage(
            f"the sweep has points on {len(busy)} servers, which each run at least one at a time, "
            f"so --max_parallel {most} cannot hold.",
            f"Give {len(busy)} or more. Or kill the sweep, and run its file with --max_parallel "
            f"{most}.",
        )
    return Counter([*busy, *deal(most - len(busy), weights, busy)])


def _weights(rooms: Mapping[Server, Room]) -> dict[Server, int]:
    """Free GPUs, or all GPUs if none is free."""
    if any(room.free > 0 for room in rooms.values()):
        return {server: max(0, room.free) for server, room in rooms.items()}
    if any(room.gpus > 0 for room in rooms.values()):
        return {server: max(0, room.gpus) for server, room in rooms.items()}
    return dict.fromkeys(rooms, 1)


class _Divider:
    """One run of a sweep, from what its stores say to what its machines are told."""

    def __init__(
        self, servers: Servers, record: SweepRecord, extra: Sequence[str], wanted: Sequence[Host]
    ) -> None:
        self.servers, self.record, self.variant = servers, record, sweep_records.variant(extra)
        self.stores = servers.stores_of(record, wanted)
        self.own_store = self.stores[0].identity.store
        self.machines: dict[tuple[str, str], Server | None] = {}
        self.held_by = self._ask_stores(self.variant)
        self.places = self._places(self.variant, self.held_by)
        # With extra arguments, such as --evaluate, a point needs the outputs of its plain run.
        self.plain = self._places("", self._ask_stores("")) if self.variant else {}
        self.review: Review | None = None

    def compare_with(self, order: Order, names: Sequence[str]) -> None:
        """From now on, a success counts only if the point has not changed since."""
        review.refuse_other_file(order.sweep, self.record)
        earlier = {
            name: self.held_by[place.store].points[name]
            for name, place in self.places.items()
            if place.store and name in self.held_by[place.store].points
        }
        self.review = review_of(order, self.record, earlier)
        succeeded = (name for name in names if self.state_of(name) == "succeeded")
        for name in review.no_longer_done(succeeded, self.review, aloud=True):
            self.places[name] = _Place("missing", *self.places[name][1:])

    def _ask_stores(self, variant: str) -> dict[Server, Points]:
        name, root = self.record.name, self.record.root
        return self.servers.each(
            self.stores, lambda s: s.ask(points.read, name, s.place_of(root), variant)
        )

    def _places(self, variant: str, held_by: Mapping[Server, Points]) -> dict[str, _Place]:
        """Where each point is that was ever placed. The store that it was given to goes first."""
        by_id = {server.identity.store: server for server in held_by}
        by_name = {name: by_id.get(store) for name, store in self.record.stores.items()}
        by_name |= {server.name: server for server in held_by} | {"": by_id.get(self.own_store)}
        places = {}
        for name, server_name in self.record.servers.get(variant, {}).items():
            if server_name is None:  # It was given up.
                places[name] = _Place("missing")
            elif store := by_name.get(server_name) or self._store_of(server_name, by_id):
                state, hostname = held_by[store].points.get(name, PointState("missing"))[:2]
                places[name] = _Place(state, store, hostname)
            else:
                places[name] = _Place("silent", None, server_name)
        for store, answer in held_by.items():
            for name, (state, hostname, *_) in answer.points.items():
                known = places.get(name)
                counts = state in ("active", "succeeded")
                if not known or (counts and known.state in ("missing", "braked")):
                    places[name] = _Place(state, store, hostname)
        return places

    def _store_of(self, server_name: str, by_id: Mapping[str, Server]) -> Server | None:
        """For a server whose store is not the one that the record has, or that it does not have."""
        server = self.servers.reached(server_name)
        return by_id.get(server.identity.store) if server else None

    def state_of(self, name: str) -> str:
        return self.places[name].state if name in self.places else "missing"

    def machine_of(self, place: _Place | None) -> Server | None:
        """The machine that had the point's job, if it answers."""
        if not (place and place.store and place.hostname):
            return place.store if place else None
        if (key := (place.hostname, place.store.identity.store)) not in self.machines:
            self.machines[key] = self.servers.machine(*key)
        return self.machines[key]

    def staying(self, names: Sequence[str]) -> dict[str, Server]:
        """The unfinished points, whose machines learn of changed flags."""
        active = (name for name in names if self.state_of(name) == "active")
        return {n: machine for n in active if (machine := self.machine_of(self.places[n]))}

    def hand_out(
        self,
        names: Sequence[str],
        targets: Mapping[str, Server],
        limits: Mapping[Server, int],
        submit: Callable[[Server, Share], Submitted],
    ) -> SweepRun:
        """Write down where the points go, take them from other stores, and submit them."""
        record, variant, servers = self.record, self.variant, self.servers
        owners = {name: place.store for name, place in self.places.items() if place.store}
        owners |= targets
        record = self._write(names, owners)
        self._say_what_is_left(names)

        def forget(store: Server) -> None:
            held = self.held_by[store].points
            moved = [n for n in held if owners.get(n, store).identity.store != store.identity.store]
            root = store.place_of(record.root)
            store.ask(points.forget, record.name, root, variant, moved, self.review)

        def submit_share(machine: Server) -> Submitted:
            own = [name for name in names if targets.get(name) is machine]
            root = machine.place_of(record.root)
            return submit(machine, Share(record.name, root, own, limits.get(machine, 0)))

        servers.each(self.held_by, forget)
        submitted = servers.each(dict.fromkeys(targets.values()), submit_share)
        failures = {name: _not_submitted(name, error) for name, error in servers.errors.items()}
        servers.errors = {}
        followers = {server.identity.store: server for server in [*self.held_by, *submitted]}
        to_follow: dict[Server, list[str]] = {}
        for name in names:
            if (owner := owners.get(name)) and owner.name not in failures:
                to_follow.setdefault(followers[owner.identity.store], []).append(name)
        states = Counter(self.state_of(name) for name in names if name not in targets)
        return SweepRun(
            record.name,
            record.root,
            len(names),
            submitted,
            dict(to_follow),
            failures=failures,
            succeeded=states["succeeded"],
            active=sum(self.state_of(name) == "active" for name in names),
            left_alone=states["silent"],
        )

    def _write(self, names: Sequence[str], owners: Mapping[str, Server]) -> SweepRecord:
        with sweep_records.editing(self.record.name, self.record.root) as record:
            where = record.servers.setdefault(self.variant, {})
            for name in names:
                if owner := owners.get(name):
                    is_ours = owner.identity.store == self.own_store
                    where[name] = "" if is_ours else owner.name
                    if not is_ours:
                        record.stores[owner.name] = owner.identity.store
            sweep_records.write(record)
        return record

    def _say_what_is_left(self, names: Sequence[str]) -> None:
        self.servers.complain()
        silent: dict[str, list[str]] = {}
        for name in names:
            if self.state_of(name) == "silent":
                silent.setdefault(self.places[name].hostname, []).append(name)
        for server, own in silent.items():
            text.say(
                f"left alone, since {server} does not answer: {text.some(own)}.\n"
                f"If it is gone for good, `tpython kill {self.record.name} --force` gives them up."
            )


def _not_submitted(server: str, error: TpythonError) -> TpythonError:
    doubt = "may not have been" if isinstance(error, LostError) else "were not"
    fix = f"The points for {server} {doubt} submitted. Run the sweep again: no point runs twice."
    return TpythonError(str(error), fix, error.code)


def _to_run(divider: _Divider, names: Sequence[str], *, again: bool) -> list[str]:
    return [name for name in names if is_to_run(divider.state_of(name), again=again)]


def run(servers: Servers, order: Order, host_word: str) -> SweepRun:
    beneath = flags.overlay(order.sweep.launch, next(order.sweep.points()).options())
    typed = order.typed | {"queue": True, "wait": False}
    request, context = resolve.resolve(typed | {"host": host_word}, beneath=beneath)
    launch = RemoteLaunch(request, context, typed)
    launch.code = _code(order, launch)
    wanted = launch_client.beside_awaited(request._asdict(), ask.named(host_word))
    names = [point.name for point in order.sweep.points()]

    def submit(server: Server, share: Share) -> Submitted:
        host = server.host
        setup = launch.setup(host, with_code=True)._replace(script="")  # Each point names its own.
        call = partial(
            take_share.submit_points,
            share,
            setup,
            path=order.given["file"],
            content=order.given["text"],
            file_is_secret=order.file_is_secret,
            options=order.given["options"] | {"again": order.again, "env": typed.get("env", ())},
            file_flags=launch.flags_for(host, order.sweep.launch),
            extra=order.extra,
        )
        return _ask_with_consent(server, call, launch.code_for(host))

    with sweep_records.dividing(order.sweep.name, project_root(context.cwd)) as record:
        divider = _Divider(servers, record, order.extra, wanted)
        divider.compare_with(order, names)
        machines = ask.one_per_machine(servers.reach(wanted))
        sample = RemoteLaunch(request, context, typed, beneath)
        rooms = launch_client.rooms_of(servers, sample, machines)
        targets, todo = divider.staying(names), _to_run(divider, names, again=order.again)
        for name in todo:
            machine = divider.machine_of(divider.plain.get(name))
            if machine and (same := [s for s in rooms if s.identity == machine.identity]):
                targets[name] = same[0]
        # A machine has one share, whichever of its names it was found by.
        by_identity = {server.identity: server for server in rooms}
        targets = {name: by_identity.get(s.identity, s) for name, s in targets.items()}
        weights, limits = _weights(rooms), {}
        if order.max_parallel and rooms:
            busy = list(dict.fromkeys(targets.values()))
            limits = share_out(order.max_parallel, weights, busy)
            weights = {server: limits.get(server, 0) for server in rooms}
        if (loose := [name for name in todo if name not in targets]) and not any(weights.values()):
            servers.complain()
            raise TpythonError("no server can take the sweep.", "See `tpython doctor --host all`.")
        targets |= zip(loose, deal(len(loose), weights), strict=True)
        return divider.hand_out(names, targets, limits, submit)


def resume(servers: Servers, record: SweepRecord, options: Options, extra: list[str]) -> SweepRun:
    """Each point goes on where it was, from the specification and code that its store keeps."""
    sent = launch_client.without_server_names(options)
    sent["env"] = tuple(map("=".join, resolve.variables(options.get("env", ())).items()))

    def submit(server: Server, share: Share) -> Submitted:
        call = partial(take_share.resume_points, share, sent, tuple(extra))
        return _ask_with_consent(server, call, None)

    with sweep_records.dividing(record.name, record.root) as record:
        divider = _Divider(servers, record, extra, ())
        earlier = divider.places or divider.plain
        names = list(earlier)
        targets = divider.staying(names)
        for name in _to_run(divider, names, again=options.get("again", False)):
            if machine := divider.machine_of(earlier[name]):
                targets[name] = machine
            else:
                divider.places[name] = _Place(
                    "silent", None, earlier[name].hostname or "its server"
                )
        limits = {}
        if (busy := list(dict.fromkeys(targets.values()))) and "max_parallel" in options:
            limits = share_out(options["max_parallel"], dict.fromkeys(busy, 1), busy)
        return divider.hand_out(names, targets, limits, submit)


def _code(order: Order, launch: RemoteLaunch) -> ProjectCode | None:
    every = [point.options() for point in order.sweep.points()]
    if len({options.get("workdir") for options in every}) > 1 and "workdir" not in order.typed:
        raise usage(
            "the points differ in --workdir, and one project goes to the servers.",
            "Make a sweep for each, or leave out --host.",
        )
    if not launch.request.new_dir:
        return None
    own = ("kind", "target", "args")
    requests = (Request(**{key: each[key] for key in own if key in each}) for each in every)
    code = send_code.of_project(requests, launch.context)
    if order.file_is_secret:  # It holds a notification URL.
        secret = order.given["file"].removeprefix(f"{code.root}/")
        return code._replace(files={n: c for n, c in code.files.items() if n != secret})
    return code


def _ask_with_consent(
    server: Server, call: partial[Submitted], code: ProjectCode | None
) -> Submitted:
    if not (line := server.line):
        return call(caller=None)
    send_code.send(line, call, code)
    frame = line.next_answer()
    if frame.holds(messages.ReadyToStart):
        line.send(messages.Go())
        frame = line.next_answer()
    return line.decode(frame, Submitted)
