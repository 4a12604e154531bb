"""`tpython wait`."""

from __future__ import annotations

from tpython.base.errors import usage
from tpython.cli import common
from tpython.command.split import split_verb
from tpython.config.flags import switch
from tpython.control import steer
from tpython.servers.ask import Servers

FLAGS = common.table_of(switch("all", "until none of your jobs is unfinished"))


def run(words: list[str]) -> int:
    """Exits as the first of the jobs that did not succeed."""
    options, bare, _ = split_verb(words, FLAGS)
    if (every := options.get("all")) and bare:
        raise usage("wait takes jobs or --all, not both.", "Leave out one of them.")
    with Servers() as servers:
        chosen = servers.select(bare)
        answers = servers.each(chosen, lambda s: s.ask(steer.wait, None if every else chosen[s]))
    failed = next((answer.exit_code for answer in answers.values() if answer.exit_code), 0)
    return servers.complain() or failed
