"""Publish and read claims and requests. Each user has a folder of their own in the shared one.

A file counts while it is write-locked, so any crash withdraws it.
"""

from __future__ import annotations

import fcntl
import os
import stat
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from topology.protocol import Gpu
from tpython.base import locks, paths, store, text
from tpython.gpus import claims
from tpython.gpus.claims import Booking, Claim, Moment, Waiter

STALE_AFTER = 30
_LARGEST = 64 << 10
_MOST_FILES = 500_000
_BESIDE = ("use", "idle", "end")  # The endings of the files that tell more of a claim.
_OPEN = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


class Published:
    """Our claim or request. `fds` hold its lock, and keep systemd from removing its folder."""

    def __init__(self, path: str, fds: tuple[int, int]) -> None:
        self.path, self.fds = path, fds
        self.beside: dict[str, Booking | Moment] = {}

    def restore(self) -> bool:
        """Publish it again if a tmp cleaner has deleted it. Returns whether `fds` are new."""
        with suppress(OSError):
            if not os.fstat(self.fds[0]).st_nlink:
                content = os.pread(self.fds[0], _LARGEST, 0)
                new = SharedFolder(()).publish_bytes(os.path.basename(self.path), content)
                self.close()
                self.path, self.fds = new.path, new.fds
                for ending, news in list(self.beside.items()):
                    self._write_beside(ending, news)
                return True
        return False

    def refresh(self) -> None:
        """Touch a request, since others ignore one that is older than STALE_AFTER."""
        self.restore()
        with suppress(OSError):
            os.utime(self.fds[0])

    def measured(self, booking: Booking) -> None:
        """Publish what the job turned out to need, beside its claim, which never changes."""
        self._write_beside("use", booking)

    def mark_idle(self, since: float) -> None:
        """Publish since when its GPUs have been idle, or 0 if they no longer are."""
        self._write_beside("idle", Moment(since=since))

    def mark_end(self, until: float) -> None:
        """Publish when a reservation ends, which its owner may change."""
        if self.beside.get("end") != Moment(until=until):
            self._write_beside("end", Moment(until=until))

    def _write_beside(self, ending: str, news: Booking | Moment) -> None:
        self.beside[ending] = news
        with suppress(OSError):
            store.write_bytes(f"{self.path}.{ending}", claims.encode(news), mode=0o644)
            os.chmod(f"{self.path}.{ending}", 0o644)  # Whatever the umask is.

    def withdraw(self) -> None:
        for path in (self.path, *(f"{self.path}.{ending}" for ending in _BESIDE)):
            with suppress(OSError):
                os.unlink(path)
        locks.release(self.fds[0])
        os.close(self.fds[1])

    def close(self) -> None:
        """Close our descriptors, and leave the file and any other holder's lock."""
        for fd in self.fds:
            os.close(fd)


class SharedFolder:
    def __init__(self, gpus: Sequence[Gpu]) -> None:
        self.uuids = [gpu.uuid or f"index-{gpu.index}" for gpu in gpus]
        self.index_of = {uuid: index for index, uuid in enumerate(self.uuids)}
        self.root = paths.shared()
        self.own = ""
        self.private = False
        # A claim that has lost its lock never gets it back.
        self.dead: set[tuple[str, int]] = set()

    def folders(self) -> list[str]:
        """Every user's folder, and the private one that we use if the shared one is unusable."""
        found = [f"{paths.host()}/claims"]
        with suppress(OSError):
            found += [f"{self.root}/{n}" for n in os.listdir(self.root) if n.startswith("tpython-")]
        return found

    def read(self, *, only_waiters: bool = False) -> tuple[list[Claim], list[Waiter]]:
        endings = (".wait",) if only_waiters else (".claim", ".wait")
        found, waiters = [], []
        for folder in self.folders():
            for name, content, uid, (use, idle, end) in _live_files(folder, endings, self.dead):
                tag, _, kind = name.partition(".")
                if kind == "wait":
                    if waiter := claims.decode(Waiter, content, self.index_of):
                        waiters.append(claims.signed(waiter, tag, uid))
                elif claim := claims.decode(Claim, content, self.index_of):
                    booking = claims.decode_booking(use) if use and claim.booking.packs else None
                    claim = claim._replace(
                        booking=booking or claim.booking,
                        idle_since=claims.decode_moment(idle).since,
                        until=claims.decode_moment(end).until or claim.until,
                    )
                    found.append(claims.signed(claim, tag, uid))
        return found, waiters

    def publish(self, notice: Claim | Waiter) -> Published:
        name = f"{notice.tag}.{'claim' if isinstance(notice, Claim) else 'wait'}"
        return self.publish_bytes(name, claims.encode(notice, self.uuids))

    def publish_bytes(self, name: str, content: bytes) -> Published:
        if not self.private:
            try:
                return _publish(self.own_folder(), name, content)
            except OSError as error:
                self.private = True
                text.say(
                    f"cannot publish claims in {self.root} ({error.strerror}), so other users see "
                    "this job through the driver alone. TPYTHON_SHARED_DIR names another folder."
                )
        return _publish(paths.private(f"{paths.host()}/claims"), name, content)

    def own_folder(self) -> str:
        if self.own and _is_own_folder(self.own):
            return self.own
        prefix = f"{self.root}/tpython-{os.getuid()}-"
        mine = (path for path in sorted(self.folders()) if path.startswith(prefix))
        self.own = next(filter(_is_own_folder, mine), "")
        if not self.own:
            folder = prefix + paths.token()
            os.mkdir(folder, 0o700)
            os.chmod(folder, 0o755)
            self.own = folder
        return self.own


def _is_own_folder(path: str) -> bool:
    try:
        info = os.lstat(path)
    except OSError:
        return False
    return info.st_uid == os.getuid() and info.st_mode & ~stat.S_ISGID == stat.S_IFDIR | 0o755


def _publish(folder: str, name: str, content: bytes) -> Published:
    # Unreadable until it is locked: a reader's lock would keep ours out.
    draft = f"{folder}/{paths.token()}.draft"
    fd = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        locks.take(fd)
        with open(fd, "wb", closefd=False) as file:
            file.write(content)
        os.fchmod(fd, 0o644)
        os.rename(draft, f"{folder}/{name}")
    except OSError:
        os.close(fd)
        os.unlink(draft)
        raise
    holder = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    with suppress(OSError):
        fcntl.flock(holder, fcntl.LOCK_SH | fcntl.LOCK_NB)
    return Published(f"{folder}/{name}", (fd, holder))


def _live_files(
    folder: str, endings: tuple[str, ...], dead: set[tuple[str, int]]
) -> Iterator[tuple[str, bytes, int, list[bytes]]]:
    """Each live file's name, content, owner and the files beside it. Removes our own dead ones."""
    try:
        where = os.open(folder, _OPEN | os.O_DIRECTORY)
    except OSError:
        return
    try:
        uid = os.fstat(where).st_uid
        with os.scandir(where) as entries:
            names = {entry.name: entry.inode() for entry in islice(entries, _MOST_FILES)}
        for name, inode in names.items():
            if name.endswith(endings) and (name, inode) not in dead:
                alive, content = _read(where, name, uid)
                if content and alive:
                    beside = (f"{name}.{ending}" for ending in _BESIDE)
                    more = [_read(where, n, uid)[1] if n in names else b"" for n in beside]
                    yield name, content, uid, more
                elif alive is False and name.endswith(".claim") and uid == os.getuid():
                    _remove(where, name, *(f"{name}.{ending}" for ending in _BESIDE))
                elif alive is False and name.endswith(".claim"):
                    dead.add((name, inode))
            if uid == os.getuid() and not name.endswith(".claim"):
                _remove_if_abandoned(where, name, names)
    except OSError:
        return
    finally:
        os.close(where)


def _read(where: int, name: str, uid: int) -> tuple[bool | None, bytes]:
    """Whether the file is locked (None if it cannot be told), and its content if it is fresh."""
    try:
        fd = os.open(name, _OPEN, dir_fd=where)
    except OSError:
        return None, b""
    try:
        info = os.fstat(fd)
        if not stat.S_ISREG(info.st_mode) or info.st_uid != uid or info.st_size > _LARGEST:
            return None, b""
        stale = name.endswith(".wait") and abs(time.time() - info.st_mtime) > STALE_AFTER
        return locks.is_held(fd), b"" if stale else os.read(fd, _LARGEST)
    except OSError:
        return None, b""
    finally:
        os.close(fd)


def _remove_if_abandoned(where: int, name: str, names: Collection[str]) -> None:
    with suppress(OSError):
        old = time.time() - os.lstat(name, dir_fd=where).st_mtime > 2 * STALE_AFTER
        needed = name.endswith(_BESIDE) and name.rpartition(".")[0] in names
        if old and not needed and not _read(where, name, os.getuid())[0]:
            _remove(where, name)


def _remove(where: int, *names: str) -> None:
    for name in names:
        with suppress(OSError):
            os.unlink(name, dir_fd=where)
