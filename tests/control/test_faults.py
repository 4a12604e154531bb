"""Jobs and their records hold up when disks fill, processes die and files vanish."""

import csv
import io
import os
import resource
import shutil
import signal
import tarfile

import psutil
import pytest
from bed.lab import alive, until


def test_rerun_keeps_settings_that_only_sound_secret(me):
    kept = {"MAX_TOKENS": "512", "NUM_KEYPOINTS": "17", "KEYFRAME_DIR": "/a", "PAD_TOKEN_ID": "0"}
    me.run(
        "--log_file",
        "../log",
        "probe.py",
        env=kept | {"HF_TOKEN": "s3cr3t", "PGPASSWORD": "s3cr3t"},
    )
    assert me.spawn("grep", "-rl", "s3cr3t", me.state).finish(None).stdout == ""
    assert me.probe("rerun", "1")["env"].items() >= kept.items()


def test_the_script_that_a_rerun_saved_runs_the_reruns_code(me):
    me.write("main.py", "print('old')")
    me.run("main.py")
    me.write("main.py", "print('today')")
    me.run("rerun", "1")
    assert me.spawn("bash", me.state / "jobs/2/run.sh").finish().stdout == "old\n"


def test_an_outcome_is_recorded_once_there_is_room_for_it(me):
    me.write("main.py", "import hold; raise SystemExit(3)")
    job = me.start("main.py").wait_for("started")
    keeper, unlimited = psutil.Process(me.record(1)["pid"]), resource.RLIM_INFINITY
    keeper.rlimit(resource.RLIMIT_FSIZE, (0, unlimited))  # No write of the keeper's gets through.
    me.write("go")
    job.finish(3)
    assert (me.job()["state"], me.gpu_states()[0]) == ("running", "free")
    keeper.rlimit(resource.RLIMIT_FSIZE, (unlimited, unlimited))
    me.run("wait", "1", code=3)


@pytest.mark.parametrize("end", ["by itself", "kill"])
def test_a_job_that_outlives_all_of_tpythons_processes_is_still_running(me, lab, end):
    pid = int(me.start("--gpus", "3", "hold.py").wait_for("started").stdout.split()[1])
    ours = [process for process in lab.processes() if process.pid != pid]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in ours:
            process.send_signal(number)
    until(lambda: not any(alive(process.pid) for process in ours))
    assert [(job["state"], job["gpus"]) for job in me.jobs()] == [("running", [3])]
    assert alive(pid)
    me.run("kill", "1") if end == "kill" else me.write("go")
    me.reaches(1, "killed" if end == "kill" else "lost")
    assert not alive(pid)


@pytest.mark.parametrize("what", ["file", "folder"])
def test_a_claim_that_a_tmp_cleaner_deletes_comes_back(me, colleague, lab, what):
    job = me.start("--gpus", "0", "hold.py").wait_for("started")
    (claim,) = lab.claims()
    claim.unlink() if what == "file" else shutil.rmtree(claim.parent)
    until(lab.claims)
    assert "reserved" in colleague.refused("--gpus", "0", "probe.py", code=125)
    me.write("go")
    job.finish()
    assert lab.claims() == []


def test_a_claim_is_seen_among_many_stale_files(me, colleague, lab):
    me.start("--gpus", "0", "hold.py").wait_for("started")
    (claim,) = lab.claims()
    for number in range(40_000):
        os.mknod(claim.with_name(f"{number:012x}.claim"), 0o644)
    assert "reserved" in colleague.refused("--gpus", "0", "probe.py", code=125)


@pytest.mark.parametrize("how", ["--queue", "--wait", "--hold"])
def test_a_job_starts_when_its_lost_gpu_is_repaired(me, lab, how):
    holder = me.start("--gpus", "2", "hold.py").wait_for("started")
    waiter = me.start(how, "--gpus", "2", "probe.py")
    until(lambda: len(me.jobs()) == 2 and me.jobs()[1]["reason"] not in ("", "about to start"))
    until(lambda: how != "--hold" or not me.dispatcher())
    lab.set("gpu/2/error", 15)
    me.write("go")
    holder.finish()
    if how == "--hold":
        me.run("release", "2")
    until(lambda: "lost" in me.job(2)["reason"] or "cannot be checked" in me.job(2)["reason"])
    (lab.sim / "gpu/2/error").unlink()
    me.run("wait", "2")
    waiter.finish()


def test_a_stopped_dispatcher_is_woken(me):
    me.start("--gpus", "0", "hold.py").wait_for("started")
    me.queue("--gpus", "0", "probe.py")
    os.kill(until(me.dispatcher), signal.SIGSTOP)
    me.run("wait", me.queue("--gpus", "1", "probe.py"))


def test_clean_leaves_what_is_not_tpythons(me):
    me.settings("workspace.dir = '~/spaces'")
    for name in ("run-3.done", "0123456789ab.done", "a.code"):
        me.write(f"../spaces/{name}/model.pt", "mine")
    me.run("clean", "--older_than", "0")
    assert len(list(me.home.glob("spaces/*/model.pt"))) == 3


def test_no_cell_of_an_archives_results_is_a_formula(me):
    me.write("../bin/+1", "#!/bin/sh").chmod(0o755)
    env = {"PATH": f"{me.home}/bin:{me.env['PATH']}"}
    path = me.run("sweep", me.write("s.txt", "+1"), "--archive", env=env).stdout.splitlines()[-1]
    with tarfile.open(me.project / path) as archive:
        (name,) = (name for name in archive.getnames() if name.endswith("results.csv"))
        rows = list(csv.reader(io.TextIOWrapper(archive.extractfile(name))))
    assert rows[1][rows[0].index("arguments")] == "'+1"


def test_a_long_sweep_is_counted_listed_and_killed(me):
    me.write("s.toml", f"command = 'probe.py'\ngrid.n = {list(range(600))}")
    me.run("sweep", "s.toml", "--hold")
    me.run("release", "300")
    me.run("wait", "300")
    assert "1 succeeded, 599 held" in me.run("jobs", env={"COLUMNS": "200"}).stdout
    assert len(me.run("jobs", "--all").stdout.splitlines()) == 601
    assert "stopped 599 jobs" in me.run("kill", "s").stderr
    assert me.workspaces() == []
