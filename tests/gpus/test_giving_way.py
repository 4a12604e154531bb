"""Backfill and preemptible jobs, between two real Unix users."""

import json
import os
import signal
import time

import psutil
import pytest
from bed import machines, needs
from bed.lab import alive, until
from bed.releases import RELEASES, Installation

from tpython.base import locks

# On TERM it saves until the file `saved` exists.
SAVER = """
    import os, signal, sys, time
    import simgpu

    def save(*_):
        print("saving")
        while not os.path.exists("saved"):
            time.sleep(0.02)
        sys.exit(0)

    signal.signal(signal.SIGTERM, save)
    simgpu.claim(900, 90)
    print("started", os.getpid(), "attempt", os.environ["TPYTHON_ATTEMPT"], sys.argv[1:])
    while not os.path.exists("go"):
        time.sleep(0.02)
"""


@pytest.fixture(autouse=True)
def four_gpus(lab):
    lab.install(machines.runnable(4))


def logs(user, job_id, words):
    log = user.state / f"jobs/{job_id}/log.txt"
    until(lambda: log.exists() and words in log.read_text(), lambda: user.run("jobs").stdout)
    return log.read_text()


def saver(user, *flags):
    user.write("saver.py", SAVER)
    job_id = int(user.run("--preemptible", *flags, "saver.py").stdout)
    logs(user, job_id, "attempt 1")
    return job_id


def waits_for_all(user):
    """A four-GPU job, for which all GPUs are kept."""
    job_id = user.queue("--ngpus", "4", "probe.py")
    until(lambda: user.json("status")["waiting"])
    return job_id


def test_a_short_job_is_backfilled_and_a_long_one_is_not(me, colleague):
    colleague.run("reserve", "--gpus", "0", "--for", "3d")
    large = waits_for_all(colleague)
    assert me.probe("--kill_after", "1h", "probe.py")["gpus"] in "123"
    for flags in ([], ["--kill_after", "4d"], ["--kill_after", "2d", "--retries", "1"]):
        message = me.refused(*flags, "probe.py", code=125)
        assert "is kept for nobody" in message
        assert "--preemptible uses kept GPUs" in message
        assert "--kill_after that, with --grace, is under 2d23h" in message
    long, short = (me.queue("--kill_after", limit, "probe.py") for limit in ("4d", "1h"))
    me.run("wait", short)
    assert me.job(long)["state"] == "queued"
    colleague.run("update", "1", "--for", "30m")
    until(lambda: me.json("status")["gpus"][0]["jobs"][0]["until"] < time.time() + 1800)
    me.refused("--kill_after", "1h", "probe.py", code=125)
    colleague.run("kill", "1")
    me.run("wait", long)
    assert colleague.record(large)["started"] < me.record(long)["started"]


def test_as_many_jobs_give_way_as_are_needed_and_the_newcomer_waits_for_them(me, colleague):
    jobs = [saver(colleague, "--resume_with", "--resume 'a b'") for _ in range(3)]
    free = [gpu["index"] for gpu in me.json("status")["gpus"] if not gpu["jobs"]]
    assert [int(me.probe("probe.py")["gpus"])] == free
    pids = [int(colleague.log(job).split("started ")[1].split()[0]) for job in jobs]
    me.write("new.py", f"import os; print([os.path.exists(f'/proc/{{p}}') for p in {pids}])")
    newcomer = me.start("--ngpus", "3", "new.py")
    newcomer.wait_for("nobody's job 2, nobody's job 3 must save and give way, within 30s")
    for job in jobs[1:]:
        logs(colleague, job, "saving")
    assert (newcomer.code, colleague.job(3)["reason"]) == (None, "giving way")
    colleague.write("saved")
    assert newcomer.finish().stdout == "[True, False, False]\n"
    for job in jobs[1:]:
        assert "attempt 1 []" in logs(colleague, job, "attempt 2 ['--resume', 'a b']")
    colleague.write("go")
    colleague.run("wait", *jobs)
    assert [colleague.job(job)["attempts"] for job in jobs] == [1, 2, 2]


def test_a_point_that_has_given_way_keeps_its_numbers_and_its_time(me):
    me.write("saver.py", SAVER)
    me.write("saved")
    log = me.write("shared.log")
    flags = ("--name", "s", "--preemptible", "--gpus", "0", "--log_file", log)
    me.run("sweep", "saver.py", "--set", "x=1", *flags)
    until(lambda: "attempt 1" in log.read_text())
    me.run("reserve", "--gpus", "0", "--for", "1h")
    until(lambda: me.job(1)["state"] == "queued")
    me.run("kill", "s")
    assert "job 1 was killed (stopped by request) after" in log.read_text()
    log.write_text(log.read_text() + "a later run: attempt 7\n")
    header, row = me.run("results", "s", "--metric", "attempt", "--csv").stdout.splitlines()
    cells = dict(zip(header.split(","), row.split(","), strict=True))
    assert float(cells["attempt"]) == 1
    assert float(cells["seconds"]) == round(me.record(1)["ran_before"], 1)


def test_a_preemptible_job_uses_kept_gpus_until_their_waiter_can_start(me, colleague):
    blocker = me.start("--gpus", "0", "--kill_after", "1h", "hold.py").wait_for("started")
    large = waits_for_all(me)
    job = saver(colleague, "--gpus", "2")
    gpus = me.json("status")["gpus"]
    assert gpus[2]["jobs"] == [
        {"user": "nobody", "job": job, "name": "saver.py", "preemptible": True, "until": None}
    ]
    assert 3500 < gpus[0]["jobs"][0]["until"] - time.time() < 3630
    assert ", until " in gpus[0]["notes"][0]
    assert ", preemptible" in me.run("status").stdout
    assert "saving" not in colleague.log(job)
    colleague.write("saved")
    me.write("go")
    blocker.finish()
    me.run("wait", large)
    logs(colleague, job, "attempt 2")


def test_a_short_job_later_in_a_queue_gets_a_kept_gpu_from_a_preemptible_one(me, colleague):
    me.run("reserve", "--gpus", "0", "--for", "3d")
    waits_for_all(me)
    job = saver(colleague, "--ngpus", "3")
    colleague.write("saved")
    me.run("wait", me.queue("--kill_after", "1m", "probe.py"))
    logs(colleague, job, "attempt 2")


def test_ones_own_job_gives_way_too_but_not_to_its_own_child(me):
    me.write("parent.sh", "tpython probe.py && echo child done; exec python saver.py")
    me.write("saver.py", SAVER)
    me.run("exec", "--preemptible", "--gpus", "1", "bash", "parent.sh")
    assert "child done" in logs(me, 1, "attempt 1 [")
    me.write("saved")
    assert "joining" not in me.run("--gpus", "1", "probe.py").stderr
    logs(me, 1, "attempt 2 [")


def test_giving_way_costs_no_retry_and_gives_none_back(me):
    me.write(
        "job.sh", 'echo "is $TPYTHON_ATTEMPT"; ((TPYTHON_ATTEMPT == 2)) && exec sleep 600; exit 3'
    )
    me.run("exec", "--preemptible", "--retries", "2", "--gpus", "0", "bash", "job.sh")
    logs(me, 1, "is 2")
    me.run("--gpus", "0", "probe.py")
    me.run("wait", "1", code=3)
    assert me.job(1)["attempts"] == 4


def test_a_job_that_does_not_save_in_time_is_killed_and_waits_again(me, colleague):
    job = saver(colleague, "--ngpus", "4", "--grace", "1s")
    me.run("probe.py")
    assert "killed when the grace time ran out" in logs(colleague, job, "attempt 2")


@pytest.mark.parametrize("whom", ["keeper", "job"])
def test_a_kill_while_it_gives_way(me, colleague, whom):
    job = saver(colleague, "--ngpus", "4")
    newcomer = me.start("probe.py")
    pid = int(logs(colleague, job, "saving").split("started ")[1].split()[0])
    if whom == "keeper":
        os.kill(colleague.record(job)["pid"], signal.SIGKILL)
        logs(colleague, job, "saving\nsaving")  # The guard has taken over.
        assert (alive(pid), newcomer.code) == (True, None)
        colleague.write("saved")
        logs(colleague, job, "attempt 2")
    else:
        colleague.run("kill", job, "--grace", "0")
        assert (colleague.job(job)["state"], colleague.job(job)["attempts"]) == ("killed", 1)
    newcomer.finish()


def test_an_owner_that_does_not_answer_holds_a_launch_only_for_its_grace(me, colleague):
    answers = saver(colleague, "--ngpus", "2")
    stuck = saver(colleague, "--ngpus", "2", "--grace", "1s")
    psutil.Process(colleague.record(stuck)["pid"]).suspend()
    colleague.write("saved")
    me.run("--ngpus", "2", "probe.py")
    logs(colleague, answers, "attempt 2")
    gpu = colleague.job(stuck)["gpus"][0]
    assert "has not given way in time" in me.refused("--gpus", gpu, "probe.py", code=125)


def test_a_request_from_the_future_stops_no_job(me, colleague, lab):
    job = saver(colleague, "--gpus", "0")
    gpus = json.loads(lab.claims()[0].read_text())["gpus"]
    (folder := lab.shared / "tpython-0-forged").mkdir()
    forged = {"version": 1, "gpus": gpus, "wants": gpus, "asked": time.time() + 1e6}
    with (folder / "a.wait").open("w") as file:
        print(json.dumps(forged), file=file, flush=True)
        locks.take(file.fileno())
        assert colleague.json("status")["waiting"]
        me.run("exec", "--gpus", "1", "sleep", "1.5")  # Its keeper looks three times meanwhile.
    assert "saving" not in colleague.log(job)


@pytest.mark.parametrize("commit", RELEASES)
def test_an_earlier_release_sees_ordinary_claims_and_keeps_its_turn(me, colleague, commit):
    old = Installation(me, commit)
    job = saver(colleague, "--gpus", "0", "--kill_after", "1h")
    colleague.run("reserve", "--gpus", "1", "--for", "1h")
    states = [gpu["state"] for gpu in json.loads(old.run("status", "--json").stdout)["gpus"]]
    assert states == ["reserved", "reserved", "free", "free"]
    refused = old.start("--gpus", "0", "probe.py").finish(125)
    assert "GPU 0 is reserved by nobody (job 1, saver.py)" in refused.stderr
    waiter = old.start("--ngpus", "4", "--wait", "probe.py").wait_for("waits")
    later = int(colleague.run("--preemptible", "probe.py").stdout)
    colleague.run("exec", "--kill_after", "1m", "sleep", "4")  # It may backfill.
    assert f"kept for {me.name}" in colleague.job(later)["reason"]
    assert "saving" not in colleague.log(job)
    colleague.write("go")
    colleague.run("kill", "2")
    waiter.finish()
    colleague.run("wait", later)


def test_flags_that_do_not_go_with_preemptible(me):
    for flag in ("--wait", "--force", "--slurm"):
        assert flag in me.refused("--preemptible", flag, "probe.py", code=2)
    me.settings("[launch]\npreemptible = true")
    assert me.probe("--wait", "probe.py")
    me.run("reserve", "--gpus", "0", "--for", "1m")
    assert not me.json("status")["gpus"][0]["jobs"][0]["preemptible"]


TRAINING = """
    import os, signal, sys, time
    import torch

    stop = []
    signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(), torch.nn.Linear(16, 1))
    optimizer, first = torch.optim.Adam(model.parameters()), 0
    if "--resume" in sys.argv:
        weights, moments, random, first = torch.load("last.pt")
        model.load_state_dict(weights), optimizer.load_state_dict(moments)
        torch.set_rng_state(random)
    for step in range(first, 60):
        if step == first + 20 and not os.path.exists("go") and step < 60:
            print("at step", step)
            while not stop:
                time.sleep(0.02)
        if stop:
            state = model.state_dict(), optimizer.state_dict(), torch.get_rng_state(), step
            torch.save(state, "last.pt")
            sys.exit()
        optimizer.zero_grad()
        (model(x := torch.randn(32, 8)) - x[:, :1]).square().mean().backward()
        optimizer.step()
    print("weights", torch.nn.utils.parameters_to_vector(model.parameters()).tolist())
"""


def test_a_training_that_gave_way_twice_ends_with_the_same_weights(me, colleague):
    needs.torch()
    for user in (me, colleague):
        user.write("train.py", TRAINING)
    colleague.run("--preemptible", "--resume_with=--resume", "train.py")
    for step in (20, 40):
        logs(colleague, 1, f"at step {step}")
        me.run("--ngpus", "4", "probe.py")
    me.write("go")
    unbroken = me.spawn("python", "train.py").finish().stdout
    colleague.run("wait", "1")
    assert unbroken.startswith("weights [")
    assert unbroken in colleague.log(1)
    assert colleague.job(1)["attempts"] == 3
