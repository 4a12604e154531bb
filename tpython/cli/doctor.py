"""`tpython doctor`."""

from __future__ import annotations

from collections.abc import Iterable

from tpython import __version__
from tpython.base import text
from tpython.base.errors import TpythonError
from tpython.cli import common
from tpython.config.flags import switch
from tpython.control import doctor
from tpython.control.probe import Finding
from tpython.servers import ask, launch_server
from tpython.servers.ask import Server, Servers
from tpython.servers.ssh import places
from tpython.servers.ssh.bootstrap import ServerError

FLAGS = common.table_of(
    common.HOSTS, switch("probe", "also run a tiny job on each free GPU, and check it")
)


def run(words: list[str]) -> int:
    """Exits 1 if there is a fault."""
    options = common.only_flags("doctor", words, FLAGS)
    with_probe = options.get("probe", False)
    if "host" not in options:
        return int(_print(doctor.findings(with_probe)))

    def check(server: Server) -> list[Finding]:
        found = [Finding("ok", "tpython", server.line.release if server.line else __version__)]
        if server.line:
            found.append(_python(server))
        return [*found, *server.ask(doctor.findings, with_probe)]

    hosts = ask.named(options["host"])
    with Servers(patient=with_probe) as servers:
        answers = servers.each(ask.one_per_machine(servers.reach(hosts)), check)
    by_name = {server.name: found for server, found in answers.items()}
    by_name |= {name: _faults(error) for name, error in servers.errors.items()}
    width = max(len(host.name) for host in hosts) + 2
    faulty = [_print(by_name.get(host.name, ()), host.name.ljust(width)) for host in hosts]
    return int(any(faulty))


def _python(server: Server) -> Finding:
    try:
        found = server.ask(launch_server.find_python, places.pythons(server.host), server.name)
    except ServerError:
        raise
    except TpythonError as error:
        return Finding("FAULT", "Python", str(error).removeprefix(f"{server.name}: "))
    return Finding("ok", "Python", found.text)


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
