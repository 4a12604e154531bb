"""`tpython exec`."""

from __future__ import annotations

from tpython.cli import launch
from tpython.command.split import EACH, split_exec
from tpython.config import flags

FLAGS = flags.FLAGS | {"each": EACH}


def run(words: list[str]) -> int:
    return launch.start_typed(split_exec(words))
