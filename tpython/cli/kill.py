"""`tpython kill`."""

from __future__ import annotations

from tpython.base import text
from tpython.cli import common
from tpython.command.split import split_verb
from tpython.config import flags
from tpython.servers.ask import Servers
from tpython.servers.kill_and_hold import LocatedJobs

FLAGS = common.table_of(
    flags.FLAGS["grace"], flags.switch("force", "give up on the jobs of a server that is silent")
)


def run(words: list[str]) -> int:
    options, bare, _ = split_verb(words, FLAGS)
    with Servers() as servers:
        jobs = LocatedJobs(servers, "kill", servers.select(bare))
        count = jobs.kill(options.get("grace"))
        if count:
            text.say(f"stopped {text.count(count, 'job')}.")
        if not (jobs.stranded or servers.silent):
            if count == 0:
                text.say("that has already ended.")
        elif options.get("force"):
            if lost := jobs.give_up(bare):
                text.say(f"gave up {text.count(lost, 'job')}. A sweep runs such points again.")
        else:
            code = servers.complain()
            text.say("if that server is gone for good, add --force to give up on its jobs.")
            return code
    return servers.complain()
