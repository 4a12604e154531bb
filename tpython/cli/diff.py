"""`tpython diff`."""

from __future__ import annotations

import sys

from tpython.base import text
from tpython.base.errors import usage
from tpython.cli import common
from tpython.command.split import split_verb
from tpython.control import compare

FLAGS = common.table_of()


def run(words: list[str]) -> int:
    bare = split_verb(words, FLAGS)[1]
    if len(bare) > 2:
        raise usage("diff takes one job or two.", "Use: tpython diff ID [ID]")
    job = common.one_job("diff", bare[:1])
    if len(bare) == 2:
        other = common.one_job("diff", bare[1:])
        lines = list(compare.two_runs(job, other))
        same = f"no difference was found between jobs {job.id} and {other.id}."
    else:
        lines = list(compare.with_today(job))
        same = f"the code of job {job.id} is the same as today's."
    sys.stdout.buffer.writelines(lines)
    if not lines:
        text.say(same)
    return 0
