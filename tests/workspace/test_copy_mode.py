"""Under `--cwd copy` a job runs in a private copy, and no output or earlier content is lost."""

import os
import signal
from contextlib import suppress

import psutil
import pytest
from bed.lab import until

from tpython.model import Settings
from tpython.workspace import freeze
from tpython.workspace.copy_mode import outputs
from tpython.workspace.copy_mode.manifest import read_manifest

WAIT = """
    import os, sys, time
    def wait():
        print("started")
        while not os.path.exists(os.path.expanduser("~/project/go")):
            time.sleep(0.02)
    here = os.path.dirname(os.path.abspath(__file__))
"""


@pytest.fixture(autouse=True)
def in_a_copy(me):
    me.settings("launch.cwd = 'copy'")


def test_outputs_end_up_where_plain_python_would_put_them(me):
    me.write(
        "write.py",
        WAIT
        + """
    for folder in ("out", here + "/new/deep", here + "/empty", here + "/../beside"):
        os.makedirs(folder)
    for path in ("out/m.pt", here + "/new/deep/m.pt", here + "/../beside/m.pt", here + "/old.json"):
        open(path, "w").write("output")
    open(here + "/draft", "w").write("output")
    os.replace(here + "/draft", here + "/best.pt")
    os.symlink(here + "/best.pt", here + "/latest")
    import model
    wait()
    """,
    )
    for name in ("old.json", "best.pt", "model.py"):
        me.write(name, "0")
    job = me.start("write.py").wait_for("started").wait_for("outputs are collecting")
    me.write("go")
    job.finish()
    for name in ("out/m.pt", "new/deep/m.pt", "../beside/m.pt", "old.json", "best.pt", "latest"):
        assert me.read(name) == "output"
    assert (me.project / "empty").is_dir()
    assert not (me.project / "__pycache__").exists()
    assert not list(me.project.rglob("*.tpython-*"))
    assert me.workspaces() == []


def test_where_both_sides_changed_both_are_kept(me):
    me.write(
        "write.py", WAIT + "    [open(f'{here}/{n}.json', 'w').write('job') for n in 'ab']; wait()"
    )
    me.write("a.json", "0")
    job = me.start("write.py").wait_for("started")
    for name in ("a.json", "b.json", "go"):
        me.write(name, "person")
    assert "changed both" in job.finish().stderr
    assert [me.read(name) for name in ("a.json", "b.json")] == ["person"] * 2
    assert [me.read(name) for name in ("a.tpython-1.json", "b.tpython-1.json")] == ["job"] * 2


def test_outputs_that_cannot_come_back_are_kept_until_clean_can(me):
    me.write(
        "write.py",
        WAIT + "    os.mkdir(here + '/out'); open(here + '/out/m', 'w').write('x'); wait()",
    )
    job = me.start("write.py").wait_for("started")
    obstacle = me.write("out")
    me.write("go")
    assert str(me.workspaces()[0]) in job.finish().stderr
    obstacle.unlink()
    me.run("clean")
    assert (me.read("out/m"), me.workspaces()) == ("x", [])


def test_clean_recovers_outputs_after_every_process_was_killed(me, lab):
    me.write("write.py", WAIT + "    open(here + '/m.pt', 'w').write('x'); wait()")
    me.start("write.py").wait_for("started")
    processes = lab.processes()
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            process.send_signal(number)
    until(lambda: not lab.processes())
    me.run("clean", "--older_than", "0")
    assert (me.read("m.pt"), me.workspaces(), me.jobs()) == ("x", [], [])


def test_cwd_copy_runs_inside_and_brings_outputs_back(me):
    me.write("main.py", "import os; open('m.pt', 'w').write(os.getcwd())")
    me.run("main.py")
    assert "/workspaces/" in me.read("m.pt")
    assert me.probe("--cwd", "project", "probe.py")["file"] == str(me.project / "probe.py")


def test_checkpoints_that_the_job_rotates_in_the_copy_rotate_in_the_project(me):
    me.write(
        "rotate.py",
        WAIT
        + """
    for age in (1, 0):
        os.replace(f"{here}/{age}.pt", f"{here}/{age + 1}.pt")
    open(f"{here}/0.pt", "w").write("new")
    """,
    )
    for age in range(3):
        me.write(f"{age}.pt", f"was {age}")
    me.run("rotate.py")
    assert [me.read(f"{age}.pt") for age in range(3)] == ["new", "was 0", "was 1"]
    assert not any(path.is_symlink() for path in me.project.iterdir())


def test_a_link_never_takes_the_place_of_a_file(me):
    link = "os.symlink(os.environ['HOME'] + '/project/m.pt', here + '/m.pt')"
    me.write("link.py", WAIT + f"    os.unlink(here + '/m.pt'); {link}")
    me.write("m.pt", "precious")
    me.run("link.py")
    assert me.read("m.pt") == "precious"


@pytest.mark.parametrize("root", ["/", "/usr"])
def test_near_the_top_of_the_file_system_an_untouched_copy_holds_no_output(
    tmp_path, monkeypatch, root
):
    """Only reads those folders: nothing is brought back."""
    monkeypatch.setenv("TPYTHON_HOME", str(tmp_path / "state"))
    source = freeze.Source(root, only_packages=True)
    settings = Settings(workspace_dir=str(tmp_path))
    workspace = freeze.freeze(source, settings, freeze.Use("copy", {}, in_place=False, quiet=True))
    assert os.path.islink(
        workspace.copy_of("/usr/bin") if root == "/usr" else workspace.copy_of("/usr")
    )
    assert list(outputs.written(read_manifest(workspace.folder))) == []


def test_folders_for_runs_stay_linked_so_outputs_appear_at_once(me):
    for name in ("logs/.gitkeep", "data/README.md", "lib/README.md", "lib/model.py"):
        me.write(name)
    me.commit()
    earlier = ("logs/train/first/csv/hparams.yaml", "results/first.json")
    inputs = ("configs/logs/local/default.yaml", "runs/plan.yaml")
    for name in (*earlier, *inputs):
        me.write(name)
    me.write(
        "write.py", WAIT + "    for f in sys.argv[1:]: open(f'{here}/{f}/new', 'w')\n    wait()"
    )
    job = me.start("write.py", "logs/train", "data", "results").wait_for("started")
    for folder in ("logs/train", "data", "results"):
        assert (me.project / folder / "new").exists()
    assert {*inputs, "lib/README.md"} <= set(read_manifest(str(*me.workspaces())).files)
    me.write("go")
    job.finish()


def test_a_path_into_a_copy_that_has_gone_is_explained(me):
    me.write("save.py", "open(path := __file__[:-7] + 'best.pt', 'w'); print(path)")
    first = me.run("save.py")
    assert f"brought 1 file back from the copy: {me.project}/best.pt" in first.stderr
    second = me.run("probe.py", f"ckpt={first.stdout.strip()}")
    assert f"is in a frozen copy that has gone. It is now {me.project}/best.pt" in second.stderr
    assert f"ckpt={first.stdout.strip()}" in second.stdout


def test_after_a_crash_the_next_launch_finds_the_checkpoint(me, lab):
    me.write(
        "train.py",
        WAIT
        + """
    if os.path.exists(here + "/last.pt"):
        sys.exit(print("resumed"))
    open(here + "/last.pt", "w")
    wait()
    """,
    )
    me.start("train.py").wait_for("started")
    processes = lab.processes()
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    until(lambda: not lab.processes())
    result = me.run("train.py")
    assert (result.stdout, "job 1 was lost" in result.stderr) == ("resumed\n", True)


@pytest.mark.parametrize("kept", ["is new", "is there"])
def test_a_checkpoint_that_is_moved_out_keeps_its_content(me, kept):
    me.write("last.pt", "old")
    if kept == "is there":
        me.write("kept/earlier.pt")
    move = "os.makedirs('kept', exist_ok=True); shutil.move(here + '/last.pt', 'kept/')"
    me.write("move.py", WAIT + f"    import shutil; {move}; open('last.pt', 'w').write('new')")
    me.run("move.py")
    assert (me.read("kept/last.pt"), me.read("last.pt")) == ("old", "new")
    assert not list(me.project.rglob("*.tpython-*"))


def test_what_another_program_may_have_moved_out_is_kept(me):
    me.write("last.pt", "old")
    me.run("exec", "sh", "-c", "mv last.pt ~/; echo new > last.pt")
    assert (me.read("last.tpython-1.pt"), me.read("last.pt")) == ("old", "new\n")


def test_other_programs_get_frozen_files(me):
    me.write("kernel.cu", "submitted")
    me.run("exec", "--queue", "--hold", "cat", "kernel.cu")
    me.write("kernel.cu", "today")
    me.run("release", "1")
    me.run("wait", "1")
    assert "submitted" in me.log()
