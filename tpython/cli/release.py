"""`tpython release`."""

from __future__ import annotations

from tpython.cli import hold

FLAGS = hold.FLAGS


def run(words: list[str]) -> int:
    return hold.change("release", words)
