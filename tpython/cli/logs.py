"""`tpython logs`."""

from __future__ import annotations

from functools import partial

from tpython.base.errors import TpythonError
from tpython.cli import common
from tpython.command.split import split_verb
from tpython.config import flags
from tpython.config.flags import Flag, switch
from tpython.control import output
from tpython.servers.ask import Servers

FLAGS = common.table_of(
    switch("follow", "go on until the job has ended"),
    Flag("lines", "N", flags.at_least(0, 10**12), "only the last N lines"),
    switch("failed", "the end of one log for each cause of failure"),
)


def run(words: list[str]) -> int:
    options, bare, _ = split_verb(words, FLAGS)
    how = (options.get("lines"), options.get("follow", False), options.get("failed", False))
    with Servers() as servers:
        chosen = servers.select(bare)
        for server, selection in chosen.items():
            if len(chosen) > 1:
                print(f"==> on {server.name} <==", flush=True)
            try:
                if code := server.run(partial(output.print_logs, selection, *how), of_job=False):
                    return code
            except TpythonError as error:
                servers.errors[server.name] = error
    return servers.complain()
