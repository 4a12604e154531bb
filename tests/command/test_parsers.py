"""Properties of the parsers: command lines, sizes, times, CPU lists, metadata and claims."""

import json
import os
import subprocess
from contextlib import suppress

import pytest
from bed import needs
from hypothesis import given, settings
from hypothesis import strategies as st

from topology import cpulist
from tpython.base import units
from tpython.base.errors import TpythonError
from tpython.command import metadata, shell, split
from tpython.config.files import parse_toml
from tpython.config.flags import FLAGS
from tpython.gpus import claims
from tpython.gpus.claims import Claim, Waiter

WORDS = st.binary(max_size=12).map(lambda raw: os.fsdecode(raw.replace(b"\0", b""))) | st.text(
    "-=$'\"\\ !~*a1\n", max_size=6
)
FLAG_LIKE = st.sampled_from(
    [*(f"--{name}" for name in FLAGS), "--", "-m", "-c", "0", "0-3", "a.py"]
)


@given(st.lists(WORDS | FLAG_LIKE))
def test_only_the_fixed_words_are_taken_from_a_script(args):
    own = [arg for arg in args if arg not in split.AFTER_SCRIPT]
    assert split.split_launch(["a.py", *own])["args"] == tuple(own)
    assert split.split_launch(["--", "a.py", *args])["args"] == tuple(args)


@settings(max_examples=500)
@given(st.lists(WORDS | FLAG_LIKE, max_size=6))
def test_any_command_line_is_split_or_refused_without_inventing_arguments(words):
    with suppress(TpythonError, split.HelpWantedError):
        assert set(split.split_launch(words)["args"]) <= set(words)


@pytest.mark.parametrize("program", ["bash", "zsh"])
@settings(max_examples=40)
@given(st.lists(WORDS, min_size=1, max_size=20))
def test_quoted_words_read_back_in_both_shells(program, words):
    needs.programs(program)
    line = f"printf '%s\\0' {shell.join(words)}"
    assert "\n" not in line
    assert os.fsdecode(subprocess.check_output([program, "-c", line])).split("\0")[:-1] == words


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [
        ("90s", 90),
        ("45m", 2700),
        ("3d", 259200),
        ("120", 7200),
        ("2:00:00", 7200),
        ("10-0", 864000),
        ("1:30", 90),
    ],
)
def test_times(typed, seconds):
    assert units.parse_time(typed) == seconds


def test_sizes_are_binary_in_every_spelling():
    assert [units.parse_size(size) for size in ("6G", "6gb", "6GiB", "500M", "1.5g")] == [
        6144
    ] * 3 + [500, 1536]


NUMERIC = st.text("0123456789.:,- smhdgGiBe_²٣", max_size=12) | st.sampled_from(["9" * 5000])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from("exp_name include_in_args gpus booking cpus memory since a".split()),
            inner,
        )
    ),
    max_leaves=8,
)


@given(NUMERIC)
def test_a_size_a_time_or_a_cpu_list_is_read_or_refused(typed):
    for parse in (units.parse_size, units.parse_time):
        with suppress(ValueError):
            assert 0 <= parse(typed) < float("inf")
    with suppress(ValueError):
        assert cpulist.parse(cpulist.render(cpulist.parse(typed))) == cpulist.parse(typed)


@given(JSON)
def test_any_metadata_gives_words_or_is_refused(data):
    with suppress(ValueError):
        block = f"__WRITE_META_SEP____START_META__{json.dumps(data)}__END_META__"
        folder, included = metadata.parse(block)
        words = [folder, *(word for name, values in included for word in (name, *values))]
        assert all(isinstance(word, str) and "\0" not in word for word in words)


@given(JSON.map(lambda data: json.dumps(data).encode()) | st.binary(max_size=20))
def test_any_claim_names_known_gpus_or_is_passed_over(content):
    for kind in (Claim, Waiter):
        found = claims.decode(kind, content, {"a": 0, "": 1})
        assert found is None or set(found.gpus) <= {0, 1}


@given(st.text("ab.=[]{}\"'1,\n ", max_size=20))
def test_any_toml_is_a_table_or_is_refused_by_name(content):
    try:
        assert isinstance(parse_toml(content, "a.toml"), dict)
    except TpythonError as error:
        assert "a.toml" in error.cause
