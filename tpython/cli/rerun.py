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
    here, job = os.getcwd(), common.one_job("rerun", bare)
    if typed.get("host", "local") != "local" or job.request.host:
        from tpython.cli import old_runs

        return old_runs.rerun([str(job.id)], typed, extra)
    return launch.start(rerun.spec_from(job, typed, extra), here)
