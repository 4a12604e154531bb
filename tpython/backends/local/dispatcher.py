"""Start queued jobs. Each user has one dispatcher on a host, for as long as a job waits.

It holds nothing that the records do not, so it can be killed at any moment.
"""

from __future__ import annotations

import os
import signal
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from topology import driver
from tpython.backends.dependencies import Dependencies
from tpython.backends.local import queue
from tpython.backends.local.keeper_pool import KeeperPool, Member
from tpython.backends.local.queue import Group, GroupKey
from tpython.backends.local.start import Start
from tpython.base import locks, paths, runtime, store, text
from tpython.base.errors import TpythonError
from tpython.base.wakeup import Wakeup
from tpython.gpus.admission import GpuNeed, Verdict
from tpython.gpus.claiming import GpuReserver, Grant, Overview
from tpython.gpus.claims import Claim, Waiter
from tpython.gpus.machine import look_again
from tpython.jobs import changes, crashes, lifecycle, notify, records, submissions
from tpython.jobs.records import Job
from tpython.model import Settings
from tpython.process import tree

_LOOK_EVERY = 3.0
_SETTLED_AFTER = 0.05  # A wait that is shorter than this is not worth publishing.
_EXPECT_FOR = 1.0
_FEWEST_WITHOUT_GPUS = 8


def serve() -> None:
    runtime.enter()
    driver.ask_in_child(lambda: tree.rename_self("tpython-driver"))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    with suppress(OSError):
        os.sched_setaffinity(0, range(8192))
    while True:
        lock = changes.handed_lock()
        while not locks.take(lock):
            if changes.has_dispatcher():
                return
            time.sleep(0.02)
        os.ftruncate(lock, 0)
        os.write(lock, b"%d\n" % os.getpid())
        Dispatcher(lock).run()
        os.unlink(changes.changes_path())
        locks.release(lock)
        # Look once more: whoever queued a job just now saw the lock held, and started nobody.
        if not any(map(_is_waiting, records.active_ids())):
            return


def _is_waiting(job_id: int) -> bool:
    with suppress(FileNotFoundError, store.UnreadableError):
        job = records.read(job_id)
        if job.state == "queued" and not job.foreground:
            submissions.read_cached(job.submission)
            return not locks.path_is_held(records.marker(job_id))
    return False


class Dispatcher:
    def __init__(self, lock: int) -> None:
        paths.private(changes.folder())
        self.changes = os.open(changes.changes_path(), os.O_RDONLY | os.O_CREAT, 0o600)
        os.lseek(self.changes, 0, os.SEEK_END)
        self.lock, self.wakeup = lock, Wakeup(_LOOK_EVERY)
        self.groups: dict[GroupKey, Group] = {}
        self.group_of: dict[int, GroupKey] = {}
        self.owned: dict[int, Job] = {}  # Running, or about to be.
        self.dependencies, self.pool = Dependencies(), KeeperPool()
        self.reserver: GpuReserver | None = None
        self.overviews: dict[tuple[Settings, bool], Overview] = {}
        self.reasons: dict[str, str] = {}
        self.moved_at, self.surveyed_at, self.settled = 0.0, 0.0, True

    def run(self) -> None:
        self.wakeup.watch([changes.folder()])
        self._load(records.active_ids())
        if not self.groups and not os.fstat(self.changes).st_size:  # See changes.expect.
            give_up = time.monotonic() + _EXPECT_FOR
            while not os.fstat(self.changes).st_size and time.monotonic() < give_up:
                self.wakeup.hurry()
                self.wakeup.sleep()
        while self._catch_up():
            try:
                moved = self._offer()
            except OSError as error:  # A full disk, say. The jobs stay queued.
                self._publish(
                    dict.fromkeys((group.token for group in self.groups.values()), str(error))
                )
                moved = False
            if moved:
                self.moved_at = time.monotonic()
                self.wakeup.hurry()
            else:
                if self.settled:
                    driver.current().pause()
                self.wakeup.sleep()
        if self.reserver:
            self.reserver.stop_waiting()
        self._publish({})
        self.pool.dismiss()
        self.wakeup.close()
        os.close(self.changes)

    def _catch_up(self) -> bool:
        """Take in the jobs that have changed. Returns whether any waits."""
        tree.reap()
        self.pool.listen()
        news = b"".join(iter(lambda: os.read(self.changes, 1 << 20), b""))
        changed = {int(word) for word in news.split() if word.isdigit()}
        changed.update(i for i in self.owned if not locks.path_is_held(records.marker(i)))
        self._load(sorted(changed))
        return bool(self.groups) and os.path.isdir(paths.host())

    def _load(self, job_ids: Iterable[int]) -> None:
        for job_id in job_ids:
            self._forget(job_id)
            if not os.path.exists(records.marker(job_id)):
                continue
            try:
                job = crashes.settle(records.read(job_id))
                if job.foreground or job.state == "held" or not records.is_active(job):
                    continue
                if job.state == "queued":
                    self._enlist(job)
                else:
                    self.owned[job_id] = job
            except (OSError, store.UnreadableError) as error:
                text.say(f"job {job_id} is passed over: {error}")
            except TpythonError as error:
                self._set_aside([job_id], "held", error.cause.rstrip("."))

    def _enlist(self, job: Job) -> None:
        if locks.path_is_held(records.marker(job.id)):
            self.owned[job.id] = job
            return
        key, submission = queue.key_of(job), submissions.read_cached(job.submission)
        if key not in self.groups:
            self.groups[key] = Group(job, submission)
        self.groups[key].add(job, submission)
        self.group_of[job.id] = key

    def _forget(self, job_id: int) -> None:
        self.owned.pop(job_id, None)
        if key := self.group_of.pop(job_id, None):
            del self.groups[key].jobs[job_id]
            if not self.groups[key].jobs:
                del self.groups[key]

    def _set_aside(self, job_ids: Iterable[int], state: str, reason: str) -> None:
        for job_id in list(job_ids):
            self._forget(job_id)
            with suppress(store.UnreadableError), lifecycle.own(job_id) as owned:
                if owned and owned.job.state == "queued":
                    owned.move(state, reason)

    def _offer(self) -> bool:
        """Start one job, or note why each waits. Returns whether the queue has moved."""
        reasons: dict[str, str] = {}
        refused: dict[GpuNeed, Verdict] = {}
        first: tuple[Group, int, GpuNeed] | None = None  # The job that holds our place in line.
        ahead: list[Waiter] = []
        # The jobs of a reservation take turns only with each other.
        ahead_on: dict[int, list[Waiter]] = defaultdict(list)
        self._look_at_faulty_gpus()
        self.overviews.clear()
        self.settled = time.monotonic() - self.moved_at > _SETTLED_AFTER
        for group in queue.in_order(list(self.groups.values())):
            standing = self.dependencies.check(group.after, group.after_any)
            if standing.never or (group.is_sweep and submissions.must_brake(group.token)):
                self._stop_group(group, standing.never)
                return True
            if reason := standing.waits or group.problem or self._throttle(group):
                reasons[group.token] = reason
                continue
            candidates = group.candidates()
            line = ahead_on[group.need.reservation] if group.need.reservation else ahead
            for job_id, wanted in candidates:
                if wanted not in refused:
                    if not (verdict := self._try(group, job_id, wanted, line)):
                        return True
                    refused[wanted] = verdict
            job_id, wanted = candidates[0]
            reasons[group.token], wants = refused[wanted].reason, refused[wanted].wants
            if wanted.preemptible:  # It takes no turn, and nothing is kept for it.
                continue
            if not first and (wants or not wanted.reservation):
                first = (group, job_id, wanted)
            if wants or len(line) < len(group.machine.gpus):
                waiter = Waiter(wanted.among, wanted.count, job_id, uid=os.getuid())
                line.append(waiter._replace(wants=wants, asked=time.time()))
        if self.reserver and not first:
            self.reserver.stop_waiting()
        elif self.reserver and first and self.settled:
            group, job_id, wanted = first
            wants = tuple(sorted({gpu for v in refused.values() for gpu in v.wants}))
            verdict = refused[wanted]._replace(wants=wants)
            self.reserver.wait(wanted, job_id, group.name, verdict, self._scene(group))
        if self.settled:
            self._publish(reasons)
        return False

    def _look_at_faulty_gpus(self) -> None:
        views = (view for overview in self.overviews.values() for view in overview.views)
        faulty = any(g.problem for g in self.groups.values()) or not all(v.known for v in views)
        if faulty:
            self._survey()

    def _survey(self) -> bool:
        """Look at the GPUs anew. False if that has only just been done."""
        if time.monotonic() - self.surveyed_at < 2 or not look_again():
            return False
        for group in list(self.groups.values()):
            try:
                group.survey()
            except TpythonError as error:
                self._set_aside(group.jobs, "held", error.cause.rstrip("."))
        self.surveyed_at = time.monotonic()
        return True

    def _stop_group(self, group: Group, never: str) -> None:
        """Skip the jobs whose --after has failed, or else hold the whole sweep."""
        if never:
            self._set_aside(group.jobs, "skipped", never)
            return
        siblings = [
            i for other in self.groups.values() if other.token == group.token for i in other.jobs
        ]
        self._set_aside(siblings, "held", submissions.BRAKE_REASON)
        notify.of_brake(submissions.read_cached(group.token))

    def _throttle(self, group: Group) -> str:
        if group.max_parallel:
            running = sum(job.submission == group.token for job in self.owned.values())
            return (
                f"{group.max_parallel} of the sweep run at once"
                if running >= group.max_parallel
                else ""
            )
        most = max(_FEWEST_WITHOUT_GPUS, os.cpu_count() or 1)
        if (
            not group.need.count
            and sum(not (j.gpus or j.point) for j in self.owned.values()) >= most
        ):
            return f"{most} jobs without GPUs run at once"
        return ""

    def _scene(self, group: Group) -> Overview:
        self.reserver = self.reserver or GpuReserver(group.machine.gpus)
        if self.reserver.gpus != group.machine.gpus:
            self.reserver.use(group.machine.gpus)
        # What runs on a claimed GPU matters only for sharing it, and for saying why a job waits.
        shares = group.auto or group.need.booking.packs or group.need.reservation
        quick = not (self.settled or shares or group.need.force)
        if (key := (group.context.settings, quick)) not in self.overviews:
            if not quick:
                self.wakeup.watch(self.reserver.folder.folders())
            self.overviews[key] = self.reserver.look(group.context.settings, unclaimed_only=quick)
        return self.overviews[key]

    def _try(
        self, group: Group, job_id: int, wanted: GpuNeed, ahead: list[Waiter]
    ) -> Verdict | None:
        """Try to start a job.

        Returns why it cannot, or nothing if it has or may at the next look.
        """
        # A keeper remembers the GPUs as they were when it was forked.
        key, grant = (self.group_of[job_id], group.machine.gpus), Grant(wanted.among)
        if wanted.count:
            overview = self._scene(group)
            assert self.reserver
            newly_sick = any(not (view.known or view.gpu.problem) for view in overview.views)
            if newly_sick and self._survey():
                return None
            verdict = self.reserver.decide(wanted, overview, ahead)
            if not verdict.gpus:
                return verdict
            member = self.pool.choose(key)
            claim = Claim((), job_id, group.name, tag=member.tag)
            if not (taken := self.reserver.take(wanted, verdict, overview, group.machine, claim)):
                return None
            grant = taken
            if not (ahead or wanted.reservation):
                self.reserver.stop_waiting()  # Our next job goes to the back of the line.
        else:
            member = self.pool.choose(key)
        started = False
        try:
            started = self._start(group, job_id, grant, member)
        finally:
            if grant.published and not started:
                grant.published.withdraw()
        return None

    def _start(self, group: Group, job_id: int, grant: Grant, member: Member) -> bool:
        owner = lifecycle.lock(job_id)
        try:
            job = records.read(job_id)
            unchanged = queue.key_of(job) == self.group_of[job_id]
            if owner is not None and job.state == "queued" and unchanged:
                job = job._replace(tag=member.tag, gpus=grant.gpus)
                start = Start(
                    job,
                    submissions.read_cached(job.submission),
                    group.machine,
                    grant,
                    owner,
                    late=True,
                )
                ours = [
                    self.lock,
                    self.changes,
                    self.wakeup.fd,
                    *(self.reserver.fds if self.reserver else ()),
                ]
                key = (self.group_of[job_id], group.machine.gpus)
                self.pool.start_job(member, key, start, [fd for fd in ours if fd >= 0])
                self._forget(job_id)
                self.owned[job_id], owner = job, None
                return True
        except (FileNotFoundError, store.UnreadableError):
            pass
        finally:
            if owner is not None:
                locks.release(owner)
        self._load([job_id])
        return False

    def _publish(self, reasons: dict[str, str]) -> None:
        if reasons != self.reasons:
            self.reasons = reasons
            with suppress(OSError):
                store.write(changes.reasons_path(), {"reasons": reasons})
