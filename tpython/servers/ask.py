"""Find the machines that IDs and --host stand for, and ask them side by side.

This machine is a direct call. The login is imported only when another server is involved.
"""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, ParamSpec, TypeVar

from tpython.base import paths, text
from tpython.base.errors import TpythonError, usage
from tpython.config import hosts, settings
from tpython.config.hosts import Host
from tpython.control import ids
from tpython.control.ids import JobSelection
from tpython.process import tree

if TYPE_CHECKING:
    from tpython.jobs.sweep_records import SweepRecord
    from tpython.process.terminal import TerminalSpec
    from tpython.servers.ssh.connection import Connection
    from tpython.sweeps.submit import Submitted

_T = TypeVar("_T")
_P = ParamSpec("_P")
LOCAL = Host("local")
GIVEN_UP = "points that were given up"  # Its error is no server's.


def known() -> dict[str, Host]:
    config = settings.load(os.getcwd())
    every = {"local": LOCAL}
    for table in config.hosts:
        every |= hosts.read(table)
    timeout = config.settings.host_timeout
    return {name: host._replace(timeout=timeout) for name, host in every.items()}


def named(word: str) -> list[Host]:
    """The servers that a value of --host stands for."""
    return hosts.named(word, known())


class Identity(NamedTuple):
    """What a server says of itself after the login. Two names may share a machine, or a store."""

    hostname: str
    boot: str
    store: str


def own_identity() -> Identity:
    """The store's id is a link, which NFS too makes whole. Its inode tells a copied home apart."""
    path = f"{paths.home()}/id"
    with suppress(OSError):
        paths.private(paths.home())
        os.symlink(paths.token(), path)
    try:
        store = f"{os.readlink(path)}-{os.lstat(path).st_ino}"
    except OSError:
        store = paths.token()  # Nothing can be stored there, so nothing is shared.
    return Identity(paths.hostname(), tree.boot_id(), store)


class Server:
    """A machine that runs any of serve.FUNCTIONS. It has no `line` if it is this very process."""

    def __init__(self, host: Host, line: Connection | None = None) -> None:
        self.host, self.name, self.line = host, host.name, line
        self._identity: Identity | None = None

    @property  # Before Python 3.12, a cached_property would have the threads take turns.
    def identity(self) -> Identity:
        if not self._identity:
            self._identity = self.line.expect(Identity) if self.line else own_identity()
        return self._identity

    @property
    def has_our_store(self) -> bool:
        return self.identity.store == own_identity().store

    def ask(self, function: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """What the function returns there. If that is an iterator, finish it before asking more."""
        call = partial(function, *args, **kwargs)
        return self.line.ask(call) if self.line else call()

    def run(self, call: partial[int], *, of_job: bool) -> int:
        """Lend the call our standard streams. Returns its exit code."""
        if not self.line:
            return call()
        from tpython.servers.ssh.session import Session

        self.line.request(call)
        return Session(self.line, of_job=of_job).run()

    def place_of(self, path: str) -> str:
        """Its path for one of ours."""
        if self.host.is_local:
            return path
        from tpython.servers.ssh import places

        return places.there(self.host, path)


def one_per_machine(servers: Iterable[Server]) -> list[Server]:
    return _first_of_each(servers, lambda server: (server.identity.hostname, server.identity.boot))


def one_per_queue(servers: Iterable[Server]) -> list[Server]:
    """Two accounts on one machine have a queue each."""
    return _first_of_each(servers, lambda server: server.identity)


def one_per_store(servers: Iterable[Server]) -> list[Server]:
    return _first_of_each(servers, lambda server: server.identity.store)


def _first_of_each(servers: Iterable[Server], key: Callable[[Server], object]) -> list[Server]:
    if len(listed := list(servers)) == 1:
        return listed
    first: dict[object, Server] = {}
    for server in listed:
        first.setdefault(key(server), server)
    return list(first.values())


class SweepRun(NamedTuple):
    """One run of a sweep: what each machine took, and the points to wait for in each store."""

    name: str
    root: str
    total: int
    submitted: dict[Server, Submitted]
    to_follow: dict[Server, list[str] | None]  # None stands for all.
    succeeded: int
    active: int
    left_alone: int = 0  # Points of servers that do not answer.
    failures: Mapping[str, TpythonError] = {}
    file_waits: bool = False  # The sweep's file asks for --wait.


class Servers(ExitStack):
    """The logins of one command. `errors` has what went wrong, by the server's name.

    Unless it is `patient`, a server has host_timeout for each answer. The commands there get a
    `terminal` like ours. With `forks`, this machine too is another process, as a launch needs.
    """

    def __init__(
        self, *, patient: bool = True, terminal: TerminalSpec | None = None, forks: bool = False
    ) -> None:
        super().__init__()
        self.patient, self.terminal, self.forks = patient, terminal, forks
        self.errors: dict[str, TpythonError] = {}
        self._servers: dict[str, Server] = {}
        self._unreachable: dict[str, TpythonError] = {}

    def log_in(self, host: Host) -> Server:
        """Start the login, and do not wait for it."""
        if host.name not in self._servers:
            line = None
            if self.forks or not host.is_local:
                from tpython.servers.ssh.connection import Connection

                line = self.enter_context(Connection(host, self.terminal, patient=self.patient))
            self._servers[host.name] = Server(host, line)
        return self._servers[host.name]

    def _try(self, wanted: Iterable[Host]) -> list[Server]:
        servers = [self.log_in(host) for host in wanted]
        remote = [s for s in servers if s.line and s.name not in self._unreachable]
        self._unreachable |= _side_by_side(remote, lambda server: server.identity)[1]
        return [server for server in servers if server.name not in self._unreachable]

    def reach(self, wanted: Sequence[Host]) -> list[Server]:
        """Those that answer."""
        servers = self._try(wanted)
        for host in wanted:
            if error := self._unreachable.get(host.name):
                self.errors[host.name] = error
        return servers

    def only(self, host: Host) -> Server:
        """Raises if it does not answer."""
        if servers := self._try([host]):
            return servers[0]
        raise self._unreachable[host.name]

    def each(self, servers: Iterable[Server], work: Callable[[Server], _T]) -> dict[Server, _T]:
        """The results of those that succeed. If no other server is involved, an error is raised."""
        results, errors = _side_by_side(list(servers), work)
        if errors and list(self._servers) == ["local"]:
            raise errors["local"]
        self.errors |= errors
        return results

    @property
    def silent(self) -> list[str]:
        """Those that were needed, and did not answer."""
        return [name for name in self._unreachable if name in self.errors]

    def reached(self, name: str) -> Server | None:
        return None if name in self._unreachable else self._servers.get(name)

    def raise_first_error(self) -> None:
        for error in self.errors.values():
            raise error

    def complain(self) -> int:
        """Say what went wrong. Returns the exit code for the first error."""
        sys.stdout.flush()
        errors, self.errors = list(self.errors.values()), {}
        for error in errors:
            text.say(str(error))
        return errors[0].code if errors else 0

    def select(self, words: Sequence[str]) -> dict[Server, JobSelection]:
        """Sort ID words by server. Each store is asked for its part of a sweep once."""
        plain: dict[Host, list[str]] = {}
        sweeps = []
        for word in words:
            name, colon, rest = word.partition(":")
            record = ids.sweep_named(word)
            if record and record.is_divided:
                sweeps.append(record)
            elif colon and rest and not record and name not in ("all", "any") and "," not in name:
                plain.setdefault(named(name)[0], []).append(rest)
            else:
                plain.setdefault(LOCAL, []).append(word)
        found = {s: JobSelection(tuple(plain[s.host])) for s in self.reach(list(plain))}
        for record in sweeps:
            for server, part in self.select_sweep(record).items():
                before = found.get(server, JobSelection())
                found[server] = before._replace(sweeps=before.sweeps + part.sweeps)
        return found if words else {self.only(LOCAL): JobSelection()}

    def select_sweep(self, record: SweepRecord) -> dict[Server, JobSelection]:
        if given_up := record.given_up:
            cause = f"the sweep {record.name} has lost {text.count(given_up, 'point')}."
            self.errors[GIVEN_UP] = TpythonError(cause, "Run it again.")
        return {
            server: JobSelection(sweeps=((record.name, server.place_of(record.root)),))
            for server in self.stores_of(record)
        }

    def stores_of(self, record: SweepRecord, also: Sequence[Host] = ()) -> list[Server]:
        """One server for each store. One that is silent is not missed if another has its store."""
        others = [*(named(name)[0] for name in record.other_servers), *also]
        holders = list({host.name: host for host in [LOCAL, *others]}.values())
        servers = one_per_store(self._try(holders))
        if len(holders) == 1:
            return servers
        answering = {server.identity.store for server in servers}
        self.reach([host for host in holders if record.stores.get(host.name) not in answering])
        return servers

    def select_one(self, verb: str, words: Sequence[str]) -> tuple[Server, JobSelection]:
        found = self.select(words)
        self.raise_first_error()
        if len(found) != 1:
            raise usage(f"{verb} takes one job.", "Give an id from `tpython jobs --host all`.")
        return next(iter(found.items()))

    def machine(self, hostname: str, store: str) -> Server | None:
        """The server that is this machine of that store. Most are named as they name themselves."""
        every = list(known().values())
        likely = [host for host in every if host.is_local or is_name_of(host.name, hostname)]
        for candidates in (likely, every):
            for server in self._try(candidates):
                if (server.identity.hostname, server.identity.store) == (hostname, store):
                    return server
        return None


def is_name_of(server: str, hostname: str) -> bool:
    return server.rpartition("@")[2].partition(".")[0] == hostname.partition(".")[0]


def _side_by_side(
    servers: Sequence[Server], work: Callable[[Server], _T]
) -> tuple[dict[Server, _T], dict[str, TpythonError]]:
    """The results and the errors, in the order given. Signals are left to the main thread."""
    outcomes: dict[Server, _T | Exception] = {}

    def attempt(server: Server) -> None:
        try:
            outcomes[server] = work(server)
        except Exception as error:
            outcomes[server] = error

    threads = []
    if remote := [server for server in servers if server.line]:
        from threading import Thread

        threads = [Thread(target=attempt, args=[server], daemon=True) for server in remote]
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        for thread in threads:
            thread.start()
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    for server in servers:
        if not server.line:
            attempt(server)
    for thread in threads:
        thread.join()
    results, errors = {}, {}
    for server in servers:
        if isinstance(outcome := outcomes[server], TpythonError):
            errors[server.name] = outcome
        elif isinstance(outcome, Exception):
            raise outcome
        else:
            results[server] = outcome
    return results, errors
