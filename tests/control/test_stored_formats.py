"""What version 1 stored still opens. Never regenerate these fixtures.

They show a server at the moment of a crash: job 1 has succeeded, 2 and 3 are a sweep with one
failure, 4 is held, 5 was running and has an output in its copy, 6 waits, and 7 has ended on SLURM.
"""

import shutil

import pytest
from bed.releases import V1, store_v1

from tpython.base import locks
from tpython.gpus import peaks


@pytest.fixture
def stored(me):
    store_v1(me)
    return me


def test_records_the_queue_and_workspaces(stored):
    me = stored
    me.run("wait", "6")
    assert [(job["state"], job["exit_code"]) for job in me.jobs()] == [
        *[("succeeded", 0)] * 2,
        ("failed", 1),
        ("held", None),
        ("lost", None),
        ("succeeded", 0),
        ("failed", 3),
    ]
    assert me.read("use.py.out") == "stranded"
    me.run("release", "4")
    me.run("wait", "4")
    assert "point 4 a: 1" in me.log(4)


def test_code_archives_and_sweeps(stored):
    me = stored
    assert [point["values"] for point in me.json("results", "s")["points"]] == [
        {"n": "1"},
        {"n": "2"},
    ]
    assert me.record(3)["cause"] == "exit code 1"
    assert not (me.state / "code").exists()
    me.write("point.py", "raise SystemExit('edited')")
    assert me.run("rerun", "1", "--gpus", "5").stdout == "point 0 a: 1\n"
    assert (
        "1 point submitted as job 9; 1 already succeeded"
        in me.run("sweep", "--resume", "s", "--wait").stderr
    )


def test_peaks(stored, monkeypatch):
    monkeypatch.setenv("TPYTHON_HOME", str(stored.state))
    (path,) = stored.state.glob("peaks/*.json")
    assert [(known.memory, known.load) for known in peaks.known(path.stem).commands.values()] == [
        (1100, 20)
    ]


def test_claims_and_requests(me, lab):
    folder = shutil.copytree(V1 / "shared", lab.shared / "tpython-0-v1", copy_function=shutil.copy)
    held = [path.open("r+b") for path in folder.iterdir()]
    for file in held:
        locks.take(file.fileno())
    status = me.json("status")
    assert (status["gpus"][0]["state"], status["waiting"][0]["job"]) == ("reserved", 6)
    next(folder.glob("*.wait")).unlink()
    assert me.probe("--gpus", "0", "--gpu_mem", "1G", "probe.py")["gpus"] == "0"
    assert "job 5, use.py" in me.refused("--gpus", "0", "--gpu_mem", "23G", "probe.py", code=125)
