"""The messages between two tpythons: a line of JSON, and then as many bytes as its `size` says.

The first message from each side has the format's `version` and the sender's `release`. A later
release may add fields and kinds of request without changing the version.
"""

from __future__ import annotations

import json
import os
from typing import Any, NamedTuple

from tpython import __version__
from tpython.base.store import Json

VERSION = 1
GREETING = {"version": VERSION, "release": __version__}


class Message(NamedTuple):
    kind: str
    fields: Json
    payload: bytes = b""


class TooLargeError(ValueError):
    """A message is over the reader's limit."""


def encode(kind: str, payload: bytes = b"", /, **fields: Any) -> bytes:
    """Text travels as the bytes that it came from, whatever the two locales are."""
    line = json.dumps({**fields, "kind": kind, "size": len(payload)}, ensure_ascii=False)
    return os.fsencode(line) + b"\n" + payload


class Reader:
    """Cuts a stream into messages."""

    def __init__(self, most: int = 1 << 40) -> None:
        self.most, self.buffer, self.searched = most, bytearray(), 0
        self.header: Json | None = None

    def next(self) -> Message | None:
        """The next whole message, if it has come. Raises ValueError if it is no message."""
        if self.header is None:
            self.header = self._header()
        if self.header is None or len(self.buffer) < (size := self.header["size"]):
            return None
        fields, payload, self.header = self.header, bytes(self.buffer[:size]), None
        del self.buffer[:size], fields["size"]
        return Message(fields.pop("kind"), fields, payload)

    def _header(self) -> Json | None:
        if bytes(self.buffer[:1]) not in (b"", b"{"):
            raise ValueError
        end, self.searched = self.buffer.find(b"\n", self.searched), len(self.buffer)
        if (end if end >= 0 else self.searched) > self.most:
            raise TooLargeError
        if end < 0:
            return None
        try:
            header: Json = {"kind": "", "size": 0} | json.loads(
                os.fsdecode(bytes(self.buffer[:end]))
            )
        except RecursionError:
            raise ValueError from None
        del self.buffer[: end + 1]
        self.searched = 0
        if type(header["size"]) is not int or header["size"] < 0:
            raise ValueError
        if header["size"] > self.most:
            raise TooLargeError
        return header

    def read(self, fd: int) -> Message | None:
        """Wait for the next message. None at the end of the stream."""
        while not (message := self.next()):
            try:
                data = os.read(fd, 1 << 20)
            except OSError:
                return None
            if not data:
                return None
            self.buffer += data
        return message


def write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            import select

            select.select([], [fd], [])
