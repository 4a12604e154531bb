"""A job's log: everything that it prints, with each progress bar's redraws collapsed."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable

from tpython.base import files, text, units
from tpython.base.errors import from_os

_LONGEST_LINE = 1 << 16
_FIRST_LOOK, _LOOK_EVERY, _LONGEST_TAIL = 64 << 10, 4 << 20, 1 << 20
_PATIENCE = 0.3  # How long an unfinished line is held back, in case it is drawn over.
_SNAPSHOT_EVERY = 30.0  # How often a live bar is logged all the same.
_TALLEST = 100  # Lines that a live display may span.
_UP = re.compile(rb"\x1b\[(\d{0,3})[AF]")
_LONGEST_ESCAPE = 48
_CUT_SHORT = re.compile(rb"\x1b(\[\??[\d;]*)?\Z")
_COLOUR = re.compile(rb"\x1b\[[\d;]*m")
_BLANK = re.compile(rb"(\r|\x1b\[[?\d;]*[hlmK])*")
_ERASE = re.compile(rb"\x1b\[[012]?K|\x1b\[\?25[hl]")


def open_log(path: str) -> int:
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o666)
    except OSError as error:
        raise from_os(error, f"write the log {path}", "Name another with --log_file.") from None
    os.set_blocking(fd, True)
    return fd


def ends_line(data: bytes) -> bool:
    """Whether what follows `data` starts on a line of its own."""
    _, newline, rest = data[-_LONGEST_ESCAPE:].rpartition(b"\n")
    return bool(newline) and is_blank(rest)


def on_own_line(words: str, mid_line: bool) -> bytes:
    return b"\n" + text.message(words) if mid_line else text.message(words)


def is_blank(data: bytes) -> bool:
    return bool(_BLANK.fullmatch(data))


class Collapser:
    """Turns one stream into log text. A line that is drawn over is logged in its last form."""

    def __init__(self, *, terminal: bool = False) -> None:
        # A terminal's colours are for the screen. Into a pipe, they were asked for.
        self.terminal = terminal
        self.rows = [b""]  # What may yet be drawn over.
        self.row = 0
        self.cut = b""  # The start of an escape sequence, whose end is yet to come.
        self.returned = False  # The next text replaces the row.
        self.live = False  # The rows are a display that has been drawn over.
        self.reach = self.climbed = 0  # How far the cursor has gone up: at most, and just now.
        self.open_ended = False  # The display leaves the cursor at the end of its last row.
        self.since = self.drawn_at = self.snapshot_at = 0.0
        self.snapshot = b""
        self.just_shown = b""  # The snapshot, while nothing has been logged after it.

    def feed(self, data: bytes, now: float) -> bytes:
        return self._once(self._take(data, now))

    def _once(self, done: bytes) -> bytes:
        """A display that ends as its snapshot showed it is not logged twice."""
        if done and self.just_shown:
            done, self.just_shown = done.removeprefix(self.just_shown), b""
        return done

    def _take(self, data: bytes, now: float) -> bytes:
        if not any(self.rows):
            self.since = now
        if b"\0" in data:  # No text, so none of it is a redraw.
            return self.drain() + data
        data, self.cut = self.cut + data, b""
        if cut := _CUT_SHORT.search(data, max(0, len(data) - _LONGEST_ESCAPE)):
            data, self.cut = data[: cut.start()], cut[0]
        if self.terminal and b"\x1b" in data:
            data = _COLOUR.sub(b"", data)
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n")
        if self.returned or self.reach or b"\r" in data or (b"\x1b" in data and _UP.search(data)):
            return self._draw(data, now)
        end = data.rfind(b"\n") + 1
        if len(self.rows[0]) + len(data) - end > _LONGEST_LINE:
            end = len(data)
        if not end:
            # Text after a bar, with no return before it, is a print and must not be drawn over.
            self.rows[0] += data
            self.live = False
            return b""
        done = b"".join((self.rows[0], memoryview(data)[:end]))
        self.rows, self.live, self.since = [data[end:]], False, now
        return done

    def _draw(self, data: bytes, now: float) -> bytes:
        done = b""
        for piece in re.split(rb"(\r|\n|\x1b\[\d{0,3}[AF])", _ERASE.sub(b"", data)):
            if piece == b"\r":
                self.returned = True
            elif piece == b"\n":
                self.row, self.climbed = self.row + 1, 0
                self.returned = self.row < len(self.rows)
                self.rows += [b""] * (self.row + 1 - len(self.rows))
            elif up := _UP.fullmatch(piece):
                if not self.climbed and self.rows[self.row]:
                    self.open_ended = True
                elif not self.climbed and self.open_ended:
                    # A print has moved the cursor behind the display's back, and would be erased.
                    done += self._settle(self.row)
                self.row = max(0, self.row - int(up[1] or 1))
                self.climbed += int(up[1] or 1)
                self.reach, self.returned = min(_TALLEST, max(self.reach, self.climbed)), True
                self.drawn_at = now
            elif piece:
                if self.returned:
                    self.rows[self.row], self.live = b"", True
                self.rows[self.row] += piece
                self.returned = False
        done += self._settle(max(0, self.row - self.reach))
        return done + (self.drain() if len(self.rows[self.row]) > _LONGEST_LINE else b"")

    def _settle(self, count: int) -> bytes:
        done = b"".join(row + b"\n" for row in self.rows[:count])
        self.rows, self.row = self.rows[count:], self.row - count
        self.live = self.live and any(self.rows)
        return done

    def tick(self, now: float) -> bytes:
        """What has waited long enough."""
        if not any(self.rows) or now - self.since < _PATIENCE:
            return b""
        if self.reach and self.row == len(self.rows) - 1 and now - self.drawn_at > 2 * _PATIENCE:
            self.reach = 0  # The display has stopped, and lines are being added below it.
            self.open_ended = False
            return self._once(self._settle(self.row))
        if not (self.live or self.reach):
            return self.drain()
        shown = b"".join(row + b"\n" for row in self.rows if row)
        if shown == self.snapshot or (self.snapshot and now - self.snapshot_at < _SNAPSHOT_EVERY):
            return b""
        self.snapshot, self.just_shown, self.snapshot_at = shown, shown, now
        return shown

    def drain(self) -> bytes:
        done = b"\n".join(self.rows) + (b"\n" if self.live and self.rows[-1] else b"")
        done, self.rows, self.row, self.cut = done + self.cut, [b""], 0, b""
        self.returned = self.live = self.open_ended = False
        self.reach = self.climbed = 0
        return self._once(done)


class Log:
    """Shared by a job's streams. It leaves the last room on its disk to the job.

    Past its allowance it holds only the newest output, in memory, until the job ends or the disk
    has room again. A failed write costs one warning, and logging resumes if it can.
    """

    def __init__(self, fd: int, warn: Callable[[str], None]) -> None:
        self.fd, self.warn, self.warned = fd, warn, False
        self.lock = threading.RLock()
        self.mid_line = False
        self.written, self.until_look = 0, _FIRST_LOOK
        self.tail, self.tail_size, self.left_out = bytearray(), 0, 0  # The size is 0 with room.

    def write(self, data: bytes) -> None:
        """Log some of the job's output."""
        with self.lock:
            self.until_look -= len(data)
            if self.until_look < 0:
                self._look_at_disk()
            if not self.tail_size:
                self._append(data)
                return
            self.tail += data
            if (excess := len(self.tail) - self.tail_size) > 0:
                del self.tail[:excess]
                self.left_out += excess

    def say(self, words: str) -> None:
        """Log tpython's own words, which are never held back."""
        with self.lock:
            self._append(on_own_line(words, self.mid_line))

    def write_tail(self) -> None:
        with self.lock:
            if self.left_out:
                size = units.show_size(-(-self.left_out >> 20))
                self.say(f"{size} of output is left out here, since the disk was nearly full.")
            self._append(bytes(self.tail))
            self.tail, self.left_out = bytearray(), 0

    def _look_at_disk(self) -> None:
        allowance = files.allowance(self.fd)
        if allowance > self.written + 2 * self.tail_size:
            self.write_tail()
            self.tail_size, self.until_look = 0, min(_LOOK_EVERY, allowance - self.written)
            return
        if not self.tail_size:
            words = "the log's disk is nearly full, so the log pauses. Its last lines follow later."
            self.say(words)
            self.warn(words)
        self.tail_size = self.until_look = min(_LONGEST_TAIL, allowance)

    def _append(self, data: bytes) -> None:
        try:
            if data:
                self.mid_line, self.written = not ends_line(data), self.written + len(data)
            while data:
                data = data[os.write(self.fd, data) :]
        except OSError as error:
            if not self.warned:
                self.warned = True
                self.warn(f"cannot write the log ({error.strerror}). The job goes on.")
