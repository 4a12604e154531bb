"""Find the servers that the user's words stand for, and put a question to all of them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tpython.backends.ssh import connection, places
from tpython.base import text
from tpython.base.errors import TpythonError
from tpython.base.store import Json
from tpython.config import hosts as host_settings
from tpython.config import settings
from tpython.config.hosts import Host


def known() -> dict[str, Host]:
    config = settings.load(os.getcwd())
    every = {"local": Host("local")}
    for table in config.hosts:
        every |= host_settings.read(table)
    timeout = config.settings.host_timeout
    return {name: host._replace(timeout=timeout) for name, host in every.items()}


def named(word: str) -> list[Host]:
    return host_settings.named(word, known())


class Selection(NamedTuple):
    """Some jobs of one server: its words for them, and its parts of sweeps by name and root."""

    words: list[str]
    sweeps: list[tuple[str, str]]

    def as_fields(self) -> Json:
        return {"words": self.words, "sweeps": self.sweeps}


def select(words: Sequence[str]) -> dict[Host, Selection]:
    """Sort ID words by server. Empty if all of them are plain words for this machine."""
    from tpython.control import ids
    from tpython.jobs import spread_records

    found: dict[Host, Selection] = {}
    every, is_plain = known(), True

    def on(name: str) -> Selection:
        return found.setdefault(host_settings.named(name, every)[0], Selection([], []))

    for word in words:
        name, _, rest = word.partition(":")
        if not (word == "last" or ids.is_id(word)) and (spread := spread_records.find(word)):
            is_plain = False
            for name in spread.servers:
                root = places.there(host_settings.named(name, every)[0], spread.root)
                on(name).sweeps.append((spread.name, root))
        elif rest and name not in ("all", "any") and "," not in name and not ids.sweep_named(word):
            is_plain = False
            on(name).words.append(rest)
        else:
            on("local").words.append(word)
    return {} if is_plain else found


def ask(
    hosts: Iterable[Host],
    kind: str,
    shape: object,
    fields: Callable[[Host], Mapping[str, Any]] = lambda _: {},
    *,
    patient: bool = False,
) -> tuple[dict[Host, Json], dict[Host, TpythonError]]:
    """The answers and the errors. Unless `patient`, each server has host_timeout to answer."""
    with connection.to_all(hosts, patient=patient) as lines:
        return connection.side_by_side(lines, lambda c: c.ask(kind, shape, **fields(c.host)))


def ask_one(host: Host, kind: str, shape: Json, /, **fields: Any) -> Json:
    with connection.Connection(host) as line:
        return line.ask(kind, shape, **fields)


def complain(errors: Mapping[Host, TpythonError]) -> int:
    """Name each server that could not answer. Returns the exit code for the first."""
    for error in errors.values():
        text.say(str(error) if len(errors) == 1 else error.cause)
    if len(errors) > 1:
        text.say("`tpython doctor --host all` says how to mend a server.")
    return next((error.code for error in errors.values()), 0)
