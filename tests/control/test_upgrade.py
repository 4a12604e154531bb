"""Replace or remove the installed tpython under its jobs, its queue and its saved scripts."""

import shutil
import subprocess

import psutil
import pytest
from bed import needs
from bed.lab import BIN, PACKAGES, alive, until
from bed.releases import RELEASES, Installation


@pytest.fixture(params=RELEASES)
def installed(me, request):
    return Installation(me, request.param)


def test_running_queued_and_held_jobs_finish_on_their_old_code(me, installed):
    me.write("s.toml", "command = 'job.py swept'\n[grid]\na = [1, 2]")
    attended = installed.start("--gpus", "0", "job.py", "attended", "wait").wait_for("started")
    installed.run("--queue", "--gpus", "1", "job.py", "running", "wait")
    installed.run("--queue", "--gpus", "1", "job.py", "queued")
    installed.run("--queue", "--hold", "job.py", "held")
    installed.run("sweep", "s.toml", "--gpus", "0")
    until(lambda: "started" in me.log(2))
    installed.upgrade()
    me.write("net.py", "VERSION = 'new'")
    me.write("go")
    installed.run("wait", "2", "3", "5", "6")
    installed.run("release", "4")
    installed.run("wait", "4")
    assert "Traceback" not in attended.finish().stderr
    names = ("attended", "running", "queued", "held", "swept")
    assert [me.read(f"{name}.out") for name in names] == ["old"] * 5
    assert me.workspaces() == []


def test_a_new_job_runs_frozen_although_an_old_dispatcher_lives(me, installed):
    installed.run("--queue", "--gpus", "0", "job.py", "running", "wait")
    installed.run("--queue", "--gpus", "0", "job.py", "queued")
    until(lambda: me.job(2)["reason"] and "started" in me.log(1))
    installed.upgrade()
    me.write("net.py", "VERSION = 'new'")
    installed.run("--queue", "--gpus", "0", "job.py", "after")
    me.write("net.py", "VERSION = 'edited'")
    me.write("go")
    installed.run("wait", "1", "2", "3")
    assert [me.read(f"{name}.out") for name in ("running", "queued", "after")] == [
        "old",
        "old",
        "new",
    ]


def test_what_an_earlier_release_ran_can_be_compared_and_run_again(me, installed):
    installed.run("job.py", "saved")
    installed.upgrade()
    me.write("net.py", "VERSION = 'new'")
    assert installed.run("rerun", "1").stdout.endswith("version old\n")
    assert "+VERSION = 'new'" in installed.run("diff", "1").stdout


@pytest.mark.parametrize("change", [Installation.remove, Installation.spoil])
def test_jobs_finish_without_the_package_that_started_them(me, change):
    installed = Installation(me)
    me.write("s.toml", "command = 'job.py swept'\n[grid]\na = [1, 2]")
    attended = installed.start("--gpus", "0", "job.py", "attended", "wait").wait_for("started")
    waiting = installed.start("--wait", "--gpus", "0", "job.py", "waiting").wait_for("waits")
    installed.run("--queue", "--gpus", "1", "job.py", "running", "wait")
    installed.run("--queue", "--gpus", "1", "--cwd", "copy", "job.py", "copied")
    installed.run(
        "--queue", "--gpus", "0", "1", "--ddp", "2", "--launcher", "direct", "job.py", "ranks"
    )
    installed.run("sweep", "s.toml", "--gpus", "0")
    installed.run("--queue", "--gpus", "1", "--kill_after", "1s", "hold.py", "never")
    until(lambda: me.record(3).get("state") == "running")
    change(installed)
    me.write("net.py", "VERSION = 'new'")
    me.write("go")
    until(lambda: not list(me.state.glob("hosts/*/active/*")))  # No other tpython helps.
    assert "Traceback" not in attended.finish().stderr + waiting.finish().stderr
    assert [job["state"] for job in me.jobs()] == ["succeeded"] * 7 + ["killed"]
    names = ("attended", "waiting", "running", "copied", "ranks", "swept")
    assert [me.read(f"{name}.out") for name in names] == ["old"] * 6
    if change is Installation.spoil:
        assert me.spawn("bash", me.state / "jobs/5/run.sh").finish().stdout.count("old") == 2


def test_another_builds_dispatcher_is_replaced_and_its_copy_goes_with_its_last_run(me):
    def copies():
        return {path for path in (me.state / "runtimes").iterdir() if path.is_dir()}

    other = Installation(me)
    other.run("--queue", "--gpus", "0", "hold.py")
    other.run("--queue", "--gpus", "0", "probe.py")
    first, (theirs,) = until(me.dispatcher), copies()
    me.run("jobs")
    assert alive(first)
    me.queue("--gpus", "0", "probe.py")
    second, (ours,) = (
        until(lambda: me.dispatcher() != first and me.dispatcher()),
        copies() - {theirs},
    )
    assert psutil.Process(second).cmdline()[1] == str(ours / "tpython/__main__.py")
    me.queue("--gpus", "0", "probe.py")
    assert me.dispatcher() == second

    me.write("go")
    me.run("wait", "1", "2", "3", "4")
    until(lambda: not me.lab.processes())
    me.run("clean")
    assert copies() == {theirs, ours}  # The scripts of jobs 1 and 2 call it.
    me.run("clean", "--older_than", "0")
    assert copies() == {ours}


@pytest.mark.parametrize("options", ["size=1m", "noexec"])
def test_without_a_copy_the_job_runs_from_the_package_and_says_so(me, options):
    needs.root("to mount a file system")
    (folder := me.state / "runtimes").mkdir(parents=True)
    if subprocess.call(["mount", "-t", "tmpfs", "-o", options, "none", folder]):
        needs.lacking("needs to mount a file system")
    try:
        assert "cannot keep a copy of tpython" in me.run("probe.py").stderr
        assert [path.name for path in folder.iterdir()] == ["lock"]
    finally:
        subprocess.check_call(["umount", "--lazy", folder])


def test_an_edit_to_a_checkout_of_tpython_gives_another_copy(me):
    for name in ("tpython", "topology"):
        shutil.copytree(PACKAGES / name, me.home / "checkout" / name)
    counts = []
    for edit in ("", "", "# An edit.\n"):
        if edit:
            with (me.home / "checkout/tpython/command/rank.sh").open("a") as file:
                file.write(edit)
        me.spawn(BIN / "python", "../checkout/tpython/__main__.py", "exec", "true").finish()
        counts.append(len(list(me.state.glob("runtimes/*/tpython"))))
    assert counts == [1, 1, 2]
