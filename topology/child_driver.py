"""NVIDIA's Driver, asked in a child process.

A process must close NVML before it forks, and opening it again can take seconds. So one that
forks often leaves NVML to a child, which keeps it open and ends with its parent. A launch does
too, since the child imports pynvml while the launch imports the rest of tpython.
"""

from __future__ import annotations

import os
import pickle
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

from topology import nvml
from topology.protocol import DriverError, Gpu

_LONGEST_MESSAGE = 1 << 17


class ChildDriver:
    """`on_start` is called in the child."""

    environment, inherited = staticmethod(nvml.environment), staticmethod(nvml.inherited)
    let_go = staticmethod(nvml.let_go)

    def __init__(self, on_start: Callable[[], None]) -> None:
        self.on_start = on_start
        self.line: socket.socket | None = self._start()
        os.register_at_fork(after_in_child=self.hang_up)

    def __getattr__(self, question: str) -> Callable[..., Any]:
        return partial(self._ask, question)

    def gpus(self) -> tuple[Gpu, ...]:
        nvml.last_seen[:] = self._ask("gpus")
        return tuple(nvml.last_seen)

    def pause(self) -> None:
        if self.line:
            self._ask("pause")

    def _ask(self, question: str, *args: object) -> Any:
        line = self.line = self.line or self._start()
        try:
            line.send(pickle.dumps((question, args)))
            answer = pickle.loads(line.recv(_LONGEST_MESSAGE))
        except (OSError, EOFError):  # The child was killed. The next question starts another.
            self.hang_up()
            answer = _answer(question, args)
            nvml.let_go()
        if isinstance(answer, DriverError):
            raise answer
        return answer

    def _start(self) -> socket.socket:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork():
            theirs.close()
            return ours
        try:
            os.closerange(3, theirs.fileno())
            os.closerange(theirs.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
            self.on_start()
            nvml.bindings()
            while message := theirs.recv(_LONGEST_MESSAGE):
                theirs.send(pickle.dumps(_answer(*pickle.loads(message))))
        finally:
            os._exit(0)

    def hang_up(self) -> None:
        """End the child."""
        if self.line:
            self.line.close()
        self.line = None


def _answer(question: str, args: tuple[object, ...]) -> Any:
    try:
        return getattr(nvml, question)(*args)
    except DriverError as error:
        return error
