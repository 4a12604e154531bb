"""Read the text and TOML files that people write, however their editor saved them."""

from __future__ import annotations

import codecs
import os
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from tpython.errors import TpythonError, did_you_mean, usage

_T = TypeVar("_T")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_TYPE_NAMES = {
    str: "a string",
    int: "a whole number",
    bool: "true or false",
    dict: "a table",
    list: "a list",
}


def read_text(path: str) -> str:
    """The file's text, with plain newlines."""
    try:
        with open(path, "rb") as file:
            content = file.read()
    except OSError as error:
        raise usage(f"cannot read {path}: {error.strerror}.", "Check the path.") from None
    encoding = next((name for mark, name in _MARKS if content.startswith(mark)), "utf-8-sig")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        text = content[: error.start].decode(encoding, "ignore") + "\0"
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise usage(f"{path}, line {line}: this is not UTF-8 text.", "Save the file as UTF-8.")
    return os.fsdecode(text.encode())  # In any locale, its words reach a job as UTF-8.


def parse_toml(text: str, path: str, floats: Callable[[str], Any] = float) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        return tomllib.loads(text, parse_float=floats)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise usage(
            f"{path} is not valid TOML: {error}.",
            'Mend that line. Text needs straight quotes, as in key = "value".',
        ) from None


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
