"""Which words can name a server, and the parts of the exchange that need no server."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpython.servers import divide_sweep, messages
from tpython.servers.ssh import wire


@pytest.fixture
def logins(me):
    """A file that exists once anything has called ssh."""
    me.write("../bin/ssh", f"#!/bin/sh\ntouch {me.home}/called\nexit 255\n").chmod(0o755)
    me.env["PATH"] = f"{me.home}/bin:{me.env['PATH']}"
    return me.home / "called"


@pytest.mark.parametrize("name", ["-oProxyCommand=true", "-v", "a b", "$(true)", "all"])
def test_a_name_that_ssh_could_misread_never_reaches_it(me, logins, name):
    me.settings(f'[hosts."{name}"]')
    for words in (["status", "--host", "all"], [f"--host={name}", "probe.py"]):
        assert "cannot be a host's name" in me.refused(*words, code=2)
    assert not logins.exists()


def test_a_server_must_be_in_the_settings(me, logins):
    me.settings("[hosts.gpu1]")
    assert "Did you mean gpu1" in me.refused("--host", "gpu2", "probe.py", code=2)
    for words in (["--host=-v", "probe.py"], ["logs", "--", "-v:1"], ["kill", "other:1"]):
        me.refused(*words, code=2)
    assert not logins.exists()


@pytest.mark.parametrize(
    "content", ["[hosts.s1]", 'host = "s1"', '[launch]\nhost = "s1"', '[launch]\nenv = ["TOKEN"]']
)
def test_a_project_cannot_name_a_host(me, logins, content):
    me.settings("[hosts.s1]")
    me.write(".tpython.toml", content)
    assert ".tpython.toml" in me.refused("probe.py", code=2)
    assert not logins.exists()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("[hosts.gpu.lab.org]", 'hosts."gpu.lab'),
        ('[hosts.s1]\npyton = "/bin/python"', "python"),
        ('[hosts.s1]\npython = "envs/python"', "starts with / or ~/"),
        ('[hosts.s1]\nroots = "/data"', "roots"),
        ('[hosts.s1]\naddress = "-x"', "address"),
        ('hosts = ["s1"]', "hosts"),
    ],
)
def test_a_wrong_table_is_named(me, logins, content, words):
    me.settings(content)
    assert words in me.refused("status", "--host", "all", code=2)
    assert not logins.exists()


@given(st.lists(st.dictionaries(st.text(), st.binary(max_size=50)), max_size=5), st.integers(1, 40))
def test_messages_survive_any_cutting_of_the_stream(contents, step):
    sent = [messages.Files(dict.fromkeys(files, 0o644), files) for files in contents]
    stream = b"".join(map(wire.encode, sent))
    reader, received = wire.Reader(), []
    for at in range(0, len(stream), step):
        reader.buffer += stream[at : at + step]
        received += [frame.read_as(messages.Files) for frame in iter(reader.next, None)]
    assert received == sent


@given(st.integers(0, 40), st.lists(st.integers(1, 16), min_size=1, max_size=8), st.integers(0, 8))
def test_the_shares_of_max_parallel_add_up_to_it(spare, weights, busy):
    busy = list(range(len(weights)))[:busy]
    shares = divide_sweep.share_out(len(busy) + spare, dict(enumerate(weights)), busy)
    assert sum(shares.values()) == len(busy) + spare
    assert all(shares[server] for server in busy)


@given(st.integers(0, 300), st.lists(st.integers(0, 16), min_size=1, max_size=12).filter(any))
def test_points_are_dealt_in_proportion(count, weights):
    dealt = divide_sweep.deal(count, dict(enumerate(weights)))
    assert len(dealt) == count
    assert all(weights[server] for server in dealt)
    rounds = Counter(divide_sweep.deal(count * sum(weights), dict(enumerate(weights))))
    assert [rounds[server] for server in range(len(weights))] == [count * w for w in weights]
