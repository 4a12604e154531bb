"""`tpython doctor`."""

from __future__ import annotations

from collections.abc import Iterable

from tpython import __version__
from tpython.base import text
from tpython.base.errors import TpythonError
from tpython.cli import common
from tpython.config.flags import switch
from tpython.control.probe import Finding
from tpython.servers import ask, messages
from tpython.servers.ask import Server, Servers
from tpython.servers.ssh import places
from tpython.servers.ssh.bootstrap import ServerError

FLAGS = common.table_of(
    common.HOSTS, switch("probe", "also run a tiny job on each free GPU, and check it")
)


def run(words: list[str]) -> int:
    """Exits 1 if there is a fault."""
    options = common.only_flags("doctor", words, FLAGS)
    request = messages.CheckMachine(options.get("probe", False))
    if "host" not in options:
        return int(_print(Server(ask.LOCAL).stream(request, Finding)))

    def check(server: Server) -> list[Finding]:
        found = [Finding("ok", "tpython", server.line.release if server.line else __version__)]
        if server.line:
            python = messages.CheckPython(places.pythons(server.host), server.name)
            found.append(server.ask(python, Finding))
        return [*found, *server.stream(request, Finding)]

    hosts = ask.named(options["host"])
    with Servers(patient=request.with_probe) as servers:
        answers = servers.each(ask.one_per_machine(servers.reach(hosts)), check)
    by_name = {server.name: found for server, found in answers.items()}
    by_name |= {name: _faults(error) for name, error in servers.errors.items()}
    width = max(len(host.name) for host in hosts) + 2
    faulty = [_print(by_name.get(host.name, ()), host.name.ljust(width)) for host in hosts]
    return int(any(faulty))


def _faults(error: TpythonError) -> list[Finding]:
    if not isinstance(error, ServerError):
        return [Finding("FAULT", "tpython", str(error))]
    lacking = (Finding("FAULT", about, words) for about, words in error.lacking.items())
    return [Finding("FAULT", error.about, str(error)), *lacking]


def _print(found: Iterable[Finding], before: str = "") -> bool:
    """Returns whether there is a fault."""
    faulty = False
    for level, about, said in found:
        start = text.printable(f"{before}{level:<6}{about:<15}")
        lines = map(text.printable, said.split("\n"))
        print(start + ("\n" + " " * len(start)).join(lines), flush=True)
        faulty |= level == "FAULT"
    return faulty
