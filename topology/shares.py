"""Divide the machine's cores over all of its GPUs.

The division never depends on who is running, so jobs on different GPUs keep off each other's
cores without talking to each other.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby, zip_longest

from topology.sysfs import Core, within

Share = tuple[Core, ...]

# The built-in table, for the hyperthreaded 10-GPU server: each GPU's first core.
_TABLE_STARTS = (0, 6, 12, 18, 24, 32, 38, 44, 50, 56)
_TABLE_CORES = 64


def built_in(cores: Sequence[Core], homes: Sequence[int | None]) -> tuple[Share, ...] | None:
    """The table's shares, if the machine has its shape and each GPU is on the expected node."""
    by_number = sorted(cores, key=lambda core: core.cpus)
    shape = [(number, number + _TABLE_CORES) for number in range(_TABLE_CORES)]
    if len(homes) != len(_TABLE_STARTS) or [core.cpus for core in by_number] != shape:
        return None
    ends = (*_TABLE_STARTS[1:], _TABLE_CORES)
    shares = tuple(tuple(by_number[a:b]) for a, b in zip(_TABLE_STARTS, ends, strict=True))
    agrees = all(
        home in (None, core.node)
        for home, share in zip(homes, shares, strict=True)
        for core in share
    )
    return shares if agrees else None


def divide(
    online: Sequence[Core], allowed: frozenset[int], homes: Sequence[int | None]
) -> tuple[Share, ...]:
    """One share for each GPU. `homes` holds each GPU's NUMA node, or None if unknown."""
    if not homes:
        return ()
    cores = within(online, allowed)
    socket_of = _sockets(online)
    nodes = _settle_homes(online, [home if home in socket_of else None for home in homes])
    if len(cores) < len(nodes):
        return _share_cores(cores, nodes, socket_of)

    sockets = [None if node is None else socket_of[node] for node in nodes]
    kinds = [[core for core in cores if core.efficiency == slow] for slow in (False, True)]
    quotas = _quotas(kinds, sockets, socket_of)
    if min(map(sum, zip(*quotas, strict=True))) < max(1, len(cores) // (2 * len(nodes))):
        quotas = _quotas(kinds, [None] * len(nodes), socket_of)

    shares: list[list[Core]] = [[] for _ in nodes]
    for kind, quota in zip(kinds, quotas, strict=True):
        left = list(kind)
        for node in dict.fromkeys(nodes):
            takers = [gpu for gpu, home in enumerate(nodes) if home == node]
            _fill(shares, quota, takers, left, [c for c in left if c.node == node])
        for socket in dict.fromkeys(sockets):
            takers = [gpu for gpu, home in enumerate(sockets) if home == socket]
            _fill(shares, quota, takers, left, [c for c in left if socket_of[c.node] == socket])
        _fill(shares, quota, range(len(nodes)), left, list(left))
    return tuple(tuple(sorted(share)) for share in shares)


def split(cores: Sequence[Core], parts: int) -> tuple[Share, ...]:
    """Contiguous, even parts. With fewer cores than parts, whole cores are shared."""
    if len(cores) < parts:
        return tuple((cores[part % len(cores)],) for part in range(parts))
    edges = [-(-len(cores) * part // parts) for part in range(parts + 1)]
    return tuple(tuple(cores[edges[part] : edges[part + 1]]) for part in range(parts))


def by_rank(of_gpus: Sequence[Share], ranks: int) -> list[Share]:
    """Each rank's cores: those of its GPUs. A rank that `--cpus` has left none gets the first's."""
    each = len(of_gpus) // ranks
    groups = (of_gpus[rank * each : (rank + 1) * each] for rank in range(ranks))
    parts = [tuple({core for share in group for core in share}) for group in groups]
    return [part or parts[0] for part in parts]


def take(groups: Sequence[Sequence[Core]], count: int) -> tuple[Share, ...]:
    """`count` CPUs from the fronts of `groups` in turn, in whole cores where `count` allows."""
    taken: list[list[Core]] = [[] for _ in groups]
    widest = max(1, count // len(groups))  # So that every group gets a part.
    seen: set[int] = set()
    for width in (widest, count):
        for row in zip_longest(*groups):
            for own, core in zip(taken, row, strict=True):
                fresh = [cpu for cpu in core.cpus if cpu not in seen] if core else []
                if cpus := tuple(fresh[: min(width, count - len(seen))]):
                    seen.update(cpus)
                    own.append(core._replace(cpus=cpus))
    return tuple(tuple(sorted(own)) for own in taken)


def _sockets(cores: Sequence[Core]) -> dict[int, int]:
    """Each node's socket. Sockets that one node spans (NUMA is off) count as one."""
    merged = {core.socket: core.socket for core in cores}
    first: dict[int, int] = {}
    for core in cores:
        kept, dropped = merged[first.setdefault(core.node, core.socket)], merged[core.socket]
        if kept != dropped:
            merged = {key: kept if value == dropped else value for key, value in merged.items()}
    return {node: merged[socket] for node, socket in first.items()}


def _settle_homes(cores: Sequence[Core], homes: list[int | None]) -> list[int | None]:
    """Give a home to GPUs of unknown locality, where there is a sensible one."""
    nodes = list(dict.fromkeys(core.node for core in cores))
    if all(home is None for home in homes):
        if len(homes) % len(nodes):
            return homes
        return [nodes[gpu * len(nodes) // len(homes)] for gpu in range(len(homes))]
    sizes = {node: sum(core.node == node for core in cores) for node in nodes}
    for gpu, home in enumerate(homes):
        if home is None:
            homes[gpu] = max(nodes, key=lambda node: sizes[node] / (homes.count(node) + 1))
    return homes


def _quotas(
    kinds: list[list[Core]], sockets: Sequence[int | None], socket_of: dict[int, int]
) -> list[list[int]]:
    """How many cores of each kind each GPU gets: of its socket, and of sockets without GPUs."""
    everyone = range(len(sockets))
    totals = [0] * len(sockets)
    quotas = []
    for kind in kinds:
        quota = [0] * len(sockets)
        owners = {s: [gpu for gpu in everyone if sockets[gpu] == s] for s in socket_of.values()}
        spare_turn = 0
        for core in sorted(kind, key=lambda core: not owners[socket_of[core.node]]):
            if own := owners[socket_of[core.node]]:
                gpu = min(own, key=lambda gpu: (quota[gpu], totals[gpu]))
            else:
                if spare_turn % len(sockets) == 0:
                    poorest_first = sorted(everyone, key=totals.__getitem__)
                gpu = poorest_first[spare_turn % len(sockets)]
                spare_turn += 1
            quota[gpu] += 1
            totals[gpu] += 1
        quotas.append(quota)
    return quotas


def _fill(
    shares: list[list[Core]],
    quota: list[int],
    takers: Sequence[int],
    left: list[Core],
    pool: list[Core],
) -> None:
    """Hand `pool` out evenly as contiguous runs, taking it off `left` and off the quotas."""
    counts = dict.fromkeys(takers, 0)
    for _ in pool:
        hungry = [gpu for gpu in takers if counts[gpu] < quota[gpu]]
        if not hungry:
            break
        counts[min(hungry, key=counts.__getitem__)] += 1
    start = 0
    for gpu, count in counts.items():
        shares[gpu] += pool[start : start + count]
        quota[gpu] -= count
        start += count
    taken = set(pool[:start])
    left[:] = [core for core in left if core not in taken]


def _share_cores(
    cores: Sequence[Core], nodes: list[int | None], socket_of: dict[int, int]
) -> tuple[Share, ...]:
    """Fewer cores than GPUs: one core each, near if possible, and neighbours on different ones."""

    def place(gpu: int) -> tuple[int, int]:
        node = nodes[gpu]
        return (0, 0) if node is None else (socket_of[node], node)

    seats = iter(cores[seat * len(cores) // len(nodes)] for seat in range(len(nodes)))
    shares: dict[int, Share] = {}
    for _, group in groupby(sorted(range(len(nodes)), key=place), key=place):
        gpus = list(group)
        row = [next(seats) for _ in gpus]
        in_turns = sorted((row[:seat].count(core), core) for seat, core in enumerate(row))
        shares.update((gpu, (core,)) for gpu, (_, core) in zip(gpus, in_turns, strict=True))
    return tuple(shares[gpu] for gpu in range(len(nodes)))
