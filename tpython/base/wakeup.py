"""Sleep until something changes in some folders, or a timer runs out."""

from __future__ import annotations

import ctypes
import os
import select
import time
from collections.abc import Iterable
from contextlib import suppress

_CLOSE_WRITE, _MOVED_TO, _DELETE = 0x8, 0x80, 0x200
_ONLY_FOLDER, _DONT_FOLLOW = 0x1000000, 0x2000000
_SHORTEST = 0.02


class Wakeup:
    """The timer starts short after each event: a dying process's lock outlives its last event."""

    def __init__(self, longest: float) -> None:
        self.libc = ctypes.CDLL(None)
        self.fd = self.libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self.longest, self.timer = longest if self.fd >= 0 else min(longest, 0.25), _SHORTEST
        self.burst, self.burst_since = 0, 0.0

    def watch(self, folders: Iterable[str]) -> None:
        events = _CLOSE_WRITE | _MOVED_TO | _DELETE | _ONLY_FOLDER | _DONT_FOLLOW
        for folder in folders:
            self.libc.inotify_add_watch(self.fd, os.fsencode(folder), events)

    def sleep(self) -> None:
        ready, _, _ = select.select([self.fd] if self.fd >= 0 else [], [], [], self.timer)
        self.timer = _SHORTEST if ready else min(self.longest, self.timer * 3)
        if ready:
            with suppress(BlockingIOError):
                os.read(self.fd, 1 << 16)
            # Someone who floods their folder with events must not make us spin.
            now = time.monotonic()
            if now - self.burst_since > 1:
                self.burst, self.burst_since = 0, now
            self.burst += 1
            if self.burst > 500:
                time.sleep(_SHORTEST)

    def hurry(self) -> None:
        self.timer = _SHORTEST

    def close(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)
