"""`tpython kill`."""

from __future__ import annotations

from tpython.base import text
from tpython.cli import common
from tpython.command.split import split_verb
from tpython.config import flags
from tpython.control import actions

FLAGS = common.table_of(flags.FLAGS["grace"])


def run(words: list[str]) -> int:
    options, bare, _ = split_verb(words, FLAGS)
    count = actions.kill(common.ids_named("kill", bare), options.get("grace"))
    text.say(f"stopped {text.count(count, 'job')}." if count else "that has already ended.")
    return 0
