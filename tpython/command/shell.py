"""Words, lines and whole scripts that bash and zsh both read back exactly as they were meant."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from tpython.base import secrets
from tpython.model import Plan

_ESCAPES = {"\n": r"\n", "\t": r"\t", "\r": r"\r", "'": r"\'", "\\": "\\\\", "!": r"\x21"}
# In a plan, placeholders for paths that are known only when the script runs.
WORKSPACE, LIBRARY = "/@tpython-workspace@", "/@tpython-library@"
_PLACEHOLDER = "/@tpython-(workspace|library)@"


@lru_cache(maxsize=1024)  # The scripts of a sweep's points have mostly the same words.
def quote(word: str) -> str:
    """One line, whatever the word holds. zsh expands a bare leading `=`."""
    if re.fullmatch(r"[\w@%+:,./-][\w@%+=:,./-]*", word, re.ASCII) and ":=" not in word:
        return word
    if word.isprintable():
        return "'" + word.replace("'", "'\\''") + "'"
    return "$'" + "".join(map(_escape, word)) + "'"


def _escape(char: str) -> str:
    if char in _ESCAPES:
        return _ESCAPES[char]
    return char if char.isprintable() else "".join(rf"\x{byte:02x}" for byte in os.fsencode(char))


def join(words: Iterable[str]) -> str:
    return " ".join(map(quote, words))


def assignments(env: Mapping[str, str]) -> list[str]:
    """A secret is taken from the shell. Names that no shell could assign are left out."""
    return [
        f'{name}="${name}"'
        if secrets.is_secret(name, value)
        else f"{name}={value and quote(value)}"
        for name, value in env.items()
        if name.isidentifier() and name.isascii()
    ]


def one_line(plan: Plan, here: str) -> str:
    """The plan as one line to paste in the directory `here`."""
    command = " ".join([*assignments(plan.env), join(plan.argv)])
    return command if plan.cwd == here else f"(cd {quote(plan.cwd)} && {command})"


def quote_with_paths(value: str) -> str:
    """Like `quote`, for a word that may hold a placeholder."""
    texts = re.split(_PLACEHOLDER, value)[::2]
    variables = [f'"${name}"' for name in re.findall(_PLACEHOLDER, value)]
    parts = zip(texts, [*variables, ""], strict=True)
    return "".join((quote(text) if text else "") + variable for text, variable in parts) or "''"


def command(plan: Plan, separator: str = " ") -> str:
    settings = [
        f"{name}={quote_with_paths(value)}"
        if re.search(_PLACEHOLDER, value)
        else "".join(assignments({name: value}))
        for name, value in plan.env.items()
    ]
    return separator.join([*filter(None, settings), " ".join(map(quote_with_paths, plan.argv))])


def finish_lines(finish: Sequence[str]) -> list[str]:
    return [f'finish() {{ {join(finish)} "$workspace"; }}', "trap finish EXIT"]


def script(
    plan: Plan,
    dialect: str,
    *,
    title: str,
    before: Sequence[str],
    log: str,
    finish: Sequence[str],
) -> str:
    """The whole run: what `--taskset_debug` prints, and what each run saves.

    `before` holds lines of shell. The command `finish` takes the workspace at the end.
    """
    lines = [f"#!/usr/bin/env {dialect}", f"# {title}", "set -o pipefail", "", *before]
    lines += [
        "# Clear up, however the job ends.",
        *finish_lines(finish),
        "trap : HUP INT TERM",
        "",
        f"cd {quote_with_paths(plan.cwd)} || exit 125",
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
