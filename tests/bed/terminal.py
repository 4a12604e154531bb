"""An interactive bash on a real pty."""

import fcntl
import os
import select
import struct
import termios

from bed.lab import until


class Terminal:
    def __init__(self, user, shell=("bash", "--norc", "-i")):
        self.master, slave = os.openpty()
        self.resize(24, 80)
        self.screen, self.seen = "", 0
        self.shell = user.popen(
            shell,
            env={"PS1": "ready$ "},
            stdin=slave,
            stdout=slave,
            stderr=slave,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(slave)
        self.expect("ready$ ")

    def type(self, keys):
        os.write(self.master, keys.encode())
        return self

    def expect(self, words):
        """Wait for `words` after whatever was expected last."""

        def appeared():
            while select.select([self.master], [], [], 0)[0]:
                self.screen += os.read(self.master, 65536).decode(errors="replace")
            return self.screen.find(words, self.seen) + 1

        self.seen = (
            until(appeared, lambda: f"{words!r} in {self.screen[-2000:]!r}") - 1 + len(words)
        )
        return self

    def exit_code(self):
        self.expect("ready$ ").type("echo code=$?.\n").expect("\rcode=")
        start = self.seen
        self.expect(".")
        return int(self.screen[start : self.seen - 1])

    def resize(self, rows, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def hang_up(self):
        os.close(self.master)
        self.shell.wait(30)
