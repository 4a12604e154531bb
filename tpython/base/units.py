"""Sizes and times as people write them."""

from __future__ import annotations

import math
import re

_NUMBER = r"(\d{1,12}(?:\.\d*)?|\.\d+)"
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_size(text: str) -> int:
    """MiB. Every unit is binary, as in nvidia-smi."""
    found = re.fullmatch(rf"{_NUMBER} ?([kmgt])(?:i?b)?", text.strip().lower(), re.ASCII)
    if text.strip() == "0":
        return 0
    if not found:
        raise ValueError("a size with a unit, such as 6G or 500M")
    return math.ceil(float(found[1]) * 1024.0 ** ("kmgt".index(found[2]) - 1))


def parse_time(text: str) -> float:
    """Seconds, from `90s`, `1h30m`, or SLURM's `120` (minutes), `2:00:00` and `10-0`."""
    text = text.strip().lower()
    if re.fullmatch(rf"(?:{_NUMBER}[smhd])+", text, re.ASCII):
        parts = re.findall(rf"{_NUMBER}([smhd])", text)
        return sum(float(number) * _SECONDS[unit] for number, unit in parts)
    found = re.fullmatch(r"(?:(\d{1,6})-)?(\d{1,9}(?::\d{1,9}){0,2})", text, re.ASCII)
    if not found:
        raise ValueError("a time such as 90s, 45m, 2h, 3d or 2:00:00")
    fields = [int(field) for field in found[2].split(":")]
    scale = (3600, 60, 1) if found[1] or len(fields) == 3 else (60, 1)
    clock = sum(field * seconds for field, seconds in zip(fields, scale, strict=False))
    return float(int(found[1] or 0) * 86400 + clock)


def show_size(mib: float) -> str:
    return f"{mib / 1024:.1f} GiB" if mib >= 1024 else f"{mib:.0f} MiB"


def show_time(seconds: float) -> str:
    """The two largest units: `45s`, `3m20s`, `2d4h`."""
    if 0 < seconds < 1:
        return f"{seconds:.1f}s"
    left = max(0, int(seconds))
    parts: list[str] = []
    for unit, size in reversed(_SECONDS.items()):
        number, left = divmod(left, size)
        if number or parts:
            parts.append(f"{number}{unit}" if number else "")
    return "".join(parts[:2]) or "0s"
