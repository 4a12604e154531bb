"""Join a running job's terminal: the keeper's socket, and the front that connects to it.

The keeper sends its pty, if the job has one, and then the job's output. The other way go the
bytes of front.py. Each side checks that the other is the same user.
"""

from __future__ import annotations

import os
import re
import signal
import socket
import struct
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from tpython.process import front, terminal
from tpython.process.streams import Pty

if TYPE_CHECKING:
    from tpython.process.supervisor import Supervisor

_LEAVE_KEY = b"\x1c"  # Ctrl-\


def _address(tag: str, job_id: int) -> str:
    """An abstract name, since a home on NFS can hold no socket."""
    return f"\0tpython-{tag}-{job_id}"


def _is_own(line: socket.socket) -> bool:
    credentials = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.getuid())


class Listener:
    """The keeper's side."""

    def __init__(self, supervisor: Supervisor, tag: str, job_id: int) -> None:
        self.supervisor, self.lines = supervisor, list[socket.socket]()
        self.socket = socket.socket(socket.AF_UNIX)
        with suppress(OSError):  # The job runs all the same.
            self.socket.bind(_address(tag, job_id))
            self.socket.listen()
            self.socket.setblocking(False)
            supervisor.watch(self.socket.fileno(), self._accept)

    def _accept(self) -> None:
        with suppress(OSError):
            line, streams = self.socket.accept()[0], self.supervisor.streams
            if not _is_own(line):
                line.close()
                return
            keys = [streams.pty.master] if streams.pty and 0 in streams.pty.stands_for else []
            socket.send_fds(line, [b"+"], keys)
            self.lines.append(line)
            streams.add_viewer(line.fileno())
            self.supervisor.watch(line.fileno(), partial(self._listen, line))

    def _listen(self, line: socket.socket) -> None:
        words = b""
        with suppress(OSError):
            words = line.recv(256)
        self.supervisor.obey(words)
        if not words:
            self._drop(line)

    def _drop(self, line: socket.socket) -> None:
        self.supervisor.unwatch(line.fileno())
        with suppress(OSError):
            line.shutdown(socket.SHUT_RDWR)
        self.supervisor.streams.remove_viewer(line.fileno())
        self.lines.remove(line)
        line.close()

    def close(self) -> None:
        self.supervisor.unwatch(self.socket.fileno())
        self.socket.close()
        for line in list(self.lines):
            self.supervisor.streams.viewers[line.fileno()].wait(2)
            self._drop(line)


class Viewer(front.Front):
    """The front of `tpython attach`. Only keys and Ctrl-C reach the job, so it can leave."""

    def __init__(self, line: socket.socket, master: int | None) -> None:
        both = os.isatty(0) and os.isatty(1)
        pty = None if master is None else Pty(master, master, (0, 1) if both else (1,))
        super().__init__(line.fileno(), line.fileno(), pty)
        self.line, self.has_left = line, False
        self.piped_keys = bool(pty) and not both
        if pty:
            terminal.copy_size(pty)

    def on_reply(self, reply: bytes) -> None:
        raw = self.keyboard and self.keyboard.active
        with open(1, "wb", closefd=False) as screen:
            screen.write(re.sub(rb"(?<!\r)\n", b"\r\n", reply) if raw else reply)
        self.over = not reply

    def on_keys(self, keys: bytes) -> None:
        if _LEAVE_KEY in keys:
            self.over = self.has_left = True
        else:
            super().on_keys(keys)

    def on_signal(self, number: int) -> None:
        if number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM):
            self.over = self.has_left = True
        elif number == signal.SIGTSTP:
            self.stop_self()
        else:
            super().on_signal(number)


def connect(tag: str, job_id: int) -> Viewer | None:
    """None if no keeper of ours listens for that job."""
    line = socket.socket(socket.AF_UNIX)
    with suppress(OSError):
        line.connect(_address(tag, job_id))
        if _is_own(line) and (reply := socket.recv_fds(line, 1, 1))[0]:
            return Viewer(line, next(iter(reply[1]), None))
    line.close()
    return None
