"""On the server: run a request in a child, and carry its output, input and signals over the login.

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
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tpython.backends.ssh import wire
from tpython.backends.ssh.wire import Message
from tpython.base.errors import TpythonError
from tpython.process import signals

_BEAT = 0.25


class Caller:
    """The child's line to the tpython that asked."""

    def __init__(self, request: Message, incoming: int, outgoing: int) -> None:
        self.request, self.incoming, self.outgoing = request, incoming, outgoing
        self.reader = wire.Reader()

    def send(self, kind: str, payload: bytes = b"", /, **fields: Any) -> None:
        wire.write_all(self.outgoing, wire.encode(kind, payload, **fields))

    def expect(self, kind: str) -> Message:
        message = self.reader.read(self.incoming)
        if not message or message.kind != kind:
            raise TpythonError("the caller has called it off.")
        return message


def serve(handle: Callable[[Caller], int]) -> int:
    """Returns in both processes: in the child, with what `handle` returns."""
    wire.write_all(1, wire.encode("hello", **wire.GREETING))
    reader = wire.Reader()
    if not (request := reader.read(0)):
        return 0
    with suppress(PermissionError):
        os.setsid()
    pipes = [os.pipe() for _ in range(5)]
    theirs = {0: pipes[0][0], 1: pipes[1][1], 2: pipes[2][1]}
    outputs, master = {pipes[1][0]: "out", pipes[2][0]: "err"}, -1
    if request.fields.get("joined"):  # Two pipes into one file would change the order of lines.
        theirs[2] = theirs[1]
    if likeness := request.fields.get("terminal"):
        from tpython.process import terminal

        if pty := terminal.open_like(terminal.Likeness(*likeness)):
            fcntl.ioctl(pty.slave, termios.TIOCSCTTY, 0)
            theirs |= dict.fromkeys(pty.stands_for, pty.slave)
            outputs[master := pty.master] = "out" if 1 in pty.stands_for else "err"
    signals.hold_back()
    if child := os.fork():
        outputs[pipes[4][0]] = ""
        os.close(pipes[3][0])
        with suppress(OSError):
            _Relay(child, reader, pipes[0][1], pipes[3][1], master).run(outputs)
        with suppress(ProcessLookupError):
            _hang_up(child)
        return 0
    _become_foreground(theirs, master)
    kept = (pipes[3][0], pipes[4][1])
    for fd in {*(fd for pipe in pipes for fd in pipe), *theirs.values(), master} - {*kept, -1}:
        os.close(fd)
    return handle(Caller(request, *kept))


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


def _hang_up(child: int) -> None:
    with suppress(ChildProcessError):
        if not os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            os.kill(child, signal.SIGHUP)
            os.kill(child, signal.SIGCONT)


class _Relay:
    def __init__(
        self, child: int, reader: wire.Reader, stdin: int, to_child: int, master: int
    ) -> None:
        self.child, self.reader, self.stdin, self.to_child = child, reader, stdin, to_child
        self.master, self.from_child = master, wire.Reader()
        self.input: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self.sending, self.is_cut = threading.Lock(), False
        self.inbox = signals.Inbox([signal.SIGCHLD, signal.SIGHUP])

    def _send(self, kind: str, payload: bytes = b"", /, **fields: Any) -> None:
        with self.sending:
            wire.write_all(1, wire.encode(kind, payload, **fields))

    def run(self, outputs: dict[int, str]) -> None:
        """Until the child or the connection has ended. `outputs` gives each one's kind."""
        for work in (self._listen, self._feed):
            threading.Thread(target=work, daemon=True).start()
        while not self.is_cut:
            pid, status = os.waitpid(self.child, os.WNOHANG | os.WUNTRACED)
            ready = select.select([*outputs, self.inbox.fd], [], [], 0 if pid else _BEAT)[0]
            self.inbox.take()
            if not ready:
                self._send("beat")
            for fd, kind in outputs.items():
                for _ in range(100 if pid else 1):
                    if not select.select([fd], [], [], 0)[0]:
                        break
                    self._pass_on(kind, os.read(fd, 1 << 18))
            if pid and os.WIFSTOPPED(status):
                self._send("stopped")
            elif pid:
                self._send("exit", code=os.waitstatus_to_exitcode(status))
                return

    def _pass_on(self, kind: str, data: bytes) -> None:
        if kind:
            self._send(kind, data)
            return
        self.from_child.buffer += data
        while message := self.from_child.next():
            self._send(message.kind, message.payload, **message.fields)

    def _listen(self) -> None:
        with suppress(ValueError):
            while message := self.reader.read(0):
                with suppress(OSError):
                    self._obey(message)
        self.is_cut = True

    def _obey(self, message: Message) -> None:
        if message.kind in ("in", "keys"):
            self.input.put(message)
        elif message.kind == "resize":
            fcntl.ioctl(self.master, termios.TIOCSWINSZ, message.payload)
        elif message.kind != "signal":
            data = wire.encode(message.kind, message.payload, **message.fields)
            wire.write_all(self.to_child, data)
        elif message.fields["typed"]:
            signals.send_typed(self.child)
        else:
            os.kill(self.child, message.fields["number"])

    def _feed(self) -> None:
        """In a thread of its own, since the job may be slow to read."""
        with suppress(OSError):
            while (message := self.input.get()).payload:
                if message.kind == "keys":
                    wire.write_all(self.master, message.payload)
                    continue
                wire.write_all(self.stdin, message.payload)
                pause = 0.002
                while message.fields["peeked"] and self._unread() == len(message.payload):
                    time.sleep(pause := min(0.1, pause * 1.2))
                self._send("taken")
            os.close(self.stdin)

    def _unread(self) -> int:
        return int(struct.unpack("i", fcntl.ioctl(self.stdin, termios.FIONREAD, bytes(4)))[0])
