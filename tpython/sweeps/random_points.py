"""Draw a sweep's `samples`. Draws come from a hash, so any Python gives a file the same points.

More samples keep the earlier ones.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple, TypeVar

from tpython.config.files import Table

_Value = TypeVar("_Value")
_DIGITS = 5
_SHUFFLED_UP_TO = 100_000


class Distribution(NamedTuple):
    low: float
    high: float
    logarithmic: bool

    def at(self, part: float) -> str:
        """The value that `part`, from 0 to 1, stands for, rounded for reading."""
        low, high = self.low, self.high
        value = low * (high / low) ** part if self.logarithmic else low + part * (high - low)
        digits = _DIGITS + max(0, int(math.log10(max(-low, high) / (high - low))))
        return repr(min(high, max(low, float(f"{value:.{digits}g}"))))


def distribution(table: Table, kind: str) -> Distribution:
    """Read `uniform = [low, high]` or `log_uniform = [low, high]`."""
    given, logarithmic = table.data[kind], kind == "log_uniform"
    try:
        low, high = map(float, given if isinstance(given, list) else ())
    except (TypeError, ValueError):
        low = high = 0
    if not (0 if logarithmic else -1e100) < low < high < 1e100 or 0 < low < 1e-100:
        bound = " above 0" if logarithmic else ""
        raise table.wrong(kind, f"two rising numbers{bound}, as in [0.1, 0.5]")
    return Distribution(low, high, logarithmic)


def _part(*what: object) -> float:
    digest = hashlib.sha256(" ".join(map(str, what)).encode(errors="replace")).digest()
    return (int.from_bytes(digest[:8], "big") >> 11) / (1 << 53)


def draw(
    axes: Mapping[str, Sequence[_Value]],
    random: Mapping[str, Distribution],
    samples: int,
    seed: int,
    wanted: Callable[[Mapping[str, _Value]], bool],
) -> Iterator[dict[str, _Value | str]]:
    """Different points: `samples` of them, or all that there are."""
    seen: set[tuple[object, ...]] = set()
    for chosen, drawn in _candidates(axes, random, 100 * samples + 1000, seed):
        if (key := (*chosen.values(), *drawn.values())) not in seen and wanted(chosen):
            seen.add(key)
            yield {**chosen, **drawn}
            if len(seen) == samples:
                return


def _candidates(
    axes: Mapping[str, Sequence[_Value]], random: Mapping[str, Distribution], most: int, seed: int
) -> Iterator[tuple[dict[str, _Value], dict[str, str]]]:
    if not random and math.prod(map(len, axes.values())) <= _SHUFFLED_UP_TO:
        for values in sorted(product(*axes.values()), key=lambda values: _part(seed, *values)):
            yield dict(zip(axes, values, strict=True)), {}
        return
    for at in range(most):
        yield (
            {key: axis[int(_part(seed, at, key) * len(axis))] for key, axis in axes.items()},
            {key: spread.at(_part(seed, at, key)) for key, spread in random.items()},
        )
