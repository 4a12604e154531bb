"""Choose the best-linked GPUs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations, permutations

from topology.protocol import Gpu, Links, link_strength

Quality = tuple[int, ...]
Weights = dict[tuple[int, int], tuple[int, int]]  # For each pair: its link, and its closeness.


def pick(
    groups: Sequence[Sequence[Gpu]], count: int, links: Links, *, in_order: bool = False
) -> tuple[int, ...] | None:
    """`count` GPUs from one of `groups`, each of which lists free GPUs of one model.

    A set is as good as its weakest link, then its next weakest, and so on. Where those are equal,
    one socket beats two, and then one NUMA node. Among equals the earliest wins if `in_order`, and
    otherwise the one that takes the fewest good neighbours from the GPUs that stay free.
    """
    best: tuple[tuple[Quality, Quality], tuple[int, ...]] | None = None
    for group in groups:
        weight = {
            (a.index, b.index): (link_strength(links.get((a.index, b.index))), a.closeness(b))
            for a, b in permutations(group, 2)
        }
        free = [gpu.index for gpu in group]
        for chosen in _sets(free, count, weight):
            inside = [weight[pair] for pair in combinations(chosen, 2)]
            quality = (*sorted(link for link, _ in inside), *sorted(near for _, near in inside))
            if best and quality < best[0][0]:
                continue
            rest = [gpu for gpu in free if gpu not in chosen and not in_order]
            cut = sorted((weight[a, b] for a in chosen for b in rest), reverse=True)
            score = (quality, tuple(-3 * link - near for link, near in cut if link or near))
            if not best or _beats(score, best[0]):
                best = (score, chosen)
    return best and best[1]


def _beats(one: tuple[Quality, Quality], other: tuple[Quality, Quality]) -> bool:
    # The final 0 makes cutting fewer links better than cutting the same ones and more.
    return (one[0], (*one[1], 0)) > (other[0], (*other[1], 0))


def _sets(free: Sequence[int], count: int, weight: Weights) -> Iterator[tuple[int, ...]]:
    """Every set of `count`, but only one of those that differ by interchangeable GPUs."""
    twin_of: dict[int, int] = {}
    for at, gpu in enumerate(free):
        for earlier in free[:at]:
            others = (other for other in free if other not in (gpu, earlier))
            if all(weight[gpu, other] == weight[earlier, other] for other in others):
                twin_of[gpu] = earlier

    def extend(chosen: tuple[int, ...], start: int) -> Iterator[tuple[int, ...]]:
        if len(chosen) == count:
            yield chosen
            return
        for at in range(start, len(free) - (count - len(chosen)) + 1):
            if free[at] not in twin_of or twin_of[free[at]] in chosen:
                yield from extend((*chosen, free[at]), at + 1)

    return extend((), 0)
