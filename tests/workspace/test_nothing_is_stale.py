"""What a job writes is read back, by itself, by other jobs and by the user's own tools."""

import json
import os
import shutil
import subprocess
import time
from contextlib import suppress

import pytest
from bed import needs
from bed.lab import until

from tpython.workspace import snapshot

UPDATE = """
    import fcntl, hold, json, os, sys
    for round in range(3):
        with open("../lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            results = [*json.load(open("results.json")), f"{sys.argv[2]} {round}"]
            with open("results.json" if round else "draft", "w") as file:
                json.dump(results, file)
            if not round:
                os.replace("draft", "results.json")
"""


def test_twelve_updates_of_one_file_by_four_jobs_all_arrive(me):
    me.write("update.py", UPDATE)
    me.write("results.json", "[]")
    jobs = [me.start("update.py", "go", name).wait_for("started") for name in "abcd"]
    me.write("go")
    for job in jobs:
        job.finish()
    expected = [f"{name} {round}" for name in "abcd" for round in range(3)]
    assert sorted(json.loads(me.read("results.json"))) == expected
    assert list(me.project.glob("*.tpython-*")) == []


@pytest.mark.parametrize("trouble", ["full", "read-only"])
def test_a_write_is_read_back_when_the_home_cannot_be_written(me, trouble):
    needs.root("to mount a file system")
    me.state.mkdir()
    if subprocess.call(["mount", "-t", "tmpfs", "-o", "size=16m,mode=700", "none", me.state]):
        needs.lacking("needs to mount a file system")
    try:
        me.write("c.yaml", "1")
        me.write("run.sh", "python hold.py; echo 22 > c.yaml; cat c.yaml > ../seen; touch ../done")
        me.start("exec", "--log_file", "../log", "sh", "run.sh").wait_for("started")
        if trouble == "full":
            with suppress(OSError), (me.state / "filler").open("wb", buffering=0) as file:
                while file.write(bytes(4096)):
                    pass
        else:
            (workspace,) = me.workspaces()
            subprocess.check_call(["mount", "--bind", "-o", "ro", workspace, workspace])
        me.write("go")
        until((me.home / "done").exists)
        assert me.read("../seen") == "22\n"
    finally:
        for workspace in me.workspaces():
            with suppress(FileNotFoundError):
                os.unlink(f"/dev/shm/tpython-journal-{workspace.name}")
        subprocess.check_call(["umount", "--lazy", "--recursive", me.state])


@pytest.mark.parametrize("when", ["during", "after"])
def test_the_users_own_make_builds_the_edit_that_the_job_did_not(me, when):
    needs.programs("make")
    me.write("Makefile", "kernel: kernel.c\n\tcc -w kernel.c -o kernel\n")
    me.write("kernel.c", 'int main() { return !puts("submitted"); }')
    job = me.start("exec", "sh", "-c", "python hold.py; make -s; ./kernel; python hold.py end")
    job.wait_for("started")
    me.write("kernel.c", 'int main() { return !puts("edited"); }')
    me.write("go")
    job.wait_for("started", times=2)
    if when == "after":
        me.write("end")
        job.finish()
    assert "submitted\n" in job.stdout
    assert me.spawn("sh", "-c", "make -s; ./kernel").finish().stdout == "edited\n"


def test_a_jobs_git_commit_reverts_nothing(me):
    me.write("net.py", "submitted")
    me.write("notes.txt", "submitted")
    me.commit()
    commit = "git -c user.name=a -c user.email=a@example.invalid commit -qam results"
    job = me.start("exec", "sh", "-c", f"python hold.py; echo done > notes.txt; {commit}")
    job.wait_for("started")
    me.write("net.py", "a day's work")
    me.write("new.py", "more work")
    me.commit()
    me.write("go")
    job.finish()
    assert me.git("show", "--name-only", "--format=") == "notes.txt"
    assert (me.read("net.py"), me.git("status", "--short", "-uno")) == ("a day's work", "")


def test_what_outlives_a_job_sees_todays_files_and_chooses_its_own_gpus(me):
    me.write("c.yaml", "submitted\n")
    me.write(
        "stay.py",
        """
        import os, subprocess
        detached, tell = os.pipe()
        if os.fork():
            os._exit(not os.read(detached, 1))
        os.setsid()
        os.write(tell, b"!")
        import hold
        os.environ["CUDA_VISIBLE_DEVICES"] = "7"
        with open("../draft", "w") as file:
            file.write(open("c.yaml").read() + subprocess.getoutput("cat c.yaml; env"))
        os.rename("../draft", "../seen")
        """,
    )
    me.run("stay.py")
    me.write("c.yaml", "today\n")
    me.write("go")
    until((me.home / "seen").exists)
    assert me.read("../seen").startswith("today\ntoday\n")
    assert "CUDA_VISIBLE_DEVICES=7" in me.read("../seen")
    assert "libtpython" not in me.read("../seen")


def test_an_unchanged_script_runs_while_the_snapshot_is_away(me):
    me.write("run.sh", "python hold.py; sh next.sh")
    me.write("next.sh", "echo the end")
    job = me.start("exec", "sh", "run.sh").wait_for("started")
    shutil.rmtree(me.state / "snapshots")
    me.write("go")
    assert job.finish().stdout.endswith("the end\n")


def test_a_folder_that_the_job_removes_or_moves_leaves_new_work_behind(me):
    for name in ("a/net.py", "b/net.py"):
        me.write(name, "submitted")
    me.write("main.py", "import hold, shutil; shutil.rmtree('a'); shutil.move('b', 'c')")
    job = me.start("main.py").wait_for("started")
    for name in ("a/new.py", "b/new.py", "b/net.py"):
        me.write(name, f"work on {name}")
    me.write("go")
    job.finish()
    assert (os.listdir(me.project / "c"), me.read("c/net.py")) == (["net.py"], "submitted")
    kept = sorted(path.read_text() for path in me.project.glob("*.tpython-1/*"))
    assert kept == ["work on a/new.py", "work on b/net.py", "work on b/new.py"]


def test_a_root_that_is_reached_by_another_path_later(me):
    """As on a node that mounts the project elsewhere, behind a link at its usual place."""
    me.write("net.py", "print('submitted')")
    job = me.start("exec", "sh", "-c", "python hold.py; python net.py").wait_for("started")
    me.project.rename(me.home / "mounted")
    me.project.symlink_to("mounted")
    me.write("net.py", "print('today')")
    me.write("go")
    assert job.finish().stdout.endswith("submitted\n")


def test_markers_of_writes_are_pruned_but_the_last(me):
    me.write("state.json", "0")
    for _ in range(3):
        me.run("exec", "sh", "-c", "echo 1 > state.json")
    folder = me.state / "shared-files"
    for age, path in enumerate([folder, *sorted(folder.glob("writers/*/*"), reverse=True)]):
        os.utime(path, (time.time() - 86400 * (2 + age),) * 2)
    (me.project / "state.json").unlink()
    me.run("probe.py")
    assert [path.name for path in folder.glob("writers/*/*")] == ["3"]
    assert os.listdir(folder / "followed") == []


def test_an_edit_that_a_network_disk_hides_from_stat_is_frozen(tmp_path, monkeypatch):
    config = tmp_path / "config.yaml"
    config.write_text("lr: 1")
    until(lambda: snapshot.file_time() > config.stat().st_ctime_ns + 2e9)
    monkeypatch.setenv("TPYTHON_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(snapshot, "_is_local", lambda _: False)
    assert snapshot.take(str(tmp_path), [config.name]).files[config.name].trusted
    # As NFS does after an edit on another machine, until the file is opened.
    cached, real_stat = config.stat(), os.stat
    config.write_text("lr: 2")
    monkeypatch.setattr(
        os, "stat", lambda path, **how: cached if path == str(config) else real_stat(path, **how)
    )
    with open(snapshot.take(str(tmp_path), [config.name]).copy_of(config.name)) as copy:
        assert copy.read() == "lr: 2"
