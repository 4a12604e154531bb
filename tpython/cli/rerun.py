"""`tpython rerun`."""

from __future__ import annotations

import os

from tpython.command.split import split_verb
from tpython.config import flags
from tpython.control import rerun, start
from tpython.jobs import records
from tpython.servers.ask import Servers

FLAGS = flags.FLAGS


def run(words: list[str]) -> int:
    typed, bare, extra = split_verb(words, FLAGS)
    with Servers() as servers:
        server, selection = servers.select_one("rerun", bare)
        earlier = server.ask(rerun.earlier_launch, "rerun", selection)
        if server.line or typed.get("host", "local") != "local" or earlier.servers:
            from tpython.servers import launch_client

            launch = launch_client.again(server, earlier, typed, extra)
        else:
            return start.start(rerun.spec_from(records.read(earlier.id), typed, extra), os.getcwd())
    return launch()
