"""The process that the user started. It passes keys and signals to the keeper, and waits."""

from __future__ import annotations

import os
import select
import signal
import time
from contextlib import suppress

from tpython.process import signals, terminal, tree
from tpython.process.streams import Pty

# What the front tells the keeper, a byte each. Smaller bytes are signals to pass on.
DETACH, SUSPEND, RESUME, ESCALATE = b"DZCE"
_REPEAT_WITHIN = 60
_OURS = (signal.SIGTSTP, signal.SIGCONT, signal.SIGWINCH, signal.SIGCHLD)


class Front:
    def __init__(self, to_keeper: int, from_keeper: int, pty: Pty | None) -> None:
        self.to_keeper, self.from_keeper, self.pty = to_keeper, from_keeper, pty
        self.keyboard = terminal.Keyboard(pty) if pty and 0 in pty.stands_for else None
        self.interrupted_at = float("-inf")
        self.unsent = b""
        self.over = self.piped_keys = False
        self.exit_code: int | None = None
        wanted = (*signals.ENDING, *signals.USER, *_OURS)
        self.inbox = signals.Inbox(n for n in wanted if signal.getsignal(n) != signal.SIG_IGN)
        self.interrupts = signals.Interrupts()

    def run(self) -> int | None:
        """The job's exit code, or None if the keeper died."""
        try:
            while not self.over:
                self._step()
        finally:
            if self.keyboard:
                self.keyboard.let_go()
        return self.exit_code

    def _step(self) -> None:
        tree.reap()  # rsync is not waited for.
        if self.keyboard:
            self.keyboard.grab()
        typing = self.piped_keys or (self.keyboard is not None and self.keyboard.active)
        readers = [self.from_keeper, self.inbox.fd, self.interrupts.fd, *([0] if typing else [])]
        writers = [self.pty.master] if self.pty and self.unsent else []
        # `fg` sends no signal to a job that is running, so a background front must look.
        timeout = 0.2 if self.keyboard and not typing else None
        ready, writable, _ = select.select(readers, writers, [], timeout)
        for typed in self.interrupts.take():
            if typed:
                self._on_ctrl_c()
            else:
                self._tell(signal.SIGINT)
        for number in self.inbox.take():
            self.on_signal(number)
        if self.from_keeper in ready:
            reply = b""
            with suppress(ConnectionError):
                reply = os.read(self.from_keeper, 1 << 16)
            self.on_reply(reply)
        elif 0 in ready and (self.piped_keys or (self.keyboard and self.keyboard.active)):
            self._read_keys()
        for master in writable:
            with suppress(BlockingIOError):
                self.unsent = self.unsent[os.write(master, self.unsent) :]

    def on_reply(self, reply: bytes) -> None:
        self.over, self.exit_code = True, int(reply) if reply else None

    def _tell(self, what: int) -> None:
        with suppress(OSError):
            os.write(self.to_keeper, bytes([what]))

    def _read_keys(self) -> None:
        try:
            keys = os.read(0, 4096)
        except BlockingIOError:
            return
        except OSError:
            keys = b""
        if keys:
            self.on_keys(keys)
        else:  # The terminal has gone. Unless HUP is ignored, that signal follows.
            self.keyboard, self.piped_keys = None, False

    def on_keys(self, keys: bytes) -> None:
        plain, numbers = self.keyboard.split(keys) if self.keyboard else (keys, [])
        if plain:
            self.unsent += plain
            self.interrupted_at = float("-inf")
        for number in numbers:
            os.killpg(0, number)  # As the terminal would: a script that called us gets it too.

    def _on_ctrl_c(self) -> None:
        again = time.monotonic() - self.interrupted_at < _REPEAT_WITHIN
        self.interrupted_at = time.monotonic()
        at_prompt = self.keyboard and self.keyboard.at_prompt
        self._tell(ESCALATE if again and not at_prompt else signal.SIGINT)

    def on_signal(self, number: int) -> None:
        if number == signal.SIGHUP:
            self._tell(DETACH)
            if self.keyboard:
                self.keyboard.let_go()
            signals.exit_like(-number)
        elif number == signal.SIGTSTP:
            self._tell(SUSPEND)
            self.stop_self()
            self._tell(RESUME)
        elif number in (signal.SIGWINCH, signal.SIGCONT):
            if self.pty:
                terminal.copy_size(self.pty)
        elif number != signal.SIGCHLD:
            self._tell(number)

    def stop_self(self) -> None:
        if self.keyboard:
            self.keyboard.let_go()
        signals.stop_self()
