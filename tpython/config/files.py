"""Read the text and TOML files that people write, however their editor saved them."""

from __future__ import annotations

import io
import json
import os
import re
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from tpython.base.errors import TpythonError, did_you_mean, usage

_T = TypeVar("_T")
MOST_BYTES, _MOST_TOML = 64 << 20, 16 << 20
_DEEPEST, _LARGEST_NUMBER = 32, 10**100
_LONG_KEY = r"""(?:\.[ \t]*(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*){200}"""
_TYPE_NAMES = {
    str: "a string",
    int: "a whole number",
    bool: "true or false",
    dict: "a table",
    list: "a list",
}


def read_text(path: str, most: int = MOST_BYTES) -> str:
    """The file's text, with plain newlines."""
    try:
        with open(path, "rb") as file:
            content = file.read(most + 1)
    except OSError as error:
        raise usage(f"cannot read {path}: {error.strerror}.", "Check the path.") from None
    _refuse_above(most, len(content), path)
    try:
        # UTF-8, unless its first bytes say UTF-16 or UTF-32. Any other guess could change a word.
        text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except UnicodeDecodeError as error:
        raise _not_text(path, error.object.count(b"\n", 0, error.start) + 1) from None
    if "\0" in text:
        raise _not_text(path, text.count("\n", 0, text.index("\0")) + 1)
    return os.fsdecode(text.encode())  # In any locale, its words reach a job as UTF-8.


def _not_text(path: str, line: int) -> TpythonError:
    return usage(f"{path}, line {line}: this is not UTF-8 text.", "Save the file as UTF-8.")


def _refuse_above(most: int, size: int, path: str) -> None:
    if size > most:
        raise usage(
            f"{path} is larger than the limit of {most >> 20} MiB.", "Is it the right file?"
        )


def parse_toml(text: str, path: str, floats: Callable[[str], Any] = float) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    _refuse_above(_MOST_TOML, len(text), path)
    try:
        if re.search(_LONG_KEY, text):  # The parser's time and memory grow with its square.
            raise RecursionError
        _check_size(data := tomllib.loads(text, parse_float=floats), _DEEPEST)
    except tomllib.TOMLDecodeError as error:
        fix = 'Mend that line. Text needs straight quotes, as in key = "value".'
        raise usage(f"{path} is not valid TOML: {error}.", fix) from None
    except RecursionError:
        raise usage(
            f"{path} has a key or list over {_DEEPEST} levels deep.", "Flatten it."
        ) from None
    except ValueError:
        raise usage(f"{path} has a number of over 100 digits.", "Put it in quotes.") from None
    return data


def _check_size(value: object, levels: int) -> None:
    if levels < 0:
        raise RecursionError
    if isinstance(value, int) and abs(value) >= _LARGEST_NUMBER:
        raise ValueError
    if isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            _check_size(item, levels - 1)


class Table:
    """A TOML table whose complaints name the file and the key."""

    def __init__(self, path: str, data: Mapping[str, Any], prefix: str = "") -> None:
        self.path, self.data, self.prefix = path, data, prefix

    def wrong(self, key: str, expected: str) -> TpythonError:
        return usage(
            f"{self.path}: {self.prefix}{key} must be {expected}, not {self.data.get(key)!r}.",
            "Change it, or remove it.",
        )

    def allow(self, known: Collection[str]) -> None:
        for key in self.data:
            if key not in known:
                fix = did_you_mean(key, known, cutoff=0).strip()
                raise usage(f"{self.path}: unknown key {self.prefix}{key}.", fix)

    def get(self, key: str, kind: type[_T], default: _T) -> _T:
        value = self.data.get(key, default)
        if key in self.data and type(value) is not kind:
            raise self.wrong(key, _TYPE_NAMES[kind])
        return value  # type: ignore[no-any-return]

    def items(self, key: str, kind: type[_T]) -> tuple[_T, ...]:
        values = self.data.get(key, [])
        if not isinstance(values, list) or any(type(value) is not kind for value in values):
            raise self.wrong(key, f"a list in which each item is {_TYPE_NAMES[kind]}")
        return tuple(values)

    def convert(self, key: str, parse: Callable[[str], _T]) -> _T:
        """A value read by `parse`, whose ValueError says what it expects."""
        try:
            return parse(str(self.data[key]))
        except ValueError as error:
            raise self.wrong(key, str(error)) from None

    def table(self, key: str) -> Table:
        return Table(self.path, self.get(key, dict, {}), f"{self.prefix}{key}.")

    def tables(self, key: str) -> list[Table]:
        return [Table(self.path, data, f"{self.prefix}{key}.") for data in self.items(key, dict)]
