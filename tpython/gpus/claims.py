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
LONGEST_GRACE = 120  # Seconds that a preemptible job may take to give way.


@cache
def own_container() -> str:
    """Differs between containers that share the claims' folder, and says nothing else of them."""
    processes = ""
    with suppress(OSError):
        processes = os.readlink("/proc/self/ns/pid")
    return f"{zlib.crc32(os.fsencode(paths.hostname() + processes)):08x}"


def _sane(number: float) -> float:
    if not 0 <= number < 1e11:
        raise ValueError("out of range")
    return number


def _not_in_future(seconds: float) -> float:
    if _sane(seconds) > time.time():
        raise ValueError("in the future")
    return seconds


_Count = Annotated[int, _sane]
_Time = Annotated[float, _sane]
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
    """`until` is when it must have ended, or 0. A preemptible job gives way within `grace`."""

    gpus: tuple[int, ...]
    job: _Count = 0
    name: _Label = ""
    since: _PastTime = 0
    booking: Booking = Booking()
    cpus: tuple[int, ...] = ()
    container: _Label = ""
    until: _Time = 0
    preemptible: bool = False
    grace: Annotated[float, lambda seconds: min(_sane(seconds), LONGEST_GRACE)] = 0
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
    # The GPUs on which preemptible jobs are to give way. None from a release that cannot ask.
    wants: tuple[int, ...] | None = None
    asked: Annotated[float, _not_in_future] = 0
    tag: str = ""
    uid: int = -1


class Moment(NamedTuple):
    """What a file beside a claim says: since when it has been idle, or until when it lasts."""

    since: _PastTime = 0
    until: _Time = 0


Notice = TypeVar("Notice", Claim, Waiter)


def encode(notice: Claim | Waiter | Booking | Moment, uuids: Sequence[str] = ()) -> bytes:
    data = {
        name: value
        for name, value in typed_json.encode(notice).items()
        if name not in ("tag", "uid")
    }
    if isinstance(notice, Waiter) and notice.wants:
        data["wants"] = [uuids[index] for index in notice.wants]
    if isinstance(notice, (Claim, Waiter)):
        data["gpus"] = [uuids[index] for index in notice.gpus]
        data["container"] = own_container()
    return json.dumps({"version": _VERSION, **data}).encode() + b"\n"


def decode(kind: type[Notice], content: bytes, index_of: Mapping[str, int]) -> Notice | None:
    data = _load(content)
    if (gpus := _indices(data.get("gpus"), index_of)) is None:
        return None
    data |= {"gpus": gpus, "wants": _indices(data.get("wants"), index_of)}
    if data.get("version") != _VERSION:
        for name in ("booking", "preemptible"):  # We might misjudge its way of sharing.
            data.pop(name, None)
    notice = typed_json.decode(kind, data, forgiving=True)
    return notice if gpus or (isinstance(notice, Claim) and notice.cpus) else None


def _indices(names: object, index_of: Mapping[str, int]) -> list[int] | None:
    if not isinstance(names, list):
        return None
    return list(dict.fromkeys(index_of[n] for n in names if isinstance(n, str) and n in index_of))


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


def decode_moment(content: bytes) -> Moment:
    return typed_json.decode(Moment, _load(content), forgiving=True) if content else Moment()
