"""`tpython exec`."""

from __future__ import annotations

from tpython import flags
from tpython.cli import launch
from tpython.command.split import EACH, split_exec

FLAGS = flags.FLAGS | {"each": EACH}


def run(words: list[str]) -> int:
    return launch.start(split_exec(words))
