"""When several of one user's jobs may share a GPU, and how they divide its cores."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from topology.sysfs import Core
from tpython.gpus.claims import Booking, Claim
from tpython.gpus.usage import GpuUsage

HEADROOM = 1.10
AUTO_FILL = 0.90
_UNKNOWN_PARTS = 4


def capacity(view: GpuUsage, usable: int | None) -> int:
    """What jobs may book. 0 if the GPU has no memory of its own, and no size is set."""
    total = view.gpu.memory_mib and view.gpu.memory_mib - view.gpu.reserved_mib
    return min(total, usable) if total and usable else total or usable or 0


def from_peak(peak: int, load: int) -> Booking:
    return Booking(memory=max(1, math.ceil(peak * HEADROOM)), auto=True, load=load)


def guess(siblings: Sequence[Booking]) -> Booking:
    """For a command that is yet to be measured, from the same script's other commands."""
    if not siblings:
        return Booking(auto=True, measured=False)
    return Booking(
        memory=sum(known.memory for known in siblings) // len(siblings),
        load=sum(known.load for known in siblings) // len(siblings),
        worst=max(known.memory for known in siblings),
        auto=True,
        measured=False,
    )


def fits_beside(view: GpuUsage, new: Booking, uid: int, usable: int | None) -> bool:
    """Whether a job may join those that have claimed this GPU."""
    if not (new.packs and view.claims and view.known) or view.gpu.exclusive or view.outsiders:
        return False
    if any(claim.uid != uid or not claim.booking.packs for claim in view.claims):
        return False
    everyone = [new, *(claim.booking for claim in view.claims)]
    if any(0 < booking.per_gpu < len(everyone) for booking in everyone):
        return False
    if not any(booking.memory or booking.auto for booking in everyone):
        return True
    unmeasured = [booking for booking in everyone if not booking.measured]
    if len(unmeasured) > 1 or any(not booking.memory for booking in unmeasured):
        return False
    size = capacity(view, usable)
    held = sum(max(_booked(claim.booking, size), using(view, claim)) for claim in view.claims)
    total = max(held, view.used or 0) + _booked(new, size)
    if total + sum(booking.worst - booking.memory for booking in unmeasured) > size:
        return False
    if any(booking.auto for booking in everyone):
        return total <= AUTO_FILL * size and sum(booking.load for booking in everyone) <= 100
    return True


def _booked(booking: Booking, size: int) -> int:
    return booking.memory or (size // booking.per_gpu if booking.per_gpu else size)


def using(view: GpuUsage, claim: Claim) -> int:
    return sum(process.memory or 0 for process in view.holders if process.tag == claim.tag)


def cores_for(
    share: Sequence[Core], booking: Booking, size: int, others: Iterable[Claim]
) -> tuple[Core, ...]:
    """The job's part of a GPU's cores: as much as of the GPU, and the least used."""
    parts = [booking.per_gpu] if booking.per_gpu else []
    if booking.memory and size:
        parts.append(max(1, int(size * (AUTO_FILL if booking.auto else 1)) // booking.memory))
    if booking.load:
        parts.append(max(1, 100 // booking.load))
    count = max(1, len(share) // min(parts, default=_UNKNOWN_PARTS))
    taken = [set(claim.cpus) for claim in others]
    idle_first = sorted(share, key=lambda core: sum(core.cpus[0] in cpus for cpus in taken))
    return tuple(sorted(idle_first[:count]))
