"""A table as Markdown or LaTeX, and curves for the terminal. Users' text stays text."""

from __future__ import annotations

import os
import re
import shutil
import sys
import unicodedata
from collections.abc import Sequence
from itertools import cycle

from tpython.base.text import printable
from tpython.sweeps.metrics import CurvePoints

MARKERS = "*o+x#@%~"  # One for each curve, so that they differ without colour too.
_COLOURS = ("blue", "red", "green", "magenta", "cyan", "orange")
_LATEX = {
    **{char: f"\\{char}" for char in "#$%&_{}"},
    **{char: f"{{{char}}}" for char in "[*"},  # A row must not start with these.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "'": r"\textquotesingle{}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
}
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi".split()
_GREEK += "mathrm{o} pi rho varsigma sigma tau upsilon phi chi psi omega".split()
_LATEX |= {chr(0x3B1 + at): f"$\\{name}$" for at, name in enumerate(_GREEK)}


def markdown(rows: Sequence[Sequence[str]], right: Sequence[bool]) -> str:
    """The first row is the header."""
    special = r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])"
    lines = [[re.sub(special, r"\\\g<0>", printable(cell)) for cell in row] for row in rows]
    lines.insert(1, ["---:" if is_right else "---" for is_right in right])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def latex(rows: Sequence[Sequence[str]], right: Sequence[bool]) -> str:
    """The first row is the header. It needs the package booktabs."""
    header, *body = (" & ".join(map(_as_latex, row)) + r" \\" for row in rows)
    start = rf"\begin{{tabular}}{{{''.join('r' if is_right else 'l' for is_right in right)}}}"
    lines = [start, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines)


def _as_latex(cell: str) -> str:
    def one(char: str) -> str:
        parts = unicodedata.normalize("NFD", char)
        is_known = char < "\u0180" and re.fullmatch("[ -~ßøØæÆ°µ][\u0300-\u030c\u0327]?", parts)
        return _LATEX.get(char, char if is_known else f"U+{ord(char):04X}")  # Or pdflatex stops.

    return re.sub("-(?=-)", "-{}", "".join(map(one, printable(cell))))  # `--` would be a dash.


def plot(title: str, curves: Sequence[tuple[str, CurvePoints]]) -> str:
    """The legend stands below, where it hides no curve."""
    import plotext

    plotext.clear_figure()
    plotext.theme("clear")
    plotext.limit_size(False, False)
    plotext.plot_size(min(shutil.get_terminal_size().columns, 120), 16)
    lines = []
    for (label, points), marker, colour in zip(curves, MARKERS, cycle(_COLOURS)):
        plotext.plot(*map(list, zip(*points, strict=True)), marker=marker, color=colour)
        lines.append(f"{plotext.colorize(marker, colour)} {printable(label)}")
    drawn = "\n".join([printable(title), plotext.build().rstrip("\n"), *lines])
    if not sys.stdout.isatty() or os.environ.get("NO_COLOR"):
        drawn = re.sub(r"(?m) +$", "", plotext.uncolorize(drawn))
    return drawn
