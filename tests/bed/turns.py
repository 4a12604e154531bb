"""Users' queues on a simulated clock. Every decision is made by tpython's admission functions."""

from collections import defaultdict
from dataclasses import dataclass, field

from topology.protocol import Gpu
from tpython.gpus import admission
from tpython.gpus.admission import GpuNeed, Watch
from tpython.gpus.claims import Claim, Waiter
from tpython.gpus.usage import GpuUsage, with_claims

GRACE = 120
_LOOK_AGAIN = 3  # As a dispatcher does after each event.


@dataclass(eq=False)
class Work:
    """One job. Times are in seconds, and `limit` is its --kill_after."""

    user: int
    arrives: float
    gpus: int
    takes: float
    limit: float = 0
    preemptible: bool = False
    reserves: bool = False  # It states its end, but may not backfill.
    saves_in: float = 60
    among: tuple[int, ...] = ()
    claim: Claim | None = None
    leaves: float = 0
    saving: bool = False
    starts: list[float] = field(default_factory=list)


class Server:
    def __init__(self, gpus, works):
        self.empty = [GpuUsage(Gpu(index, "model"), 0) for index in range(gpus)]
        self.coming = sorted(works, key=lambda work: work.arrives)
        self.ids = {work: number for number, work in enumerate(self.coming, 1)}
        self.waiting, self.running = [], []
        self.waiters, self.watches = {}, defaultdict(Watch)
        self.now = self.waited = self.used = self.gave_way = 0

    @property
    def views(self):
        return with_claims(self.empty, [work.claim for work in self.running])

    @property
    def use(self):
        """The part of the GPUs that worked while any job waited. Saving is no work."""
        return self.used / self.waited / len(self.empty)

    def run(self, end=float("inf")):
        """Yields after each moment at which something may have happened."""
        while self.now < end and (self.coming or self.waiting or self.running):
            before = (len(self.coming), [work.claim for work in self.running])
            self._arrive_and_leave()
            while any(self._dispatch(user) for user in self._users()):
                pass
            self._give_way()
            yield self
            events = [work.leaves for work in self.running] + [w.arrives for w in self.coming[:1]]
            if before != (len(self.coming), [work.claim for work in self.running]):
                events.append(self.now + _LOOK_AGAIN)
            assert events or not self.waiting, "jobs wait on an empty server"
            step = min([*events, end]) if events else self.now
            if self.waiting:
                self.waited += step - self.now
                self.used += (step - self.now) * sum(w.gpus for w in self.running if not w.saving)
            self.now = step

    def _users(self):
        """The worst order: whoever has waited longest looks last."""
        turns = [waiter.uid for waiter in admission.in_turn(self.waiters.values())]
        return [*sorted({work.user for work in self.waiting}.difference(turns)), *turns[::-1]]

    def _arrive_and_leave(self):
        while self.coming and self.coming[0].arrives <= self.now:
            self.waiting.append(self.coming.pop(0))
        for work in [work for work in self.running if work.leaves <= self.now]:
            self.running.remove(work)
            if work.saving:
                work.saving = False
                self.waiting.append(work)

    def _give_way(self):
        for work in self.running:
            asked = admission.is_asked_for(work.claim.gpus, work.claim.since, self.waiters.values())
            if work.preemptible and asked and not work.saving:
                work.takes -= self.now - work.claim.since
                work.saving, work.leaves = True, self.now + work.saves_in
                self.gave_way += 1

    def _need(self, work):
        return GpuNeed(
            work.gpus,
            work.among or tuple(range(len(self.empty))),
            lasts=work.limit and work.limit + GRACE,
            preemptible=work.preemptible,
        )

    def _dispatch(self, user):
        """One pass over a user's queue. Returns whether anything that others see has changed."""
        views, own, line, refused = self.views, self.waiters.get(user), [], set()
        others = [waiter for waiter in self.waiters.values() if waiter is not own]
        watch = self.watches[user] = self.watches[user].seeing(views, self.now)
        queue = (work for work in self.waiting if work.user == user)
        for work in sorted(queue, key=lambda work: (work.preemptible, self.ids[work])):
            if (need := self._need(work)) in refused:
                continue
            ahead = admission.ahead_of(others, own, line)
            verdict = admission.admit(need, views, ahead, user, dict, watch)
            if verdict.gpus:
                self._start(work, need, verdict.gpus)
                if not line:
                    self.waiters.pop(user, None)
                return True
            refused.add(need)
            if not work.preemptible:
                wish = {"wants": verdict.wants, "asked": self.now, "uid": user}
                line.append(Waiter(need.among, need.count, self.ids[work], **wish))
        wants = tuple(sorted({gpu for waiter in line for gpu in waiter.wants}))
        self.watches[user] = watch.asking(views, wants)
        if not line:
            return False
        turn = own.turn if own else self.now + 1  # 0 stands for no turn.
        self.waiters[user] = line[0]._replace(turn=turn, wants=wants, tag=str(user))
        return not own or own.wants != wants

    def _start(self, work, need, gpus):
        lasts = work.takes if work.reserves else need.lasts
        work.claim = Claim(
            gpus,
            self.ids[work],
            since=self.now,
            until=lasts and self.now + lasts,
            preemptible=work.preemptible,
            grace=GRACE,
            uid=work.user,
        )
        work.leaves = self.now + min(work.takes, need.lasts or work.takes)
        work.starts.append(self.now)
        self.waiting.remove(work)
        self.running.append(work)
