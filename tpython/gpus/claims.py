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
from typing import Any, NamedTuple, TypeVar

from tpython.base import paths, store
from tpython.base.text import printable

# Added to the uid of our namesake in another container, who is another person. Both are often root.
ELSEWHERE = 1 << 32


@cache
def own_container() -> str:
    """Differs between containers that share the claims' folder, and says nothing else of them."""
    processes = ""
    with suppress(OSError):
        processes = os.readlink("/proc/self/ns/pid")
    return f"{zlib.crc32(os.fsencode(paths.hostname() + processes)):08x}"


class Booking(NamedTuple):
    """How much of a GPU a job needs. The default is all of it."""

    memory: int = 0  # MiB.
    per_gpu: int = 0
    auto: bool = False
    load: int = 0
    measured: bool = True  # Otherwise `memory` and `load` are guesses, or 0 for no idea.
    worst: int = 0  # With a guess: the most that a job like it has needed.

    @property
    def packs(self) -> bool:
        return bool(self.memory or self.per_gpu or self.auto)


class Claim(NamedTuple):
    gpus: tuple[int, ...]
    job: int = 0
    name: str = ""
    since: float = 0
    booking: Booking = Booking()
    cpus: tuple[int, ...] = ()
    container: str = ""
    # These come from the file's name and owner, and from a file beside it.
    tag: str = ""
    uid: int = -1
    idle_since: float = 0


class Waiter(NamedTuple):
    """Wants `count` of `gpus`. `turn` is when it became its user's next job, or 0 if it is not."""

    gpus: tuple[int, ...]
    count: int = 1  # type: ignore[assignment]  # Hides tuple.count.
    job: int = 0
    name: str = ""
    since: float = 0
    turn: float = 0
    reason: str = ""
    container: str = ""
    tag: str = ""
    uid: int = -1


Notice = TypeVar("Notice", Claim, Waiter)


def encode(notice: Claim | Waiter | Booking, uuids: Sequence[str] = ()) -> bytes:
    data = {name: value for name, value in store.pack(notice).items() if name not in ("tag", "uid")}
    if not isinstance(notice, Booking):
        data["gpus"] = [uuids[index] for index in notice.gpus]
        data["container"] = own_container()
    return json.dumps({"version": store.VERSION, **data}).encode() + b"\n"


def decode(kind: type[Notice], content: bytes, index_of: Mapping[str, int]) -> Notice | None:
    data = _load(content)
    names = data.get("gpus")
    if not isinstance(names, list):
        return None
    gpus = tuple(dict.fromkeys(index_of[n] for n in names if isinstance(n, str) and n in index_of))
    fields = _checked(kind._field_defaults, data)
    for stamp in {"since", "turn"}.intersection(fields):
        fields[stamp] = min(fields[stamp], time.time())
    if kind is Claim:
        # A later version's way of sharing may be one that we would misjudge.
        known = data.get("version") == store.VERSION and isinstance(data.get("booking"), dict)
        fields["booking"] = Booking(
            **_checked(Booking._field_defaults, data["booking"]) if known else {}
        )
        cpus = data.get("cpus")
        fields["cpus"] = tuple(c for c in cpus if type(c) is int) if isinstance(cpus, list) else ()
    return kind(gpus, **fields) if gpus or fields.get("cpus") else None


def decode_booking(content: bytes) -> Booking | None:
    data = _load(content)
    return Booking(**_checked(Booking._field_defaults, data)) if data else None


def _load(content: bytes) -> dict[str, Any]:
    try:
        data = json.loads(content)
    except (ValueError, RecursionError):
        return {}
    return data if isinstance(data, dict) else {}


def _checked(defaults: Mapping[str, object], data: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that are text, a truth value or a sane number where one is expected."""
    fields: dict[str, Any] = {}
    for name, default in defaults.items():
        value = data.get(name)
        if isinstance(default, str) and isinstance(value, str):
            fields[name] = printable(value[:200])
        elif isinstance(default, bool):
            fields[name] = value if isinstance(value, bool) else default
        elif type(default) is int and isinstance(value, (int, float)) and 0 <= value < 1e12:
            fields[name] = value if name in ("since", "turn") else int(value)
    return fields


def signed(notice: Notice, tag: str, uid: int) -> Notice:
    """The notice with what its file's name and owner say."""
    namesake = uid == os.getuid() and notice.container not in ("", own_container())
    return notice._replace(tag=tag, uid=uid + ELSEWHERE * namesake)


def encode_idle(since: float) -> bytes:
    return json.dumps({"version": store.VERSION, "since": since}).encode() + b"\n"


def decode_idle(content: bytes) -> float:
    return float(min(time.time(), _checked({"since": 0}, _load(content)).get("since", 0)))
