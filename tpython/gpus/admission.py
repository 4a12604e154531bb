"""Decide which GPUs a job gets now, given who holds what and who has waited longer."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from topology.protocol import Links
from tpython.base import text
from tpython.gpus import packing, picking
from tpython.gpus.claims import Booking, Claim, Waiter
from tpython.gpus.usage import GpuUsage, describe, user_name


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

    def may_pass(self, claim: Claim) -> bool:
        return 0 < self.reservation == claim.job and claim.uid == os.getuid()


class Verdict(NamedTuple):
    """The GPUs that a job gets. `reason` says why it gets none, or else warns the user."""

    gpus: tuple[int, ...] | None
    reason: str = ""


def in_turn(waiters: Iterable[Waiter]) -> list[Waiter]:
    """Each user's next job comes first, the longest waiting at the front. The rest follow."""
    return sorted(waiters, key=lambda w: (not w.turn, w.turn or w.since, w.since, w.tag))


def keep_for(waiters: Iterable[Waiter], views: Sequence[GpuUsage]) -> dict[int, Waiter]:
    """The GPUs that are kept for each waiter in turn, free already or not."""
    kept: dict[int, Waiter] = {}
    for waiter in waiters:
        # Nobody knows when an outside process will end, so nothing is held back for its sake.
        hopeful = [views[gpu] for gpu in waiter.gpus if _will_be_free(views[gpu])]
        groups = [hopeful] if waiter.count == len(waiter.gpus) else _by_model(hopeful)
        nearest = [
            sorted(group, key=lambda view: (view.gpu.index in kept, len(view.claims)))[
                : waiter.count
            ]
            for group in groups
            if len(group) >= waiter.count
        ]
        for view in min(
            nearest, key=lambda g: sum(bool(v.claims) or v.gpu.index in kept for v in g), default=[]
        ):
            kept.setdefault(view.gpu.index, waiter)
    return kept


def _will_be_free(view: GpuUsage) -> bool:
    return view.known and view.state != "busy" and not view.outsiders


def _by_model(views: Iterable[GpuUsage]) -> list[list[GpuUsage]]:
    groups: dict[str, list[GpuUsage]] = {}
    for view in views:
        groups.setdefault(view.gpu.name, []).append(view)
    return list(groups.values())


def has_room(view: GpuUsage, need: GpuNeed, uid: int) -> bool:
    return view.state == "free" or packing.fits_beside(view, need.booking, uid, need.usable)


def may_use(view: GpuUsage, need: GpuNeed, uid: int) -> bool:
    return has_room(view, need, uid) or need.force or (need.joins_own and _is_own(view, uid))


def _is_own(view: GpuUsage, uid: int) -> bool:
    hidden = any(process.uid is None for process in view.outsiders)
    return view.uids == [uid] and not hidden and not view.gpu.exclusive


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
