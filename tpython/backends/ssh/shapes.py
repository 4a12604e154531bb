"""Check that another server's answer has the form that was asked for, before any of it is used."""

from __future__ import annotations

import re
from typing import Any

NUMBER = float  # A count, a size or a time, whole or not.
EVERY_KEY = "*"
_LARGEST = 1e11  # Any larger is no date.


def fits(value: Any, shape: Any) -> bool:
    """A shape is a type, None, a range, a function, a tuple of choices, a list of one shape, or a
    dict of the shapes of required keys.
    """
    if isinstance(shape, tuple):
        return any(fits(value, choice) for choice in shape)
    if isinstance(shape, list):
        return isinstance(value, list) and all(fits(item, shape[0]) for item in value)
    if isinstance(shape, dict):
        if not isinstance(value, dict):
            return False
        if EVERY_KEY in shape:
            return all(fits(item, shape[EVERY_KEY]) for item in value.values())
        return all(key in value and fits(value[key], part) for key, part in shape.items())
    if isinstance(shape, range):
        return type(value) is int and value in shape
    if shape is int or shape is NUMBER:
        return type(value) in (int, shape) and abs(value) < _LARGEST
    if shape is str:  # JSON can spell half of a character, which cannot be printed.
        return isinstance(value, str) and not re.search("[\ud800-\udc7f\udd00-\udfff]", value)
    if shape is None:
        return value is None
    return isinstance(value, shape) if isinstance(shape, type) else bool(shape(value))
