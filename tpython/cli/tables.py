"""Tables for a terminal. Every cell is plain text, whoever wrote it."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tpython.base.text import printable

_MOST_FITTED, _GAP, _UNLIMITED = 500, 2, 100_000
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


class Column(NamedTuple):
    """On a narrow terminal it shrinks to `least`, if that is set, and is cut unless it `wraps`.

    If that is not enough, the columns with the highest `spare` are left out.
    """

    name: str
    right: bool = False
    least: int = 0
    wraps: bool = False
    spare: int = 0


class State(str):
    """A cell that has its state's colour."""


def console(*, stderr: bool = False) -> Console:
    """A pipe or a file has no width, so nothing is cut there."""
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() or "COLUMNS" in os.environ else _UNLIMITED
    return Console(file=stream, highlight=False, markup=False, emoji=False, width=width)


def plain(words: object, style: str = "") -> Text:
    style = _STYLES.get(words, "dim") if isinstance(words, State) else style
    return Text("\n".join(map(printable, str(words).split("\n"))), style=style)


def fit(
    columns: Sequence[Column], natural: Sequence[int], room: int, empty: Sequence[int] = ()
) -> dict[int, int]:
    """The width of each column that is shown, by its position. The `empty` are left out first."""
    widths = {at: min(natural[at], c.least or _UNLIMITED) for at, c in enumerate(columns)}

    def left() -> int:
        return room - sum(widths.values()) - _GAP * (len(widths) - 1)

    for at in empty:
        if sum(natural[at] + _GAP for at in widths) - _GAP > room and len(widths) > 1:
            del widths[at]
    for at in sorted(widths, key=lambda at: (columns[at].spare, at), reverse=True):
        if left() < 0 and columns[at].spare:
            del widths[at]
    while left() < 0 and max(widths.values()) > 4:
        widths[max(widths, key=widths.__getitem__)] -= 1
    if sum(natural[at] - widths[at] for at in widths) <= left():
        return {at: natural[at] for at in widths}
    while left() > 0:
        short = (at for at in widths if widths[at] < natural[at])
        widths[min(short, key=lambda at: widths[at] / (columns[at].least or 1))] += 1
    return widths


def table(columns: Sequence[Column], rows: Iterable[Sequence[object]]) -> Table:
    cells = [[plain(column.name) for column in columns], *(list(map(plain, row)) for row in rows)]
    natural = [
        max(cell_len(line) for cell in column for line in cell.plain.split("\n"))
        for column in zip(*cells, strict=True)
    ]
    empty = [at for at in range(len(columns)) if not any(row[at].plain for row in cells[1:])]
    widths = fit(columns, natural, console().width, empty if cells[1:] else ())
    grid = Table(box=None, pad_edge=False, padding=(0, _GAP // 2), header_style="bold")
    for at, width in widths.items():
        cut = columns[at].least and not columns[at].wraps
        grid.add_column(
            cells[0][at],
            justify="right" if columns[at].right else "left",
            max_width=width,
            no_wrap=bool(cut),
            overflow="ellipsis" if cut else "fold",
        )
    for row in cells[1:]:
        grid.add_row(*(row[at] for at in widths))
    return grid


def print_rows(columns: Sequence[Column], rows: Iterable[Sequence[str]]) -> bool:
    """Print a table of any length. Returns whether it had a row."""
    rest = iter(rows)
    first = list(islice(rest, _MOST_FITTED + 1))
    if first and len(first) <= _MOST_FITTED and console().width != _UNLIMITED:
        console().print(table(columns, first))
    elif first:  # Plain lines, as wide as the first ones.
        names = [column.name for column in columns]
        natural = [max(map(len, column)) for column in zip(names, *first, strict=True)]
        widths = fit(columns, natural, console().width)
        for row in chain([names], first, rest):
            cells = (
                (row[at].rjust if columns[at].right else row[at].ljust)(width)
                for at, width in widths.items()
            )
            print(printable((" " * _GAP).join(cells)).rstrip())
    return bool(first)
