"""Keep each run's code for `rerun` and `diff`: identical code once, under a size cap."""

from __future__ import annotations

import hashlib
import os
import stat
import tarfile
from collections.abc import Collection
from contextlib import suppress

from tpython import paths, store
from tpython.workspace.layout import Manifest
from tpython.workspace.restore import VERSION_HEADER


def path_of(digest: str) -> str:
    return f"{paths.home()}/code/{digest}.tar"


def save(manifest: Manifest) -> str:
    """The digest under which the workspace's code is now kept."""
    workspace = manifest.workspace
    members = {f"code/{name}": f"{workspace.code}/{name}" for name in manifest.files}
    members |= {f"named{path}": workspace.snapshot_of(path) for path in manifest.named}
    members = {name: path for name, path in sorted(members.items()) if os.path.isfile(path)}
    total = hashlib.sha256()
    for name, path in members.items():
        with open(path, "rb") as file:
            content = hashlib.sha256(file.read()).digest()
        total.update(os.fsencode(f"{name}\0{os.access(path, os.X_OK)}\0") + content)
    digest = total.hexdigest()[:32]
    try:
        os.utime(path_of(digest))
    except FileNotFoundError:
        _write(path_of(digest), members)
    return digest


def _write(target: str, members: dict[str, str]) -> None:
    paths.private(os.path.dirname(target))
    draft = f"{target}.{os.getpid()}.tmp"
    try:
        with tarfile.open(draft, "w", pax_headers={VERSION_HEADER: str(store.VERSION)}) as archive:
            for name, path in members.items():
                with open(path, "rb") as file:
                    found, member = os.fstat(file.fileno()), tarfile.TarInfo(name)
                    member.size, member.mode = found.st_size, stat.S_IMODE(found.st_mode)
                    member.mtime = int(found.st_mtime)
                    archive.addfile(member, file)
        os.replace(draft, target)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


def exceed(cap_mib: int) -> bool:
    return sum(_sizes().values()) > cap_mib << 20


def prune(cap_mib: int, needed: Collection[str]) -> int:
    """Remove the oldest archives that no unfinished run needs. Returns how many."""
    sizes = _sizes()
    excess, removed = sum(sizes.values()) - (cap_mib << 20), 0
    for digest, size in sizes.items():
        if excess > 0 and digest not in needed:
            with suppress(FileNotFoundError):
                os.unlink(path_of(digest))
            excess, removed = excess - size, removed + 1
    return removed


def _sizes() -> dict[str, int]:
    found = []
    for name in paths.names_in(f"{paths.home()}/code"):
        with suppress(FileNotFoundError):
            info = os.stat(path_of(digest := name.removesuffix(".tar")))
            found.append((info.st_mtime_ns, digest, info.st_size))
    return {digest: size for _, digest, size in sorted(found)}


def read(digest: str) -> dict[str, bytes]:
    """The code's files, by their path under the root. Raises FileNotFoundError if pruned."""
    try:
        with tarfile.open(path_of(digest)) as archive:
            return {
                member.name.removeprefix("code/"): content.read()
                for member in archive
                if member.name.startswith("code/") and (content := archive.extractfile(member))
            }
    except tarfile.TarError:
        raise store.damaged(path_of(digest)) from None
