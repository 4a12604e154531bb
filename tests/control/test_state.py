"""Jobs keep a true state when GPUs are contended, a process of tpython's dies or a disk fills."""

import os
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest
from bed import needs
from bed.lab import alive, until

# Saves for as long as its argument says, or rank 1 for that long and rank 0 not at all.
SAVER = """
    import os, signal, sys, time
    caught = []
    signal.signal(signal.SIGTERM, lambda number, _: caught.append(number))
    print(f"started {os.getpid()}\\n", end="", flush=True)
    while not caught:
        time.sleep(0.02)
    print("saving " + "x" * 200_000, flush=True)
    time.sleep(0 if os.environ.get("RANK") == "0" else float(sys.argv[1]))
    print(f"saved after {caught}\\n", end="", flush=True)
"""


def states(me):
    return [job["state"] for job in me.jobs()]


def script_of(me, job_id):
    until(lambda: "started " in me.log(job_id))
    return int(me.log(job_id).partition("started ")[2].split()[0])


@pytest.mark.parametrize("waiter", ["colleague", "own queue", "own foreground"])
@pytest.mark.parametrize("asks", [["--gpus", "2"], ["--ngpus", "8"]])
def test_nobody_who_waits_keeps_a_holder_from_their_reservation(me, request, waiter, asks):
    me.run("reserve", "--gpus", "2", "3", "--for", "1h")
    if waiter == "own foreground":
        me.start("--wait", *asks, "probe.py").wait_for("waits")
    else:
        user = request.getfixturevalue("colleague") if waiter == "colleague" else me
        waiting = user.queue(*asks, "probe.py")
        until(lambda: "GPU" in user.job(waiting)["reason"])
    job_id = me.queue("--reservation", "1", "--ngpus", "2", "probe.py")
    me.reaches(job_id, "succeeded")
    assert me.job(job_id)["gpus"] == [2, 3]


def test_a_reservations_own_jobs_still_take_turns(me):
    me.run("reserve", "--gpus", "2", "3", "--for", "1h")
    me.start("--reservation", "1", "hold.py").wait_for("started")
    big = me.queue("--reservation", "1", "--ngpus", "2", "probe.py")
    small = me.queue("--reservation", "1", "probe.py")
    until(lambda: "kept for" in me.job(small)["reason"])
    me.write("go")
    me.run("wait", big, small)
    assert me.job(big)["started"] < me.job(small)["started"]


def test_a_killed_guard_ends_one_point_of_a_sweep(me):
    me.write("s.toml", "command = ['hold.py', 'go']\n[range]\nx = [0, 4]")
    me.run("sweep", "s.toml", "--max_parallel", "1")
    script_of(me, 1)
    psutil.Process(me.record(1)["pid"]).parent().kill()
    me.reaches(2, "running")
    me.write("go")
    me.run("wait", "s", code=None)
    assert states(me) == ["killed", "succeeded", "succeeded", "succeeded"]


@pytest.mark.parametrize("how", [["--queue"], [], ["--queue", "--ddp", "2"]])
def test_the_job_of_a_killed_keeper_may_save_and_holds_its_gpus_meanwhile(me, lab, how):
    ranks = 2 if "--ddp" in how else 1
    if ranks > 1:
        needs.torch()
    me.write("saver.py", SAVER)
    me.start(*how, "saver.py", "3")
    log = me.state / "jobs/1/log.txt"
    until(lambda: log.exists() and log.read_text().count("started ") == ranks)
    os.kill(me.record(1)["pid"], signal.SIGKILL)
    until(lambda: "saving" in log.read_text())
    assert me.gpu_states()[0] == "reserved"
    me.reaches(1, "lost")
    assert log.read_text().count("saved after [15]") == ranks
    until(lambda: not lab.processes())


def test_the_job_of_a_killed_keeper_gets_no_more_than_its_grace_time(me):
    me.write("saver.py", SAVER)
    script = script_of(me, me.queue("--grace", "1s", "saver.py", "600"))
    os.kill(me.record(1)["pid"], signal.SIGKILL)
    me.reaches(1, "lost")
    assert not alive(script)


def test_a_keeper_does_not_look_like_the_dispatcher(me):
    script_of(me, me.queue("--gpus", "0", "hold.py"))
    me.queue("--gpus", "0", "hold.py")
    keeper, dispatcher = (
        subprocess.check_output(["ps", "-ww", "-o", "args=", "-p", str(pid)], text=True).strip()
        for pid in (me.record(1)["pid"], until(me.dispatcher))
    )
    assert (keeper, dispatcher.split()[-1]) == ("tpython-keeper", "dispatch")


@pytest.fixture(params=["blocks", "blocks and inodes"])
def fill_disk(me, lab, request):
    """The state is on a small file system. Calling this fills it."""
    needs.root("to mount a file system")
    me.state.mkdir()
    options = "size=16m,nr_inodes=2000,mode=700"
    if subprocess.call(["mount", "-t", "tmpfs", "-o", options, "none", me.state]):
        needs.lacking("needs to mount a file system")

    def fill():
        with suppress(OSError), (me.state / "filler").open("wb", buffering=0) as file:
            while True:
                file.write(bytes(4096))
        with suppress(OSError):
            for number in range(2000 if "inodes" in request.param else 0):
                (me.state / f"filler-{number}").touch()

    yield fill
    subprocess.check_call(["umount", "--lazy", me.state])


def test_kill_on_a_full_disk_stops_running_and_waiting_points(me, fill_disk):
    me.write("s.toml", "command = ['hold.py', 'go']\n[range]\nx = [0, 3]")
    me.run("sweep", "s.toml", "--max_parallel", "1")
    script = script_of(me, 1)
    fill_disk()
    me.run("kill", "s")
    assert not alive(script)
    assert states(me) == ["killed"] * 3


def test_kill_on_a_full_disk_keeps_to_its_own_grace_time(me, fill_disk):
    me.write("saver.py", SAVER)
    script = script_of(me, me.queue("--grace", "1h", "saver.py", "600"))
    fill_disk()
    me.run("kill", "1", "--grace", "1s")
    assert not alive(script)


def test_kill_returns_and_says_so_if_the_end_cannot_be_recorded_yet(me, fill_disk):
    # The record is so near the end of its block that it cannot grow where it is.
    script_of(me, me.queue("hold.py", "go", ""))
    spare = 4096 - (me.state / "jobs/1/job.json").stat().st_size
    script = script_of(me, me.queue("hold.py", "go", "x" * (spare // 2 - 4)))
    fill_disk()
    assert "cannot be recorded" in me.run("kill", "2").stderr
    assert not alive(script)
    (me.state / "filler").unlink()
    for filler in me.state.glob("filler-*"):
        filler.unlink()
    me.reaches(2, "killed")


def test_a_job_may_be_named_reservation(me):
    me.run("exec", "--queue", "--name", "reservation", "sleep", "1m")
    me.reaches(1, "running")
    assert "reservation" in me.run("jobs").stdout
    assert "no reservation" in me.refused("--reservation", "1", "probe.py", code=2)


def test_a_failed_dependency_skips_only_the_points_that_wait_for_it(me):
    me.run("exec", "false", code=1)
    me.run("exec", "true")
    me.write("s.toml", "command = '--after {job} probe.py'\n[grid]\njob = [1, 2]")
    me.run("sweep", "s.toml", "--wait", code=None)
    assert states(me)[2:] == ["skipped", "succeeded"]


def test_killing_waiting_points_ends_those_and_no_others(me):
    me.write("s.toml", "command = 'probe.py'\n[grid]\nn = [1, 2, 3, 4, 5]")
    me.run("sweep", "s.toml", "--hold", env={"HF_TOKEN": "hf_abcdefghijkl"})
    me.run("kill", "2-4")
    killed = me.job(3)
    assert (killed["state"], killed["reason"]) == ("killed", "stopped by request")
    me.run("release", "s")
    me.run("wait", "s", code=143)
    states = {job["id"]: job["state"] for job in me.jobs()}
    assert states == {1: "succeeded", 2: "killed", 3: "killed", 4: "killed", 5: "succeeded"}
    me.run("sweep", "s.toml", "--hold", env={"HF_TOKEN": "hf_abcdefghijkl"})
    me.run("kill", "s")
    assert [job["state"] for job in me.jobs()].count("killed") == 6
    assert not list(me.state.glob("submissions/*/secrets.json"))
    assert not list(me.state.glob("workspaces/*"))
