"""Launch a job on another server: on the one that has room, or on several as one job."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from tpython.backends.ssh import connection, parcel, places
from tpython.backends.ssh.connection import Connection, LostError
from tpython.backends.ssh.parcel import Parcel
from tpython.backends.ssh.session import Session
from tpython.base import text
from tpython.base.errors import CANNOT_START, TpythonError, usage
from tpython.base.store import Json
from tpython.command import shell
from tpython.config.hosts import Host
from tpython.control import hosts
from tpython.control.errand import Errand, beside_awaited
from tpython.process import signals, terminal

ROOM = {"refusal": str, "gpus": int, "free": int, "waiting": int}
_READY = {"id": int, "foreground": bool}
Code = Callable[[], Parcel | None]
Problems = dict[Host, str]


def start(errand: Errand, old_code: Parcel | None = None) -> int:
    """Returns the exit code."""
    request = errand.request
    named = beside_awaited(request._asdict(), hosts.named(request.host))
    if request.host == "all" and request.nodes <= 1:
        raise usage("one job cannot run on all servers.", "Use --host any, or add --nodes.")

    @cache
    def code() -> Parcel | None:
        if old_code or not request.new_dir:
            return old_code
        return parcel.of_project([request], errand.context)

    if request.nodes > 1 and not request.is_for_a_cluster:
        return _on_several(errand, named, code)
    if not request.prints_only and len(named) > 1:
        code()  # A wrong script is refused before any server is asked.
    choices = _choices(errand, named) if len(named) > 1 else [(named[0], errand)]
    if request.prints_only:
        return _print(errand, choices[0][0])
    if not (request.new_dir or request.reserves or request.quiet or request.kind == "prompt"):
        text.say("no code is sent, so the job has the files that are on the server.")
    for at, (host, attempt) in enumerate(choices, 1):
        with Connection(host) as line:
            try:
                screen = _send(line, attempt.fields(host, code()), code())
                ready = line.expect("ready", _READY).fields
            except TpythonError as error:  # Nothing can have started.
                if error.code != CANNOT_START or at == len(choices):
                    raise _not_started(error) from None
                text.say(f"{error.cause} Trying the next server.")
                continue
            return _go(line, ready, screen)
    raise AssertionError  # The last choice returns or raises.


def rerun_there(host: Host, fields: Json) -> int:
    with Connection(host) as line:
        try:
            screen = _send(line, fields, None, kind="rerun")
            ready = line.expect("ready", _READY).fields
        except TpythonError as error:
            raise _not_started(error) from None
        return _go(line, ready, screen)


def _not_started(error: TpythonError) -> TpythonError:
    if isinstance(error, LostError):
        return TpythonError(f"{error.cause} Nothing was started.", error.fix)
    return error


def survey(errand: Errand, named: Sequence[Host]) -> tuple[dict[Host, Json], Problems]:
    """The servers that could run it, the best first, and what is wrong with the others.

    One without GPUs, such as a laptop, counts only if all are like that.
    """
    rooms, errors = hosts.ask(named, "room", ROOM, lambda host: errand.fields(host, None))
    wants_gpus = errand.request.ngpus != 0 and errand.request.gpu_words != ("none",)
    if wants_gpus and (errors or any(room["gpus"] for room in rooms.values())):
        rooms = {host: room for host, room in rooms.items() if room["gpus"]}

    def rank(host: Host) -> tuple[bool, int, int]:
        room = rooms[host]
        load = room["waiting"] if room["refusal"] else room["waiting"] - room["free"]
        return bool(room["refusal"]), load, -room["gpus"]

    problems = {host: error.cause for host, error in errors.items()}
    if not rooms and all(error.code != CANNOT_START for error in errors.values()):
        raise next(iter(errors.values()))
    return {host: rooms[host] for host in sorted(rooms, key=rank)}, problems


def _no_room(cause: str, rooms: dict[Host, Json], problems: Problems, fix: str) -> TpythonError:
    full = [f"{host.name}: {room['refusal']}." for host, room in rooms.items() if room["refusal"]]
    return TpythonError("\n".join([cause, *full, *problems.values()]), fix)


def _choices(errand: Errand, named: Sequence[Host]) -> list[tuple[Host, Errand]]:
    """The servers to try in turn. With --wait, it waits only once all with room have refused."""
    request, (rooms, problems) = errand.request, survey(errand, named)
    at_once = errand._replace(typed=errand.typed | {"wait": False}) if request.wait else errand
    choices = [(host, at_once) for host, room in rooms.items() if not room["refusal"]]
    if rooms and (request.wait or request.queue or request.prints_only):
        last = (min(rooms, key=lambda host: rooms[host]["waiting"]), errand)
        choices += [last] * (last not in choices)
    if not choices:
        fix = "Add --wait or --queue." if rooms else "See `tpython doctor --host all`."
        raise _no_room("no server has room for the job now.", rooms, problems, fix)
    for host, problem in problems.items():
        if not (request.quiet or host.is_local):  # That a laptop has no GPU is no news.
            text.say(problem)
    return choices


def _send(
    line: Connection, fields: Json, code: Parcel | None, kind: str = "launch"
) -> terminal.Likeness | None:
    """Send the request and the code. Returns the terminal that the job is going to have."""
    screen = terminal.describe()
    line.request(kind, **fields, **streams_like(screen))
    if code and "root" in fields:
        parcel.send(line, code)
    return screen


def streams_like(screen: terminal.Likeness | None) -> Json:
    """The fields that give the command there a stdout and a stderr like ours."""
    term = os.environ.get("TERM", "") if screen else ""
    return {"terminal": screen, "term": term, "joined": os.path.sameopenfile(1, 2)}


@contextmanager
def _naming(job: str, *, foreground: bool) -> Iterator[None]:
    """From the moment that the job may exist, every way out says how to find it."""
    find = f"`tpython {'attach' if foreground else 'show'} {job}`"
    try:
        yield
    except LostError as error:
        fix = f"Unless it had yet to start, job {job} runs on: see {find}."
        if not foreground:
            fix = f"It may have been submitted as job {job}: see {find} before you try again."
        raise TpythonError(error.cause, fix) from None
    except signals.Stopped:
        text.say(f"job {job} may be running: see {find}.")
        raise


def _go(line: Connection, ready: Json, screen: terminal.Likeness | None) -> int:
    with _naming(line.host.label(ready["id"]), foreground=ready["foreground"]):
        line.send("go")
        if ready["foreground"]:
            return Session(line, screen, of_job=True).run()
        return int(line.expect("exit").fields["code"])


def _print(errand: Errand, host: Host) -> int:
    """--basic and --taskset_debug, which send and create nothing."""
    printed = hosts.ask_one(host, "print", {"text": str}, **errand.fields(host, None))["text"]
    printed = "\n".join(map(text.printable, printed.split("\n")))
    if not host.is_local:
        text.say(f"this runs the files that are on {host.name}; a real launch sends today's.")
    if errand.request.basic and not host.is_local:
        printed = shell.join(["ssh", host.name, printed.rstrip("\n")]) + "\n"
    print(printed, end="")
    return 0


def _team(errand: Errand, named: list[Host]) -> list[Host]:
    request = errand.request
    for name in ("queue", "wait", "retries", "reservation", "basic", "taskset_debug"):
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
    rooms, problems = survey(errand, named)
    if len(free := [host for host, room in rooms.items() if not room["refusal"]]) < request.nodes:
        cause = f"the job needs {request.nodes} servers, and {len(free)} have room now."
        raise _no_room(cause, rooms, problems, "Try again later, or ask for less.")
    return [host for host in named if host in free[: request.nodes]]


def _on_several(errand: Errand, named: list[Host], code: Code) -> int:
    """Each server reserves its GPUs and says that it is ready. Only then do all start."""
    team, key = _team(errand, named), os.urandom(16).hex()
    names, sent = [host.name for host in team], code()

    def send(line: Connection) -> terminal.Likeness | None:
        about = {"team": {"names": names, "rank": team.index(line.host), "key": key}}
        return _send(line, errand.fields(line.host, sent) | about, sent)

    with connection.to_all(team) as lines:
        first, others = lines[0], lines[1:]
        try:
            address = places.address(first.host)
            screen = _on_each(lines, send)[first.host]
            ports = first.expect("listening", {"port": int, "master_port": int}).fields
            for line in others:
                line.send("meet", address=address, **ports)
            _on_each(others, lambda line: line.expect("ready", _READY))
            ready = first.expect("ready", _READY).fields
        except TpythonError as error:
            connection.side_by_side(lines, _call_off)
            fix = "" if "--wait" in error.fix else f"{error.fix} "
            raise TpythonError(error.cause, f"{fix}Nothing was started.", error.code) from None
        for line in others:
            line.send("go")
        return _go(first, ready, screen)


def _on_each(lines: Sequence[Connection], work: Callable[[Connection], Any]) -> dict[Host, Any]:
    results, errors = connection.side_by_side(lines, work)
    for error in errors.values():
        raise error
    return results


def _call_off(line: Connection) -> None:
    """Returns when the server has let its GPUs go."""
    line.send("signal", number=signal.SIGHUP, typed=False)
    line.send("stop")
    give_up = time.monotonic() + line.host.timeout
    with suppress(TpythonError):
        while line.greeted and time.monotonic() < give_up and line.receive().kind != "exit":
            pass
