"""Make the keepers of a job on several servers act as one.

To each other keeper, the first node's is the front: it gives orders as in process/front.py, and
gets their output and exit codes. They also tell it at once when a rank fails, with `!CODE`.
"""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from tpython.base.errors import CANNOT_START
from tpython.command import ranks
from tpython.model import NodeLink
from tpython.process import front
from tpython.process.supervisor import Supervisor

_AFTER_KILL = 10  # How long a node that was told to kill its ranks is waited for.


class Nodes:
    """`code` is that of the first rank to fail. If `has_failed`, nobody had asked for the end."""

    def __init__(
        self,
        links: Sequence[NodeLink],
        supervisor: Supervisor,
        rank_exits: str,
        say: Callable[[str], None],
    ) -> None:
        self.supervisor, self.rank_exits, self.say = supervisor, rank_exits, say
        self.first = links[0] if links[0].to_first else None
        self.running = {link: b"" for link in links if not link.to_first}  # With unread words.
        self.code, self.has_failed, self.culprit, self.lost = 0, False, "", ""
        os.mkfifo(rank_exits, 0o600)
        self.exits = os.open(rank_exits, os.O_RDWR | os.O_NONBLOCK)
        supervisor.watch(self.exits, self._on_rank_exit)
        supervisor.tell_other_nodes = self._tell
        self.copiers = [
            threading.Thread(target=_copy, args=(source, supervisor.streams.ends[fd]), daemon=True)
            for link in self.running
            for fd, source in ((1, link.out), (2, link.err))
        ]
        for copier in self.copiers:
            copier.start()
        for link in self.running:
            supervisor.watch(link.orders, partial(self._on_news, link))

    def _tell(self, order: int) -> None:
        if order == signal.SIGTERM:
            self._report(-signal.SIGTERM)
        for link in self.running:
            if link.name != self.culprit or order == front.ESCALATE:
                with suppress(OSError):
                    os.write(link.orders, bytes([order]))

    def _report(self, code: int) -> None:
        if self.first:
            with suppress(OSError):
                os.write(self.first.orders, b"!%d\n" % code)

    def _on_rank_exit(self) -> None:
        with suppress(BlockingIOError, ValueError, IndexError):
            self._on_failure(ranks.exit_code(int(os.read(self.exits, 4096).split()[0])), "")

    def _on_news(self, link: NodeLink) -> None:
        news = b""
        with suppress(OSError):
            news = os.read(link.orders, 256)
        *failures, rest = (self.running[link] + news).split(b"\n")
        self.running[link] = rest
        for line in failures:
            self._on_failure(int(line[1:]), link.name)
        if news and (not rest or rest.startswith(b"!")):
            return
        self.supervisor.unwatch(link.orders)
        del self.running[link]
        if not news and not self.code:
            self.lost = f"its part on {link.name} was lost"
        self._on_failure(int(rest) if news else CANNOT_START, link.name)

    def _on_failure(self, code: int, where: str) -> None:
        is_first, self.code = bool(code and not self.code), self.code or code
        if not is_first or self.supervisor.why_stopped or self.supervisor.interrupted:
            return
        self.has_failed, self.culprit = True, where
        self._report(code)
        if where:
            self.say(f"{self.lost or f'the job failed on {where}'}, so all nodes are stopped.")
            self.supervisor.stop("another node failed")
        else:
            self._tell(signal.SIGTERM)

    def finish(self, agent_code: int) -> int:
        """Wait for the other nodes once this one's agent has ended. Returns the job's exit code."""
        supervisor = self.supervisor
        self._on_rank_exit()
        if supervisor.forced:
            self._tell(front.ESCALATE)
        self._on_failure(0 if supervisor.agent_bypassed else agent_code, "")
        # The other nodes' ranks have their own grace time, however soon ours ended.
        ending = supervisor.why_stopped or self.has_failed
        supervisor.kill_at = time.monotonic() + supervisor.grace() if ending else float("inf")
        while self.running and time.monotonic() < supervisor.kill_at + _AFTER_KILL:
            if time.monotonic() >= supervisor.kill_at:
                self._tell(front.ESCALATE)
            supervisor.step(0.2)
        supervisor.tell_other_nodes = None
        for copier in self.copiers:
            copier.join(0 if self.running else 2)
        supervisor.unwatch(self.exits)
        os.unlink(self.rank_exits)
        return self.code


def _copy(source: int, target: int) -> None:
    with suppress(OSError), open(target, "wb", closefd=False) as output:
        while data := os.read(source, 1 << 16):
            output.write(data)
            output.flush()
