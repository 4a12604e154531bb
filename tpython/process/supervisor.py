"""Start a job's processes, pass signals on, and make sure that all of them end."""

from __future__ import annotations

import fcntl
import os
import select
import signal
import termios
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from tpython.base import units
from tpython.process import front, signals, tree
from tpython.process.streams import Streams

if TYPE_CHECKING:
    from psutil import Process

_NEVER = float("inf")
_BRIEF = 0.02
_DEFAULT_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGTTOU, signal.SIGTTIN, signal.SIGTSTP)


class Supervisor:
    """The keeper's one loop. `why_stopped` is set once someone has asked for the job to end."""

    def __init__(
        self, streams: Streams, to_guard: int, from_front: int | None, grace: Callable[[], float]
    ) -> None:
        self.streams, self.from_front, self.grace = streams, from_front, grace
        self.inbox = signals.Inbox((*signals.ENDING, *signals.USER, signal.SIGCHLD))
        self.poller = select.poll()
        self.poller.register(self.inbox.fd, select.POLLIN)
        self.to_guard = to_guard
        self.poller.register(to_guard, 0)
        if from_front is not None:
            self.poller.register(from_front, select.POLLIN)
        self.watched: dict[int, Callable[[], None]] = {}
        self.why_stopped = ""
        self.interrupted = self.forced = self.suspended = self.ranked = self.children = False
        self.terminated = False  # This attempt has been sent TERM.
        self.on_suspend: Callable[[bool], None] | None = None
        # For a job on several servers. It gets what front.py would tell a keeper.
        self.tell_other_nodes: Callable[[int], None] | None = None
        self.on_tick: list[Callable[[], None]] = []  # Twice a second while the job runs.
        self.agent_bypassed = False  # torchrun's agent was not told how its ranks ended.
        self.helpers: set[int] = set()  # Children of ours that are no part of the job.
        self.main, self.code = 0, 0
        self.paused: list[Process] = []
        self.ranks: list[Process] = []
        self.kill_at = self.stop_at = _NEVER
        self.terminal = streams.pty.slave if streams.pty and 0 in streams.pty.stands_for else None
        if self.terminal is not None:
            signal.signal(signal.SIGTTOU, signal.SIG_IGN)
            fcntl.ioctl(self.terminal, termios.TIOCSCTTY, 0)

    def watch(self, fd: int, on_readable: Callable[[], None]) -> None:
        self.watched[fd] = on_readable
        self.poller.register(fd, select.POLLIN)

    def unwatch(self, fd: int) -> None:
        if self.watched.pop(fd, None):
            self.poller.unregister(fd)

    def spawn(
        self, program: str, argv: Sequence[str], env: Mapping[str, str], ranked: bool
    ) -> None:
        self.ranked, self.kill_at = ranked, _NEVER
        self.terminated = self.forced = self.agent_bypassed = False
        self.main = os.posix_spawn(
            program,
            list(argv),
            env,
            file_actions=[(os.POSIX_SPAWN_DUP2, end, fd) for fd, end in self.streams.ends.items()],
            setpgroup=0,
            setsigdef=_DEFAULT_SIGNALS,
            setsigmask=(),
        )
        if self.terminal is not None:
            with suppress(OSError):
                os.tcsetpgrp(self.terminal, self.main)
                os.killpg(self.main, signal.SIGCONT)  # In case it read before the terminal was its.

    def wait(self, limit: float, *if_it_lasts: Callable[[], None]) -> int:
        """The main process's exit code. After `limit` seconds, if that is not 0, it is stopped."""
        self.stop_at = time.monotonic() + limit if limit else _NEVER
        self.step(_BRIEF)  # A command that is over at once needs no threads.
        if self.main:
            self.streams.start()
            for call in if_it_lasts:
                call()
        while self.main:
            self.step(0.05 if self.paused else 0.5)
            for call in self.on_tick:
                call()
            if self.main and time.monotonic() >= self.stop_at:
                self.stop_at = _NEVER
                self.stop(f"stopped after {units.show_time(limit)} (--kill_after)")
        self.stop_at = _NEVER
        return self.code

    def end_leftovers(self, on_gpu: Callable[[list[int]], Collection[int]]) -> list[Process]:
        """End what the main process left behind. Returns what may stay after a success."""
        if not self.children:
            return []
        self.streams.start()
        told: set[Process] = set()
        self.kill_at = min(self.kill_at, time.monotonic() + self.grace())
        while self.children and (left := tree.family(self.helpers)):
            staying = []
            if not (self.code or self.terminated):
                staying = _detached(left, on_gpu([process.pid for process in left]), self.ranked)
            if not (ending := set(left).difference(staying)):
                self.kill_at = _NEVER
                return staying
            late = time.monotonic() >= self.kill_at
            tree.send(ending if late else ending - told, signal.SIGKILL if late else signal.SIGTERM)
            tree.send(ending - told, signal.SIGCONT)
            told |= ending
            self.step(0.05)
        self.kill_at = _NEVER
        return []

    def deliver(self) -> None:
        """Wait until the reader has had all of the output, or the user interrupts."""
        self.interrupted = False
        while not (self.streams.delivered(0.1) or self.why_stopped or self.interrupted):
            self.step(0)
        self.streams.delivered(0.5)
        self.streams.detach()

    def step(self, timeout: float | None) -> None:
        """Wait for one thing to happen, and deal with it."""
        now = time.monotonic()
        wake = min(self.kill_at, self.stop_at, now + (3600 if timeout is None else timeout))
        for fd, _ in self.poller.poll(max(0.02, wake - now) * 1000 if timeout != 0 else 0):
            if fd == self.from_front:
                self._on_front(fd)
            elif fd in self.watched:
                self.watched[fd]()
            elif fd == self.to_guard:
                self.poller.unregister(fd)
                self.stop("its guard process was killed")
        for number in self.inbox.take():
            if number == signal.SIGTERM:
                self.stop("stopped by request")
            elif number not in (signal.SIGCHLD, signal.SIGHUP):
                self._pass_on(number)
        ended, self.children = tree.reap()
        self.helpers.difference_update(ended)
        if self.main in ended:
            self.main, self.code = 0, ended[self.main]
        if self.paused and not any(tree.birth(rank.pid) for rank in self.ranks):
            self._unpause()
        if self.main and time.monotonic() >= self.kill_at:
            self.forced |= not (self.tell_other_nodes and self.agent_bypassed)
            tree.send(tree.family(self.helpers), signal.SIGKILL)

    def stop(self, why: str) -> None:
        """End the job for good."""
        self.why_stopped = self.why_stopped or why
        self.terminate(self.grace())

    def terminate(self, grace: float) -> None:
        """End this attempt: TERM now, and KILL after `grace`."""
        self.kill_at = min(self.kill_at, time.monotonic() + grace)
        if not self.terminated:
            self.terminated = True
            self._suspend(False)
            self._pass_on(signal.SIGTERM)

    def _on_front(self, fd: int) -> None:
        words = b""
        with suppress(OSError):  # The front may be on another server.
            words = os.read(fd, 256)
        if not words or front.DETACH in words:
            self.poller.unregister(fd)
            self.from_front = None
            self.streams.detach()
            self._suspend(False)
            if not words and self.main:
                self.stop("its launcher was killed")
            return
        self.obey(words)

    def obey(self, words: bytes) -> None:
        """Do what a front says."""
        for word in words:
            if word in (front.SUSPEND, front.RESUME):
                self._suspend(word == front.SUSPEND)
            elif word == front.ESCALATE and self.why_stopped:
                self.kill_at = 0
            elif word == front.ESCALATE:
                self.stop("stopped with Ctrl-C")
                self.streams.say("stopping the job. Press Ctrl-C once more to kill it.")
            elif word == signal.SIGTERM:
                self.stop("stopped by request")
            else:
                self._pass_on(word)

    def _suspend(self, wanted: bool) -> None:
        if wanted != self.suspended:
            self.suspended = wanted
            if self.tell_other_nodes:
                self.tell_other_nodes(front.SUSPEND if wanted else front.RESUME)
            job = [process for process in tree.family(self.helpers) if process not in self.paused]
            tree.send(job, signal.SIGSTOP if wanted else signal.SIGCONT)
            if self.main and self.on_suspend:
                self.on_suspend(wanted)

    def _pass_on(self, number: int) -> None:
        self.interrupted |= number in (signal.SIGINT, signal.SIGQUIT)
        if self.tell_other_nodes:
            self.tell_other_nodes(number)
        if not self.main:
            return
        if self.ranked and self._signal_ranks(number):
            return
        if self.ranked and number in signals.USER:
            return  # No rank is up yet, and the agent would die of it.
        if self.tell_other_nodes:
            self.agent_bypassed, number = (
                True,
                signal.SIGKILL,
            )  # It would wait for the other agents.
        with suppress(ProcessLookupError):
            # The keyboard's signals go to the whole group, as on a terminal. Others go to the main
            # process alone, so that its helpers are still there while it saves.
            (os.killpg if number in (signal.SIGINT, signal.SIGQUIT) else os.kill)(self.main, number)

    def _signal_ranks(self, number: int) -> bool:
        """The agent must not learn of it: it would kill slow ranks. See command/rank.sh."""
        family = tree.family(self.helpers)
        shims = {process.pid: process for process, parent in family.items() if parent == self.main}
        ranks = [process for process, parent in family.items() if parent in shims]
        if not ranks:
            return False
        if number in (signal.SIGTERM, signal.SIGINT):
            self.paused, self.ranks = list(shims.values()), ranks
            tree.send(self.paused, signal.SIGSTOP)
        tree.send(ranks, number)
        return True

    def _unpause(self) -> None:
        tree.send(self.paused, signal.SIGALRM)
        tree.send(self.paused, signal.SIGCONT)
        self.agent_bypassed = True
        self.paused = []
        if self.tell_other_nodes:  # The agent would wait 300 s for the others, and ignore TERM.
            self.kill_at = min(self.kill_at, time.monotonic() + 0.5)


def _detached(
    family: Mapping[Process, int], on_gpu: Collection[int], ranked: bool
) -> list[Process]:
    """Those that started a session of their own, with their descendants, if none holds a GPU."""
    sessions: dict[int, list[Process]] = {}
    for process in family:
        with suppress(ProcessLookupError):
            sessions.setdefault(os.getsid(process.pid), []).append(process)
    sessions.pop(os.getsid(0), None)
    pids = {process.pid for process in family}
    return [
        process
        for leader, members in sessions.items()
        # Each rank has a session too, whose leader has ended by now. So has a daemon's first fork,
        # but a daemon has let go of the rank's stdout.
        if not any(member.pid in on_gpu for member in members)
        and (not ranked or leader in pids or not any(map(_shares_our_output, members)))
        for process in members
    ]


def _shares_our_output(process: Process) -> bool:
    with suppress(OSError):
        return os.readlink(f"/proc/{process.pid}/fd/1") != os.devnull
    return True
