"""Launch a job on another server: on the one that has room, or on several as one job."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING

from tpython.base import paths, text
from tpython.base.errors import CANNOT_START, TpythonError, usage
from tpython.config import flags, settings
from tpython.config.flags import Options
from tpython.config.hosts import Host
from tpython.control import rerun
from tpython.control.rerun import EarlierLaunch
from tpython.launch import check_program, resolve
from tpython.model import Context, Request
from tpython.process import signals, terminal
from tpython.servers import ask, launch_server, messages, send_code
from tpython.servers.ask import Server, Servers
from tpython.servers.launch_server import Room
from tpython.servers.messages import ReadyToStart, Setup
from tpython.servers.send_code import ProjectCode
from tpython.servers.ssh import bootstrap, places, wire
from tpython.servers.ssh.connection import Connection, LostError
from tpython.servers.ssh.session import Session

if TYPE_CHECKING:
    from tpython.control.compare import ComparedRun
    from tpython.control.ids import JobSelection

# Defaults that are about this machine. The server has its own.
_OF_THE_MACHINE = ("gpus", "strip_gpus", "cpu_range", "allow_on_slurm")
_USED_UP = ("host", "env", "workdir")
_NAME_JOBS = ("after", "after_any", "reservation", "code")


class RemoteLaunch:
    """A launch as it was resolved here. `inherited` flags lie over the user's defaults."""

    def __init__(
        self, request: Request, context: Context, typed: Options, inherited: Options | None = None
    ) -> None:
        self.request, self.context, self.typed = request, context, typed
        self.inherited = inherited or {}

    @cached_property
    def code(self) -> ProjectCode | None:
        """Today's, unless other code has been put here."""
        return send_code.of_project([self.request], self.context) if self.request.new_dir else None

    def setup(self, host: Host, *, with_code: bool = False) -> Setup:
        request, cwd = self.request, self.context.cwd
        defaults = settings.load(cwd).launch
        defaults = {name: defaults[name] for name in defaults if name not in _OF_THE_MACHINE}
        setup = Setup(
            server=host.name,
            typed=self.flags_for(host, self.typed),
            defaults=self.flags_for(host, flags.overlay(defaults, self.inherited)),
            cwd=places.there(host, cwd),
            origin="" if host.is_local else cwd,
            pythons=places.pythons(host),
            needs_python=bool(request.is_python or request.ddp),
            activates=bool(request.conda_env or request.shell or request.python),
            variables=resolve.variables(request.env),
        )
        if not (code := with_code and self.code_for(host)):
            return setup
        offer = send_code.offer(code, places.there(host, code.root))
        script = self._roundabout_script(code)
        return setup._replace(offer=offer, script=script and places.there(host, script))

    def code_for(self, host: Host) -> ProjectCode | None:
        """What travels. This machine freezes today's code by itself."""
        return None if host.is_local and self.code and self.code.is_todays else self.code

    def flags_for(self, host: Host, options: Options) -> Options:
        sent = {name: value for name, value in options.items() if name not in _USED_UP}
        if self.request.server_count:
            sent.pop("nodes", None)
        for name in ("log_file", "taskset_scripts_dir", "python", "conda_env"):
            if sent.get(name, "").startswith("/"):
                sent[name] = places.there(host, sent[name])
        return without_server_names(sent)

    def _roundabout_script(self, code: ProjectCode) -> str:
        """The script's real path, if what was typed might not lead to it there."""
        request, cwd = self.request, self.context.cwd
        if request.kind not in ("script", "exec") or not code.is_todays:
            return ""
        typed = os.path.normpath(os.path.join(cwd, request.target))
        real = os.path.realpath(typed)
        if not (check_program.script_of(request, cwd) and paths.inside(real, code.root)):
            return ""
        is_plain = real == typed and paths.inside(cwd, code.root) and request.target[0] != "/"
        return "" if is_plain else real


def without_server_names(options: Options) -> Options:
    """The flags with `s2:14` as s2 would write it."""
    changed = {}
    for name in _NAME_JOBS:
        if words := [word.partition(":")[2] or word for word in _job_words(options, name)]:
            changed[name] = tuple(words) if name.startswith("after") else words[0]
    return options | changed


def _job_words(options: Options, name: str) -> Sequence[str]:
    value = options.get(name) or ()
    return [value] if isinstance(value, str) else value


def beside_awaited(options: Options, hosts: list[Host]) -> list[Host]:
    """Only the server of the jobs that --after, --reservation and --code name has them."""
    for name in _NAME_JOBS:
        for word in _job_words(options, name):
            server = word.partition(":")[0] if ":" in word else "local"
            if not (left := [host for host in hosts if host.name == server]):
                raise usage(
                    f"--{name} {word} is not on {hosts[0].name}, where the job would run.",
                    f"A job can only name jobs of its own server, as in {hosts[0].label(14)}.",
                )
            hosts = left
    return hosts


def start(launch: RemoteLaunch) -> int:
    """Returns the exit code."""
    request = launch.request
    named = beside_awaited(request._asdict(), ask.named(request.host))
    if request.host == "all" and request.nodes <= 1:
        raise usage("one job cannot run on all servers.", "Use --host any, or add --nodes.")
    if request.server_count > 1:
        return _on_several(launch, _team(launch, named))
    if request.prints_only:
        return _print(launch, _choices(launch, named)[0][0])
    if len(named) > 1:
        _ = launch.code  # A wrong script is refused before any server is asked.
    *earlier, (last, last_may_wait) = _choices(launch, named)
    if not (request.new_dir or request.reserves or request.quiet or request.kind == "prompt"):
        text.say("no code is sent, so the job has the files that are on the server.")
    for host, may_wait in earlier:
        with _for_a_job() as servers:
            try:
                line, ready = _prepare_launch(servers, host, launch, may_wait=may_wait)
            except TpythonError as error:
                if error.code != CANNOT_START:
                    raise
                text.say(f"{error.cause} Trying the next server.")
                continue
            return _go(line, ready)
    with _for_a_job() as servers:
        return _go(*_prepare_launch(servers, last, launch, may_wait=last_may_wait))


def _for_a_job() -> Servers:
    return Servers(terminal=terminal.describe(), forks=True)


def _line_of(server: Server) -> Connection:
    assert server.line  # In `_for_a_job`, this machine has one too.
    return server.line


def _prepare_launch(
    servers: Servers, host: Host, launch: RemoteLaunch, *, may_wait: bool
) -> tuple[Connection, ReadyToStart]:
    servers.log_in(host)  # The code is read meanwhile.
    setup = launch.setup(host, with_code=True)
    if not may_wait:
        setup = setup._replace(typed=setup.typed | {"wait": False})
    call = partial(launch_server.launch, setup, None)
    return _prepare(servers, host, call, launch.code_for(host))


def _prepare(
    servers: Servers, host: Host, call: partial[int], code: ProjectCode | None
) -> tuple[Connection, ReadyToStart]:
    try:
        line = _line_of(servers.only(host))
        send_code.send(line, call, code)
        return line, line.expect(ReadyToStart)
    except LostError as error:
        raise TpythonError(f"{error.cause} Nothing was started.", error.fix) from None


def _go(line: Connection, ready: ReadyToStart) -> int:
    """From the moment that the job may exist, every way out says how to find it."""
    job = line.host.label(ready.id)
    find = f"`tpython {'attach' if ready.foreground else 'show'} {job}`"
    try:
        line.send(messages.Go())
        return Session(line, of_job=True).run() if ready.foreground else line.expect(wire.Exit).code
    except LostError as error:
        fix = (
            f"Unless it had yet to start or was reading your input, job {job} runs on: see {find}."
        )
        if not ready.foreground:
            fix = f"It may have been submitted as job {job}: see {find} before you try again."
        raise TpythonError(error.cause, fix) from None
    except signals.Stopped:
        text.say(f"job {job} may be running: see {find}.")
        raise


def rooms_of(
    servers: Servers, launch: RemoteLaunch, machines: Sequence[Server]
) -> dict[Server, Room]:
    """One without GPUs, such as a laptop, counts only if all are like that."""
    rooms = servers.each(machines, lambda s: s.ask(launch_server.room, launch.setup(s.host)))
    wants_gpus = launch.request.ngpus != 0 and launch.request.gpu_words != ("none",)
    if wants_gpus and (servers.errors or any(room.gpus for room in rooms.values())):
        return {server: room for server, room in rooms.items() if room.gpus}
    return rooms


def _survey(
    launch: RemoteLaunch, named: Sequence[Host]
) -> tuple[dict[Host, Room], dict[str, TpythonError]]:
    """The servers that could run it, the best first, and what is wrong with the others."""
    with Servers(patient=False) as servers:
        rooms = rooms_of(servers, launch, ask.one_per_machine(servers.reach(named)))
    errors = servers.errors
    if not rooms and all(error.code != CANNOT_START for error in errors.values()):
        raise next(iter(errors.values()))

    def rank(server: Server) -> tuple[bool, int, int]:
        room = rooms[server]
        load = room.waiting if room.refusal else room.waiting - room.free
        return bool(room.refusal), load, -room.gpus

    return {server.host: rooms[server] for server in sorted(rooms, key=rank)}, errors


def _reasons(rooms: dict[Host, Room], errors: dict[str, TpythonError]) -> str:
    full = [f"{host.name}: {room.refusal}." for host, room in rooms.items() if room.refusal]
    return "\n".join([*full, *(error.cause for error in errors.values())])


def _choices(launch: RemoteLaunch, named: Sequence[Host]) -> list[tuple[Host, bool]]:
    """The servers to try in turn, and whether the job may wait there, as it may on the last."""
    if len(named) == 1:
        return [(named[0], True)]
    request, (rooms, errors) = launch.request, _survey(launch, named)
    choices = [(host, not request.wait) for host, room in rooms.items() if not room.refusal]
    if rooms and (request.wait or request.queue or request.prints_only):
        last = (min(rooms, key=lambda host: rooms[host].waiting), True)
        if last not in choices:
            choices.append(last)
    if not choices:
        fix = "Add --wait or --queue." if rooms else "See `tpython doctor --host all`."
        raise TpythonError(f"no server has room for the job now.\n{_reasons(rooms, errors)}", fix)
    for name, error in errors.items():
        if not (request.quiet or name == "local"):  # That a laptop has no GPU is no news.
            text.say(error.cause)
    return choices


def _print(launch: RemoteLaunch, host: Host) -> int:
    """--basic and --taskset_debug, which send and create nothing."""
    with Servers() as servers:
        answer = servers.only(host).ask(launch_server.render, launch.setup(host))
    printed = "\n".join(map(text.printable, answer.text.rstrip("\n").split("\n")))
    if not host.is_local:
        text.say(f"this runs the files that are on {host.name}; a real launch sends today's.")
        if launch.request.basic:
            printed = bootstrap.line_for(host.name, printed)
    print(printed)
    return 0


def _team(launch: RemoteLaunch, named: list[Host]) -> list[Host]:
    request = launch.request
    for (
        name
    ) in "preemptible queue wait retries kill_silent reservation basic taskset_debug".split():
        if getattr(request, name):
            raise usage(
                f"--{name} does not work with --nodes on several servers.",
                "Leave it out. For a queue across machines, use SLURM.",
            )
    if len(named) < request.nodes:
        cause = f"--nodes {request.nodes} needs that many servers, and --host has {len(named)}."
        raise usage(cause, "Name more, as in --host s1,s2.")
    if len(named) == request.nodes:
        return named
    rooms, errors = _survey(launch, named)
    if len(free := [host for host, room in rooms.items() if not room.refusal]) < request.nodes:
        cause = f"the job needs {request.nodes} servers, and {len(free)} have room now."
        fix = "Try again later, or ask for less."
        raise TpythonError(f"{cause}\n{_reasons(rooms, errors)}".rstrip(), fix)
    return [host for host in named if host in free[: request.nodes]]


def _on_several(launch: RemoteLaunch, team: list[Host]) -> int:
    """Each server reserves its GPUs and says that it is ready. Only then do all start."""
    names, key = [host.name for host in team], os.urandom(16).hex()
    codes = {host.name: launch.code_for(host) for host in team}

    def send(server: Server) -> None:
        place = messages.Team(names, names.index(server.name), key)
        call = partial(launch_server.launch, launch.setup(server.host, with_code=True), place)
        send_code.send(_line_of(server), call, codes[server.name])

    with _for_a_job() as servers:
        nodes = servers.reach(team)
        try:
            servers.raise_first_error()
            if len(ask.one_per_machine(nodes)) < len(nodes):
                raise usage(f"two of {', '.join(names)} are one machine.", "Name another.")
            first, *others = map(_line_of, nodes)
            address = places.address(first.host)
            servers.each(nodes, send)
            servers.raise_first_error()
            listening = first.expect(messages.Listening)
            for line in others:
                line.send(listening._replace(address=address))
            servers.each(nodes[1:], lambda server: _line_of(server).expect(ReadyToStart))
            servers.raise_first_error()
            ready = first.expect(ReadyToStart)
        except TpythonError as error:
            servers.each(nodes, _call_off)
            fix = "" if error.kind == "no_room" else f"{error.fix} "  # Such a job cannot wait.
            raise TpythonError(error.cause, f"{fix}Nothing was started.", error.code) from None
        for line in others:
            line.send(messages.Go())
        return _go(first, ready)


def _call_off(server: Server) -> None:
    """Returns when the server has let its GPUs go."""
    line = _line_of(server)
    line.send(wire.Signal(signal.SIGHUP))
    line.send(messages.CallOff())
    give_up = time.monotonic() + line.host.timeout
    with suppress(TpythonError):
        while time.monotonic() < give_up and not line.receive().holds(wire.Exit):
            pass


def _directory_here(server: Server, earlier: EarlierLaunch) -> str:
    """Where an earlier job's directory is on this machine."""
    workdir = earlier.request.workdir
    if server.host.is_local or (server.has_our_store and os.path.isdir(workdir)):
        return workdir
    return earlier.origin or os.getcwd()


def as_run_here(server: Server, selection: JobSelection, run: ComparedRun) -> ComparedRun:
    """Another server's run, with the folder that its project has on this machine."""
    earlier = server.ask(rerun.earlier_launch, "diff", selection)
    send_code.check_names(run.files, server.name)
    return run._replace(root=_root_here(server, earlier, run.root))


def _root_here(server: Server, earlier: EarlierLaunch, root: str) -> str:
    way_up = os.path.relpath(root, earlier.request.workdir or ".")
    return os.path.normpath(f"{_directory_here(server, earlier)}/{way_up}")


def _again_there(host: Host, call: partial[int]) -> int:
    with _for_a_job() as servers:
        return _go(*_prepare(servers, host, call, None))


def again(
    server: Server, earlier: EarlierLaunch, typed: Options, extra: list[str]
) -> Callable[[], int]:
    """Prepare a rerun. What is returned starts it, and no longer needs the login to `server`.

    On its own server it gets its environment again. On another, it gets that server's.
    """
    moves = typed.get("host", server.name) != server.name or typed.get("fresh_code")
    if not (moves or earlier.servers):
        beside_awaited(typed, [server.host])
        sent, variables = without_server_names(typed), resolve.variables(typed.get("env", ()))
        call = partial(launch_server.run_again, earlier.id, sent, extra, variables)
        return partial(_again_there, server.host, call)
    # Nothing that a server says may pick our variables, or run a program here.
    ours = {"env": (), "notify": ()}
    before = earlier.request._asdict() | ours | {"workdir": _directory_here(server, earlier)}
    before = rerun.with_extra(before, extra)
    typed = {"host": earlier.servers or server.name} | typed
    if typed["host"] != server.name:
        before["python"] = ""  # That is a path of the earlier machine.
    request, context = resolve.resolve(typed, inherited=before, env={})
    launch = RemoteLaunch(request._replace(host=typed["host"]), context, typed, before)
    if not typed.get("fresh_code"):
        code = server.ask(send_code.of_job, earlier.id)
        if code.root:
            send_code.check_names(code.files, server.name)
            launch.code = code._replace(root=_root_here(server, earlier, code.root))
    return partial(start, launch)
