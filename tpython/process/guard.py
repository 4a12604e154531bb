"""Start a keeper under a guard: a tiny shell that ends the job if the keeper is killed outright.

The guard is the keeper's parent and a subreaper, and it shares the keeper's locks. So the job's
processes fall to it, and the GPUs stay claimed until it has ended them.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

from tpython.process import signals, streams, tree

_SCRIPT = 'read -r word; [ "$word" = done ] || exec "$@"'


def start(keeper: Callable[[int], None], rescue: Sequence[str], shared: Iterable[int]) -> int:
    """Returns the guard's pid. `keeper` gets a descriptor that reports an error if the guard dies."""
    signals.hold_back()
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        tree.adopt_orphans()
        reader, writer = os.pipe()
        if not os.fork():
            os.close(reader)
            _keep(keeper, writer)
        streams.silence()
        os.dup2(reader, 0)
        os.chdir("/")
        for fd in shared:
            os.set_inheritable(fd, True)
        signal.set_wakeup_fd(-1)
        for number in (*signals.ENDING, *signals.USER):
            signal.signal(number, signal.SIG_IGN)
        os.execv("/bin/sh", ["sh", "-c", _SCRIPT, tree.GUARD, *rescue])
    finally:
        os._exit(1)


def _keep(keeper: Callable[[int], None], to_guard: int) -> NoReturn:
    try:
        os.setsid()
        tree.adopt_orphans()
        keeper(to_guard)
        os.write(to_guard, b"done\n")
    finally:
        os._exit(0)
