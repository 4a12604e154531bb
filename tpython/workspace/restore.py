"""Unpack saved code: an experiment's `code/` or `code.tar`."""

from __future__ import annotations

import os
import shutil
import tarfile
import zlib
from collections.abc import Iterator, Sequence

from tpython.base import secrets, store
from tpython.base.errors import TpythonError

VERSION_HEADER = "TPYTHON.version"
_MOST_BYTES, _MOST_FILES = 1 << 30, 50_000
_WAY_OUT = "Mend or remove it, or add --fresh_code to run today's code."


def unpack(saved: str, staging: str, root: str, scripts: Sequence[str]) -> dict[str, str]:
    """Where each file now lies under `staging`, by its name in a snapshot."""
    if os.path.isdir(saved):
        for name in _files(saved):
            os.makedirs(os.path.dirname(f"{staging}/{name}"), exist_ok=True)
            shutil.copy2(f"{saved}/{name}", f"{staging}/{name}")
    else:
        _extract(saved, staging)
    top, place = _align(saved, staging, root, scripts)
    return {os.path.join(place, name): f"{top}/{name}" for name in _files(top)}


def _files(top: str) -> Iterator[str]:
    for folder, folders, names in os.walk(top):
        folders[:] = [name for name in folders if name not in ("__pycache__", ".git")]
        for name in names:
            if os.path.isfile(f"{folder}/{name}") and not secrets.is_key_file(name):
                yield os.path.relpath(f"{folder}/{name}", top)


def _align(saved: str, top: str, root: str, scripts: Sequence[str]) -> tuple[str, str]:
    """The saved folder that holds the code, and where under the root it belongs."""
    if not scripts:
        return top, ""
    script = os.path.relpath(scripts[0], root)
    entries = os.listdir(top)
    for folder in [top, *([f"{top}/{entries[0]}"] if len(entries) == 1 else [])]:
        if os.path.isfile(f"{folder}/{script}"):
            return folder, ""
        if os.path.isfile(f"{folder}/{os.path.basename(script)}"):
            return folder, os.path.dirname(script)
    raise TpythonError(f"{saved} does not hold {script}.", _WAY_OUT)


class _Member(tarfile.TarInfo):
    """tarfile reads an extended header into memory, whatever size it claims."""

    def _proc_member(self, archive: tarfile.TarFile) -> object:
        if self.type in b"xXgLK" and self.size > 1 << 20:
            raise ValueError
        return super()._proc_member(archive)  # type: ignore[misc]


def _extract(path: str, target: str) -> None:
    """Plain files only, so that nothing lands outside `target`."""
    try:
        with tarfile.open(path, tarinfo=_Member) as archive:
            version = int(archive.pax_headers.get(VERSION_HEADER, 0))
            if version > store.VERSION:
                raise TpythonError(f"{path} was written by a newer tpython.", "Upgrade tpython.")
            sizes: dict[str, int] = {}
            total = 0
            for count, member in enumerate(archive):
                sizes[member.name] = (
                    sizes.get(member.linkname, 0) if member.islnk() else member.size
                )
                if (total := total + sizes[member.name]) > _MOST_BYTES or count > _MOST_FILES:
                    raise TpythonError(f"{path} unpacks to over 1 GiB or 50,000 files.", _WAY_OUT)
                parts = member.name.split("/")
                if member.name.startswith("/") or ".." in parts:
                    raise TpythonError(
                        f"{path} has a file outside its folder: {member.name}.", _WAY_OUT
                    )
                wanted = ".git" not in parts and "__pycache__" not in parts
                if wanted and (member.isfile() or member.islnk()):
                    _write(archive, member, f"{target}/{member.name}")
            # tarfile stops quietly at a header that is cut off or overwritten.
            archive.fileobj.seek(archive.offset)
            if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError
    except (tarfile.TarError, EOFError, zlib.error, KeyError, ValueError, RecursionError):
        raise TpythonError(f"{path} is damaged, or is no tar archive.", _WAY_OUT) from None


def _write(archive: tarfile.TarFile, member: tarfile.TarInfo, path: str) -> None:
    if content := archive.extractfile(member):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with content, open(path, "wb") as file:
            shutil.copyfileobj(content, file)
        os.chmod(path, member.mode & 0o755 | 0o600)
