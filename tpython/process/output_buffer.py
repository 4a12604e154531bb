"""Pass a job's output on to its reader, without ever letting that reader hold the job up."""

from __future__ import annotations

import os
import select
import stat
import threading
from collections import deque
from contextlib import suppress

from tpython.base import files

_IN_MEMORY = 4 << 20
_STALLED_AFTER = 1.0
_CHUNK = 1 << 20


class OutputBuffer:
    """A slow reader slows the job, as a pipe would. For a stalled one, output waits on disk."""

    def __init__(self, fd: int, spill_folder: str) -> None:
        self.fd, self.spill_folder = fd, spill_folder
        self.chunks: deque[bytes] = deque()
        self.size = 0
        self.spill: int | None = None
        self.spilled = self.unspilled = 0
        self.open = True
        self.changed = threading.Condition()
        # A file or /dev/null has no reader that could stall.
        self.direct = stat.S_ISREG(os.fstat(fd).st_mode) or os.path.samestat(
            os.fstat(fd), os.stat(os.devnull)
        )
        self.writer = threading.Thread(target=self._run, daemon=True)
        if not self.direct:
            self.writer.start()

    def write(self, data: bytes) -> None:
        if self.direct:
            with suppress(OSError):
                self._write_all(data)
            return
        with self.changed:
            spilling = self.spilled > self.unspilled
            if not spilling and self.changed.wait_for(self._has_room, _STALLED_AFTER):
                if self.open:
                    self.chunks.append(data)
                    self.size += len(data)
            else:
                with suppress(OSError):  # With the disk full too, only the log can have it.
                    self._spill(data)
            self.changed.notify_all()

    def wait_for_disk(self) -> None:
        """Let the job wait for its reader, rather than fill the disk or lose output."""
        with self.changed:
            while self.spill is not None and self.spilled > files.allowance(self.spill):
                self.changed.wait(_STALLED_AFTER)

    def _has_room(self) -> bool:
        return self.size < _IN_MEMORY or not self.open

    def _spill(self, data: bytes) -> None:
        if self.spill is None:
            path = f"{self.spill_folder}/unread.{self.fd}"
            self.spill = os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
            os.unlink(path)
        self.spilled += os.pwrite(self.spill, data, self.spilled)

    @property
    def idle(self) -> bool:
        return not self.open or not (self.size or self.spilled)

    def wait(self, seconds: float) -> bool:
        with self.changed:
            return self.changed.wait_for(lambda: self.idle, seconds)

    def close(self) -> None:
        with self.changed:
            self.open, self.size = False, 0
            self.chunks.clear()
            self.spilled = self.unspilled = 0
            self.changed.notify_all()

    def finish(self) -> None:
        """After `close`, wait until its descriptor is no longer in use."""
        self.writer.join()
        if self.spill is not None:
            os.close(self.spill)

    def _run(self) -> None:
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self.size or self.spilled or not self.open)
                if not self.open:
                    return
                data = self.chunks.popleft() if self.chunks else b""
            try:
                self._pass_on(data)
            except OSError:  # The reader has gone: `| head -1`, or a closed terminal.
                self.close()

    def _write_all(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(self.fd, rest) :]
            except BlockingIOError:
                select.select([], [self.fd], [])

    def _pass_on(self, data: bytes) -> None:
        from_disk = (
            b"" if data or self.spill is None else os.pread(self.spill, _CHUNK, self.unspilled)
        )
        self._write_all(data or from_disk)
        with self.changed:
            self.size -= len(data)
            self.unspilled += len(from_disk)
            if from_disk and self.spill is not None and self.unspilled >= self.spilled:
                os.ftruncate(self.spill, 0)
                self.spilled = self.unspilled = 0
            self.changed.notify_all()
