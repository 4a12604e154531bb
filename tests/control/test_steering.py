"""Changing work that waits, using a reservation, and comparing runs."""

import re
import time

import pytest
from bed.lab import probes, until
from bed.terminal import Terminal


def test_update_changes_the_order_and_the_gpus(me):
    me.start("--gpus", "0", "hold.py").wait_for("started")
    first, second, third = (me.queue("--gpus", "0", "probe.py") for _ in range(3))
    me.run("update", first, "--gpus", "3")
    me.run("wait", first)
    assert me.job(first)["gpus"] == [3]
    assert "no GPU 9" in me.refused("update", second, "--gpus", "9", code=2)
    assert "no point of a sweep" in me.refused("update", second, "--max_parallel", "2", code=2)
    assert "is running" in me.refused("update", "1", "--priority", "low", code=125)
    assert "needs flags" in me.refused("update", second, code=2)
    me.run("update", third, "--priority", "urgent")
    me.write("go")
    me.run("wait", "--all")
    assert me.job(third)["started"] < me.job(second)["started"]


def running(me):
    return sum(job["state"] == "running" for job in me.jobs())


def test_update_widens_and_packs_a_sweep(me):
    me.write("s.toml", "command = ['hold.py', 'go']\n[range]\nx = [0, 5]")
    me.run("sweep", "s.toml", "--max_parallel", "1")
    until(lambda: running(me) == 1)
    me.run("update", "s", "--max_parallel", "2")
    until(lambda: running(me) == 2)
    me.run("update", "3-5", "--max_parallel", "9", "--gpus", "7", "--per_gpu", "3")
    until(lambda: running(me) == 5)
    assert [job["gpus"] for job in me.json("jobs", "3-99")["jobs"]] == [[7]] * 3


def test_a_reservations_gpus_are_as_free_to_its_jobs(me, colleague):
    me.run("reserve", "--gpus", "2", "3", "--for", "1h")
    colleague.queue("--gpus", "2", "probe.py")
    assert me.probe("--reservation", "1", "probe.py")["gpus"] in ("2", "3")
    assert "does not have GPU 0" in me.refused(
        "--reservation", "1", "--gpus", "0", "hold.py", code=2
    )
    assert "reservation 1" in me.refused("--reservation", "1", "--ngpus", "3", "hold.py", code=125)
    assert "no reservation" in me.refused("--reservation", "2", "hold.py", code=2)
    me.write("s.toml", "command = ['hold.py', 'go']\n[range]\nx = [0, 4]")
    me.run("sweep", "s.toml", "--reservation", "1")
    until(lambda: running(me) == 3)
    assert "no GPU is free" in me.refused("--reservation", "1", "hold.py", code=125)
    me.write("go")
    me.run("wait", "--all")
    assert {job["gpus"][0] for job in me.json("jobs", "s")["jobs"]} == {2, 3}
    assert (me.job(1)["state"], colleague.job(1)["state"]) == ("running", "queued")


def test_a_job_is_warned_and_outlives_its_reservation(me):
    me.run("reserve", "--gpus", "2", "3", "--for", "1h")
    job = me.start("--reservation", "1", "--gpus", "2", "hold.py").wait_for("started")
    assert "ends in" not in job.stderr
    me.run("update", "1", "--for", "5s")
    job.wait_for("reservation 1 ends in")
    me.run("wait", "1")
    assert me.gpu_states()[2:4] == ["reserved", "free"]
    assert "has ended" in me.refused("--reservation", "1", "hold.py", code=125)
    me.write("go")
    job.finish()


def test_a_reservation_can_be_extended(me):
    me.run("reserve", "--gpus", "2", "--for", "5s")
    me.run("update", "1", "--for", "1h")
    time.sleep(5.5)
    assert re.search(r"running.*59m\d*s? left", me.run("jobs").stdout)


def test_after_any_and_wait_all(me):
    me.write("bad.py", "import hold; exit(3)")
    me.queue("bad.py")
    me.run("--after_any", "1", "probe.py")
    me.run("--after", "1", "probe.py")
    waiting = me.start("wait", "--all")
    until(lambda: me.job(2)["reason"] == "after job 1")
    time.sleep(1)
    me.write("go")
    waiting.finish(3)
    assert [job["state"] for job in me.jobs()] == ["failed", "succeeded", "skipped"]
    me.run("wait", "--all")


def test_a_sweeps_name_wins_over_a_range_and_a_verb_over_a_file(me):
    for _ in range(2):
        me.run("probe.py")
    assert "no job in the range" in me.refused("jobs", "7-9", code=2)
    me.write("1-2.txt", "true")
    me.run("sweep", "1-2.txt", "--wait")
    assert [job["id"] for job in me.json("jobs", "1-2")["jobs"]] == [3]
    (me.project / "results").mkdir()
    assert len(me.json("results", "1-2")["points"]) == 1
    me.write("update", "print('mine')")
    assert "update needs flags" in me.refused("update", "1", code=2)
    assert me.run("./update", "1").stdout == "mine\n"


def test_two_runs_are_compared_without_a_secret(me):
    for run in "ab":
        me.write("probe.py", f"rate = '{run}'\nAPI_KEY = 'hush-{run}'")
        me.write("run.yaml", f"depth: {run}\nhf_token: hush-{run}")
        env = {"SEED": run, "HF_TOKEN": f"hush-{run}", "DB": f"pg://me:hush-{run}@db"}
        secrets = ("--api-key", f"hush-{run}", f"wandb.token=hush-{run}")
        me.run("probe.py", "--lr", run, *secrets, env=env)
    shown = me.run("diff", "1", "2").stdout
    for line in ("- probe.py --lr a", "+ SEED=b", "-rate = 'a'", "+depth: b"):
        assert f"\n{line}" in shown
    assert "hush" not in shown
    assert "no difference" in me.run("diff", "1", "1").stderr


def test_a_driver_without_gpus_can_launch_jobs_with_them(me):
    me.write("driver.py", "import subprocess; subprocess.run(['tpython', 'probe.py'])")
    assert me.probe("--gpus", "none", "driver.py")["gpus"] not in ("", None)
    assert me.probe("--gpus", "none", "driver.py", env={"CUDA_VISIBLE_DEVICES": "5"})["gpus"] == "5"
    own = me.run("driver.py", env={"CUDA_VISIBLE_DEVICES": ""})
    assert probes(own.stdout)[0]["gpus"] == ""


def test_an_ignored_python_file_is_no_edit(me):
    me.write(".gitignore", "local.py")
    me.commit()
    me.write("local.py")
    assert "+ edits" not in me.run("probe.py").stderr
    assert me.job()["dirty"] is False
    me.write("new.py")
    assert "+ edits" in me.run("probe.py").stderr


@pytest.mark.parametrize("columns", [80, 200])
def test_tables_fit_a_terminal_and_keep_what_matters(me, lab, columns):
    me.write(
        "train.py", "import sys; print('val_loss=0.25'); assert sys.argv[2] != '2', 'diverged'"
    )
    keys = "".join(f"a_long_key_{n} = 'the same in every row'\n" for n in range(3))
    me.write("s.toml", f"command = 'train.py'\nmetrics = ['val_loss']\n[grid]\nlr = [1, 2]\n{keys}")
    me.run("sweep", "s.toml", "--wait", code=1)
    me.run("train.py", "--lr", "2", "--data", "/some/long/path" * 3, code=1)
    lab.occupy(me, 1, 3000, program="jupyter")
    me.queue("--gpus", "1", "train.py")
    terminal = Terminal(me)
    terminal.resize(50, columns)
    for command, always, if_wide in (
        ("jobs", ["STATE", "AssertionError: diverged"], ["PROJECT", "--data"]),
        ("results s", ["lr", "val_loss", "0.25", "failed"], ["a_long_key_2"]),
        ("show s", ["AssertionError: diverged"], []),
        ("status", ["jupyter", "MEMORY"], ["CORES"]),
    ):
        start = terminal.type(f"tpython {command}\n").expect("\n").seen
        shown = re.sub(r"\x1b\[[\d;?]*\w", "", terminal.expect("ready$ ").screen[start:])
        assert max(map(len, shown.splitlines())) <= columns
        assert [w for w in always + if_wide * (columns > 80) if w not in shown] == [], shown


def test_the_new_names_complete(me):
    me.write("s.toml", "command = 'probe.py'\nmetrics = ['loss']")
    me.run("sweep", "s.toml", "--wait")
    for words, expected in (
        (["res"], "results"),
        (["results", ""], "s"),
        (["results", "s", "--sort", ""], "loss"),
        (["attach", ""], "1"),
        (["jobs", ""], "s"),
        (["update", "1", "--max"], "--max_parallel"),
        (["--reservation", ""], "last"),
        (["--after_any", ""], "s"),
    ):
        assert expected in me.run("_step", "complete", *words).stdout.split()


def test_last_passes_over_a_launch_that_is_still_freezing_its_code(me):
    me.commit()
    me.run("probe.py")
    me.write("new.py")
    for name in ("git", "rsync"):
        wait = f"until [ -e {me.home}/thaw ]; do sleep 0.02; done"
        me.write(f"../slow/{name}", f'#!/bin/sh\n{wait}\nexec /usr/bin/{name} "$@"').chmod(0o755)
    launch = me.start("probe.py", env={"PATH": f"{me.home}/slow:{me.env['PATH']}"})
    until((me.state / "jobs/2").exists)
    assert me.job("last")["id"] == 1
    (me.home / "thaw").touch()
    launch.finish()
    assert me.job("last")["id"] == 2
