"""Signals as something to read, so that one loop can wait for them and for everything else."""

from __future__ import annotations

import errno
import os
import signal
import struct
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import NoReturn

ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
USER = (signal.SIGUSR1, signal.SIGUSR2)
_SI_KERNEL, _SI_QUEUE = 0x80, -1


class Stopped(BaseException):
    """A signal that ends the process has come, and whatever is half done must be taken back."""

    def __init__(self, number: int) -> None:
        self.number = number


def raise_on_ending() -> None:
    def stop(number: int, _frame: object) -> None:
        hold_back()  # A second one must not cut the clearing up short.
        raise Stopped(number)

    def send_again(lost: sys.UnraisableHookArgs) -> None:
        """Python drops an exception in a finalizer or a weak reference's callback."""
        if not isinstance(stopped := lost.exc_value, Stopped):
            sys.__unraisablehook__(lost)
            return
        signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), stopped.number))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, ENDING)
        signal.setitimer(signal.ITIMER_REAL, 0.001)

    sys.unraisablehook = send_again
    for number in ENDING:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, stop)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, ENDING)


@contextmanager
def raising() -> Iterator[None]:
    """Within it, a signal that ends the process raises Stopped. After it, they are held back."""
    raise_on_ending()
    try:
        yield
    finally:
        hold_back()


@contextmanager
def uninterrupted() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@cache
def _wakeup_pipe(_pid: int) -> int:
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    return reader


class Inbox:
    def __init__(self, numbers: Iterable[int]) -> None:
        self.fd = _wakeup_pipe(os.getpid())
        for number in numbers:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def take(self) -> bytes:
        try:
            return os.read(self.fd, 4096)
        except BlockingIOError:
            return b""


class Interrupts:
    """SIGINT as something to read, with its sender: only Ctrl-C at a terminal may escalate."""

    def __init__(self) -> None:
        import ctypes

        wanted = signal.getsignal(signal.SIGINT) != signal.SIG_IGN
        mask = (ctypes.c_ulong * 32)(1 << signal.SIGINT - 1 if wanted else 0)
        self.fd = ctypes.CDLL(None).signalfd(-1, mask, os.O_NONBLOCK | os.O_CLOEXEC)
        if self.fd < 0:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        if wanted:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])

    def take(self) -> list[bool]:
        """For each SIGINT that has come, whether it was a Ctrl-C, typed here or sent on."""
        with suppress(BlockingIOError):
            senders = struct.iter_unpack("8xiI112x", os.read(self.fd, 1024))
            return [code in (_SI_KERNEL, _SI_QUEUE) or pid == os.getpid() for code, pid in senders]
        return []


def send_typed(pid: int) -> None:
    """Pass on a Ctrl-C that was typed at a terminal which `pid` does not have."""
    import ctypes

    ctypes.CDLL(None).sigqueue(pid, signal.SIGINT, None)


def stop_self() -> None:
    """Stop as Ctrl-Z would, and return when continued."""
    handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTSTP)
    signal.signal(signal.SIGTSTP, handler)


def hold_back() -> None:
    """Keep signals pending across a fork, until each side has an Inbox."""
    signal.pthread_sigmask(signal.SIG_BLOCK, (*ENDING, *USER, signal.SIGTSTP))


def exit_like(code: int) -> NoReturn:
    """Exit with `code`, or by the signal that a negative code stands for."""
    if code < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would overwrite the job's core.
        with suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        os.kill(os.getpid(), -code)
    os._exit(shell_code(code))


def shell_code(code: int) -> int:
    return code if code >= 0 else 128 - code
