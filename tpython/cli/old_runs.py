"""`diff` and `rerun` where another server has the run, or is to get it."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from tpython.backends.ssh import parcel
from tpython.backends.ssh.connection import Connection
from tpython.backends.ssh.parcel import Parcel
from tpython.backends.ssh.shapes import EVERY_KEY
from tpython.base import store, text
from tpython.base.errors import TpythonError, usage
from tpython.base.store import Json
from tpython.cli import diff as local_diff
from tpython.config import flags
from tpython.config.flags import Options
from tpython.config.hosts import Host
from tpython.control import compare, errand, hosts, remote_launch
from tpython.control import rerun as local_rerun
from tpython.control.hosts import Selection
from tpython.launch import resolve
from tpython.model import Request


def _is_entry(entry: object) -> bool:
    """Whether it is a file of a parcel's listing that lies under the root, or is a named config."""
    if not isinstance(entry, list) or list(map(type, entry)) != [str, int, bool]:
        return False
    return "\0" not in entry[0] and (entry[0].startswith("./") or ".." not in entry[0].split("/"))


_RUN = {
    "arguments": {EVERY_KEY: str},
    "variables": {EVERY_KEY: str},
    "no_code": str,
    "root": str,
    "servers": str,
    "listing": [_is_entry],
    "flags": {"workdir": str, "origin": str, "kind": str, "target": str, "args": [str]},
}


def _place(verb: str, words: Sequence[str]) -> tuple[Host, Selection]:
    found = hosts.select(words) or {hosts.known()["local"]: Selection(list(words), [])}
    if len(words) != 1 or len(found) != 1:
        raise usage(f"{verb} takes one job.", "Give an id from `tpython jobs --host all`.")
    return next(iter(found.items()))


def _fetch(verb: str, word: str, *, with_code: bool) -> tuple[Json, Parcel]:
    """A run, and its code as a parcel whose root is the project on this machine."""
    host, selection = _place(verb, [word])
    with Connection(host) as line:
        line.request("run", verb=verb, with_code=with_code, **selection.as_fields())
        _, run, contents = line.expect("answer", _RUN)
    there = run["flags"]["workdir"]
    run["here"] = there if host.is_local else run["flags"]["origin"] or os.getcwd()
    root = os.path.normpath(f"{run['here']}/{os.path.relpath(run['root'] or there, there or '.')}")
    root = root if run["root"] else ""
    files = parcel.unpack(run["listing"], contents)
    return run, Parcel(root, files, (), str(run.get("commit", "")), bool(run.get("dirty")), False)


def diff(words: Sequence[str]) -> int:
    if len(words) > 2:
        raise usage("diff takes one job or two.", "Use: tpython diff ID [ID]")
    runs = []
    for word in words:
        run, code = _fetch("diff", word, with_code=True)
        own = {n: file[0] for n, file in code.files.items() if not n.startswith(("/", "./"))}
        runs.append(compare.Run(run["arguments"], run["variables"], own, code.root, run["no_code"]))
    lines = local_diff.lines_of(runs, words)
    if sys.stdout.isatty():
        pieces = (os.fsdecode(line).rstrip("\n").expandtabs().split("\n") for line in lines)
        lines = [os.fsencode(text.printable(piece) + "\n") for line in pieces for piece in line]
    sys.stdout.buffer.writelines(lines)
    return 0


def rerun(words: Sequence[str], typed: Options, extra: Sequence[str]) -> int:
    """On its own server it gets its environment again. On another, it gets that server's."""
    host, selection = _place("rerun", words)
    moves = typed.get("host", host.name) != host.name or typed.get("fresh_code")
    run, _ = _fetch("rerun", words[0], with_code=False)
    if not (moves or run["servers"]):
        errand.beside_awaited(typed, [host])
        variables = errand.variables(typed.get("env", ()))
        fields = {"typed": errand.without_server(typed), "extra": extra, "variables": variables}
        return remote_launch.rerun_there(host, selection.as_fields() | fields)
    run, code = _fetch("rerun", words[0], with_code=not typed.get("fresh_code"))
    if run["no_code"]:
        raise TpythonError(run["no_code"], "Add --fresh_code to run today's code.")
    # Nothing that a server says may pick our variables, or run a program here.
    theirs = {
        name: store.frozen(run["flags"][name]) for name in Request._fields if name in run["flags"]
    }
    before = local_rerun.with_extra(theirs | {"env": (), "notify": ()}, extra)
    before = flags.overlay(before, {"workdir": run["here"], "python": "", "origin": ""})
    typed = {"host": run["servers"] or host.name} | typed
    resolved = resolve.resolve(typed, inherited=before, env={})
    request = resolved[0]._replace(host=typed["host"])
    order = errand.Errand(request, resolved[1], typed, before)
    return remote_launch.start(order, code if code.root else None)
