"""Shell text that bash and zsh both read back as exactly the same words."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping

from tpython.base import secrets
from tpython.model import Plan

_ESCAPES = {"\n": r"\n", "\t": r"\t", "\r": r"\r", "'": r"\'", "\\": "\\\\", "!": r"\x21"}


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
