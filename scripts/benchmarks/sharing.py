"""A simulated week on eight GPUs with four users, with and without backfill and giving way."""

from __future__ import annotations

import random
import statistics
from collections.abc import Iterator
from dataclasses import replace

from bed.lab import User
from bed.turns import Server, Work

from benchmarks.measure import Result

HOUR, DAY = 3600, 86400
SEEDS = range(10)


def _workload(seed: int) -> Iterator[Work]:
    """docs/benchmarks.md describes it. A limit is twice the time that the job takes."""
    draw = random.Random(seed)

    def work(user: int, day: int, gpus: int, least: float, most: float, stated: bool) -> Work:
        takes, arrives = draw.uniform(least, most) * HOUR, day * DAY + draw.uniform(9, 18) * HOUR
        return Work(user, arrives, gpus, takes, limit=2 * takes * stated)

    yield Work(1, 8 * HOUR, 1, 3 * DAY, reserves=True)
    for day in range(5):
        yield work(0, day, 8, 2, 6, True)
        yield from (work(1, day, draw.choice((1, 2)), 2, 12, stated) for stated in (True, False))
        yield from (work(2, day, draw.choice((1, 1, 2)), 0.02, 0.5, True) for _ in range(15))
    for day in (0, 2, 4):
        points = [work(3, day, 1, 1, 4, False) for _ in range(120)]
        yield from (replace(p, arrives=points[0].arrives, preemptible=True) for p in points)


def _week(seed: int, *, backfill: bool, preemptible: bool) -> Server:
    works = [
        replace(work, limit=work.limit * backfill, preemptible=work.preemptible and preemptible)
        for work in _workload(seed)
    ]
    *_, server = Server(8, works).run(7 * DAY)
    return server


def week(_me: User) -> Iterator[Result]:
    for title, backfill, preemptible in (
        ("GPUs in use while work waits, in a simulated week, percent", True, True),
        ("The same with backfill alone", True, False),
        ("The same with `--preemptible` alone", False, True),
        ("The same with neither", False, False),
    ):
        servers = [_week(seed, backfill=backfill, preemptible=preemptible) for seed in SEEDS]
        uses = [100 * server.use for server in servers]
        waits = [
            (work.starts[0] if work.starts else server.now) - work.arrives
            for server in servers
            for work in server.ids
            if work.user == 2
        ]
        detail = (
            f"{min(uses):.1f} to {max(uses):.1f}; "
            f"a short run waits {statistics.mean(waits) / HOUR:.1f} h"
        )
        yield Result(
            title, statistics.mean(uses), detail, least=95 if backfill and preemptible else None
        )


ALL = (week,)
