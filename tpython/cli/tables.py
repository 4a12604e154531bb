"""Tables for a terminal. Every cell is plain text, whoever wrote it."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from itertools import chain, islice

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tpython.base.text import printable

_MOST_FITTED = 500
_STYLES = {
    "free": "green",
    "succeeded": "green",
    "running": "cyan",
    "reserved": "cyan",
    "queued": "yellow",
    "held": "yellow",
    "busy": "yellow",
    "failed": "red",
    "lost": "red",
    "unknown": "red",
    "killed": "magenta",
}


def console(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    return Console(file=stream, highlight=False, markup=False, emoji=False)


def plain(words: object, style: str = "") -> Text:
    return Text("\n".join(map(printable, str(words).split("\n"))), style=style)


def state(name: str) -> Text:
    return Text(name, style=_STYLES.get(name, "dim"))


def table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], *, wrap: Sequence[str] = ()
) -> Table:
    """Only the columns in `wrap` give way on a narrow terminal.

    A header that starts with > is a number's.
    """
    grid = Table(box=None, pad_edge=False, padding=(0, 1), header_style="bold")
    for header in headers:
        name = header.lstrip(">")
        grid.add_column(
            name,
            justify="right" if name != header else "left",
            no_wrap=name not in wrap,
            overflow="fold",
        )
    for row in rows:
        grid.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    return grid


def print_rows(
    headers: Sequence[str], rows: Iterable[Sequence[str]], *, wrap: Sequence[str]
) -> bool:
    """Print a table of any length, with the states in colour. Returns whether it had a row."""
    rest, at = iter(rows), headers.index("STATE")
    first = list(islice(rest, _MOST_FITTED + 1))
    if len(first) > _MOST_FITTED:  # Too many to lay out: plain lines, as wide as the first ones.
        names = [header.lstrip(">") for header in headers]
        widths = [max(map(len, column)) for column in zip(names, *first, strict=True)]
        for row in chain([names], first, rest):
            print(printable("  ".join(map(str.ljust, row, widths))).rstrip())
    elif first:
        styled = ((*row[:at], state(row[at]), *row[at + 1 :]) for row in first)
        console().print(table(headers, styled, wrap=wrap))
    return bool(first)
