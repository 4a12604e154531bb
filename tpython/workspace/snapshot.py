"""Make and read snapshots: a project's code at one moment, as plain files that never change.

A snapshot's folder holds only the files that no earlier snapshot had. Its manifest says in which
snapshot's folder each file lies.
"""

from __future__ import annotations

import errno
import os
import re
import stat
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import NamedTuple

from tpython.base import files as disk
from tpython.base import locks, paths, store
from tpython.workspace import copying
from tpython.workspace.choose import folders_of

_BLOCK, _LARGE = 4096, 4 << 20
_LOCAL_DISKS = (b"ext4", b"xfs", b"btrfs", b"zfs", b"tmpfs", b"overlay")
_FILE_CLOCK = 5  # CLOCK_REALTIME_COARSE, from which the kernel takes a file's times.
_TICK, _SECOND = 20_000_000, 1_000_000_000


class Entry(NamedTuple):
    """The project's file as it was when it was frozen. Times are in nanoseconds."""

    size: int
    modified: int
    changed: int
    inode: int
    trusted: bool  # Whether those times prove its content.
    holder: str  # The snapshot whose folder has the copy.


class Snapshot(NamedTuple):
    """`files` goes by the path under the root, or by the absolute path for a file outside it."""

    name: str
    root: str
    files: dict[str, Entry]
    base: str = ""  # The snapshot whose manifest has all that this one's leaves out.
    differing: frozenset[str] = frozenset()  # The names in which it differs from that one.

    @property
    def folder(self) -> str:
        return f"{folder()}/{self.name}"

    def under_root(self) -> list[str]:
        return [name for name in self.files if name[0] != "/"]

    def copies(self) -> dict[str, str]:
        top = folder()
        return {name: place(f"{top}/{entry.holder}", name) for name, entry in self.files.items()}

    def copy_of(self, name: str) -> str:
        return place(f"{folder()}/{self.files[name].holder}", name)

    def missing(self) -> list[str]:
        """The files whose copies have gone, or have another size."""
        found = ((name, disk.look(copy)) for name, copy in self.copies().items())
        return [name for name, info in found if not info or info.st_size != self.files[name].size]

    def export(self, target: str, *, linked: bool = False) -> None:
        """Make a folder with all the code under the root. Nobody may write to `linked` files."""
        names = self.under_root()
        for above in sorted(folders_of(names)):
            os.makedirs(f"{target}/{above}", exist_ok=True)
        for name in names:
            if not (linked and disk.attempt(os.link, self.copy_of(name), f"{target}/{name}")):
                self.export_file(name, f"{target}/{name}")

    def export_file(self, name: str, target: str) -> None:
        import shutil

        os.makedirs(os.path.dirname(target), exist_ok=True)
        shutil.copy2(self.copy_of(name), target)
        if modified := self.files[name].modified:
            os.utime(target, ns=(modified, modified))


def folder() -> str:
    return f"{paths.home()}/snapshots"


def file_time() -> int:
    """A time that no file which changes from now on can get less than."""
    return time.clock_gettime_ns(_FILE_CLOCK) - _TICK


def _is_settled(changed: int, now: int) -> bool:
    """Whether a further change must give the file another time. Some disks count whole seconds."""
    return changed < (now if changed % _SECOND else now - 2 * _SECOND)


def place(top: str, name: str) -> str:
    """Where the snapshot's folder `top` has its copy of a file."""
    return f"{top}/outside{name}" if name[0] == "/" else f"{top}/code/{name}"


def disk_size(sizes: Mapping[str, int]) -> int:
    """About how much a snapshot's folder takes with files of these sizes."""
    blocks = sum(-(-size // _BLOCK) for size in sizes.values()) + len(folders_of(sizes)) + 2
    return blocks * _BLOCK


def size_of(name: str) -> int | None:
    """The bytes in a snapshot's own folder, which its name gives. None if it is no such name."""
    token, _, kib = name.partition("-")
    return int(kib) << 10 if len(token) == 12 and kib.isascii() and kib.isdigit() else None


@contextmanager
def locked(*, alone: bool = False) -> Iterator[bool]:
    """Keep snapshots from being pruned. With `alone`, yields False if anyone else does so."""
    fd = locks.open_file(f"{paths.private(folder())}/lock")
    try:
        yield locks.take(fd, wait=not alone, shared=not alone)
    finally:
        locks.release(fd)


@contextmanager
def scratch_folder() -> Iterator[str]:
    """A temporary folder on the snapshots' disk. The caller holds `locked`."""
    import tempfile

    with tempfile.TemporaryDirectory(".scratch", dir=paths.private(folder())) as scratch:
        yield scratch


def read(name: str) -> Snapshot:
    """Raises FileNotFoundError if it has been pruned, or UnreadableError."""
    root, base, own = read_own(name)
    entries = read_own(base)[2] | own if base else own
    files = {file: entry for file, entry in entries.items() if entry}
    return Snapshot(name, root, files, base, frozenset(own if base else ()))


def read_own(name: str) -> tuple[str, str, dict[str, Entry | None]]:
    """One manifest's root, base and entries. None stands for a file that only the base has."""
    path = f"{folder()}/{name}/manifest.json"
    data = store.read(path)
    with store.understanding(path):
        entries = {file: entry and Entry(*entry) for file, entry in data["files"].items()}
        return data["root"], data.get("base", ""), entries


def mark_used(snapshot: Snapshot) -> None:
    """Pruning takes first what has been used least recently."""
    os.utime(snapshot.folder)


def take(root: str, names: Iterable[str], staged: Mapping[str, str] | None = None) -> Snapshot:
    """Freeze the project's files of these names, and the `staged` ones in place of the project's.

    The staged files are moved. The caller holds `locked`.
    """
    latest = _latest(root)
    files, new = _reuse(latest, names)
    unstamped = {}
    for name, path in (staged or {}).items():
        if name in latest.files and _same_content(path, latest.copy_of(name)):
            files[name] = latest.files[name]
        else:
            unstamped[name] = path
    made = assemble(latest, files, new, unstamped)
    if made is not latest and (staged is None or not latest.name):
        store.write_bytes(_latest_path(root), made.name.encode())
    return made


def with_todays(saved: Snapshot, names: Iterable[str]) -> Snapshot:
    """`saved`, with the project's files of those names that it lacks."""
    _, new = _reuse(saved, (name for name in names if name not in saved.files))
    return assemble(saved, dict(saved.files), new, {})


def assemble(
    latest: Snapshot, files: dict[str, Entry], new: dict[str, Entry], unstamped: Mapping[str, str]
) -> Snapshot:
    """The snapshot of some `files` of `latest`, `new` ones of the project, and staged ones."""
    if latest.name and not (new or unstamped) and files == latest.files:
        mark_used(latest)
        return latest
    sizes = {name: entry.size for name, entry in new.items()}
    sizes |= {name: os.path.getsize(path) for name, path in unstamped.items()}
    made = Snapshot(f"{paths.token()}-{disk_size(sizes) >> 10}", latest.root, files)
    if (size := sum(entry.size for entry in new.values())) > _LARGE:
        room = os.statvfs(folder())
        if room.f_blocks and size > room.f_bavail * room.f_frsize / 2:
            raise OSError(errno.ENOSPC, "it would take over half of the free space", folder())
    try:
        os.mkdir(made.folder, 0o700)
        _copy_in(made, new)
        for name, path in unstamped.items():
            files[name] = Entry(os.path.getsize(path), 0, 0, 0, False, made.name)
            os.makedirs(os.path.dirname(made.copy_of(name)), exist_ok=True)
            os.rename(path, made.copy_of(name))
        made = _write_manifest(made, latest)
    except BaseException:
        paths.remove_tree(made.folder)
        raise
    return made


def _latest_path(root: str) -> str:
    return f"{paths.private(f'{folder()}/latest')}/{zlib.crc32(os.fsencode(root)):08x}"


def _latest(root: str) -> Snapshot:
    """The root's last snapshot, or an empty one."""
    with suppress(OSError, ValueError, store.UnreadableError):
        found = read(disk.read(_latest_path(root)).decode())
        if found.root == root:
            return found
    return Snapshot("", root, {})


def _reuse(latest: Snapshot, names: Iterable[str]) -> tuple[dict[str, Entry], dict[str, Entry]]:
    """The entries of the files that `latest` has a copy of, and of those that must be copied."""
    kept: dict[str, Entry] = {}
    new: dict[str, Entry] = {}
    prefix, copies, now = f"{latest.root.rstrip('/')}/", latest.copies(), file_time()
    for name in names:
        path = name if name[0] == "/" else prefix + name
        try:
            info = _fresh_stat(path)
        except OSError:
            continue
        stamp = (info.st_size, info.st_mtime_ns, info.st_ctime_ns, info.st_ino)
        old = latest.files.get(name)
        copy = old and disk.look(copies[name])
        usable = copy and copy.st_size == info.st_size and copy.st_mode == info.st_mode
        if old and usable and old.trusted and old[:4] == stamp:
            kept[name] = old
        elif stat.S_ISREG(info.st_mode):
            trusted = _is_settled(info.st_ctime_ns, now)
            if old and usable and _same_content(path, copies[name]):
                kept[name] = Entry(*stamp, trusted, old.holder)
            else:
                new[name] = Entry(*stamp, trusted, "")
    return kept, new


def _fresh_stat(path: str) -> os.stat_result:
    """A network disk answers `stat` from a cache for up to a minute. Opening the file renews it."""
    info = os.stat(path)
    if stat.S_ISREG(info.st_mode) and not _is_local(info.st_dev):
        with suppress(PermissionError), open(path, "rb", buffering=0) as file:
            return os.fstat(file.fileno())
    return info


@cache
def _is_local(device: int) -> bool:
    mounts = disk.read_if_there("/proc/self/mountinfo")
    kind = re.search(
        rb"(?m)^\d+ \d+ %d:%d .* - (\S+)" % (os.major(device), os.minor(device)), mounts
    )
    return bool(kind and kind[1] in _LOCAL_DISKS)


def _same_content(one: str, other: str) -> bool:
    try:
        same_mode = os.stat(one).st_mode == os.stat(other).st_mode
        return same_mode and disk.read(one) == disk.read(other)
    except OSError:
        return False


def _copy_in(made: Snapshot, new: dict[str, Entry]) -> None:
    """Copy files into a snapshot's folder, and add their entries."""
    if not new:
        return
    inside = [name for name in new if name[0] != "/"]
    outside = [name[1:] for name in new if name[0] == "/"]
    waits = []
    for source, part, names in ((made.root, "code", inside), ("", "outside", outside)):
        if names:
            for above in sorted(folders_of(names)):
                os.mkdir(f"{made.folder}/{part}/{above}")
            waits.append(copying.start(source, f"{made.folder}/{part}", names))
    for wait in waits:
        wait()
    top = made.folder
    for name, entry in new.items():
        if copy := disk.look(place(top, name)):  # Or it has just gone, or cannot be read.
            after = disk.look(os.path.join(made.root, name))
            steady = bool(
                after and (after.st_ctime_ns, copy.st_size) == (entry.changed, entry.size)
            )
            trusted = entry.trusted and steady
            made.files[name] = Entry(copy.st_size, *entry[1:4], trusted, made.name)


def _write_manifest(made: Snapshot, latest: Snapshot) -> Snapshot:
    """List only what differs from an earlier manifest, for as long as that is little."""
    changed = {name for name, entry in made.files.items() if latest.files.get(name) != entry}
    differing = changed | (latest.files.keys() - made.files.keys()) | latest.differing
    data: store.Json = {"root": made.root, "files": made.files}
    if latest.name and len(differing) <= len(made.files) // 8:
        made = made._replace(base=latest.base or latest.name, differing=frozenset(differing))
        data |= {"base": made.base, "files": {name: made.files.get(name) for name in differing}}
    store.write(f"{made.folder}/manifest.json", data)
    return made
