"""tpython's own words on stderr, and other people's text made safe to show."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress

from topology import cpulist
from tpython.base import secrets


def printable(text: str) -> str:
    """Control characters and undecodable bytes as escapes, so that they cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


_server = ""


def speak_as(server: str) -> None:
    """From now on the reader is on another machine, where job 14 is `SERVER:14`."""
    global _server
    _server = server


def job_label(job_id: int) -> str:
    return f"{_server}:{job_id}" if _server else str(job_id)


def message(text: str) -> bytes:
    """`text` as tpython's message: the first line is labelled, and the others are indented."""
    lines = "\n  ".join(map(printable, secrets.hide(text).split("\n")))
    return f"tpython: {lines}\n".encode()


def say(text: str) -> None:
    with suppress(OSError):  # A closed stderr is no reason to give up a job.
        os.write(2, message(text))


def to_log(path: str, text: str) -> None:
    with suppress(OSError), open(path, "ab") as file:
        file.write(message(text))


def csv_cell(value: object) -> object:
    """Put a `'` before text that a spreadsheet would take for a formula."""
    risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if risky else value


def name_gpus(gpus: Iterable[int]) -> str:
    """`GPU 3`, `GPUs 0-3`, or `GPUs 6,1` where the order matters."""
    order = list(gpus)
    listed = cpulist.render(order) if order == sorted(order) else ",".join(map(str, order))
    return f"GPU {listed}" if len(order) == 1 else f"GPUs {listed}" if order else "no GPU"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(items: Iterable[str], most: int = 5) -> str:
    """A list that stays short: `a, b, c and 12 more`."""
    listed = list(items)
    rest = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest
