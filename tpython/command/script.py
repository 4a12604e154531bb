"""The whole run as a script: what `--taskset_debug` prints, and what each run saves."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tpython.command.shell import assignments, join, quote
from tpython.model import Plan

# In a plan, placeholders for paths that are known only when the script runs.
WORKSPACE, LIBRARY = "/@tpython-workspace@", "/@tpython-library@"
_PLACEHOLDER = "/@tpython-(workspace|library)@"


def word(value: str) -> str:
    """Like `quote`, for a word that may hold a placeholder."""
    texts = re.split(_PLACEHOLDER, value)[::2]
    variables = [f'"${name}"' for name in re.findall(_PLACEHOLDER, value)]
    parts = zip(texts, [*variables, ""], strict=True)
    return "".join((quote(text) if text else "") + variable for text, variable in parts) or "''"


def command(plan: Plan, separator: str = " ") -> str:
    settings = [
        f"{name}={word(value)}"
        if re.search(_PLACEHOLDER, value)
        else "".join(assignments({name: value}))
        for name, value in plan.env.items()
    ]
    return separator.join([*filter(None, settings), " ".join(map(word, plan.argv))])


def finish_lines(finish: Sequence[str]) -> list[str]:
    return [f'finish() {{ {join(finish)} "$workspace"; }}', "trap finish EXIT"]


def render(
    plan: Plan,
    dialect: str,
    *,
    title: str,
    before: Sequence[str],
    log: str,
    finish: Sequence[str],
) -> str:
    """`before` holds lines of shell. The command `finish` takes the workspace at the end."""
    lines = [f"#!/usr/bin/env {dialect}", f"# {title}", "set -o pipefail", "", *before]
    lines += [
        "# Clear up, however the job ends.",
        *finish_lines(finish),
        "trap : HUP INT TERM",
        "",
        f"cd {word(plan.cwd)} || exit 125",
        "run() {",
        "  " + command(plan, " \\\n  "),
        "}",
    ]
    if log:
        tee = f"tee -i -a {quote(log)}"
        lines += [
            *(["unsetopt multios"] if dialect == "zsh" else []),
            "# Log both streams, and keep them apart.",
            f"{{ run 2>&1 >&3 3>&- | {tee} >&2; }} 3>&1 | {tee}",
        ]
    else:
        lines.append("run")
    return "\n".join([*lines, "exit $?", ""])
