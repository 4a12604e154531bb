"""Decide which GPUs a job gets now, given who holds what and who has waited longer.

GPUs that are kept for a waiter need not stand idle. A job that must end before the waiter could
start may use them, and so may a preemptible one, which gives way when it is asked.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from topology.protocol import Links
from tpython.base import text, units
from tpython.gpus import packing, picking
from tpython.gpus.claims import LONGEST_GRACE, Booking, Claim, Waiter
from tpython.gpus.usage import GpuUsage, describe, user_name

_TO_ANSWER = 5  # Seconds beyond its grace time, for a job to notice a request and to be cleared up.
_HEAD_START = 2  # Seconds for which a freed GPU is left to its waiter, who may be about to start.


class GpuNeed(NamedTuple):
    """`count` of `among`, in order of preference. If `named`, all of them, in that order."""

    count: int  # type: ignore[assignment]  # Hides tuple.count.
    among: tuple[int, ...]
    named: bool = False
    in_order: bool = False
    booking: Booking = Booking()
    usable: int | None = None
    force: bool = False
    joins_own: bool = False
    cpus: int = 0  # How many CPUs of those GPUs it takes, if not all.
    reservation: int = 0  # The reservation that it runs on, whose claim is no obstacle.
    lasts: float = 0  # The longest that it can hold the GPUs, if that is known.
    preemptible: bool = False
    grace: float = 0  # How long it takes to give way.
    nested: bool = False  # A job has launched it, and must not give way to it.

    def may_pass(self, claim: Claim) -> bool:
        return 0 < self.reservation == claim.job and claim.uid == os.getuid()


class Verdict(NamedTuple):
    """The GPUs that a job gets. `reason` says why it gets none, or else warns the user.

    `wants` are those that it will get once the preemptible jobs on them have given way.
    """

    gpus: tuple[int, ...] | None
    reason: str = ""
    wants: tuple[int, ...] = ()


class Watch(NamedTuple):
    """What one launcher or dispatcher has seen for itself, which nobody else can forge."""

    now: float = 0
    free_since: Mapping[int, float] = {}
    due: Mapping[int, float] = {}  # When each GPU that it has asked for must be free.

    @property
    def overdue(self) -> dict[int, float]:
        return {gpu: due for gpu, due in self.due.items() if due < self.now}

    def seeing(self, views: Sequence[GpuUsage], now: float) -> Watch:
        free = [view.gpu.index for view in views if view.state == "free"]
        due = {gpu: at for gpu, at in self.due.items() if not (gpu in free or is_taken(views[gpu]))}
        return Watch(now, {gpu: self.free_since.get(gpu, now) for gpu in free}, due)

    def asking(self, views: Sequence[GpuUsage], wants: Iterable[int]) -> Watch:
        due = {
            gpu: self.due.get(gpu, self.now + _grace(views[wanted]) + _TO_ANSWER)
            for wanted in wants
            if views[wanted].state != "free"
            for gpu in _leaving_with(views[wanted])
        }
        return self._replace(due=due | self.overdue)


def is_taken(view: GpuUsage) -> bool:
    """Whether a job has it that will not give way."""
    return not all(claim.preemptible for claim in view.claims)


def _leaving_with(view: GpuUsage) -> set[int]:
    """The GPUs that the jobs on this one hold."""
    return {view.gpu.index}.union(*(claim.gpus for claim in view.claims))


def _grace(view: GpuUsage) -> float:
    return max((claim.grace for claim in view.claims), default=0)


def in_turn(waiters: Iterable[Waiter]) -> list[Waiter]:
    """Each user's next job comes first, the longest waiting at the front. The rest follow."""
    return sorted(waiters, key=lambda w: (not w.turn, w.turn or w.since, w.since, w.tag))


def ahead_of(
    others: Sequence[Waiter], own: Waiter | None, own_ahead: Sequence[Waiter]
) -> list[Waiter]:
    """Who comes before a job. `own_ahead` wait before it in its queue, whose place is `own`."""
    line = in_turn(others)
    place = in_turn([*line, own]).index(own) if own else len(line)
    if not own_ahead:
        return line[:place]
    return [*line[:place], own_ahead[0], *line[place:], *own_ahead[1:]]


def keep_for(waiters: Iterable[Waiter], views: Sequence[GpuUsage]) -> dict[int, Waiter]:
    """The GPUs that are kept for each waiter in turn, free already or not."""
    kept: dict[int, Waiter] = {}
    for waiter in waiters:
        # Nobody knows when an outside process will end, so nothing is held back for its sake.
        hopeful = [views[gpu] for gpu in waiter.gpus if _will_be_free(views[gpu])]
        groups = [hopeful] if waiter.count == len(waiter.gpus) else _by_model(hopeful)
        nearest = [_nearest(group, waiter, kept) for group in groups if len(group) >= waiter.count]
        for view in min(
            nearest, key=lambda g: sum(is_taken(v) or v.gpu.index in kept for v in g), default=[]
        ):
            kept.setdefault(view.gpu.index, waiter)
    return kept


def _nearest(views: list[GpuUsage], waiter: Waiter, kept: Collection[int]) -> list[GpuUsage]:
    """Free GPUs first, then those of preemptible jobs, and of these the ones that it wants."""

    def distance(view: GpuUsage) -> tuple[int, ...]:
        index, claims = view.gpu.index, len(view.claims)
        return index in kept, is_taken(view), claims > 0, index not in (waiter.wants or ()), claims

    return sorted(views, key=distance)[: waiter.count]


def earliest_start(waiter: Waiter, views: Sequence[GpuUsage]) -> float:
    """Going by the stated ends. A job that states none may end at any moment."""
    ends = sorted(
        max((claim.until for claim in views[gpu].claims if not claim.preemptible), default=0)
        for gpu in waiter.gpus
    )
    return ends[waiter.count - 1]


def is_asked_for(gpus: Collection[int], since: float, waiters: Iterable[Waiter]) -> bool:
    """Whether a preemptible job must give way. A request counts only for jobs older than it."""
    return any(gpu in gpus and w.asked >= since for w in waiters for gpu in w.wants or ())


def _will_be_free(view: GpuUsage) -> bool:
    return view.known and view.state != "busy" and not view.outsiders


def _by_model(views: Iterable[GpuUsage]) -> list[list[GpuUsage]]:
    groups: dict[str, list[GpuUsage]] = {}
    for view in views:
        groups.setdefault(view.gpu.name, []).append(view)
    return list(groups.values())


def has_room(view: GpuUsage, need: GpuNeed, uid: int) -> bool:
    if any(claim.preemptible != need.preemptible for claim in view.claims):
        return False  # A GPU gives way as a whole.
    return view.state == "free" or packing.fits_beside(view, need.booking, uid, need.usable)


def may_use(view: GpuUsage, need: GpuNeed, uid: int) -> bool:
    will_give_way = bool(view.claims) and not (is_taken(view) or need.nested)
    joins = need.joins_own and _is_own(view, uid) and not will_give_way
    return has_room(view, need, uid) or need.force or joins


def _is_own(view: GpuUsage, uid: int) -> bool:
    hidden = any(process.uid is None for process in view.outsiders)
    return view.uids == [uid] and not hidden and not view.gpu.exclusive


def admit(
    need: GpuNeed,
    views: Sequence[GpuUsage],
    ahead: Sequence[Waiter],
    uid: int,
    links: Callable[[], Links],
    watch: Watch,
) -> Verdict:
    """The GPUs for a job that has these waiters ahead of it, or those that it should ask for."""
    kept = keep_for(ahead, views)
    if need.preemptible:
        return decide(need, views, _closed_to_preemptible(ahead, kept, watch), uid, links)
    if need.lasts:
        kept = {
            gpu: waiter
            for gpu, waiter in kept.items()
            if watch.now + _grace(views[gpu]) + need.lasts > earliest_start(waiter, views)
        }
    unforced = need._replace(force=False)
    verdict = decide(unforced, views, kept, uid, links)
    if verdict.gpus:
        return verdict
    if wants := _to_ask_for(unforced, views, kept, uid, watch):
        return Verdict(None, _giving_way([views[gpu] for gpu in wants]), wants)
    return decide(need, views, kept, uid, links) if need.force else verdict


def _closed_to_preemptible(
    ahead: Sequence[Waiter], kept: Mapping[int, Waiter], watch: Watch
) -> dict[int, Waiter]:
    """The GPUs that a waiter is about to take, and those of a waiter that cannot ask for them."""
    closed = {
        gpu: waiter
        for gpu, waiter in kept.items()
        if waiter.wants is None or watch.now < watch.free_since.get(gpu, 0) + _HEAD_START
    }
    asking = (waiter for waiter in ahead if watch.now < waiter.asked + LONGEST_GRACE + _TO_ANSWER)
    return closed | {gpu: waiter for waiter in asking for gpu in waiter.wants or ()}


def _to_ask_for(
    need: GpuNeed, views: Sequence[GpuUsage], kept: Mapping[int, Waiter], uid: int, watch: Watch
) -> tuple[int, ...]:
    """The job's GPUs if the youngest preemptible jobs gave way, and no more of them than must."""

    def would_get(vacated: Collection[int]) -> tuple[int, ...]:
        after = [GpuUsage(view.gpu, 0) if view.gpu.index in vacated else view for view in views]
        return decide(need, after, kept, uid, dict).gpus or ()

    def dearness(gpu: int) -> tuple[bool, float]:
        return gpu not in watch.due, -min((claim.since for claim in views[gpu].claims), default=0)

    # While a job that was asked goes, its GPU may for a moment look like an outsider's.
    vacated = {
        gpu
        for gpu in need.among
        if gpu in watch.due
        or (views[gpu].claims and not is_taken(views[gpu]) and _will_be_free(views[gpu]))
    }.difference(watch.overdue)
    if not (vacated and would_get(vacated)):
        return ()
    for gpu in sorted(vacated, key=dearness, reverse=True):
        if would_get(fewer := vacated - _leaving_with(views[gpu])):
            vacated = fewer
    return would_get(vacated)


def _giving_way(views: Sequence[GpuUsage]) -> str:
    jobs = {f"{user_name(c.uid)}'s job {c.job}" for view in views for c in view.claims}
    grace = units.show_time(max(map(_grace, views)))
    return f"{text.some(sorted(jobs)) or 'a job'} must save and give way, within {grace}"


def decide(
    need: GpuNeed,
    views: Sequence[GpuUsage],
    kept: Mapping[int, Waiter],
    uid: int,
    links: Callable[[], Links],
) -> Verdict:
    wanted = [views[gpu] for gpu in need.among]
    room = [view for view in wanted if has_room(view, need, uid)]
    ready = [view for view in room if view.gpu.index not in kept]
    if need.named:
        return _decide_named(need, wanted, room, kept, uid)
    # Packed jobs spread out first: a GPU to itself is faster, and idle ones help nobody.
    for most in sorted({len(view.claims) for view in ready}):
        groups = _by_model(view for view in ready if len(view.claims) <= most)
        enough = [[view.gpu for view in group] for group in groups if len(group) >= need.count]
        choice = sum(map(len, enough)) > need.count and not (need.count == 1 and need.in_order)
        linked = links() if choice else {}
        if gpus := picking.pick(enough, need.count, linked, in_order=need.in_order):
            return Verdict(gpus)
    if need.force:
        emptiest = sorted(
            wanted, key=lambda view: (view not in room, len(view.claims), view.used or 0)
        )
        gpus = tuple(sorted(view.gpu.index for view in emptiest[: need.count]))
        return Verdict(gpus, f"too few GPUs are free; taking {text.name_gpus(gpus)} (--force).")
    return Verdict(None, _shortage(need, wanted, room, ready, kept))


def _decide_named(
    need: GpuNeed,
    wanted: list[GpuUsage],
    room: list[GpuUsage],
    kept: Mapping[int, Waiter],
    uid: int,
) -> Verdict:
    notices = []
    for view in wanted:
        index = view.gpu.index
        if view in room:
            if index in kept and not need.force:
                return Verdict(None, _kept(index, kept))
        elif may_use(view, need, uid):
            how = "running there anyway (--force)" if need.force else "joining your own work"
            notices.append(f"GPU {index} {describe(view)}; {how}.")
        else:
            return Verdict(None, f"GPU {index} {describe(view)}")
    return Verdict(need.among, "\n".join(notices))


def _kept(index: int, kept: Mapping[int, Waiter]) -> str:
    waiter = kept[index]
    return (
        f"GPU {index} is kept for {user_name(waiter.uid)}, whose job {waiter.job} has waited longer"
    )


def _shortage(
    need: GpuNeed,
    wanted: list[GpuUsage],
    room: list[GpuUsage],
    ready: list[GpuUsage],
    kept: Mapping[int, Waiter],
) -> str:
    if len(room) >= need.count > len(ready):
        return _kept(next(view.gpu.index for view in room if view not in ready), kept)
    taken = [view for view in wanted if view not in room]
    if len(ready) >= need.count or not taken:
        return f"no {need.count} free GPUs are of one model"
    state = "has room" if need.booking.packs else "is free"
    lack = (
        f"no GPU {state}" if not room else f"needs {need.count} GPUs, with room on only {len(room)}"
    )
    if len(taken) == 1 or not any(view.uids for view in taken):
        return f"{lack}: GPU {taken[0].gpu.index} {describe(taken[0])}"
    holders: dict[int, list[int]] = {}
    for view in taken:
        for uid in view.uids:
            holders.setdefault(uid, []).append(view.gpu.index)
    held = (f"{user_name(uid)} has {text.name_gpus(sorted(gpus))}" for uid, gpus in holders.items())
    return f"{lack}: {text.some(held)}"
