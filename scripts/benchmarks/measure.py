"""Time rivals in turns, and report against a target."""

from __future__ import annotations

import os
import re
import statistics
import subprocess
import time
from collections.abc import Callable
from typing import NamedTuple

from bed.lab import User, until

Timer = Callable[[], float]
STRACE = ("strace", "-y", "-ttt", "-f", "-e", "trace=%file", "-o")


class Result(NamedTuple):
    work: str
    value: float
    detail: str
    most: float | None = None
    least: float | None = None

    @property
    def met(self) -> bool:
        return (self.least or -1e9) <= self.value <= (1e9 if self.most is None else self.most)

    def row(self, release: float | None) -> str:
        target = (
            f"≥ {self.least:g}" if self.least else "" if self.most is None else f"≤ {self.most:g}"
        )
        value = f"{self.value:.2f}{'' if self.met else ' (missed)'}"
        before = "" if release is None else f"{release:.2f}"
        return f"| {self.work} | {value} | {target} | {before} | {self.detail} |"


def medians(rounds: int, *timers: Timer, warm: bool = True) -> list[float]:
    """In turns, so that a change in the machine's load falls on all alike."""
    runs = [[timer() for timer in timers] for _ in range(rounds + warm)]
    return [statistics.median(column) for column in zip(*runs[warm:], strict=True)]


def timer(
    user: User, *argv: object, mark: bytes | None = None, settles: bool = True, **options: object
) -> Timer:
    """To the command's end, or to the first line of its output that holds `mark`.

    If it `settles`, whatever it left running has ended before the next is timed.
    """

    def run() -> float:
        output = subprocess.PIPE if mark else subprocess.DEVNULL
        start = time.perf_counter()
        process = user.popen(argv, stdout=output, stderr=subprocess.DEVNULL, **options)
        if mark:
            assert any(mark in line for line in process.stdout), f"{argv} never printed {mark!r}"
            took = time.perf_counter() - start
            process.communicate()
        else:
            process.wait()
            took = time.perf_counter() - start
        assert not process.returncode, f"{argv} failed"
        until(lambda: not (settles and user.lab.processes()))
        return took

    return run


def calls_in_home(user: User, trace: str) -> list[float]:
    """The time of each call on a path in the user's home, from `STRACE`'s output."""
    calls = re.findall(r'(?m)^\d+ +([\d.]+) \w+\((?:\w+<([^>]*)>, )?"([^"]+)"', trace)
    return [
        float(moment)
        for moment, folder, path in calls
        if os.path.join(folder or user.project, path).startswith(str(user.home))
    ]


def against(ours: float, theirs: float) -> str:
    if theirs < 1 and ours < 1:
        return f"{ours * 1000:.0f} ms against {theirs * 1000:.0f} ms"
    return f"{ours:.2f} s against {theirs:.2f} s"
