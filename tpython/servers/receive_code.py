"""On the server: make a snapshot of the code that was sent, and fill the gaps in the project.

The job reads the snapshot, so the project's own files can stay as they are. Those that are
missing are put in place for other readers, and follow later launches until someone else writes
to them.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress

from tpython.base import files as disk
from tpython.base import locks, paths, store, text
from tpython.model import Workspace
from tpython.process import signals
from tpython.servers import messages, send_code
from tpython.servers.ssh.relay import Caller
from tpython.workspace import snapshot
from tpython.workspace.snapshot import Snapshot


def receive(caller: Caller, offer: messages.Offer, root: str, cwd: str) -> Workspace | None:
    """Returns the code in the form of an earlier run's, or None if the folder is the caller's own
    and shows just that code. Nothing is ever placed in the caller's own folder.
    """
    offered = offer.digests
    keys = {_name_of(key, root, cwd): key for key in offered}
    digests = {name: offered[key] for name, key in keys.items()}
    is_callers_own = bool((info := disk.look(root)) and info.st_ino == offer.inode)
    # NFS may still show an older form of a file that was saved a moment ago.
    if is_callers_own and offer.is_todays and _shows(root, digests):
        caller.send(messages.Lacking([]))
        caller.expect(messages.Files)
        return None
    with snapshot.locked(), snapshot.scratch_folder() as scratch:
        record = _read(root)
        last, known = Snapshot("", root, {}), record["digests"]
        with suppress(FileNotFoundError, store.UnreadableError):
            last = snapshot.read(record["snapshot"] or "none")
        whole = last.files.keys() - last.missing()
        kept = {n: last.files[n] for n in keys if n in whole and known.get(n) == digests[n]}
        caller.send(messages.Lacking([key for name, key in keys.items() if name not in kept]))
        sent = caller.expect(messages.Files)
        staged: dict[str, str] = {}
        for name in keys.keys() - kept.keys():
            staged[name] = f"{scratch}/{len(staged)}"
            mode = sent.modes[keys[name]] & 0o777  # This server's umask may narrow it.
            disk.write(staged[name], sent.files[keys[name]], mode=mode)
        taken = snapshot.assemble(last, kept, {}, staged)
        with locks.holding(f"{_path(root)}.lock"), signals.uninterrupted():
            placed = _read(root)["placed"]
            try:
                if not is_callers_own:
                    _fill_gaps(taken, digests, placed)
            finally:
                fields = {"root": root, "snapshot": taken.name, "digests": digests}
                store.write(_path(root), fields | {"placed": placed})
    withheld = (name for name in offer.withheld if name not in digests)
    if absent := [name for name in withheld if not os.path.lexists(f"{root}/{name}")]:
        text.say(
            f"not sent, and not on this server: {text.some(absent)}. Keys, private files, data, "
            "built libraries and ignored configs travel only if [workspace] copy names them."
        )
    return Workspace("", root, offer.commit, offer.dirty, taken.folder)


def _shows(root: str, digests: Mapping[str, str]) -> bool:
    for name, digest in digests.items():
        path = os.path.join(root, name)
        info = disk.look(path)
        if not info or send_code.digest(disk.read_if_there(path), info.st_mode) != digest:
            return False
    return True


def _name_of(key: str, root: str, cwd: str) -> str:
    """The snapshot's name for a file that is offered."""
    if not key.startswith(("/", "./")):
        return key
    folder, name = os.path.split(os.path.join(cwd, key))
    path = os.path.join(os.path.realpath(folder), name)
    return os.path.relpath(path, root) if paths.inside(path, root) else path


def _path(root: str) -> str:
    key = hashlib.sha256(os.fsencode(root)).hexdigest()[:16]
    return f"{paths.private(f'{paths.home()}/received')}/{key}.json"


def _read(root: str) -> store.Json:
    empty: store.Json = {"snapshot": "", "digests": {}, "placed": {}}
    with suppress(FileNotFoundError):
        return empty | store.read(_path(root))
    return empty


def _stamp(info: os.stat_result | None) -> list[int]:
    return [info.st_size, info.st_mtime_ns, info.st_ctime_ns, info.st_ino] if info else []


def _fill_gaps(taken: Snapshot, digests: Mapping[str, str], placed: store.Json) -> None:
    """`placed` has the digest and the stamp of each file that only tpython has written."""
    for name in sorted(placed.keys() - digests.keys()):
        path = f"{taken.root}/{name}"
        if placed.pop(name)[1:] == _stamp(disk.look(path, follow=False)):
            disk.attempt(os.unlink, path)
    for name in taken.under_root():
        now = disk.look(path := f"{taken.root}/{name}", follow=False)
        digest, *stamp = placed.get(name, [""])
        if now and stamp != _stamp(now):
            placed.pop(name, None)
        elif not now or digest != digests[name]:
            # A folder of that name, or one that is not ours to write in, stays as it is.
            with suppress(PermissionError, FileExistsError, NotADirectoryError, FileNotFoundError):
                _place(taken.copy_of(name), path, now)
                placed[name] = [digests[name], *_stamp(disk.look(path))]


def _place(copy: str, path: str, ours: os.stat_result | None) -> None:
    content, mode = disk.read(copy), os.stat(copy).st_mode & 0o777
    if not ours:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        disk.write(path, content, os.O_EXCL, mode)
        return
    store.write_bytes(path, content, mode=mode)
    if int(os.stat(path).st_mtime) <= int(ours.st_mtime):  # Python's bytecode goes by the second.
        os.utime(path, (ours.st_mtime + 1, ours.st_mtime + 1))
