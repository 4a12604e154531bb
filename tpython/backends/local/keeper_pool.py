"""Start keepers for the dispatcher, and reuse them.

One that has finished a point of a sweep offers to take the next. Forking a fresh one would cost
several times what a short command does.
"""

from __future__ import annotations

import os
import pickle
import select
import signal
import socket
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import NamedTuple

from tpython.backends.local import keeper
from tpython.backends.local.keeper import Keeper
from tpython.backends.local.start import Start
from tpython.base import paths
from tpython.gpus.shared_folder import Published
from tpython.jobs import changes, records
from tpython.process.guard import Guard

_IDLE_FOR = 0.25
_LARGEST_ORDER = 1 << 16


class Member(NamedTuple):
    """One keeper. All its jobs share its tag. Without a socket, it is yet to be started."""

    tag: str
    line: socket.socket | None = None


class KeeperPool:
    def __init__(self) -> None:
        self.busy: dict[Member, Hashable] = {}
        self.idle: dict[Member, Hashable] = {}

    def choose(self, group: Hashable) -> Member:
        """The keeper for a group's next job."""
        self.listen()
        return next(
            (member for member, its in self.idle.items() if its == group), Member(paths.token())
        )

    def listen(self) -> None:
        for member in [*self.busy, *self.idle]:
            assert member.line
            try:
                offer = member.line.recv(1)
            except BlockingIOError:
                continue
            except OSError:
                offer = b""
            group = self.busy.pop(member, None) or self.idle.pop(member)
            if offer:
                self.idle[member] = group
            else:
                member.line.close()

    def start_job(
        self, member: Member, group: Hashable, start: Start, not_its: Sequence[int]
    ) -> None:
        """Give the job and its locks to a keeper. On OSError the caller keeps the locks."""
        if member.line and _send(member.line, start):
            self.busy[member] = self.idle.pop(member)
            return
        if self.idle.pop(member, None) and member.line:
            member.line.close()
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        ours.setblocking(False)
        lines = [other.line.fileno() for other in (*self.busy, *self.idle) if other.line]
        try:
            with theirs:
                keeper.begin(
                    start,
                    lambda guard: _work(start, guard, theirs),
                    [*not_its, *lines, ours.fileno()],
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
        self.busy[Member(member.tag, ours)] = group

    def dismiss(self) -> None:
        for member in (*self.busy, *self.idle):
            assert member.line
            member.line.close()


def _send(line: socket.socket, start: Start) -> bool:
    try:
        socket.send_fds(line, [pickle.dumps((start.job.id, start.grant))], start.locks)
    except OSError:  # It has just left.
        return False
    for fd in start.locks:
        os.close(fd)
    return True


def _work(first: Start, guard: Guard, line: socket.socket) -> None:
    def offer() -> None:
        with suppress(OSError):
            line.send(b"+")

    start: Start | None = first
    while start:
        Keeper(start, guard).run(offer if first.submission.size > 1 else line.close)
        # Someone who has asked for that job to stop may be about to signal us. And the next
        # job needs a guard, which may have been killed.
        stopping = os.path.exists(start.job.stop_file) or not guard.is_alive()
        start = _next(first, line, 0 if stopping else _IDLE_FOR) if line.fileno() >= 0 else None
        if start and stopping:
            for fd in start.locks:
                os.close(fd)
            changes.announce([start.job.id])
            return
    with suppress(OSError):
        changes.revive()


def _next(first: Start, line: socket.socket, patience: float) -> Start | None:
    if not select.select([line], [], [], patience)[0] or not patience:
        line.shutdown(socket.SHUT_RD)  # From here on, an order fails to send instead of being lost.
    try:
        order, fds, _, _ = socket.recv_fds(line, _LARGEST_ORDER, 3)
    except OSError:
        return None
    if not order:
        return None
    for fd in fds:
        os.set_inheritable(fd, False)
    job_id, grant = pickle.loads(order)
    if grant.published:
        grant = grant._replace(published=Published(grant.published.path, (fds[1], fds[2])))
    job = records.read(job_id)._replace(tag=first.job.tag)
    return first._replace(job=job, grant=grant, owner=fds[0])
