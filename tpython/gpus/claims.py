"""What users tell each other: claims and waiting requests. GPUs are named by UUID in the files.

Every later version must read these, so a field is only ever added. Others wrote them, so nothing
in them is trusted.
"""

from __future__ import annotations

import json
import os
import time
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, NamedTuple, TypeVar

from tpython.base import paths, typed_json
from tpython.base.text import printable

_VERSION = 1  # Other users run other releases, so this does not follow store.VERSION.
# Added to a uid from another container that equals ours: it is another person, often also root.
ELSEWHERE = 1 << 32


@cache
def own_container() -> str:
    """Differs between containers that share the claims' folder, and says nothing else of them."""
    processes = ""
    with suppress(OSError):
        processes = os.readlink("/proc/self/ns/pid")
    return f"{zlib.crc32(os.fsencode(paths.hostname() + processes)):08x}"


def _sane(number: float) -> float:
    if not 0 <= number < 1e12:
        raise ValueError("out of range")
    return number


_Count = Annotated[int, _sane]
_PastTime = Annotated[float, lambda seconds: min(_sane(seconds), time.time())]
_Label = Annotated[str, lambda text: printable(text[:200])]


class Booking(NamedTuple):
    """How much of a GPU a job needs. The default is all of it."""

    memory: _Count = 0  # MiB.
    per_gpu: _Count = 0
    auto: bool = False
    load: _Count = 0
    measured: bool = True  # Otherwise `memory` and `load` are guesses, or 0 for no idea.
    worst: _Count = 0  # With a guess: the most that a job like it has needed.

    @property
    def packs(self) -> bool:
        return bool(self.memory or self.per_gpu or self.auto)


class Claim(NamedTuple):
    gpus: tuple[int, ...]
    job: _Count = 0
    name: _Label = ""
    since: _PastTime = 0
    booking: Booking = Booking()
    cpus: tuple[int, ...] = ()
    container: _Label = ""
    # These come from the file's name and owner, and from a file beside it.
    tag: str = ""
    uid: int = -1
    idle_since: float = 0


class Waiter(NamedTuple):
    """Wants `count` of `gpus`. `turn` is when it became its user's next job, or 0 if it is not."""

    gpus: tuple[int, ...]
    count: _Count = 1  # type: ignore[assignment]  # Hides tuple.count.
    job: _Count = 0
    name: _Label = ""
    since: _PastTime = 0
    turn: _PastTime = 0
    reason: _Label = ""
    container: _Label = ""
    tag: str = ""
    uid: int = -1


class _Idle(NamedTuple):
    since: _PastTime = 0


Notice = TypeVar("Notice", Claim, Waiter)


def encode(notice: Claim | Waiter | Booking, uuids: Sequence[str] = ()) -> bytes:
    data = {
        name: value
        for name, value in typed_json.encode(notice).items()
        if name not in ("tag", "uid")
    }
    if not isinstance(notice, Booking):
        data["gpus"] = [uuids[index] for index in notice.gpus]
        data["container"] = own_container()
    return json.dumps({"version": _VERSION, **data}).encode() + b"\n"


def decode(kind: type[Notice], content: bytes, index_of: Mapping[str, int]) -> Notice | None:
    data = _load(content)
    names = data.get("gpus")
    if not isinstance(names, list):
        return None
    gpus = dict.fromkeys(index_of[n] for n in names if isinstance(n, str) and n in index_of)
    if data.get("version") != _VERSION:
        data.pop("booking", None)  # We might misjudge a later version's way of sharing.
    notice = typed_json.decode(kind, data | {"gpus": list(gpus)}, forgiving=True)
    return notice if gpus or (isinstance(notice, Claim) and notice.cpus) else None


def decode_booking(content: bytes) -> Booking | None:
    data = _load(content)
    return typed_json.decode(Booking, data, forgiving=True) if data else None


def _load(content: bytes) -> dict[str, Any]:
    try:
        data = json.loads(content)
    except (ValueError, RecursionError):
        return {}
    return data if isinstance(data, dict) else {}


def signed(notice: Notice, tag: str, uid: int) -> Notice:
    """The notice with what its file's name and owner say."""
    namesake = uid == os.getuid() and notice.container not in ("", own_container())
    return notice._replace(tag=tag, uid=uid + ELSEWHERE if namesake else uid)


def encode_idle(since: float) -> bytes:
    return json.dumps({"version": _VERSION, "since": since}).encode() + b"\n"


def decode_idle(content: bytes) -> float:
    return typed_json.decode(_Idle, _load(content), forgiving=True).since
