"""Stay with a command on another server: pass on its output, and our keys, stdin and signals."""

from __future__ import annotations

import os
import queue
import select
import signal
import stat
import threading
from contextlib import suppress

from tpython.process import signals, terminal
from tpython.servers.ssh import wire
from tpython.servers.ssh.connection import Connection

_BLOCK = 1 << 18
_FIRST_BLOCK = 4096
_PASSED_ON = (signal.SIGTERM, signal.SIGQUIT, signal.SIGTSTP, *signals.USER)


class _Stdin:
    """Sends a block, and the next once the server has taken it.

    The first block is only peeked at. So a job that reads nothing leaves stdin to whoever is next,
    as in `while read line; do tpython ...; done`.
    """

    def __init__(self, connection: Connection) -> None:
        self.connection, self.peeked = connection, 0
        self.is_first, self.is_wanted, self.has_ended = True, True, False

    def send(self) -> None:
        data = b""
        try:
            data = self._peek() if self.is_first else b""
            self.peeked, self.is_first = len(data), False
            data = data or os.read(0, _BLOCK)
        except BlockingIOError:
            return
        except OSError:
            pass
        self.connection.send(wire.Input(bool(self.peeked), data))
        self.is_wanted, self.has_ended = False, not data

    def on_taken(self) -> None:
        if self.peeked:
            os.read(0, self.peeked)
        self.peeked, self.is_wanted = 0, not self.has_ended

    def _peek(self) -> bytes:
        mode = os.fstat(0).st_mode
        if stat.S_ISREG(mode):
            return os.pread(0, _FIRST_BLOCK, os.lseek(0, 0, os.SEEK_CUR))
        if not stat.S_ISFIFO(mode):
            return b""
        import ctypes

        reader, writer = os.pipe()
        ctypes.CDLL(None).tee(0, writer, ctypes.c_size_t(_FIRST_BLOCK), 0)
        os.close(writer)
        with open(reader, "rb") as copy:
            return copy.read()


class Session:
    """`of_job` says that it runs or joins a job, which has stdin and outlives a closed stdout."""

    def __init__(self, connection: Connection, *, of_job: bool) -> None:
        self.connection, self.screen, self.of_job = connection, connection.terminal, of_job
        typed = bool(self.screen and 0 in self.screen.stands_for)
        self.keyboard = terminal.RawMode() if typed else None
        self.stdin = _Stdin(connection) if of_job and not typed else None
        self.saw_ctrl_c = False
        self.events: queue.SimpleQueue[wire.Frame | Exception] = queue.SimpleQueue()
        self.woken, self.wake = os.pipe()
        ours = (*_PASSED_ON, signal.SIGHUP, signal.SIGWINCH)
        self.inbox = signals.Inbox(n for n in ours if signal.getsignal(n) != signal.SIG_IGN)
        self.interrupts = signals.Interrupts()

    def run(self) -> int:
        """The command's exit code, which is negative for a signal. Raises LostError."""
        threading.Thread(target=self._print_output, daemon=True).start()
        try:
            while (code := self._step()) is None:
                pass
        finally:
            if self.keyboard:
                self.keyboard.let_go()
        if self.saw_ctrl_c and code == -signal.SIGINT:
            os.killpg(0, signal.SIGINT)  # As the terminal would: a script that called us gets it.
        return code

    def _print_output(self) -> None:
        """In a thread, so that a reader that stalls cannot hold up a signal."""
        try:
            while True:
                frame = self.connection.receive()
                if frame.holds(wire.Output):
                    self._print(self.connection.decode(frame, wire.Output))
                    continue
                self._tell(frame)
                if frame.holds(wire.Exit):
                    return
        except Exception as error:
            self._tell(error)

    def _print(self, output: wire.Output) -> None:
        try:
            wire.write_all(2 if output.is_stderr else 1, output.data)
        except OSError:
            if not self.of_job:
                raise

    def _tell(self, event: wire.Frame | Exception) -> None:
        self.events.put(event)
        os.write(self.wake, b".")

    def _step(self) -> int | None:
        if self.keyboard:
            self.keyboard.grab()
        ours = not os.isatty(0) or terminal.in_foreground()
        reads = self.keyboard.active if self.keyboard else self.stdin and self.stdin.is_wanted
        readers = [self.woken, self.inbox.fd, self.interrupts.fd]
        if reads and ours:
            readers.append(0)
        ready = select.select(readers, [], [], None if ours else 0.2)[0]
        for typed in self.interrupts.take():
            self.connection.send(wire.Signal(signal.SIGINT, typed))
        for number in self.inbox.take():
            self._on_signal(number)
        if self.woken in ready:
            os.read(self.woken, 1)
            return self._on_event(self.events.get())
        if 0 in ready:
            self.stdin.send() if self.stdin else self._send_keys()
        return None

    def _send_keys(self) -> None:
        keys = b""
        with suppress(OSError):
            keys = os.read(0, 4096)
        self.saw_ctrl_c |= b"\x03" in keys
        if keys:
            self.connection.send(wire.Keys(keys))
        else:  # The terminal has gone.
            self.keyboard = None

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGHUP:
            raise signals.Stopped(number)
        if number != signal.SIGWINCH:
            self.connection.send(wire.Signal(number))
        elif self.screen:
            self.connection.send(wire.Resize(terminal.size_of(self.screen.stands_for[-1])))

    def _on_event(self, event: wire.Frame | Exception) -> int | None:
        if isinstance(event, Exception):
            raise event
        if event.holds(wire.Taken) and self.stdin:
            self.stdin.on_taken()
        elif event.holds(wire.Suspended):
            if self.keyboard:
                self.keyboard.let_go()
            signals.stop_self()
            self._on_signal(signal.SIGWINCH)
            self._on_signal(signal.SIGCONT)
        return self.connection.decode(event, wire.Exit).code if event.holds(wire.Exit) else None
