"""The job's stdin, stdout and stderr, and the thread that carries its output to log and reader."""

from __future__ import annotations

import fcntl
import os
import select
import stat
import threading
import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from tpython.base import files
from tpython.process.log import Collapser, Log, ends_line, is_blank, on_own_line

_PIPE = 1 << 20
_CHUNK = 120 << 10  # Stays in the cache, and below the size that malloc maps afresh each time.
_TAIL, _REPLAYED = 1 << 17, 2000
_IN_MEMORY = 4 << 20
_STALLED_AFTER = 1.0
_READ_FROM_DISK = 1 << 20


class OutputBuffer:
    """Passes a job's output on to one reader.

    A slow reader slows the job, as a pipe would. For a stalled one, output waits on disk.
    """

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
        from_disk = b""
        if not data and self.spill is not None:
            from_disk = os.pread(self.spill, _READ_FROM_DISK, self.unspilled)
        self._write_all(data or from_disk)
        with self.changed:
            self.size -= len(data)
            self.unspilled += len(from_disk)
            if from_disk and self.spill is not None and self.unspilled >= self.spilled:
                os.ftruncate(self.spill, 0)
                self.spilled = self.unspilled = 0
            self.changed.notify_all()


class Pty(NamedTuple):
    master: int
    slave: int
    stands_for: tuple[int, ...]  # Which of 0, 1 and 2.


class _Source(NamedTuple):
    collapser: Collapser
    buffer: OutputBuffer | None


class Streams:
    """Output moves in a thread of its own, so that nothing it waits for can delay a signal."""

    def __init__(self, log_fd: int, folder: str, *, attended: bool, pty: Pty | None) -> None:
        self.log = Log(log_fd, self._show)
        self.pty = pty
        self.ends: dict[int, int] = {}  # What the job gets as 0, 1 and 2.
        self.sources: dict[int, _Source] = {}
        self.buffers: dict[int, OutputBuffer] = {}
        self.viewers: dict[int, OutputBuffer] = {}  # By the socket of each `attach`.
        self.folder, self.recent, self.recent_size = folder, deque[bytes](), 0
        self.moved = 0  # Bytes of output so far.
        self.mid_line = False  # Where our own words go.
        self.busy = threading.Lock()
        if pty:
            self.ends = dict.fromkeys(pty.stands_for, pty.slave)
            self._add(pty.master, [fd for fd in pty.stands_for if fd], folder, attended)
        piped = [fd for fd in (1, 2) if fd not in self.ends]
        # Two pipes into one file would change the order of the lines.
        together = len(piped) == 2 and (not attended or os.path.sameopenfile(1, 2))
        for group in [piped] if together else [[fd] for fd in piped]:
            reader, writer = os.pipe()
            if attended:
                with suppress(OSError):
                    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _PIPE)
            self.ends |= dict.fromkeys(group, writer)
            self._add(reader, group, folder, attended)
        self.pump: threading.Thread | None = None
        self.closing = False
        if attended:
            self.start()

    @property
    def tail(self) -> bytes:
        """The last of the job's output."""
        return b"".join(tuple(self.recent))

    def forget_tail(self) -> None:
        with self.busy:
            self.recent, self.recent_size = deque(), 0

    def add_viewer(self, fd: int) -> None:
        """Send it the last lines, and all that follows."""
        buffer = OutputBuffer(fd, self.folder)
        with self.busy:
            last = self.tail[-_REPLAYED:]
            if last := last.split(b"\n", 1)[-1] if len(last) == _REPLAYED else last:
                buffer.write(last)
            self.viewers[fd] = buffer

    def remove_viewer(self, fd: int) -> None:
        self.viewers[fd].close()
        with self.busy:
            self.viewers.pop(fd).finish()

    def start(self) -> None:
        if not self.pump:
            self.pump = threading.Thread(target=self._run, daemon=True)
            self.pump.start()

    def close(self) -> None:
        """For a keeper that goes on to another job. It has pipes, and no reader."""
        if self.pty or self.buffers:
            return
        self.closing = True
        for end in set(self.ends.values()):
            os.close(end)
        if self.pump:
            self.pump.join(1)
        with self.busy:
            for fd in (*self.sources, self.log.fd):
                os.close(fd)
            self.sources.clear()
            self.log.fd = -1

    def _add(self, source: int, targets: list[int], folder: str, attended: bool) -> None:
        buffer = OutputBuffer(targets[0], folder) if attended else None
        if buffer:
            self.buffers |= dict.fromkeys(targets, buffer)
        os.set_blocking(source, False)
        terminal = self.pty is not None and source == self.pty.master
        self.sources[source] = _Source(Collapser(terminal=terminal), buffer)

    def say(self, words: str, *, shown: bool = True) -> None:
        """tpython's own words, for the log and perhaps for the user."""
        self.log.say(words)
        if shown:
            self._show(words)

    def _show(self, words: str) -> None:
        for viewer in tuple(self.viewers.values()):
            viewer.write(on_own_line(words, not ends_line(self.tail)))
        if buffer := self.buffers.get(2):
            raw = self.pty and 0 in self.pty.stands_for and 2 in self.pty.stands_for
            message, self.mid_line = on_own_line(words, self.mid_line), False
            buffer.write(message.replace(b"\n", b"\r\n" if raw else b"\n"))

    def _run(self) -> None:
        poller = select.poll()
        for fd in self.sources:
            poller.register(fd, select.POLLIN)
        while not self.closing:
            for buffer in (*self.buffers.values(), *self.viewers.values()):
                buffer.wait_for_disk()
            holding = any(any(source.collapser.rows) for source in self.sources.values())
            ready = poller.poll(200 if holding else None)
            with self.busy:
                for fd, _ in [] if self.closing else ready:
                    self._move(fd)
                for source in self.sources.values():
                    self.log.write(source.collapser.tick(time.monotonic()))

    def _move(self, fd: int) -> int:
        try:
            data = os.read(fd, _CHUNK)
        except OSError:
            return 0
        if not data:
            return 0
        source = self.sources[fd]
        if source.buffer:
            source.buffer.write(data)
            if source.buffer is self.buffers[2] and not is_blank(data):
                self.mid_line = not ends_line(data)
        self.log.write(source.collapser.feed(data, time.monotonic()))
        for viewer in self.viewers.values():
            viewer.write(data)
        self.recent.append(data)
        self.recent_size, self.moved = self.recent_size + len(data), self.moved + len(data)
        while self.recent_size - len(self.recent[0]) >= _TAIL:
            self.recent_size -= len(self.recent.popleft())
        return len(data)

    def flush(self) -> None:
        """Take in all that has been written so far. Something left running may write for ever."""
        with self.busy:
            for fd, source in self.sources.items():
                budget = 2 * _PIPE
                while budget > 0 and (moved := self._move(fd)):
                    budget -= moved
                self.log.write(source.collapser.drain())
            self.log.write_tail()

    def delivered(self, seconds: float) -> bool:
        return all(buffer.wait(seconds) for buffer in self.buffers.values())

    def detach(self) -> None:
        """From now on, only log. Whoever reads our stdout sees its end."""
        for buffer in self.buffers.values():
            buffer.close()
        silence()


def silence() -> None:
    null = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(null, fd)
    os.close(null)
