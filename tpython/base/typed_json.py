"""Turn typed values into JSON, and JSON from anywhere back into checked, typed values."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Mapping
from functools import cache
from types import UnionType
from typing import Annotated, Any, ForwardRef, Literal, TypeVar, Union, get_args, get_origin

_T = TypeVar("_T")
_Decoder = Callable[[Any], Any]
_LARGEST = 1e100  # Any arithmetic works below this. It also keeps out NaN and infinity.
# JSON can spell half of a character. Only those that stand for a file name's bytes are text.
_HALF_A_CHARACTER = "[\ud800-\udc7f\udd00-\udfff]"


class MismatchError(ValueError):
    """The JSON does not have the type that was asked for."""


def _date(seconds: float) -> float:
    if not 0 <= seconds < 1e11:
        raise MismatchError("not a date")
    return seconds


UnixTime = Annotated[float, _date]


def encode(value: Any) -> Any:
    """What `json.dumps` should write. A NamedTuple becomes a table of its fields.

    Fields at their default are left out, so the default of a stored field may never change.
    """
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if not isinstance(value, (tuple, list, frozenset)):
        return value
    defaults = getattr(value, "_field_defaults", None)
    if defaults is None:
        return [encode(item) for item in value]
    return {
        name: encode(field)
        for name, field in zip(value._fields, value, strict=True)  # type: ignore[union-attr]
        if name not in defaults or field != defaults[name]
    }


def decode(kind: type[_T], data: object, *, forgiving: bool = False) -> _T:
    """The reverse of `encode`. Raises MismatchError.

    `kind` is made of NamedTuples, tuples, lists, frozensets, dicts, unions, literals, text,
    numbers, truth values, None and Any. Of a union's members, the first that fits is taken.
    `Annotated[KIND, check]` also passes the value through `check`, which may raise ValueError.

    Fields that a NamedTuple lacks are passed over, since a later release may have added them.
    With `forgiving`, so are fields that do not fit, which then have their defaults.
    """
    try:
        return _decoder(kind, forgiving)(data)  # type: ignore[no-any-return, arg-type]
    except ValueError as error:
        raise MismatchError(str(error)) from None


@cache
def _decoder(kind: Any, forgiving: bool) -> _Decoder:
    if kind in _SIMPLE:
        return _SIMPLE[kind]
    if hasattr(kind, "_fields"):
        return _named_tuple(kind, forgiving)
    origin, members = get_origin(kind), get_args(kind)
    if origin is Literal:
        return lambda data: _one_of(members, data)
    if origin is Annotated:
        plain, check = _decoder(members[0], forgiving), members[1]
        return lambda data: check(plain(data))
    parts = [_decoder(member, forgiving) for member in members if member is not ...]
    if origin in (Union, UnionType):
        return lambda data: _first_that_fits(parts, data)
    if origin in (dict, Mapping):
        key, item = parts
        return lambda data: {key(k): item(v) for k, v in _exactly(dict, data).items()}
    if origin is tuple and ... not in members:
        return lambda data: tuple(part(x) for part, x in zip(parts, _list(data), strict=True))
    if origin in (tuple, list, frozenset):
        return lambda data: origin(map(parts[0], _list(data)))
    raise TypeError(f"JSON cannot hold a {kind}")


def _named_tuple(kind: Any, forgiving: bool) -> _Decoder:
    # A field's decoder is made when the field is first met, since most are never stored.
    decoders: dict[str, _Decoder] = {}
    required = frozenset(kind._fields).difference(kind._field_defaults)

    def decode_fields(data: Any) -> Any:
        fields = {}
        for name, value in _exactly(dict, data).items():
            if name not in decoders:
                if name not in kind._fields:
                    continue
                decoders[name] = _decoder(_annotation(kind, name), forgiving)
            try:
                fields[name] = decoders[name](value)
            except ValueError as error:
                if not forgiving:
                    raise MismatchError(f"{name}: {error}") from None
        if not required.issubset(fields):
            raise MismatchError(f"{min(required.difference(fields))} is missing")
        return kind(**fields)

    return decode_fields


def _annotation(kind: Any, name: str) -> Any:
    """One field's type. `typing.get_type_hints` would evaluate them all."""
    hint = kind.__annotations__[name]
    if isinstance(hint, ForwardRef):
        return eval(hint.__forward_arg__, vars(sys.modules[kind.__module__]))
    return hint


def _exactly(kind: type, data: Any) -> Any:
    if type(data) is not kind:
        raise MismatchError(f"{type(data).__name__} instead of {kind.__name__}")
    return data


def _list(data: Any) -> Any:
    return data if isinstance(data, tuple) else _exactly(list, data)


def _text(data: Any) -> Any:
    if not _exactly(str, data).isascii() and re.search(_HALF_A_CHARACTER, data):
        raise MismatchError("broken text")
    return data


def _number(data: Any) -> Any:
    if type(data) not in (int, float) or not abs(data) < _LARGEST:
        raise MismatchError("not a usable number")
    return data


def _one_of(choices: tuple[Any, ...], data: Any) -> Any:
    if not any(type(data) is type(choice) and data == choice for choice in choices):
        raise MismatchError(f"not one of {choices}")
    return data


def _first_that_fits(decoders: list[_Decoder], data: Any) -> Any:
    problems = []
    for decoder in decoders:
        try:
            return decoder(data)
        except ValueError as error:
            problems.append(str(error))
    raise MismatchError(problems[0])


_SIMPLE: dict[Any, _Decoder] = {
    Any: lambda data: data,
    str: _text,
    float: _number,
    int: lambda data: _number(_exactly(int, data)),
    bool: lambda data: _exactly(bool, data),
    type(None): lambda data: _exactly(type(None), data),
}
