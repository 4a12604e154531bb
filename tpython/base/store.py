"""Private, versioned JSON files, replaced atomically."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import tpython
from tpython.base import files, typed_json
from tpython.base.errors import TpythonError

VERSION = tpython.STORED_VERSION

Json = dict[str, Any]
_Value = TypeVar("_Value", bound=NamedTuple)


class UnreadableError(TpythonError):
    """A stored file is damaged or too new. It is left as it is."""


def write_bytes(path: str, data: bytes, *, mode: int = 0o600, durable: bool = False) -> None:
    """`durable` also makes the file survive a power cut, at the price of waiting for the disk."""
    draft = f"{path}.{os.getpid()}.tmp"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException as error:
        with suppress(OSError):
            os.unlink(draft)
        if isinstance(error, OSError):
            error.filename = path
        raise
    if durable:
        sync_folder(os.path.dirname(path))


def sync_folder(folder: str) -> None:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with suppress(OSError):  # Some network file systems refuse, and need no such thing.
            os.fsync(fd)
    finally:
        os.close(fd)


def write(path: str, data: Json, *, durable: bool = False) -> None:
    write_bytes(path, json.dumps({"version": VERSION, **data}).encode() + b"\n", durable=durable)


def overwrite(path: str, data: Json) -> None:
    """Change a file where it lies, which needs no free space if it still fits its last block."""
    with open(path, "r+b", buffering=0) as file:
        content = json.dumps({"version": VERSION, **data}).encode()
        size = os.fstat(file.fileno()).st_size
        # Grow it first, with what JSON passes over, so that a failure damages nothing.
        while size < len(content):
            size += os.pwrite(file.fileno(), b" " * (len(content) - size), size)
        file.write(content.ljust(size))


def read(path: str) -> Json:
    """Raises FileNotFoundError or UnreadableError."""
    content = files.read(path)
    try:
        data = json.loads(content)
        version = data.pop("version")
        newer = version > VERSION
    except (ValueError, KeyError, TypeError, AttributeError):
        raise damaged(path) from None
    if newer:
        raise UnreadableError(
            f"{path} was written by a newer version of tpython (format {version}).",
            "Upgrade tpython to read it.",
        )
    return dict(data)


def version_of(path: str) -> int:
    with understanding(path):
        return int(json.loads(files.read(path))["version"])


def damaged(path: str) -> UnreadableError:
    return UnreadableError(f"{path} is damaged.", "It is kept as it is; mend or delete it by hand.")


@contextmanager
def understanding(path: str) -> Iterator[None]:
    """While a stored file's fields are taken apart, a missing or wrong one means damage."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError):
        raise damaged(path) from None


def load(kind: type[_Value], path: str) -> _Value:
    """Read a file that holds one value. Raises FileNotFoundError or UnreadableError."""
    data = read(path)
    with understanding(path):
        return typed_json.decode(kind, data)
