"""Read metrics from a job's log: the last number that follows each name."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Sequence
from functools import cache

_COLOUR = rb"\x1b\[[\d;]*m"
# As in `loss=1`, `'loss': '1'`, `loss 1`, `loss: tensor(1`, and a row of a drawn table.
_BETWEEN = rb"""["']?(?:[ \t]*(?:[=:|]|\xe2\x94\x82)[ \t]*|[ \t]+)(?:["']|[A-Za-z][\w.]*\(\[?)?"""
_NUMBER = (
    rb"[-+]?(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)(?:\.\d+)?|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
    rb"|(?i:nan|inf|infinity)\b)"
)


@cache
def _pattern(name: bytes) -> re.Pattern[bytes]:
    """The name comes first, since a pattern that starts with plain text is searched for fast."""
    word = re.escape(name)
    return re.compile(rb"%b(?<![\w./-]%b)%b(%b)" % (word, word, _BETWEEN, _NUMBER))


def last_values(blocks: Iterable[bytes], names: Sequence[str]) -> dict[str, float | None]:
    """`blocks` hold whole lines, the last block first. A nan or an infinity is None."""
    found: dict[str, float | None] = dict.fromkeys(names)
    wanted = {name: os.fsencode(name) for name in names}
    for block in blocks if wanted else ():
        for name, word in list(wanted.items()):
            if word in block and (value := _last_in(block, word)) is not None:
                found[name] = value if math.isfinite(value) else None
                del wanted[name]
        if not wanted:
            break
    return found


def _last_in(block: bytes, name: bytes) -> float | None:
    if b"\x1b" in block:
        block = re.sub(_COLOUR, b"", block)
    for found in reversed(list(_pattern(name).finditer(block))):
        start = block.rfind(b"\n", 0, found.start()) + 1
        above = block[block.rfind(b"\n", 0, max(0, start - 1)) + 1 : start]
        # tpython's own lines quote the arguments, and a traceback quotes the source.
        quoted = b'  File "' in above or (above[:9] == b"tpython: " and b" submitted " in above)
        if not (block.startswith(b"tpython: ", start) or quoted):
            return float(found[1].replace(b",", b""))
    return None
