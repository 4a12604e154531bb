"""Claim GPUs: choose, publish, look again, and withdraw on a conflict."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from topology import driver, sysfs
from topology.machine import Machine
from topology.protocol import Gpu
from topology.shares import Share
from tpython.base import paths
from tpython.gpus import admission, cores, packing
from tpython.gpus.admission import GpuNeed, Verdict, Watch
from tpython.gpus.claims import Booking, Claim, Waiter
from tpython.gpus.shared_folder import Published, SharedFolder
from tpython.gpus.usage import GpuUsage, observe, with_claims
from tpython.model import Settings


class Grant(NamedTuple):
    """The GPUs that a job has got. `shares` holds its cores on each, or else its --cpus."""

    gpus: tuple[int, ...] = ()
    shares: tuple[Share, ...] = ()
    published: Published | None = None
    notice: str = ""
    booking: Booking = Booking()
    had_company: bool = False
    since: float = 0  # When they were claimed.


class Overview(NamedTuple):
    """Who is on each GPU, and who waits."""

    views: list[GpuUsage]
    waiters: list[Waiter]

    def for_need(self, need: GpuNeed) -> Overview:
        """A job that runs on a reservation sees the reserved GPUs as free, with nobody waiting."""
        claims = {claim for view in self.views for claim in view.claims if need.reservation}
        if not any(map(need.may_pass, claims)):
            return self
        return Overview(with_claims(self.views, [c for c in claims if not need.may_pass(c)]), [])


class GpuReserver:
    """Reserves GPUs, or publishes that a job waits for them. Only one job waits at a time."""

    def __init__(self, gpus: tuple[Gpu, ...]) -> None:
        self.use(gpus)
        self.waiter: Waiter | None = None
        self.published: Published | None = None
        self.asked_of: set[tuple[int, str, int]] = set()  # Each GPU, with its claim's tag and job.

    def use(self, gpus: tuple[Gpu, ...]) -> None:
        self.gpus, self.folder, self.watch = gpus, SharedFolder(gpus), Watch()

    def look(self, settings: Settings, *, unclaimed_only: bool = False) -> Overview:
        claims, waiters = self.folder.read()
        waiters = [w for w in waiters if not (self.waiter and w.tag == self.waiter.tag)]
        unasked = {gpu for claim in claims for gpu in claim.gpus if unclaimed_only}
        views = [GpuUsage(g) if g.index in unasked else observe(g, settings) for g in self.gpus]
        views = with_claims(views, claims)
        self.watch = self.watch.seeing(views, time.time())
        return Overview(views, waiters)

    def decide(
        self, need: GpuNeed, overview: Overview, own_ahead: Sequence[Waiter] = ()
    ) -> Verdict:
        """Choose GPUs that are not kept for earlier waiters, of which `own_ahead` are ours."""
        overview = overview.for_need(need)
        return admission.admit(
            need,
            overview.views,
            admission.ahead_of(overview.waiters, self.waiter, own_ahead),
            os.getuid(),
            lambda: driver.current().links(self.gpus),
            self.watch,
        )

    def take(
        self, need: GpuNeed, verdict: Verdict, overview: Overview, machine: Machine, claim: Claim
    ) -> Grant | None:
        """Publish `claim` on the verdict's GPUs. None if someone else got there too."""
        grant = offer(need, verdict, overview, machine)._replace(since=time.time())
        cpus = sysfs.cpus_of(core for share in grant.shares for core in share)
        claim = claim._replace(
            gpus=grant.gpus,
            since=grant.since,
            until=need.lasts and grant.since + need.lasts,
            preemptible=need.preemptible,
            grace=need.grace,
            booking=need.booking,
            cpus=tuple(sorted(cpus)),
        )
        published = self.folder.publish(claim)
        # Look again after publishing: of two racers, the later one always sees the other.
        others = [other for other in self.folder.read()[0] if other.tag != claim.tag]
        now = with_claims(overview.views, others)
        for gpu in grant.gpus:
            before = {other.tag for other in overview.views[gpu].claims}
            raced = any(other.tag not in before for other in now[gpu].claims)
            if raced and not (need.force and need.named):
                published.withdraw()
                time.sleep(os.urandom(1)[0] / 255 * 0.01)  # Both may have withdrawn.
                return None
        return grant._replace(published=published)

    def wait(
        self, need: GpuNeed, job: int, name: str, verdict: Verdict, overview: Overview
    ) -> None:
        """Publish that `job` is waiting, and on which GPUs jobs must give way; or say so again."""
        now, before = time.time(), self.asked_of
        self.watch = self.watch.asking(overview.views, verdict.wants)
        # A job that has not answered in time is not counted on, but may yet answer.
        wants = verdict.wants or tuple(gpu for gpu in need.among if gpu in self.watch.overdue)
        self.asked_of = {(gpu, c.tag, c.job) for gpu in wants for c in overview.views[gpu].claims}
        waiter = self.waiter if self.waiter and self.waiter.job == job else None
        waiter = waiter or Waiter((), job=job, name=name, since=now, tag=paths.token())
        mine = (w for w in overview.waiters if w.uid == os.getuid())
        behind = any((w.since, w.tag) < (waiter.since, waiter.tag) for w in mine)
        waiter = waiter._replace(
            gpus=need.among,
            count=need.count,
            reason=verdict.reason,
            wants=wants,
            asked=waiter.asked if waiter.asked and self.asked_of <= before else now,
            turn=waiter.turn or (0 if behind else now),
            uid=os.getuid(),
        )
        if self.published and waiter == self.waiter:
            self.published.refresh()
            return
        same_file = self.waiter is not None and self.waiter.tag == waiter.tag
        earlier, self.published, self.waiter = self.published, self.folder.publish(waiter), waiter
        if earlier and same_file:
            earlier.close()
        elif earlier:
            earlier.withdraw()

    @property
    def fds(self) -> tuple[int, ...]:
        return self.published.fds if self.published else ()

    def stop_waiting(self) -> None:
        if self.published:
            self.published.withdraw()
        self.waiter = self.published = None
        self.watch = self.watch.asking((), ())


def offer(need: GpuNeed, verdict: Verdict, overview: Overview, machine: Machine) -> Grant:
    """What the job would get, with nothing claimed."""
    gpus, overview = verdict.gpus or (), overview.for_need(need)
    shares = [machine.nearest_first(gpu) for gpu in gpus]
    if need.cpus:
        others = (claim for gpu in gpus for claim in overview.views[gpu].claims)
        shares = list(cores.least_used(shares, need.cpus, others))
    elif need.booking.packs:
        views = [overview.views[gpu] for gpu in gpus]
        shares = [
            packing.cores_for(share, need.booking, packing.capacity(on, need.usable), on.claims)
            for share, on in zip(shares, views, strict=True)
        ]
    company = any(overview.views[gpu].claims for gpu in gpus)
    notes = [verdict.reason]
    if sick := [gpu for gpu in machine.gpus if gpu.sick and gpu.index < max(gpus, default=0)]:
        notes.append(
            f"GPU {sick[0].index} {sick[0].problem}, which may shift the GPUs' numbers. "
            "So the job is given its GPUs by UUID."
        )
    sized = need.booking.memory or need.booking.auto
    if sized and not all(packing.capacity(overview.views[gpu], need.usable) for gpu in gpus):
        notes.append(
            "the driver does not say how much memory this GPU has, so --gpu_mem runs one job on "
            "it at a time. Set usable_gpu_mem in the settings, or use --per_gpu."
        )
    if (got := sum(len(core.cpus) for share in shares for core in share)) < need.cpus:
        notes.append(f"--cpus asks for {need.cpus}, and these GPUs' share has only {got}.")
    notice = "\n".join(filter(None, notes))
    return Grant(gpus, tuple(shares), None, notice, need.booking, company)
