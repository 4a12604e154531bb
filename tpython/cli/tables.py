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

from tpython.base.text import printable, say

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


def _shown(
    columns: Sequence[Column], rows: Sequence[Sequence[object]], room: int
) -> tuple[list[int], bool]:
    """The positions of the columns to show, and whether they fit.

    Empty ones are left out first, and then spare ones.
    """
    natural = {
        at: max(cell_len(line) for cell in cells for line in str(cell).split("\n"))
        for at, cells in enumerate(zip((column.name for column in columns), *rows, strict=True))
    }
    least = {at: min(width, columns[at].least or width) for at, width in natural.items()}
    shown = list(natural)

    def fits(widths: dict[int, int]) -> bool:
        return sum(widths[at] + _GAP for at in shown) - _GAP <= room or len(shown) == 1

    for at in natural:
        if rows and not any(str(row[at]) for row in rows) and not fits(natural):
            shown.remove(at)
    for at in sorted(shown, key=lambda at: (columns[at].spare, at), reverse=True):
        if columns[at].spare and not fits(least):
            shown.remove(at)
    return shown, fits(least)


def table(columns: Sequence[Column], rows: Sequence[Sequence[object]]) -> Table:
    """rich narrows the widest of the columns that may shrink."""
    shown, _ = _shown(columns, rows, console().width)
    grid = Table(box=None, pad_edge=False, padding=(0, _GAP // 2), header_style="bold")
    for name, right, least, wraps, _ in (columns[at] for at in shown):
        grid.add_column(
            plain(name),
            justify="right" if right else "left",
            no_wrap=not least,
            overflow="fold" if wraps else "ellipsis",
        )
    for row in rows:
        cells = [plain(row[at]) for at in shown]
        for at, cell in zip(shown, cells, strict=True):
            cell.no_wrap = not columns[at].wraps
        grid.add_row(*cells)
    return grid


def print_rows(columns: Sequence[Column], rows: Iterable[Sequence[str]]) -> bool:
    """Print a table of any length. Returns whether it had a row."""
    rest = iter(rows)
    first = list(islice(rest, _MOST_FITTED + 1))
    if not first:
        return False
    names, (shown, fits) = [c.name for c in columns], _shown(columns, first, console().width)
    # Where the last column is no text that can give way, rich would cut numbers short.
    may_shrink = fits or columns[-1].wraps
    if may_shrink and len(first) <= _MOST_FITTED and console().width != _UNLIMITED:
        console().print(table(columns, first))
    else:  # Plain lines, as wide as the first ones.
        widths = [max(map(len, column)) for column in zip(names, *first, strict=True)]
        for row in chain([names], first, rest):
            cells = (
                (row[at].rjust if columns[at].right else row[at].ljust)(widths[at]) for at in shown
            )
            print(printable((" " * _GAP).join(cells)).rstrip())
    sys.stdout.flush()
    filled = (at for at in range(len(columns)) if any(row[at] for row in first))
    if left_out := [names[at] for at in filled if at not in shown]:
        say(f"no room for {', '.join(left_out)}.\nAdd `| less -S` to see every column.")
    return True
