"""`tpython update`."""

from __future__ import annotations

from tpython.base import text, units
from tpython.base.errors import usage
from tpython.cli import common
from tpython.command.split import split_verb
from tpython.config import flags
from tpython.config.flags import Flag
from tpython.control import update
from tpython.servers.ask import Servers
from tpython.servers.kill_and_hold import LocatedJobs

FLAGS = common.table_of(
    *(flags.FLAGS.get(name, common.MAX_PARALLEL) for name in update.FLAG_NAMES),
    Flag("for", "T", flags.limit, "hold a reservation for T from now"),
)


def run(words: list[str]) -> int:
    changes, bare, _ = split_verb(words, FLAGS)
    if not changes or ("for" in changes and len(changes) > 1):
        raise usage(
            "update needs flags for waiting work, or --for alone for a reservation.",
            f"The flags are {update.LISTED}.",
        )
    with Servers() as servers:
        count = LocatedJobs(servers, "update", servers.select(bare)).update(changes)
    if count is not None and "for" in changes:
        text.say(f"reserved for {units.show_time(changes['for'])} from now.")
    elif count is not None:
        text.say(f"changed {text.count(count, 'waiting job')}.")
    return servers.complain()
