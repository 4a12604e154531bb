"""Find and signal a job's processes, and no others.

What a launch or every keeper needs is read straight from /proc, since psutil is slow to import.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from tpython.base.environment import JOB_ID, RUN_TAG
from tpython.base.files import read_if_there

if TYPE_CHECKING:
    from psutil import Process

GUARD = "tpython-guard"
_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36
_PF_EXITING = 4


def adopt_orphans() -> None:
    """Orphaned descendants become our children, so none can slip away."""
    import ctypes

    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def rename_self(name: str) -> None:
    """Change what `ps` shows for this process, which was forked from another of tpython's."""
    import ctypes

    start, end = map(int, stat(os.getpid())[45:47])  # Where the kernel reads the command line.
    ctypes.memmove(start, name.encode()[: end - start - 1].ljust(end - start, b"\0"), end - start)
    ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)


def stat(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat that follow the name; none if it has gone."""
    return read_if_there(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def birth(pid: int) -> str:
    """Tells a process from any other that has had or will have its pid. Empty once it has ended."""
    fields = stat(pid)
    return f"{boot_id()}/{fields[19].decode()}" if fields and fields[0] != b"Z" else ""


def is_dying(pid: int) -> bool:
    """Killed or exiting. On a busy machine it may hold its locks for a while yet."""
    fields = stat(pid)
    return bool(
        fields and (int(fields[6]) & _PF_EXITING or int(fields[28]) >> signal.SIGKILL - 1 & 1)
    )


def is_stopped(pid: int) -> bool:
    return stat(pid)[:1] in ([b"T"], [b"t"])


@cache
def boot_id() -> str:
    return read_if_there("/proc/sys/kernel/random/boot_id")[:8].decode()


def signal_if_same(pid: int, born: str, number: int) -> bool:
    if not born or birth(pid) != born:
        return False
    with suppress(ProcessLookupError):
        os.kill(pid, number)
    return True


def ancestors(pid: int) -> list[int]:
    found: list[int] = []
    while (fields := stat(pid)) and (pid := int(fields[1])) > 1 and pid not in found:
        found.append(pid)
    return found


def owner(pid: int) -> int:
    return os.stat(f"/proc/{pid}").st_uid


def real_uid(pid: int) -> int | None:
    """Who started the process. None if it is hidden, or has gone."""
    _, found, rest = read_if_there(f"/proc/{pid}/status").partition(b"\nUid:")
    return int(rest.split()[0]) if found else None


def children(pid: int) -> list[int]:
    """Oldest first. This reads only that process, where psutil would read every one."""
    found: list[int] = []
    with suppress(OSError):
        if not os.path.exists(f"/proc/{pid}/task/{pid}/children"):  # Not every kernel has it.
            import psutil

            return [other for other in psutil.pids() if stat(other)[1:2] == [b"%d" % pid]]
        for thread in os.listdir(f"/proc/{pid}/task"):
            found += map(int, read_if_there(f"/proc/{pid}/task/{thread}/children").split())
    return found


def descendants(pid: int, spare: Collection[int] = ()) -> Iterator[int]:
    for child in children(pid):
        if child not in spare and not _is_apart(child):
            yield child
            yield from descendants(child, spare)


def script_under(keeper: int, *, ranked: bool) -> int | None:
    """The pid of the script that a keeper runs. Rank 0's is the child of its rank.sh."""
    import psutil

    with suppress(OSError, psutil.Error):
        own_group = (pid for pid in children(keeper) if os.getpgid(pid) == pid)
        main = next((pid for pid in own_group if os.getsid(pid) == keeper), None)
        if not (main and ranked):
            return main
        for shim in children(main):
            if psutil.Process(shim).environ().get("LOCAL_RANK") == "0":
                return next(iter(children(shim)), None)
    return None


def words_of(pid: int) -> list[str]:
    return os.fsdecode(read_if_there(f"/proc/{pid}/cmdline")).split("\0")[:-1]


def program_of(pid: int) -> str:
    """Empty if the process is hidden, or has gone."""
    return read_if_there(f"/proc/{pid}/comm").decode(errors="replace").strip()


def name_of(pid: int) -> str:
    return f"{program} (pid {pid})" if (program := program_of(pid)) else f"pid {pid}"


def tag_of(pid: int) -> str:
    """The tag of the run that a process belongs to. Each guard shows it as its last argument."""
    for above in ancestors(pid):
        if _is_guard(words := words_of(above)):
            return words[-1]
    return ""


def _is_guard(words: list[str]) -> bool:
    return words[3:4] == [GUARD] or words[2:4] == ["_step", "reap"]


def _is_apart(pid: int) -> bool:
    """A dispatcher, a notifier, or another job: started from within this one, but no part of it."""
    words = words_of(pid)
    return _is_guard(words) or words[2:4] in (["_step", "dispatch"], ["_step", "notify"])


def _wait_for_words(pid: int) -> None:
    """A process has no command line for a moment as it starts a program, and as it exits."""
    give_up = time.monotonic() + 0.1
    while not words_of(pid) and stat(pid)[:1] in ([b"R"], [b"D"]) and time.monotonic() < give_up:
        time.sleep(0.002)


def reap() -> tuple[dict[int, int], bool]:
    """The exit codes of the children that have ended, and whether any child is left."""
    ended = {}
    try:
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            ended[found[0]] = os.waitstatus_to_exitcode(found[1])
    except ChildProcessError:
        return ended, False
    return ended, True


def family(spare: Iterable[int] = ()) -> dict[Process, int]:
    """Our live descendants, parents first, each with its parent's pid."""
    import psutil

    inside, spared, found = {os.getpid()}, set(spare), {}
    for process in psutil.Process().children(recursive=True):
        _wait_for_words(process.pid)
        with suppress(psutil.Error), process.oneshot():
            if process.ppid() in inside and not (process.pid in spared or _is_apart(process.pid)):
                inside.add(process.pid)
                # A process whose first thread has ended looks like a zombie while its others run.
                if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                    found[process] = process.ppid()
    return found


def send(processes: Iterable[Process], number: int) -> None:
    import psutil

    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def end_all(grace: float, find: Callable[[], Iterable[Process]] = family) -> None:
    """End the processes that `find` lists: TERM at once, and KILL after `grace` seconds."""
    deadline = time.monotonic() + grace
    send(left := find(), signal.SIGTERM)
    send(left, signal.SIGCONT)
    while left := find():
        if time.monotonic() >= deadline:
            send(left, signal.SIGKILL)
        reap()
        time.sleep(0.02)
    reap()


def tagged(tag: str, job_id: int) -> list[Process]:
    """Our own processes that carry a job's tag and id. For when no ancestor of theirs is left."""
    import psutil

    def carries(process: Process) -> bool:
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.uids().real == os.getuid():
                env = process.environ()
                ours = env.get(RUN_TAG) == tag and env.get(JOB_ID) == str(job_id)
                return ours and not _is_apart(process.pid)
        return False

    return list(filter(carries, psutil.process_iter()))
