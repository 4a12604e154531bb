"""What each command needed of a GPU when it last ran, for `--gpu_mem auto`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from tpython.base import locks, paths, store
from tpython.gpus import packing
from tpython.gpus.claims import Booking

_MOST = 2000


class Key(NamedTuple):
    """Digests of a command, and of its family: one script or sweep in one directory."""

    family: str
    command: str


class Known(NamedTuple):
    commands: dict[str, Booking]
    guess: Booking


def key_of(family: Sequence[str], command: Sequence[str]) -> Key:
    from hashlib import sha256

    return Key(
        *(sha256(repr(tuple(words)).encode()).hexdigest()[:16] for words in (family, command))
    )


def _path(family: str) -> str:
    return f"{paths.home()}/peaks/{family}.json"


def _read(family: str) -> dict[str, list[int]]:
    with suppress(OSError, store.UnreadableError), store.understanding(_path(family)):
        peaks = store.read(_path(family))["peaks"]
        return {command: [int(peak), int(load)] for command, (peak, load) in peaks.items()}
    return {}


def known(family: str) -> Known:
    try:
        info = os.stat(_path(family))
    except OSError:
        return Known({}, packing.guess([]))
    return _known(family, info.st_mtime_ns, info.st_size)


@lru_cache(maxsize=32)
def _known(family: str, *_version: int) -> Known:
    commands = {command: packing.from_peak(*use) for command, use in _read(family).items()}
    return Known(commands, packing.guess(list(commands.values())))


def booking(key: Key) -> Booking:
    found = known(key.family)
    return found.commands.get(key.command, found.guess)


def remember(key: Key, peak: int, load: int) -> None:
    folder = f"{paths.home()}/peaks"
    with suppress(OSError), locks.holding(f"{paths.private(folder)}/lock"):
        peaks = _read(key.family)
        peaks.pop(key.command, None)
        peaks[key.command] = [peak, load]
        store.write(_path(key.family), {"peaks": dict(list(peaks.items())[-_MOST:])})
