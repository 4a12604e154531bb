"""The kernel's list format, as in `0-5,64-69`."""

from __future__ import annotations

from collections.abc import Iterable

# Far above any kernel's NR_CPUS. It keeps a typo such as 0-99999999999 from filling the memory.
_HIGHEST = 65535


def parse(text: str) -> frozenset[int]:
    """`0-2,8` is {0, 1, 2, 8}. As for taskset, `0-6:2` has a stride. Raises ValueError."""
    numbers: set[int] = set()
    for part in text.split(",") if text.strip() else ():
        span, colon, stride = part.strip().partition(":")
        first, dash, last = span.partition("-")
        words = (first, last if dash else first, stride if colon else "1")
        if not all(word.isascii() and word.isdigit() and len(word) < 10 for word in words):
            raise ValueError(f"{part!r} is neither a number nor a range")
        low, high, step = map(int, words)
        if low > high or high > _HIGHEST or not step:
            raise ValueError(f"{part!r} is not a rising range of numbers up to {_HIGHEST}")
        numbers.update(range(low, high + 1, step))
    return frozenset(numbers)


def render(numbers: Iterable[int]) -> str:
    """{0, 1, 2, 8} is `0-2,8`."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(low) if low == high else f"{low}-{high}" for low, high in runs)
