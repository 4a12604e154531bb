"""What release 0.2 stores still opens. Never regenerate this fixture: add another beside it.

It is an archive, since it has links and the hook's binary index. Job 1 has succeeded. After an
edit, 2 and 3 are the sweep `s` with one failure, 4 is held, and 5 waits for it. The sweep `wide`
ran on s1.
"""

import hashlib
import marshal
import os
import tarfile

import pytest
from bed.lab import BIN, REPOSITORY


def key(*words):
    return hashlib.sha256("\0".join(map(str, words)).encode()).hexdigest()[:16]


def rename_record(folder, *words):
    """A record's name follows from its project's path."""
    (record,) = folder.glob("*.json")
    record.rename(record.with_stem(key(*words)))


@pytest.fixture
def stored(me, lab):
    places = {"@LAB@": lab.root, "@BIN@": BIN, "@HOST@": os.uname().nodename}

    def filled(value):
        if isinstance(value, str):
            for placeholder, place in places.items():
                value = value.replace(placeholder, str(place))
        elif isinstance(value, dict):
            return dict(map(filled, value.items()))
        elif isinstance(value, (list, tuple, set, frozenset)):
            return type(value)(map(filled, value))
        return value

    with tarfile.open(REPOSITORY / "tests/fixtures/v2/lab.tar.gz") as archive:
        for member in archive:
            path = lab.root / filled(member.name)
            if member.isdir():
                path.mkdir(parents=True, exist_ok=True)
            elif member.issym():
                path.symlink_to(filled(member.linkname))
            else:
                content = archive.extractfile(member).read()
                if path.name == "index":
                    path.write_bytes(marshal.dumps(filled(marshal.loads(content)), 4))
                else:
                    path.write_text(filled(content.decode()))
                path.chmod(member.mode)
    rename_record(me.state / "sweeps", me.project, "s")
    rename_record(me.state / "spread", me.project, "wide")
    me.write("net.py", "WORD = 'today'")
    me.write("run.yaml", "a: 2")
    return me


def test_records_snapshots_and_sweeps(stored):
    me = stored
    assert [(job["state"], job["cause"]) for job in me.jobs()[:3]] == [
        *[("succeeded", None)] * 2,
        ("failed", "ValueError: bad point"),
    ]
    assert [point["metrics"]["loss"] for point in me.json("results", "s")["points"]] == [1, 2]
    assert me.run("rerun", "1").stdout == "first a: 1 loss=0\n"
    me.run("sweep", "--resume", "s", "--wait", code=1)
    assert "second a: 1 loss=2" in me.log()


def test_waiting_jobs_run_with_their_own_hook(stored):
    stored.run("release", "4")
    stored.run("wait", "4", "5")
    assert "second a: 1 loss=4" in stored.log(4)
    assert "second a: 1 loss=5" in stored.log(5)


def test_a_sweep_on_another_server_and_the_code_that_it_received(servers, stored):
    me, server = stored, servers["s1"]
    rename_record(server.home / ".local/state/tpython/sweeps", server.project, "wide")
    rename_record(server.home / ".local/state/tpython/received", server.project)
    assert me.json("show", "wide")["sweep"]["counts"] == {"succeeded": 1, "failed": 1}
    result = me.run("sweep", "wide.toml", "--host", "s1", "--wait", code=1)
    assert "1 already succeeded" in result.stderr
    assert "today a: 2 loss=2" in me.log("s1:3")
