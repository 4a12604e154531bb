"""`tpython hold`."""

from __future__ import annotations

from tpython.base import text
from tpython.cli import common
from tpython.command.split import split_verb
from tpython.servers.ask import Servers
from tpython.servers.kill_and_hold import LocatedJobs

FLAGS = common.table_of()


def run(words: list[str]) -> int:
    return change("hold", words)


def change(verb: str, words: list[str]) -> int:
    held = verb == "hold"
    with Servers() as servers:
        chosen = servers.select(split_verb(words, FLAGS)[1])
        count = LocatedJobs(servers, verb, chosen).set_held(held)
    if count is not None:
        text.say(f"{'held' if held else 'released'} {text.count(count, 'job')}.")
    return servers.complain()
