"""Run a job in the foreground: get its GPUs, start its keeper, and stay attached to it."""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from topology import driver
from tpython.backends.local import keeper, waiting
from tpython.backends.local.keeper import FrontLink, Keeper
from tpython.backends.local.start import Start
from tpython.backends.local.submit import QueueSubmitter
from tpython.backends.protocol import Receipt
from tpython.base import paths, text
from tpython.base.errors import CANNOT_START, TpythonError
from tpython.gpus.claiming import Grant
from tpython.gpus.claims import Claim
from tpython.jobs import changes, crashes, records
from tpython.jobs.lifecycle import OwnedJob
from tpython.jobs.records import Job
from tpython.launch import gpu_needs
from tpython.launch.draft import Draft
from tpython.model import JobSpec
from tpython.process import front, signals, terminal, tree
from tpython.workspace import experiment


class ForegroundSubmitter(QueueSubmitter):
    def __init__(self) -> None:
        super().__init__()
        self.grant, self.tag = Grant(), paths.token()

    def admit(self, spec: JobSpec, job_id: Callable[[], int]) -> tuple[tuple[int, ...], int]:
        """Without --wait the GPUs are claimed first, so that a refusal costs no time and no id."""
        request = spec.request
        self.machine, self.need = gpu_needs.survey(request, spec.context)
        self.grant = Grant(() if self.need.count else self.need.among)
        changes.revive()
        if self.need.count and not request.wait:
            self.grant = waiting.at_once(
                spec,
                self.machine,
                self.need,
                lambda: Claim((), job_id(), request.label, tag=self.tag),
            )
        return self.grant.gpus, len(self.grant.gpus) or self.need.count

    def abandon(self) -> None:
        if self.grant.published:
            self.grant.published.withdraw()

    def submit(self, draft: Draft) -> Receipt:
        request, program, context = draft.spec[:3]
        # The first node has the experiment's lock and the log, which may be on a shared disk.
        follows = any(link.to_first for link in draft.spec.links)
        if follows:
            draft.first = draft.first._replace(log=f"{draft.first.folder}/log.txt")
        locked = program.experiment and not (request.wait or follows)
        held = (experiment.lock(program.experiment, program.script),) if locked else ()
        ours = {"pid": os.getpid(), "born": tree.birth(os.getpid()), "tag": self.tag}
        draft.first = draft.first._replace(foreground=True, **ours)  # type: ignore[arg-type]
        owner = draft.commit()
        about_machine = gpu_needs.note_on_machine(request, context, self.machine, self.need)
        notes = ("" if request.quiet else about_machine, *draft.notes)
        start = Start(draft.first, draft.submission, self.machine, self.grant, owner, notes, held)
        start = start._replace(links=draft.spec.links)
        if follows:
            return Receipt(start.job, "", lambda: _follow_first_node(start))
        return Receipt(start.job, "", lambda: _attend(_wait(start)), lambda: _detach(_wait(start)))


def _wait(start: Start) -> Start:
    """With --wait, wait for the jobs of --after and then for GPUs."""
    job = start.job
    if not job.request.wait:
        return start
    from tpython.backends.dependencies import Dependencies

    owned = OwnedJob(job, start.submission)

    def tell(reason: str) -> None:
        if reason != owned.job.reason:
            owned.update(reason=reason)
            if not job.request.quiet:
                text.say(f"job {text.job_label(job.id)} waits: {reason}.")

    try:
        dependencies = Dependencies()
        while (standing := dependencies.check(job.after, job.after_any)).waits:
            tell(standing.waits)
            time.sleep(0.1)
        if standing.never:
            raise TpythonError(f"{standing.never}.", f"So job {text.job_label(job.id)} is skipped.")
        claim = Claim((), job.id, job.name, tag=job.tag)
        machine, grant = waiting.in_turn(start.submission.spec_of(job), claim, tell)
    except BaseException as error:
        with signals.uninterrupted():
            if isinstance(error, TpythonError):
                owned.move("skipped", error.cause.rstrip("."))
            else:
                owned.move("killed", "stopped while waiting")
        raise
    return start._replace(machine=machine, grant=grant, late=True)


def _detach(start: Start) -> Job:
    """Start the job with nobody to watch it."""
    job = start.job._replace(gpus=start.grant.gpus)
    keeper.begin(start, lambda guard: Keeper(start, guard).run())
    while records.is_active(job) and crashes.settle(records.read(job.id)).state == "queued":
        time.sleep(0.005)
    return job


def _follow_first_node(start: Start) -> int:
    """Start the job with the keeper on another server as its front."""
    first = start.links[0]
    for fd, target in ((os.open(os.devnull, os.O_RDONLY), 0), (first.out, 1), (first.err, 2)):
        os.dup2(fd, target)
        os.close(fd)
    link = FrontLink(None, first.orders, first.orders)
    keeper.begin(start, lambda guard: Keeper(start, guard, link).run())
    return 0


def _attend(start: Start) -> int:
    """Start the job, and return its exit code, which is negative for a signal."""
    sys.stdout.flush()
    driver.end_child()
    tree.adopt_orphans()
    pty = terminal.open_pty()
    from_front, to_keeper = os.pipe()
    from_keeper, to_front = os.pipe()
    link = FrontLink(pty, from_front, to_front)
    guard = keeper.begin(
        start, lambda its: Keeper(start, its, link).run(), (to_keeper, from_keeper)
    )
    for fd in (from_front, to_front):
        os.close(fd)
    exit_code = front.Front(to_keeper, from_keeper, pty).run()
    if exit_code is not None:
        return exit_code
    with suppress(ChildProcessError):
        os.waitpid(guard, 0)  # The guard ends the job's processes.
    tree.end_all(0)
    job = crashes.settle(records.read(start.job.id))
    text.say(
        f"the keeper of job {text.job_label(job.id)} was killed, so the job was ended. "
        f"Its log is {job.log}."
    )
    return -signal.SIGKILL if job.started else CANNOT_START
