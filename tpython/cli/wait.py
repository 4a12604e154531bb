"""`tpython wait`."""

from __future__ import annotations

from tpython.base.errors import usage
from tpython.cli import common
from tpython.command.split import split_verb
from tpython.config.flags import switch
from tpython.control.steer import Waited
from tpython.servers import messages
from tpython.servers.ask import Servers

FLAGS = common.table_of(switch("all", "until none of your jobs is unfinished"))


def run(words: list[str]) -> int:
    """Exits as the first of the jobs that did not succeed."""
    options, bare, _ = split_verb(words, FLAGS)
    if options.get("all") and bare:
        raise usage("wait takes jobs or --all, not both.", "Leave out one of them.")
    with Servers() as servers:
        chosen = servers.select(bare)
        requests = {s: messages.Wait(None if options.get("all") else chosen[s]) for s in chosen}
        answers = servers.each(chosen, lambda server: server.ask(requests[server], Waited))
    failed = next((answer.exit_code for answer in answers.values() if answer.exit_code), 0)
    return servers.complain() or failed
