"""`tpython kill`."""

from __future__ import annotations

from tpython import flags, text
from tpython.cli import common
from tpython.command.split import split_verb
from tpython.jobs import control

FLAGS = common.table_of(flags.FLAGS["grace"])


def run(words: list[str]) -> int:
    options, bare, _ = split_verb(words, FLAGS)
    jobs = common.jobs_named("kill", bare)
    unfinished = [job for job in jobs if not job.finished]
    control.kill(unfinished, options.get("grace"))
    text.say(
        f"stopped {text.count(len(unfinished), 'job')}."
        if unfinished
        else "that has already ended."
    )
    return 0
