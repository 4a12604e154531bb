"""The one decoder of stored files, claims and other servers' messages."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpython.base.typed_json import MismatchError, UnixTime, decode, encode


class Inner(NamedTuple):
    name: str
    size: int | Literal["auto"] | None = None


class Outer(NamedTuple):
    first: Inner
    others: tuple[Inner, ...] = ()
    by_name: Mapping[str, list[Inner]] = {}
    pair: tuple[str, bool] = ("", False)
    cpus: frozenset[int] = frozenset()
    when: UnixTime = 0
    free: Any = None


INNER = st.builds(Inner, st.text(), st.none() | st.just("auto") | st.integers(-(2**64), 2**64))
OUTER = st.builds(
    Outer,
    INNER,
    st.lists(INNER, max_size=2).map(tuple),
    st.dictionaries(st.text(), st.lists(INNER, max_size=2), max_size=2),
    st.tuples(st.text(), st.booleans()),
    st.frozensets(st.integers(0, 9)),
    st.floats(0, 2e9),
    st.none(),
)
JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from([*Outer._fields, *Inner._fields]), inner, max_size=3)
    ),
    max_leaves=8,
)


@given(OUTER)
def test_a_value_comes_back_as_it_was(value):
    assert decode(Outer, json.loads(json.dumps(encode(value)))) == value


@given(JSON, st.booleans())
def test_any_json_gives_the_type_or_a_mismatch(data, forgiving):
    with suppress(MismatchError):
        assert isinstance(decode(Outer, data, forgiving=forgiving).first.name, str)


@pytest.mark.parametrize(
    "wrong",
    [
        {"others": [{"size": 1}]},
        {"others": [{"name": "a", "size": True}]},
        {"others": [{"name": "a", "size": 1.5}]},
        {"others": [{"name": "a", "size": 10**400}]},
        {"others": [{"name": "\ud800"}]},
        {"others": "ab"},
        {"by_name": []},
        {"pair": ["a"]},
        {"pair": ["a", 1]},
        {"when": float("nan")},
        {"when": 1e12},
    ],
)
def test_a_wrong_field_is_named_or_if_forgiven_has_its_default(wrong):
    data = {"first": {"name": "a"}, **wrong}
    with pytest.raises(MismatchError, match=next(iter(wrong))):
        decode(Outer, data)
    if "size" not in str(wrong):
        assert decode(Outer, data, forgiving=True) == Outer(Inner("a"))


def test_unknown_fields_are_passed_over_and_a_file_name_may_hold_any_byte():
    assert decode(Inner, {"name": "\udcff", "later": 1}) == Inner("\udcff")
