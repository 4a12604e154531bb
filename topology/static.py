"""The built-in table for the hyperthreaded 10-GPU server."""

from __future__ import annotations

from collections.abc import Sequence

from topology.shares import Share
from topology.sysfs import Core

_FIRST_CORES = (0, 6, 12, 18, 24, 32, 38, 44, 50, 56)
_CORES = 64


def lookup(cores: Sequence[Core], homes: Sequence[int | None]) -> tuple[Share, ...] | None:
    """The table's shares, if the machine has its shape and no GPU's locality contradicts it."""
    by_number = sorted(cores, key=lambda core: core.cpus)
    shape = [(number, number + _CORES) for number in range(_CORES)]
    if len(homes) != len(_FIRST_CORES) or [core.cpus for core in by_number] != shape:
        return None
    ends = (*_FIRST_CORES[1:], _CORES)
    shares = tuple(tuple(by_number[a:b]) for a, b in zip(_FIRST_CORES, ends, strict=True))
    agrees = all(
        home in (None, core.node)
        for home, share in zip(homes, shares, strict=True)
        for core in share
    )
    return shares if agrees else None
