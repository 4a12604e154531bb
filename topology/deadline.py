"""Give up on a driver call that does not return, as one about a broken GPU may never do."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Hashable
from typing import TypeVar

_T = TypeVar("_T")
_stuck: dict[Hashable, threading.Thread] = {}


def call(subject: Hashable, seconds: float, work: Callable[[], _T]) -> _T:
    """Run `work` in a thread. Raises TimeoutError, at once if `subject` still has a stuck call."""
    if subject in _stuck and _stuck[subject].is_alive():
        raise TimeoutError
    results: list[_T] = []
    errors: list[Exception] = []

    def run() -> None:
        try:
            results.append(work())
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run, daemon=True)
    # It inherits this mask, and so never takes a signal that the main thread is holding back.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, range(1, 32))
    try:
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    thread.join(seconds)
    if errors:
        raise errors[0]
    if not results:
        _stuck[subject] = thread
        raise TimeoutError
    return results[0]
