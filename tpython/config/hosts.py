"""The lab's other servers, as the `[hosts]` tables of the settings describe them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from tpython.base import paths
from tpython.base.errors import did_you_mean, usage
from tpython.config.files import Table

# It can be no option of ssh's, and means nothing to a shell that a ProxyCommand starts.
_NAME = r"\w[\w.@-]{0,252}"
_EVERY = ("all", "any")


class Host(NamedTuple):
    """Paths are the server's, and may start with `~`. An empty field stands for its default."""

    name: str
    timeout: float = 5
    tpython: str = ""
    python: str = ""
    roots: tuple[tuple[str, str], ...] = ()
    address: str = ""

    @property
    def is_local(self) -> bool:
        return self.name == "local"

    def label(self, job: object) -> str:
        """What the user types for one of its jobs."""
        return str(job) if self.is_local else f"{self.name}:{job}"


def read(table: Table) -> dict[str, Host]:
    hosts = {}
    for name in table.data:
        if name in _EVERY or not re.fullmatch(_NAME, name, re.ASCII):
            raise usage(
                f"{table.path}: {name!r} cannot be a host's name.",
                "Start it with a letter or a digit, and use only those and . - _ @. "
                "A Host entry in ~/.ssh/config can give a server such a name.",
            )
        hosts[name] = _host(name, table.table(name))
    return hosts


def _host(name: str, table: Table) -> Host:
    for key, value in table.data.items():
        if isinstance(value, dict) and key != "roots":
            fix = f'Put a name with dots in quotes, as in [hosts."{name}.{key}"].'
            raise usage(f"{table.path}: unknown key {table.prefix}{key}.", fix)
    table.allow(("tpython", "python", "roots", "address"))
    roots, address = table.table("roots"), table.get("address", str, "")
    if address and not re.fullmatch(r"[\w:][\w.:%-]*", address, re.ASCII):
        raise table.wrong("address", "an IP address or a host name")
    if not all(map(_is_path, roots.data)):
        raise table.wrong("roots", 'a table of folders, as in { "~/work" = "/data/work" }')
    folders = tuple((here, _path(roots, here)) for here in roots.data)
    programs = (_path(table, key) if key in table.data else "" for key in ("tpython", "python"))
    return Host(name, 5, next(programs), next(programs), folders, address)


def _is_path(word: str) -> bool:
    return word.isprintable() and f"{word}/".startswith(("/", "~/")) and bool(word)


def _path(table: Table, key: str) -> str:
    if not _is_path(path := table.get(key, str, "")):
        raise table.wrong(key, "a path that starts with / or ~/")
    return path


def named(word: str, known: Mapping[str, Host]) -> list[Host]:
    """The servers that a value of --host stands for."""
    if word in _EVERY:
        return list(known.values())
    names = list(dict.fromkeys(filter(None, map(str.strip, word.split(",")))))
    for name in names or [word]:
        if name not in known:
            raise usage(
                f"there is no host {name!r} in the settings.",
                f"{did_you_mean(name, known)}Each server needs a line such as [hosts.s2] in "
                f"{paths.settings_files()[1]}.",
            )
    return [known[name] for name in names]
