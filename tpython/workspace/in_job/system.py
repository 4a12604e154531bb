"""File operations that bypass the hook, and any mocks that the job puts on `os`."""

from __future__ import annotations

import os
import posix
import sys
import time
from posix import close, fspath, getpid, mkdir, read, readlink, rename, write
from time import clock_gettime_ns, sleep

open_fd, stat, getcwd, time_ns = posix.open, posix.stat, posix.getcwd, time.time_ns

CANNOT_START = 125
_FILE_CLOCK = 5  # CLOCK_REALTIME_COARSE, from which the kernel takes a file's times.
_TICK, _SECOND = 20_000_000, 1_000_000_000
_FOLDER_ONLY = os.O_PATH | os.O_DIRECTORY
_ENCODING = sys.getfilesystemencoding()
_exit = os._exit


def as_text(path: object) -> str:
    """A path as a string. Empty for a descriptor, and for anything else that is no path."""
    try:
        text = fspath(path)  # type: ignore[call-overload]
    except Exception:  # The real call raises it again.
        return ""
    return text if isinstance(text, str) else decode(text)


def decode(data: bytes) -> str:
    return data.decode(_ENCODING, "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode(_ENCODING, "surrogateescape")


def name_of(path: str) -> str:
    return path[path.rfind("/") + 1 :]


def parent_of(path: str) -> str:
    """The folder above an absolute path."""
    return path[: path.rfind("/")] or "/"


def join(folder: str, name: str) -> str:
    return f"/{name}" if folder == "/" else f"{folder}/{name}"


def look(path: str, dir_fd: int | None = None, follow: bool = True) -> os.stat_result | None:
    """`os.stat`, or None if that fails."""
    try:
        return stat(path, dir_fd=dir_fd, follow_symlinks=follow)
    except (OSError, ValueError, TypeError, OverflowError):
        return None


def is_folder(info: os.stat_result | None) -> bool:
    return info is not None and info.st_mode & 0o170000 == 0o040000


def is_file(info: os.stat_result | None) -> bool:
    return info is not None and info.st_mode & 0o170000 == 0o100000


def is_link(info: os.stat_result) -> bool:
    return info.st_mode & 0o170000 == 0o120000


def readlink_fully(path: str) -> str:
    """Where a chain of links ends. Nothing need be there."""
    for _ in range(40):
        try:
            path = os.path.join(parent_of(path), readlink(path))
        except OSError:
            break
    return path


def path_of_fd(fd: int) -> str:
    try:
        path = readlink(f"/proc/self/fd/{fd}")
    except OSError:
        return ""
    return path[: -len(" (deleted)")] if path.endswith(" (deleted)") else path


def real_folder(path: str, dir_fd: int | None = None) -> str:
    """The real path of a folder, which need not exist. Empty if it cannot be told.

    Asking the kernel takes three calls, where `os.path.realpath` takes one for each part.
    """
    try:
        fd = open_fd(path or ".", _FOLDER_ONLY, dir_fd=dir_fd)
    except OSError:
        return _missing_folder(path, dir_fd)
    except (ValueError, TypeError, OverflowError):
        return ""
    try:
        return path_of_fd(fd)
    finally:
        close(fd)


def _missing_folder(path: str, dir_fd: int | None) -> str:
    if path == "/" or len(path) > 1024:
        return path
    if path in ("", "."):  # No descriptor is left to ask with.
        try:
            return getcwd() if dir_fd is None else path_of_fd(dir_fd)
        except OSError:
            return ""
    above, slash, name = path.rpartition("/")
    found = real_folder(above or slash, dir_fd)
    if not found or name in ("", "."):
        return found
    return parent_of(found) if name == ".." else join(found, name)


def read_file(path: str) -> bytes:
    fd = open_fd(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return b"".join(iter(lambda: read(fd, 1 << 16), b""))
    finally:
        close(fd)


def read_if_there(path: str) -> bytes:
    try:
        return read_file(path)
    except OSError:
        return b""


def write_file(path: str, data: bytes, how: int = os.O_TRUNC, mode: int = 0o600) -> None:
    """`how` is O_TRUNC, O_APPEND or O_EXCL."""
    fd = open_fd(path, os.O_WRONLY | os.O_CREAT | how, mode)
    try:
        while data:
            data = data[write(fd, data) :]
    finally:
        close(fd)


def replace_file(path: str, data: bytes) -> None:
    draft = f"{path}.{getpid()}.tmp"
    write_file(draft, data)
    rename(draft, path)


def make_folders(path: str) -> None:
    if not is_folder(look(path)):
        make_folders(parent_of(path))
        attempt(mkdir, path)


def attempt(action: object, *args: object) -> bool:
    """Call `action`, and return False if it raises OSError. A full disk must not end the job."""
    try:
        action(*args)  # type: ignore[operator]
    except OSError:
        return False
    return True


def file_time() -> int:
    """The earliest time that a file which changes from now on can get."""
    return clock_gettime_ns(_FILE_CLOCK)


def next_file_time() -> int:
    """A time after that of every earlier change to a file, and before that of every later one."""
    moment = time_ns()
    while moment - _TICK < file_time() <= moment:
        sleep(0.0005)
    return moment


def is_settled(changed: int, now: int) -> bool:
    """Whether a further change must give the file another time. Some disks count whole seconds."""
    return now - changed > (_TICK if changed % _SECOND else 2 * _SECOND)


def is_between(changed: int, start: int, end: int) -> bool:
    return (start if changed % _SECOND else start - start % _SECOND) <= changed <= end


def give_up(message: str) -> None:
    """End this process at once. An exception could be caught, and today's code run after all."""
    attempt(write, 2, encode(f"tpython: {message}\n"))
    _exit(CANNOT_START)
