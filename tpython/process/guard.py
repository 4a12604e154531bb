"""Start a keeper under a guard: a tiny shell that ends the job if the keeper is killed outright.

The guard is the keeper's parent and a subreaper, so the job's processes fall to it. It also keeps
the job's locks alive, so the GPUs stay claimed until it has ended those processes.
"""

from __future__ import annotations

import os
import select
import signal
import socket
import stat
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import NamedTuple, NoReturn

from tpython.base import files, paths
from tpython.process import signals, streams, tree

_SCRIPT = 'read -r word; [ "$word" = done ] || exec "$@"'


class Guard(NamedTuple):
    """The keeper's link to its guard. `pipe` reports an error if the guard dies.

    A descriptor that was sent through a socket stays open until it is received. So the guard
    holds whatever lies in the socket that it shares with the keeper, without ever reading it.
    """

    pipe: int
    inlet: socket.socket
    outlet: socket.socket

    def entrust(self, job_id: int, fds: Sequence[int]) -> None:
        """Replaces what it held for an earlier job."""
        for fd in take_back(self.outlet)[1]:
            os.close(fd)
        socket.send_fds(self.inlet, [b"%d" % job_id], fds)

    def is_alive(self) -> bool:
        poller = select.poll()
        poller.register(self.pipe, 0)
        return not poller.poll(0)


def take_back(outlet: socket.socket) -> tuple[int, list[int]]:
    """The job that a guard holds, or 0, with the descriptors of its locks and its output."""
    outlet.setblocking(False)
    with suppress(BlockingIOError):
        job_id, fds, _, _ = socket.recv_fds(outlet, 32, 16)
        return int(job_id), fds
    return 0, []


def end_job(fds: Sequence[int], log_path: str, grace: float, *, ranked: bool) -> None:
    """Stop the job as its keeper would have: TERM, time to save with its output logged, KILL."""
    outputs = (fd for fd in fds if not stat.S_ISREG(os.fstat(fd).st_mode))
    copiers = [threading.Thread(target=_log, args=(fd, log_path), daemon=True) for fd in outputs]
    for copier in copiers:
        copier.start()
    deadline, family = time.monotonic() + grace, tree.family()

    def children_of(pids: Collection[int]) -> list[int]:
        return [process.pid for process, parent in family.items() if parent in pids]

    scripts = children_of([os.getpid()])
    if ranked and (ranks := children_of(shells := children_of(scripts))):
        # The launcher must not see one rank end, or it would kill the others. See command/rank.sh.
        tree.send([process for process in family if process.pid in shells], signal.SIGSTOP)
        scripts = ranks
    tree.end_all(grace, lambda: [process for process in tree.family() if process.pid in scripts])
    tree.end_all(max(0, deadline - time.monotonic()))
    for copier in copiers:
        copier.join(0.5)


def _log(output: int, path: str) -> None:
    os.set_blocking(output, True)
    with suppress(OSError):  # A pty ends with an error.
        while data := os.read(output, 1 << 16):
            files.attempt(files.write, path, data, os.O_APPEND)


def start(keeper: Callable[[Guard], None], tag: str) -> int:
    """Returns the guard's pid. Signals are held back from here on, in the caller too."""
    signals.hold_back()
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        tree.adopt_orphans()
        reader, writer = os.pipe()
        inlet, outlet = socket.socketpair(type=socket.SOCK_DGRAM)
        if not os.fork():
            os.close(reader)
            _keep(keeper, Guard(writer, inlet, outlet))
        streams.silence()
        os.dup2(reader, 0)
        os.chdir("/")
        outlet.set_inheritable(True)
        for number in (*signals.ENDING, *signals.USER):
            signal.signal(number, signal.SIG_IGN)
        rescue = paths.step("reap", str(outlet.fileno()), tag)
        os.execv("/bin/sh", ["sh", "-c", _SCRIPT, tree.GUARD, *rescue])
    finally:
        os._exit(1)


def _keep(keeper: Callable[[Guard], None], guard: Guard) -> NoReturn:
    try:
        os.setsid()
        tree.adopt_orphans()
        tree.rename_self("tpython-keeper")
        keeper(guard)
        os.write(guard.pipe, b"done\n")
    finally:
        os._exit(0)
