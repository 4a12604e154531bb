"""Start a keeper under a guard: a tiny shell that ends the job if the keeper is killed outright.

The guard is the keeper's parent and a subreaper, so the job's processes fall to it. It also keeps
the job's locks alive, so the GPUs stay claimed until it has ended those processes.
"""

from __future__ import annotations

import os
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, NoReturn

from tpython.base import paths
from tpython.process import signals, streams, tree

_SCRIPT = 'read -r word; [ "$word" = done ] || exec "$@"'


class Guard(NamedTuple):
    """The keeper's link to its guard. `pipe` reports an error if the guard dies.

    A descriptor that was sent through a socket stays open until it is received. So the guard
    holds whatever lies in the socket that it shares with the keeper, without ever reading it.
    """

    pipe: int
    inlet: socket.socket
    pocket: socket.socket

    def entrust(self, job_id: int, locks: Sequence[int]) -> None:
        """Replaces what it held for an earlier job."""
        take_back(self.pocket)
        socket.send_fds(self.inlet, [b"%d" % job_id], locks)


def take_back(pocket: socket.socket) -> int:
    """Let go of the locks that a guard holds. Returns their job, or 0."""
    with suppress(BlockingIOError):
        return int(pocket.recv(32, socket.MSG_DONTWAIT))
    return 0


def start(keeper: Callable[[Guard], None], tag: str) -> int:
    """Returns the guard's pid. Signals are held back from here on, in the caller too."""
    signals.hold_back()
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        tree.adopt_orphans()
        reader, writer = os.pipe()
        inlet, pocket = socket.socketpair(type=socket.SOCK_DGRAM)
        if not os.fork():
            os.close(reader)
            _keep(keeper, Guard(writer, inlet, pocket))
        streams.silence()
        os.dup2(reader, 0)
        os.chdir("/")
        pocket.set_inheritable(True)
        for number in (*signals.ENDING, *signals.USER):
            signal.signal(number, signal.SIG_IGN)
        rescue = paths.step("reap", str(pocket.fileno()), tag)
        os.execv("/bin/sh", ["sh", "-c", _SCRIPT, tree.GUARD, *rescue])
    finally:
        os._exit(1)


def _keep(keeper: Callable[[Guard], None], guard: Guard) -> NoReturn:
    try:
        os.setsid()
        tree.adopt_orphans()
        keeper(guard)
        os.write(guard.pipe, b"done\n")
    finally:
        os._exit(0)
