"""How a message travels: a line of JSON, and then as many bytes as its `size` says.

A message is a NamedTuple, whose name is the line's `kind`. Its field `data` or `files`, if it has
one, is those bytes. The messages here belong to the login itself.
"""

import json
import os
import select
import signal
import zlib
from collections import namedtuple
from functools import cache
from typing import Annotated, Any, NamedTuple, TypeVar, get_type_hints

from tpython.base import typed_json
from tpython.base.errors import ErrorKind
from tpython.process.terminal import TerminalSpec

VERSION = 2
MOST_FILE_BYTES = 1 << 30
_Message = TypeVar("_Message")


def _exit_code(code: int) -> int:
    if not -signal.SIGRTMAX <= code < 256:
        raise ValueError("no exit code")
    return code


class Hello(NamedTuple):
    """The server's first message, which every release must be able to read."""

    version: int
    release: str


class Login(NamedTuple):
    """The caller's first message: its name for the server, and what its own output goes to."""

    server: str
    terminal: TerminalSpec | None
    term: str
    joined: bool  # Whether stdout and stderr are one file.


class Beat(NamedTuple):
    """The server is still there."""


class Output(NamedTuple):
    is_stderr: bool
    data: bytes = b""


class Input(NamedTuple):
    """A block of stdin. If it was only `peeked` at, Taken waits until the job has read some."""

    peeked: bool
    data: bytes = b""


class Taken(NamedTuple):
    """The server is ready for the next Input."""


class Keys(NamedTuple):
    data: bytes = b""


class Resize(NamedTuple):
    data: bytes = b""


class Signal(NamedTuple):
    number: int
    typed: bool = False


class Suspended(NamedTuple):
    """Ctrl-Z has stopped the command."""


class End(NamedTuple):
    """Follows the last answer of a request that has many."""


class Refusal(NamedTuple):
    """A TpythonError on the server."""

    cause: str
    fix: str
    code: Annotated[int, _exit_code]
    error_kind: ErrorKind


class Exit(NamedTuple):
    """The server's last message. The code is negative for a signal."""

    code: Annotated[int, _exit_code]


@cache
def request_type(function: Any) -> Any:
    """The message that asks for a function. It has its name, and a field for each parameter.

    A last parameter named `caller` does not travel. It is the server's line to the caller.
    """
    hints = get_type_hints(function, include_extras=True)
    fields = {name: hint for name, hint in hints.items() if name not in ("caller", "return")}
    request = namedtuple("request", fields, defaults=function.__defaults__)  # type: ignore[misc]
    request.__name__ = f"{function.__module__.removeprefix('tpython.')}.{function.__name__}"
    request.__annotations__ = fields
    return request


class Frame(NamedTuple):
    """A message whose fields have not been checked yet."""

    kind: str
    fields: dict[str, Any]
    payload: bytes

    def holds(self, kind: type) -> bool:
        return self.kind == kind.__name__

    def read_as(self, kind: type[_Message]) -> _Message:
        """Raises ValueError if it does not fit."""
        plain = {name: v for name, v in self.fields.items() if name not in ("data", "files")}
        message: Any = typed_json.decode(kind, plain)
        if "data" in message._fields:
            message = message._replace(data=self.payload)
        if "files" in message._fields:
            sizes = typed_json.decode(dict[str, int], self.fields.get("files"))
            message = message._replace(files=_unpack_files(sizes, self.payload))
        return message  # type: ignore[no-any-return]

    def to_bytes(self) -> bytes:
        """Text travels as the bytes that it came from, whatever the two locales are."""
        header = {**self.fields, "kind": self.kind, "size": len(self.payload)}
        return os.fsencode(json.dumps(header, ensure_ascii=False)) + b"\n" + self.payload


def encode(message: NamedTuple) -> bytes:
    fields = typed_json.encode(message)
    payload = fields.pop("data", b"")
    if "files" in message._fields:
        files = fields.get("files", {})
        fields["files"] = {name: len(content) for name, content in files.items()}
        payload = zlib.compress(b"".join(files.values()), 1)
    return Frame(type(message).__name__, fields, payload).to_bytes()


def _unpack_files(sizes: dict[str, int], payload: bytes) -> dict[str, bytes]:
    try:
        contents = zlib.decompressobj().decompress(payload, MOST_FILE_BYTES)
    except zlib.error as error:
        raise ValueError(error) from None
    if len(contents) != sum(sizes.values()):
        raise ValueError("files are cut short")
    files, start = {}, 0
    for name, size in sizes.items():
        files[name] = contents[start : start + size]
        start += size
    return files


class TooLargeError(ValueError):
    """A message is over the reader's limit."""


class Reader:
    """Cuts a stream into frames."""

    def __init__(self, most: int = 1 << 40) -> None:
        self.most, self.buffer, self.searched = most, bytearray(), 0
        self.header: dict[str, Any] | None = None

    def next(self) -> Frame | None:
        """The next whole frame, if it has come. Raises ValueError if it is none."""
        if self.header is None:
            self.header = self._header()
        if self.header is None or len(self.buffer) < (size := self.header["size"]):
            return None
        fields, payload, self.header = self.header, bytes(self.buffer[:size]), None
        del self.buffer[:size], fields["size"]
        return Frame(fields.pop("kind"), fields, payload)

    def _header(self) -> dict[str, Any] | None:
        if bytes(self.buffer[:1]) not in (b"", b"{"):
            raise ValueError
        end, self.searched = self.buffer.find(b"\n", self.searched), len(self.buffer)
        if (end if end >= 0 else self.searched) > self.most:
            raise TooLargeError
        if end < 0:
            return None
        try:
            header = {"kind": "", "size": 0} | json.loads(os.fsdecode(bytes(self.buffer[:end])))
        except RecursionError:
            raise ValueError from None
        del self.buffer[: end + 1]
        self.searched = 0
        if type(header["size"]) is not int or header["size"] < 0:
            raise ValueError
        if header["size"] > self.most:
            raise TooLargeError
        return dict(header)

    def read(self, fd: int) -> Frame | None:
        """Wait for the next frame. None at the end of the stream."""
        while not (frame := self.next()):
            try:
                data = os.read(fd, 1 << 20)
            except OSError:
                return None
            if not data:
                return None
            self.buffer += data
        return frame


def write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            select.select([], [fd], [])
