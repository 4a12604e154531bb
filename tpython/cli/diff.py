"""`tpython diff`."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from tpython.base import text
from tpython.base.errors import TpythonError, usage
from tpython.cli import common
from tpython.command.split import split_verb
from tpython.control import compare
from tpython.servers.ask import Servers

FLAGS = common.table_of()


def run(words: list[str]) -> int:
    bare = split_verb(words, FLAGS)[1]
    if len(bare) > 2:
        raise usage("diff takes one job or two.", "Use: tpython diff ID [ID]")
    runs, labels = [], []
    with Servers() as servers:
        for at in range(len(bare) or 1):
            server, selection = servers.select_one("diff", bare[at : at + 1])
            found = server.ask(compare.run_of, selection)
            if server.line and found.root:
                from tpython.servers import launch_client

                found = launch_client.as_run_here(server, selection, found)
            runs.append(found)
            labels.append(server.host.label(found.id))
    lines = _lines_of(runs, labels)
    if sys.stdout.isatty():
        pieces = (os.fsdecode(line).rstrip("\n").expandtabs().split("\n") for line in lines)
        lines = [os.fsencode(text.printable(piece) + "\n") for line in pieces for piece in line]
    sys.stdout.buffer.writelines(lines)
    return 0


def _lines_of(runs: Sequence[compare.ComparedRun], ids: Sequence[object]) -> list[bytes]:
    """The difference of two runs, or of one from today's code. Says so if there is none."""
    if len(runs) == 2:
        lines = list(compare.two_runs(*runs))
        same = f"no difference was found between jobs {ids[0]} and {ids[1]}."
    elif runs[0].no_code or not runs[0].root:
        cause = runs[0].no_code or f"job {ids[0]} ran without frozen code, so none was saved."
        raise TpythonError(cause, f"`tpython show {ids[0]}` has the rest.")
    else:
        lines = list(compare.with_today(runs[0]))
        same = f"the code of job {ids[0]} is the same as today's."
    if not lines:
        text.say(same)
    return lines
