"""The user's terminal, and the pty that stands in for it."""

from __future__ import annotations

import fcntl
import os
import signal
import termios
from contextlib import suppress
from typing import Any, NamedTuple

from tpython.process.streams import Pty

_OFLAG, _LFLAG, _CC = 1, 3, 6


class TerminalSpec(NamedTuple):
    """What it takes to make a pty like the user's terminal, here or on another server."""

    stands_for: list[int]
    modes: list[int | list[int]]  # Empty for a new terminal's.
    size: list[int]


def describe() -> TerminalSpec | None:
    """The terminal that stdout or stderr goes to, if either does."""
    outputs = [fd for fd in (1, 2) if os.isatty(fd)]
    if not outputs:
        return None
    device = os.fstat(outputs[0]).st_rdev
    same = [fd for fd in (0, 1, 2) if os.isatty(fd) and os.fstat(fd).st_rdev == device]
    if 1 not in same:
        same = [2]  # Keys may be meant for a pager further down the pipeline.
    modes = termios.tcgetattr(outputs[0])
    modes[_CC] = [key if isinstance(key, int) else key[0] for key in modes[_CC]]
    if 0 not in same:
        modes[_OFLAG] &= ~termios.OPOST  # The real terminal stays cooked, and does this itself.
    elif not in_foreground():
        modes = []  # The shell's line editor has the terminal now.
    return TerminalSpec(same, modes, list(size_of(same[-1])))


def open_like(spec: TerminalSpec) -> Pty | None:
    try:
        master, slave = os.openpty()
    except OSError:
        return None
    if spec.modes:
        termios.tcsetattr(slave, termios.TCSANOW, list[Any](spec.modes))
    fcntl.ioctl(master, termios.TIOCSWINSZ, bytes(spec.size))
    return Pty(master, slave, tuple(spec.stands_for))


def open_pty() -> Pty | None:
    return open_like(spec) if (spec := describe()) else None


def size_of(fd: int) -> bytes:
    with suppress(OSError):
        return fcntl.ioctl(fd, termios.TIOCGWINSZ, bytes(8))
    return bytes(8)


def copy_size(pty: Pty) -> None:
    if any(size := size_of(pty.stands_for[-1])):
        with suppress(OSError):
            fcntl.ioctl(pty.master, termios.TIOCSWINSZ, size)


def in_foreground() -> bool:
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


class RawMode:
    """Takes the user's keys one by one, while we are in the foreground."""

    saved: list[Any] | None = None

    @property
    def active(self) -> bool:
        return self.saved is not None

    def grab(self) -> None:
        if self.active or not in_foreground():
            return
        import tty

        with suppress(termios.error):
            self.saved = termios.tcgetattr(0)
            tty.setraw(0, termios.TCSANOW)

    def let_go(self) -> None:
        saved, self.saved = self.saved, None
        if saved and in_foreground():
            with suppress(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, saved)


class Keyboard(RawMode):
    """Passes keys to the pty, whose own line discipline then edits and echoes them."""

    def __init__(self, pty: Pty) -> None:
        self.pty = pty

    def split(self, keys: bytes) -> tuple[bytes, list[int]]:
        """The plain keys, and the signals that the others stand for."""
        modes = termios.tcgetattr(self.pty.slave)
        if not modes[_LFLAG] & termios.ISIG:
            return keys, []
        special = {
            modes[_CC][termios.VINTR][0]: signal.SIGINT,
            modes[_CC][termios.VQUIT][0]: signal.SIGQUIT,
            modes[_CC][termios.VSUSP][0]: signal.SIGTSTP,
        }
        special.pop(0, None)
        plain = bytes(key for key in keys if key not in special)
        if modes[_LFLAG] & termios.ECHO and modes[_LFLAG] & termios.ECHOCTL:
            # The pty never sees these keys, so it cannot show them as ^C and ^Z.
            with suppress(OSError):
                os.write(0, b"".join(b"^%c" % (key ^ 0x40) for key in keys if key in special))
        return plain, [special[key] for key in keys if key in special]

    @property
    def at_prompt(self) -> bool:
        """Whether a line editor is reading, for which Ctrl-C only clears the line."""
        return not termios.tcgetattr(self.pty.slave)[_LFLAG] & termios.ICANON
