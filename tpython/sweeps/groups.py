"""Sum up the points that differ only in a key, such as the seed."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from tpython.base.errors import did_you_mean, usage
from tpython.sweeps import results
from tpython.sweeps.metrics import CurvePoints
from tpython.sweeps.results import PointResult

MIXED = "mixed: "  # Before the codes of a group whose members differ in theirs.


class Spread(NamedTuple):
    """`std` is the sample standard deviation, which needs two values."""

    mean: float | None
    std: float | None
    n: int

    def show(self) -> str:
        """The deviation to two digits, and the mean to the same place."""
        if self.mean is None or not self.std:
            return results.show_number(self.mean) + ("" if self.std is None else " ± 0")
        places = max(0, 1 - math.floor(math.log10(self.std)))
        if places > 6:
            return f"{self.mean:.6g} ± {self.std:.2g}"
        return f"{self.mean:.{places}f} ± {self.std:.{places}f}"


class PointGroup(NamedTuple):
    row: PointResult  # With the values that they share, their means and their mean curves.
    members: list[PointResult]  # Those that succeeded.
    spreads: dict[str, Spread]

    def show(self, key: str) -> str:
        """With its own n, if some members lack the metric."""
        spread = self.spreads[key]
        return spread.show() + (f" (n={spread.n})" if 0 < spread.n < len(self.members) else "")


def over(table: Sequence[PointResult], keys: Sequence[str]) -> list[PointGroup]:
    """One group for each set of the other values and of extra arguments."""
    known = results.keys_of(table)
    for key in keys:
        if table and key not in known:
            fix = f"{did_you_mean(key, known)}The points have: {', '.join(known) or 'none'}."
            raise usage(f"--mean_over names {key}, which is no key of these points.", fix)
    found: dict[object, list[PointResult]] = {}
    for row in table:
        if not row.out_of_date:
            shared = frozenset(pair for pair in row.values.items() if pair[0] not in keys)
            alone = "" if row.values else row.name  # A plain job, or a line of a list.
            found.setdefault((shared, alone, row.extra_args, row.origin), []).append(row)
    return [_group(rows, keys) for rows in found.values()]


def _group(rows: Sequence[PointResult], keys: Sequence[str]) -> PointGroup:
    members, first, spreads = [row for row in rows if row.succeeded], rows[0], {}
    for key in first.metrics:
        values = [value for row in members if (value := row.metrics.get(key)) is not None]
        std = statistics.stdev(values) if len(values) > 1 else None
        spreads[key] = Spread(statistics.mean(values) if values else None, std, len(values))
    codes = list(dict.fromkeys(row.code for row in members))
    names = dict.fromkeys(name for row in members for name in row.curves)
    row = first._replace(
        values={key: value for key, value in first.values.items() if key not in keys},
        state="succeeded" if members else "failed",
        seconds=statistics.mean(row.seconds or 0 for row in members) if members else None,
        metrics={key: spread.mean for key, spread in spreads.items()},
        code=MIXED + " ".join(c or "?" for c in codes) if len(codes) > 1 else "".join(codes),
        curves={name: _mean_curve([row.curves.get(name, []) for row in members]) for name in names},
    )
    return PointGroup(row, members, spreads)


def _mean_curve(curves: Sequence[CurvePoints]) -> CurvePoints:
    """At the steps that all of them have."""
    tables = [dict(curve) for curve in curves if curve]
    steps = sorted(set.intersection(*map(set, tables))) if tables else []
    return [(step, statistics.fmean(table[step] for table in tables)) for step in steps]
