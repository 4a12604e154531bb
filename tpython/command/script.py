"""The whole run as a script: what `--taskset_debug` prints, and what each run saves."""

from __future__ import annotations

from collections.abc import Sequence

from tpython.command.shell import assignments, join, quote
from tpython.model import Plan

# In a plan, a placeholder for the workspace's path, which is known only when the script runs.
WORKSPACE = "/@tpython-workspace@"


def word(value: str) -> str:
    """Like `quote`, for a word that may hold the WORKSPACE placeholder."""
    return (
        '"$workspace"'.join(quote(part) if part else "" for part in value.split(WORKSPACE)) or "''"
    )


def command(plan: Plan, separator: str = " ") -> str:
    settings = [
        f"{name}={word(value)}" if WORKSPACE in value else "".join(assignments({name: value}))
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
    finish: Sequence[str] = (),
) -> str:
    """`before` holds lines of shell. The command `finish` takes the workspace at the end."""
    lines = [f"#!/usr/bin/env {dialect}", f"# {title}", "set -o pipefail", "", *before]
    if finish:
        lines += [
            "# Clear up the workspace, however the job ends.",
            *finish_lines(finish),
            "trap : HUP INT TERM",
        ]
    lines += [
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
