"""One user's dispatcher on one host. It starts queued jobs, and leaves when none is left.

It holds nothing that the records do not, so it can be killed at any moment.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from importlib import import_module

from tpython import locks, paths, store, text
from tpython.errors import TpythonError
from tpython.jobs import ending, lanes, queue, records, submissions
from tpython.jobs.crew import Crew, Member
from tpython.jobs.dependencies import Dependencies
from tpython.jobs.lanes import Lane, LaneKey
from tpython.jobs.records import Job
from tpython.launch.start import Start
from tpython.process import tree
from tpython.sharing.admission import Demand
from tpython.sharing.broker import Broker, Grant, Scene
from tpython.sharing.notices import Claim, Waiter
from tpython.sharing.wakeup import Wakeup
from tpython.workspace import hook_folder

_LOOK_EVERY = 3.0
_SETTLED_AFTER = 0.05  # A wait that is shorter than this is not worth publishing.
_EXPECT_FOR = 1.0
_FEWEST_WITHOUT_GPUS = 8
_submission = lru_cache(maxsize=8)(submissions.read)


def serve() -> None:
    # All that a keeper may need, since tpython may be upgraded while the queue runs.
    for module in (
        "workspace.freeze",
        "workspace.restore",
        "workspace.copying",
        "workspace.copy_mode.making",
        "workspace.copy_mode.outputs",
        "workspace.copy_mode.arguments",
        "launch.prelude",
        "jobs.notify",
    ):
        import_module(f"tpython.{module}")
    hook_folder.hook_sources()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    with suppress(OSError):
        os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
    while True:
        lock = queue.handed_lock()
        while not locks.take(lock):
            if queue.has_dispatcher():
                return
            time.sleep(0.02)
        locks.take(lock, byte=queue.READS_VERSION_2)
        os.ftruncate(lock, 0)
        os.write(lock, b"%d\n" % os.getpid())
        Dispatcher(lock).run()
        os.unlink(queue.changes_path())
        locks.release(lock)
        # Look once more: whoever queued a job just now saw the lock held, and started nobody.
        if not any(map(_is_waiting, records.active_ids())):
            return


def _is_waiting(job_id: int) -> bool:
    with suppress(FileNotFoundError, store.UnreadableError):
        job = records.read(job_id)
        if job.state == "queued" and not job.foreground:
            _submission(job.submission)
            return not locks.path_is_held(records.marker(job_id))
    return False


class Dispatcher:
    def __init__(self, lock: int) -> None:
        paths.private(queue.folder())
        self.changes = os.open(queue.changes_path(), os.O_RDONLY | os.O_CREAT, 0o600)
        os.lseek(self.changes, 0, os.SEEK_END)
        self.lock, self.wakeup = lock, Wakeup(_LOOK_EVERY)
        self.lanes: dict[LaneKey, Lane] = {}
        self.lane_of: dict[int, LaneKey] = {}
        self.owned: dict[int, Job] = {}  # Running, or about to be.
        self.dependencies, self.crew = Dependencies(), Crew()
        self.broker: Broker | None = None
        self.scenes: dict[tuple[int, bool], Scene] = {}
        self.reasons: dict[str, str] = {}
        self.moved_at, self.settled = 0.0, True

    def run(self) -> None:
        self.wakeup.watch([queue.folder()])
        self._load(records.active_ids())
        if not self.lanes and not os.fstat(self.changes).st_size:  # See queue.expect.
            give_up = time.monotonic() + _EXPECT_FOR
            while not os.fstat(self.changes).st_size and time.monotonic() < give_up:
                self.wakeup.hurry()
                self.wakeup.sleep()
        while self._catch_up():
            try:
                moved = self._offer()
            except OSError as error:  # A full disk, say. The jobs stay queued.
                self._publish(
                    dict.fromkeys((lane.token for lane in self.lanes.values()), str(error))
                )
                moved = False
            if moved:
                self.moved_at = time.monotonic()
                self.wakeup.hurry()
            else:
                self.wakeup.sleep()
        if self.broker:
            self.broker.stop_waiting()
        self._publish({})
        self.crew.dismiss()
        self.wakeup.close()
        os.close(self.changes)

    def _catch_up(self) -> bool:
        """Whether anything waits."""
        tree.reap()
        self.crew.listen()
        news = b"".join(iter(lambda: os.read(self.changes, 1 << 20), b""))
        changed = {int(word) for word in news.split() if word.isdigit()}
        changed.update(i for i in self.owned if not locks.path_is_held(records.marker(i)))
        self._load(sorted(changed))
        return bool(self.lanes) and os.path.isdir(paths.host())

    def _load(self, job_ids: Iterable[int]) -> None:
        for job_id in job_ids:
            self._forget(job_id)
            if not os.path.exists(records.marker(job_id)):
                continue
            try:
                job = ending.settle(job_id)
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
        key, submission = lanes.key_of(job), _submission(job.submission)
        if key not in self.lanes:
            self.lanes[key] = Lane(job, submission)
        self.lanes[key].add(job, submission)
        self.lane_of[job.id] = key

    def _forget(self, job_id: int) -> None:
        self.owned.pop(job_id, None)
        if key := self.lane_of.pop(job_id, None):
            del self.lanes[key].jobs[job_id]
            if not self.lanes[key].jobs:
                del self.lanes[key]

    def _set_aside(self, job_ids: Iterable[int], state: str, reason: str) -> None:
        for job_id in list(job_ids):
            self._forget(job_id)
            with suppress(store.UnreadableError), records.owning(job_id) as job:
                if job and job.state == "queued":
                    job = job._replace(state=state, reason=reason)
                    ending.conclude(job) if job.finished else records.write(job)

    def _offer(self) -> bool:
        """Start one job, or note why each waits. Returns whether the queue has moved."""
        reasons: dict[str, str] = {}
        refused: dict[Demand, str] = {}
        ahead: list[Waiter] = []
        self.scenes.clear()
        self.settled = time.monotonic() - self.moved_at > _SETTLED_AFTER
        for lane in lanes.in_order(list(self.lanes.values())):
            standing = self.dependencies.check(lane.after)
            if standing.never or (lane.is_sweep and submissions.must_brake(lane.token)):
                self._stop_lane(lane, standing.never)
                return True
            if reason := standing.waits or self._throttle(lane):
                reasons[lane.token] = reason
                continue
            candidates = lane.candidates()
            for job_id, wanted in candidates:
                if wanted not in refused:
                    if not (reason := self._try(lane, job_id, wanted, ahead)):
                        return True
                    refused[wanted] = reason
            job_id, wanted = candidates[0]
            reasons[lane.token] = refused[wanted]
            if not ahead and self.broker and self.settled:
                self.broker.wait(wanted, job_id, lane.name, refused[wanted], self._scene(lane))
            if len(ahead) < len(lane.machine.gpus):
                ahead.append(Waiter(wanted.among, wanted.count, job_id, uid=os.getuid()))
        if self.broker and not ahead:
            self.broker.stop_waiting()
        if self.settled:
            self._publish(reasons)
        return False

    def _stop_lane(self, lane: Lane, never: str) -> None:
        siblings = [
            i for other in self.lanes.values() if other.token == lane.token for i in other.jobs
        ]
        self._set_aside(siblings, "skipped" if never else "held", never or submissions.BRAKE_REASON)
        if not never:
            ending.tell_of_brake(_submission(lane.token))

    def _throttle(self, lane: Lane) -> str:
        if lane.max_parallel:
            running = sum(job.submission == lane.token for job in self.owned.values())
            return (
                f"{lane.max_parallel} of the sweep run at once"
                if running >= lane.max_parallel
                else ""
            )
        most = max(_FEWEST_WITHOUT_GPUS, os.cpu_count() or 1)
        if (
            not lane.demand.count
            and sum(not (j.gpus or j.point) for j in self.owned.values()) >= most
        ):
            return f"{most} jobs without GPUs run at once"
        return ""

    def _scene(self, lane: Lane) -> Scene:
        self.broker = self.broker or Broker(lane.machine.gpus)
        # What runs on a claimed GPU matters only for sharing it, and for saying why a job waits.
        quick = not (self.settled or lane.auto or lane.demand.booking.packs or lane.demand.force)
        if (key := (lane.idle_mib, quick)) not in self.scenes:
            if not quick:
                self.wakeup.watch(self.broker.board.folders())
            self.scenes[key] = self.broker.look(lane.idle_mib, unclaimed_only=quick)
        return self.scenes[key]

    def _try(self, lane: Lane, job_id: int, wanted: Demand, ahead: list[Waiter]) -> str:
        """Why the job cannot start. Empty if it has, or if it is worth looking again at once."""
        key, grant = self.lane_of[job_id], Grant(wanted.among)
        if wanted.count:
            scene = self._scene(lane)
            assert self.broker
            verdict = self.broker.decide(wanted, scene, ahead)
            if not verdict.gpus:
                return verdict.reason
            member = self.crew.choose(key)
            claim = Claim((), job_id, lane.name, tag=member.tag)
            if not (taken := self.broker.take(wanted, verdict, scene, lane.machine, claim)):
                return ""
            grant = taken
            if not ahead:
                self.broker.stop_waiting()  # Our next job goes to the back of the line.
        else:
            member = self.crew.choose(key)
        started = False
        try:
            started = self._start(lane, job_id, grant, member)
        finally:
            if grant.posted and not started:
                grant.posted.withdraw()
        return ""

    def _start(self, lane: Lane, job_id: int, grant: Grant, member: Member) -> bool:
        owner = records.own(job_id)
        try:
            job = records.read(job_id)
            if owner is not None and job.state == "queued":
                job = job._replace(tag=member.tag, gpus=grant.gpus)
                start = Start(
                    job, _submission(job.submission), lane.machine, grant, owner, late=True
                )
                ours = [
                    self.lock,
                    self.changes,
                    self.wakeup.fd,
                    *(self.broker.fds if self.broker else ()),
                ]
                self.crew.hand(member, self.lane_of[job_id], start, [fd for fd in ours if fd >= 0])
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
                store.write(queue.reasons_path(), {"reasons": reasons})
