"""Tell whether the kernel has lately killed a process for lack of memory."""

from __future__ import annotations

import time
from collections import deque
from contextlib import suppress

_EVERY, _KEPT = 10, 7  # A process with hundreds of gigabytes takes a while to die.


def _kills() -> int:
    with suppress(OSError, ValueError, IndexError), open("/proc/vmstat", "rb") as file:
        return int(file.read().partition(b"\noom_kill ")[2].split(None, 1)[0])
    return 0


class OomWatch:
    """The kernel's count is the whole machine's, so only the last minute is taken as evidence."""

    def __init__(self) -> None:
        self.counts, self.looked_at = deque([_kills()], _KEPT), time.monotonic()

    def tick(self) -> None:
        if time.monotonic() - self.looked_at > _EVERY:
            self.looked_at = time.monotonic()
            self.counts.append(_kills())

    def has_struck(self) -> bool:
        return _kills() > self.counts[0]
