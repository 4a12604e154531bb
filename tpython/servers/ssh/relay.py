"""On the server: answer in a child, and carry its output, input and signals over the login.

The child has ordinary pipes or a terminal, so every verb works in it as it does in a shell. When
the connection ends it gets HUP, as it would there.
"""

from __future__ import annotations

import fcntl
import os
import queue
import select
import signal
import struct
import termios
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple, TypeVar

from tpython import __version__
from tpython.base.errors import TpythonError
from tpython.process import signals, terminal
from tpython.servers.ssh import wire

_BEAT = 0.25
_T = TypeVar("_T")


class _Pipe(NamedTuple):
    reader: int
    writer: int


class Caller:
    """The child's line to the tpython that asks."""

    def __init__(self, login: wire.Login, incoming: int, outgoing: int) -> None:
        self.login, self.incoming, self.outgoing = login, incoming, outgoing
        self.reader = wire.Reader()

    def send(self, message: NamedTuple) -> None:
        wire.write_all(self.outgoing, wire.encode(message))

    def receive(self) -> wire.Frame | None:
        """The next message. None if the caller has gone."""
        return self.reader.read(self.incoming)

    def expect(self, kind: type[_T]) -> _T:
        if not ((frame := self.receive()) and frame.holds(kind)):
            raise TpythonError("the caller has called it off.")
        return frame.read_as(kind)


def serve(handle: Callable[[Caller], int]) -> int:
    """Returns in both processes: in the child, with what `handle` returns."""
    wire.write_all(1, wire.encode(wire.Hello(wire.VERSION, __version__)))
    reader = wire.Reader()
    try:
        if not ((frame := reader.read(0)) and frame.holds(wire.Login)):
            return 0
        login = frame.read_as(wire.Login)
    except ValueError:  # The caller speaks another version, and says so to its user.
        return 0
    with suppress(PermissionError):
        os.setsid()
    pipes = stdin, stdout, stderr, requests, answers = [_Pipe(*os.pipe()) for _ in range(5)]
    theirs = {0: stdin.reader, 1: stdout.writer, 2: stderr.writer}
    is_stderr, master = {stdout.reader: False, stderr.reader: True}, -1
    if login.joined:  # Two pipes into one file would change the order of lines.
        theirs[2] = theirs[1]
    if login.terminal and (pty := terminal.open_like(login.terminal)):
        fcntl.ioctl(pty.slave, termios.TIOCSCTTY, 0)
        theirs |= dict.fromkeys(pty.stands_for, pty.slave)
        is_stderr[master := pty.master] = 1 not in pty.stands_for
    signals.hold_back()
    if child := os.fork():
        os.close(requests.reader)
        relay = _Relay(child, reader, stdin.writer, requests.writer, master)
        with suppress(OSError):
            relay.run(is_stderr, answers.reader)
        with suppress(ProcessLookupError, ChildProcessError):
            if os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                return 0
            if relay.is_amid_input():
                _stop(child, outputs=is_stderr)
            else:
                os.kill(child, signal.SIGHUP)
                os.kill(child, signal.SIGCONT)
        return 0
    _become_foreground(theirs, master)
    kept = (requests.reader, answers.writer)
    for fd in {*(fd for pipe in pipes for fd in pipe), *theirs.values(), master} - {*kept, -1}:
        os.close(fd)
    return handle(Caller(login, *kept))


def _become_foreground(streams: dict[int, int], master: int) -> None:
    os.setpgid(0, 0)
    for number, fd in streams.items():
        os.dup2(fd, number)
    if master >= 0:
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        os.tcsetpgrp(next(filter(os.isatty, streams)), os.getpid())
    for number in (*signals.ENDING, signal.SIGTTOU):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signals.raise_on_ending()


def _stop(child: int, outputs: Iterable[int]) -> None:
    """End the job before its stdin closes, or it would take half of its input for the whole."""
    for fd in outputs:
        os.close(fd)
    os.kill(child, signal.SIGTERM)
    os.kill(child, signal.SIGCONT)
    os.waitpid(child, 0)


def _waiting_in(fd: int, most_reads: int) -> Iterator[bytes]:
    for _ in range(most_reads):
        if not select.select([fd], [], [], 0)[0]:
            return
        yield os.read(fd, 1 << 18)


class _Relay:
    def __init__(
        self, child: int, reader: wire.Reader, stdin: int, to_child: int, master: int
    ) -> None:
        self.child, self.reader, self.stdin, self.to_child = child, reader, stdin, to_child
        self.master, self.from_child = master, wire.Reader()
        self.input: queue.SimpleQueue[wire.Frame] = queue.SimpleQueue()
        self.sending, self.is_cut = threading.Lock(), False
        self.bytes_fed, self.input_has_ended = 0, False
        self.inbox = signals.Inbox([signal.SIGCHLD, signal.SIGHUP])

    def _send(self, data: bytes) -> None:
        with self.sending:
            wire.write_all(1, data)

    def run(self, is_stderr: dict[int, bool], answers: int) -> None:
        """Until the child or the connection has ended. Output is sent before answers."""
        for work in (self._listen, self._feed):
            threading.Thread(target=work, daemon=True).start()
        while not self.is_cut:
            pid, status = os.waitpid(self.child, os.WNOHANG | os.WUNTRACED)
            watched = [*is_stderr, answers, self.inbox.fd]
            ready = select.select(watched, [], [], 0 if pid else _BEAT)[0]
            self.inbox.take()
            if not ready:
                self._send(wire.encode(wire.Beat()))
            for fd in is_stderr:
                for data in _waiting_in(fd, 100 if pid or answers in ready else 1):
                    self._send(wire.encode(wire.Output(is_stderr[fd], data)))
            if answers in ready:
                self.from_child.buffer += os.read(answers, 1 << 18)
                self._send(b"".join(frame.to_bytes() for frame in iter(self.from_child.next, None)))
            if pid and os.WIFSTOPPED(status):
                self._send(wire.encode(wire.Suspended()))
            elif pid:
                self._send(wire.encode(wire.Exit(os.waitstatus_to_exitcode(status))))
                return

    def _listen(self) -> None:
        with suppress(ValueError):
            while frame := self.reader.read(0):
                with suppress(OSError):
                    self._obey(frame)
        self.is_cut = True

    def _obey(self, frame: wire.Frame) -> None:
        if frame.holds(wire.Input) or frame.holds(wire.Keys):
            self.input.put(frame)
        elif frame.holds(wire.Resize):
            fcntl.ioctl(self.master, termios.TIOCSWINSZ, frame.payload)
        elif not frame.holds(wire.Signal):
            wire.write_all(self.to_child, frame.to_bytes())
        elif (sent := frame.read_as(wire.Signal)).typed:
            signals.send_typed(self.child)
        else:
            os.kill(self.child, sent.number)

    def _feed(self) -> None:
        """In a thread of its own, since the job may be slow to read."""
        with suppress(OSError):
            while (frame := self.input.get()).payload:
                if frame.holds(wire.Keys):
                    wire.write_all(self.master, frame.payload)
                    continue
                block, pause = frame.read_as(wire.Input), 0.002
                wire.write_all(self.stdin, block.data)
                self.bytes_fed += len(block.data)
                while block.peeked and self._unread() == len(block.data):
                    time.sleep(pause := min(0.1, pause * 1.2))
                self._send(wire.encode(wire.Taken()))
            self.input_has_ended = True
            os.close(self.stdin)

    def is_amid_input(self) -> bool:
        """Whether the job has read some of its piped input, and the rest has not arrived."""
        return not self.input_has_ended and self.bytes_fed > self._unread()

    def _unread(self) -> int:
        return int(struct.unpack("i", fcntl.ioctl(self.stdin, termios.FIONREAD, bytes(4)))[0])
