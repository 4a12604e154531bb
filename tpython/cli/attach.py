"""`tpython attach`."""

from __future__ import annotations

import time

from tpython.base import paths, text
from tpython.base.errors import TpythonError
from tpython.cli import common
from tpython.command.split import split_verb
from tpython.control import actions
from tpython.jobs import records
from tpython.jobs.records import Job
from tpython.process import attach

FLAGS = common.table_of()


def run(words: list[str]) -> int:
    """Exits as the job does, or with 0 on leaving it."""
    job = common.one_job("attach", split_verb(words, FLAGS)[1])
    viewer = _connect(job)
    keys = "" if viewer.pty else " It has no terminal, so only Ctrl-C reaches it."
    text.say(f"attached to job {job.id}. Ctrl-\\ leaves it running.{keys}")
    viewer.run()
    if viewer.has_left:
        text.say(f"left job {job.id} running. `tpython attach {job.id}` joins it again.")
        return 0
    while (job := next(actions.current([job.id]))).state == "running" and not job.reason:
        time.sleep(0.05)
    return actions.exit_code(job)


def _connect(job: Job) -> attach.Viewer:
    give_up = time.monotonic() + 2  # A job that has only just started does not listen yet.
    while job.state == "running" and job.host == paths.hostname() and time.monotonic() < give_up:
        if viewer := attach.connect(job.tag, job.id):
            return viewer
        time.sleep(0.05)
        job = records.read(job.id)
    if job.state != "running":
        why = f"has ended ({job.state})" if job.finished else "has not started"
    else:
        place = actions.locate(job).place
        why = f"runs elsewhere ({place})" if place else "has no keeper of yours that takes it"
    raise TpythonError(
        f"cannot attach: job {job.id} {why}.", f"`tpython logs {job.id} -f` shows its output."
    )
