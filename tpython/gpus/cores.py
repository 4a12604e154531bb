"""`--cpus N`: choose the cores that running jobs use least, and publish the choice."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Iterable, Sequence

from topology import shares, sysfs
from topology.shares import Share
from tpython.gpus.claims import Claim
from tpython.gpus.shared_folder import Published, SharedFolder

_TRIES = 5


def least_used(groups: Sequence[Share], count: int, others: Iterable[Claim]) -> tuple[Share, ...]:
    """`count` CPUs, evenly from `groups`."""
    users = Counter(cpu for claim in others for cpu in claim.cpus)
    idle_first = [sorted(g, key=lambda core: sum(users[cpu] for cpu in core.cpus)) for g in groups]
    return shares.take(idle_first, count)


def claim_without_gpus(cores: Share, count: int, claim: Claim) -> tuple[Share, Published]:
    """Cores may be shared, so this never waits. It only tries to keep clear of a racer."""
    folder, tries = SharedFolder(()), 0
    while True:
        before = folder.read()[0]
        (chosen,) = least_used([cores], count, before)
        cpus = sysfs.cpus_of(chosen)
        published = folder.publish(claim._replace(since=time.time(), cpus=tuple(sorted(cpus))))
        known, tries = {claim.tag, *(other.tag for other in before)}, tries + 1
        racers = [other for other in folder.read()[0] if other.tag not in known]
        if tries == _TRIES or all(cpus.isdisjoint(other.cpus) for other in racers):
            return chosen, published
        published.withdraw()
        time.sleep(os.urandom(1)[0] / 255 * 0.01)
