"""`tpython rerun`."""

from __future__ import annotations

import os

from tpython.cli import common, launch
from tpython.command.split import split_verb
from tpython.config import flags
from tpython.control import rerun

FLAGS = flags.FLAGS


def run(words: list[str]) -> int:
    typed, bare, extra = split_verb(words, FLAGS)
    here = os.getcwd()
    return launch.start(rerun.spec_from(common.one_job("rerun", bare), typed, extra), here)
