"""What release 0.2 stores still opens. Never regenerate this fixture: add another beside it.

It is an archive, since it has links and the hook's binary index. Job 1 has succeeded. After an
edit, 2 and 3 are the sweep `s` with one failure, 4 is held, and 5 waits for it. The sweep `wide`
ran on s1.

In `running.tar.gz`, the code of job 1 has been pruned but for files that others share, 4 is a
reservation that was extended, 5 runs, and someone's process sits idle on GPU 7.
"""

import json

import pytest
from bed.releases import rename_record, store_v2, unpack_v2

from tpython.base import locks
from tpython.jobs import records, reservations
from tpython.process import tree


@pytest.fixture
def stored(me):
    store_v2(me)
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


def test_waiting_jobs_run_their_own_code(stored):
    stored.run("release", "4")
    stored.run("wait", "4", "5")
    assert "second a: 1 loss=4" in stored.log(4)
    assert "second a: 1 loss=5" in stored.log(5)


def test_usage_a_reservations_end_idle_times_and_trimmed_snapshots(me, lab, monkeypatch):
    pid = lab.occupy(me, 7, 900).pid
    unpack_v2(me, "running", {"@TENANT@": f"7 {pid} {tree.birth(pid)}"})
    keepers = [marker.open("r+b") for marker in me.state.glob("hosts/*/active/*")]
    assert [locks.take(keeper.fileno()) for keeper in keepers] == [True] * 2

    job = me.job(5)
    assert job["usage"] == {"cpu_cores": 0, "peak_ram_mib": 9, "gpu_load": 0}
    assert [symptom["kind"] for symptom in job["health"]] == ["silent", "gpu_idle"]
    monkeypatch.setenv("TPYTHON_HOME", str(me.state))
    assert reservations.end_of(records.read(4)) == 1798547954.493839
    me.run("status")
    (idle,) = me.state.glob("hosts/*/idle.json")
    ((since, _, _),) = json.loads(idle.read_text())["processes"].values()
    assert since == 1798540756.9894753

    me.settings("saved_code_cap = '1M'")
    assert "pruned 0 snapshots" in me.run("clean").stderr  # Untrimmed, they would pass the cap.
    assert me.run("rerun", "3").stdout == "shared\n"
    assert "no longer kept" in me.refused("rerun", "1", code=125)

    assert not (me.state / "migrated-to-3").exists()
    for keeper in keepers:
        keeper.close()
    assert me.job(5)["state"] == "lost"
    assert (me.state / "migrated-to-3").exists()


def test_a_sweep_on_another_server_and_the_code_that_it_received(servers, stored):
    me, server = stored, servers["s1"]
    rename_record(server.home / ".local/state/tpython/sweeps", server.project, "wide")
    rename_record(server.home / ".local/state/tpython/received", server.project)
    assert me.json("show", "wide")["sweep"]["counts"] == {"succeeded": 1, "failed": 1}
    sent = json.loads(
        next(server.home.glob(".local/state/*/submissions/*/submission.json")).read_text()
    )
    assert sent["context"]["origin"] == str(me.project)
    result = me.run("sweep", "wide.toml", "--host", "s1", "--wait", code=1)
    assert "1 already succeeded" in result.stderr
    assert "today a: 2 loss=2" in me.log("s1:3")
