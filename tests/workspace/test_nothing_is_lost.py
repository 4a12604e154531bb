"""State is passed on, edits are kept, and today's code never passes for frozen."""

import importlib
import json
import os
import shutil

import pytest
from bed import needs
from bed.lab import until
from bed.terminal import Terminal

WAIT = "import hold, os, sys\n"
ADD = """
    import json, pathlib
    state = pathlib.Path(__file__).with_name("state.json")
    state.write_text(str(json.loads(state.read_text()) + 11))
"""


def copies_of(me, name):
    return list(me.state.glob(f"snapshots/*/code/{name}"))


def stored_bytes(me):
    return sum(path.lstat().st_blocks * 512 for path in (me.state / "snapshots").rglob("*"))


@pytest.mark.parametrize("how", [["add.py"], ["exec", "sh", "add.sh"]])
def test_a_chain_of_jobs_passes_its_state_on(me, how):
    me.write("add.py", ADD)
    me.write("add.sh", "echo $(($(cat state.json) + 11)) > state.json; python -c pass")
    me.write("state.json", "0")
    verb, rest = how[: how[0] == "exec"], how[how[0] == "exec" :]
    for flags in (["--hold"], ["--after", "1"], ["--after", "2"]):
        me.run(*verb, "--queue", *flags, *rest)
    me.run("release", "1")
    me.run("wait", "3")
    assert json.loads(me.read("state.json")) == 33
    assert "state.json was written by another job" in me.log(3)


def test_each_job_that_a_driver_submits_keeps_the_config_that_was_written_for_it(me):
    me.write("show.py", "print('lr', open('lr.json').read())")
    me.write("lr.json", "0")
    me.write(
        "drive.py",
        """
        import pathlib, subprocess
        for lr in "12":
            pathlib.Path("lr.json").write_text(lr)
            subprocess.run("tpython --queue --hold --gpus none show.py".split(), check=True)
        pathlib.Path("lr.json").write_text("3")
        """,
    )
    me.run("drive.py")
    me.run("release", "2", "3")
    me.run("wait", "2", "3")
    assert ["lr 1" in me.log(2), "lr 2" in me.log(3)] == [True, True]


@pytest.mark.parametrize(
    "change",
    [
        "open('net.py', 'w').write('by the job')",
        "os.remove('net.py')",
        "open('draft', 'w'); os.replace('draft', 'net.py')",
        "os.rename('net.py', 'moved')",
        "os.truncate('net.py', 0)",
    ],
)
def test_an_edit_that_the_job_never_saw_is_kept(me, change):
    me.write("net.py", "submitted")
    me.write("main.py", WAIT + change)
    job = me.start("main.py").wait_for("started")
    me.write("net.py", "a day's work")
    me.write("go")
    assert "kept in net.tpython-1.py" in job.finish().stderr
    assert me.read("net.tpython-1.py") == "a day's work"


def test_a_write_under_a_folder_that_has_gone_creates_it(me):
    me.write("pkg/net.py")
    me.write("main.py", WAIT + "open('pkg/out.txt', 'w').write('x')")
    job = me.start("main.py").wait_for("started")
    shutil.rmtree(me.project / "pkg")
    me.write("go")
    job.finish()
    assert os.listdir(me.project / "pkg") == ["out.txt"]


def test_a_job_whose_folder_a_checkout_has_removed_runs_and_reruns_there(me):
    me.write("study/main.py", "open('out.txt', 'w').write(open('c.yaml').read())")
    me.write("study/c.yaml", "lr: 1")
    me.commit()
    me.queue("--hold", "--workdir", "study", "main.py")
    for verb in ("release", "rerun"):
        shutil.rmtree(me.project / "study")
        me.run(verb, "1")
        me.run("wait", "1" if verb == "release" else "2")
        assert (me.project / "study/out.txt").read_text() == "lr: 1"


def test_a_program_that_a_checkout_has_removed_is_rerun(me):
    me.write("run.sh", "#!/bin/sh\necho as it was\n")
    (me.project / "run.sh").chmod(0o755)
    me.run("exec", "./run.sh")
    (me.project / "run.sh").unlink()
    assert me.run("rerun", "1").stdout == "as it was\n"


def test_the_log_names_each_frozen_answer_once(me):
    me.write("main.py", "for _ in 'ab': open('net.py').read()")
    for name in ("net.py", "kernel.cu"):
        me.write(name, "1")
    me.queue("--hold", "main.py")
    for name in ("net.py", "kernel.cu"):
        me.write(name, "22")
    me.run("release", "1")
    me.run("wait", "1")
    assert me.log().count("net.py has changed, so the job gets its frozen form") == 1
    assert "frozen: kernel.cu. " in me.log()


def test_a_linked_file_stays_live(me):
    me.write(".tpython.toml", "workspace.link = ['live.py']")
    me.write("live.py", "print(1)")
    me.write("main.py", WAIT + "import live")
    job = me.start("main.py").wait_for("started")
    me.write("live.py", "print(22)")
    me.write("go")
    assert job.finish().stdout.endswith("22\n")


def test_rebuilding_a_library_does_not_reach_the_job(me):
    needs.programs("cc")

    def build(value):
        me.write("../inner.c", f"int inner(void) {{ return {value}; }}")
        me.write("../outer.c", "int inner(void); int outer(void) { return inner(); }")
        steps = """
            cc -shared -fPIC ../inner.c -o ../libinner.so.1 -Wl,-soname,libinner.so.1
            cc -shared -fPIC ../outer.c ../libinner.so.1 -o ../outer.so '-Wl,-rpath,$ORIGIN'
            cp ../libinner.so.1 ../outer.so .
        """
        me.spawn("sh", "-ec", steps).finish()

    modules = map(importlib.import_module, ("_queue", "_lsprof", "mmap"))
    extension = next(module for module in modules if hasattr(module, "__file__"))
    name, copy = extension.__name__, me.project / "ext" / os.path.basename(extension.__file__)
    me.write("ext/__init__.py")
    shutil.copy(extension.__file__, copy)
    build(1)
    me.write(
        "main.py",
        f"""
        import ctypes, ext.{name} as module
        library = ctypes.CDLL("./outer.so")
        import hold
        print(library.outer(), module.__file__, "{copy}" in open("/proc/self/maps").read())
        """,
    )
    job = me.start("main.py").wait_for("started")
    build(22)
    copy.write_bytes(b"half written")
    me.write("go")
    assert job.finish().stdout.endswith(f"1 {copy} False\n")


@pytest.mark.parametrize("when", ["queued", "running", "in a child"])
def test_a_snapshot_with_a_file_missing_stops_the_job(me, when):
    me.write("net.py", "print('submitted')")
    use = "try:\n  import net\nexcept BaseException:\n  print('caught')"
    if when == "in a child":
        use = "os.system('python net.py'); import time; time.sleep(600)"
    me.write("main.py", WAIT + use)
    me.queue(*["--hold"] * (when == "queued"), "main.py")
    if when != "queued":
        until(lambda: "started" in me.log())
    copies_of(me, "net.py")[0].unlink()
    me.write("net.py", "print('today')")
    me.write("go")
    if when == "queued":
        me.run("release", "1")
    me.run("wait", "1", code=125)
    assert "net.py is missing or damaged" in me.job()["reason"]
    assert "today\n" not in me.log()
    assert "caught" not in me.log()
    assert "it lacks net.py" in me.refused("rerun", "1", code=125)


@pytest.mark.parametrize("gone", ["", "frozen.index", "journal"])
def test_a_workspace_that_was_cleaned_away_stops_the_job(me, gone):
    me.queue("--hold", "probe.py")
    me.spawn("rm", "-r", me.workspaces()[0] / gone).finish()
    me.run("release", "1")
    me.run("wait", "1", code=125)
    assert "frozen code is missing" in me.log()


def test_a_new_launch_mends_a_snapshot_that_lost_a_file(me):
    me.run("probe.py")
    copies_of(me, "probe.py")[0].unlink()
    me.run("probe.py")
    assert len(copies_of(me, "probe.py")) == 1


def test_a_launch_copies_only_what_has_changed(me):
    me.write("../bin/rsync", '#!/bin/sh\necho >> ~/calls; exec /usr/bin/rsync "$@"').chmod(0o755)
    env = {"PATH": f"{me.home}/bin:{me.env['PATH']}"}
    for edit in ("", "", "1", "2"):  # The edits have one size, and may have one time.
        if edit:
            me.write("net.py", edit)
        me.run("probe.py", env=env)
    assert (me.read("../calls"), len(copies_of(me, "probe.py"))) == ("\n" * 3, 1)
    assert sorted(path.read_text() for path in copies_of(me, "net.py")) == ["1", "2"]
    assert all(path.stat().st_nlink == 1 for path in me.project.iterdir())


def test_pruning_spares_what_unfinished_jobs_need(me):
    me.settings("saved_code_cap = '1M'")
    for number in range(20):
        me.write(f"lib/m{number}.py")
    me.write("main.py", "import net; print('version', net.VERSION)")
    for version in range(1, 9):
        me.write("net.py", f"VERSION = {version}\n#" + "x" * (300_000 + version))
        me.queue("--hold", "main.py") if version == 2 else me.run("main.py")
    assert stored_bytes(me) < 1.4 * 2**20
    assert "no longer kept" in me.refused("rerun", "4", code=125)
    me.run("release", "2")
    me.run("wait", "2")
    assert "version 2" in me.log(2)
    assert me.run("rerun", "8").stdout == "version 8\n"


def test_launches_at_the_same_moment_share_the_store(me):
    me.settings("saved_code_cap = '1M'")
    me.write("net.py", "print('submitted')\n#" + "x" * 2**20)
    me.write("main.py", WAIT + "import net")
    jobs = [me.start("--gpus", "none", "main.py") for _ in range(6)]
    for job in jobs:
        job.wait_for("started")
    me.write("net.py", "print('today')")
    me.run("probe.py")
    me.run("clean")
    me.write("go")
    assert [job.finish().stdout.split()[-1] for job in jobs] == ["submitted"] * 6


def test_show_names_the_whole_code_and_a_rerun_needs_no_scratch_disk(me):
    me.settings("workspace.dir = '~/scratch'")
    me.queue("--hold", "probe.py")
    assert sorted(os.listdir(me.job()["workspace"])) == ["hold.py", "probe.py"]
    me.run("--remove_temp_dir", "0", "probe.py")
    assert sorted(os.listdir(me.job()["workspace"])) == ["hold.py", "probe.py"]
    shutil.rmtree(me.home / "scratch")
    me.write("probe.py", "x(")
    assert me.probe("rerun", "2")["file"] == str(me.project / "probe.py")


def test_a_sweeps_lines_and_questions_get_the_frozen_code(me):
    me.write("step.sh", 'echo "first $0"; PYTHONPATH=. python -c "import net"')
    me.write("net.py", "print('submitted')")
    me.write("lines.txt", "bash step.sh\n")
    me.write("ask.py", "import sys; sys.exit('--done' in sys.argv)")
    me.write("s.toml", "command = 'ask.py'\ncompleted_flag = '--done'")
    for name in ("lines.txt", "s.toml"):
        me.run("sweep", name, "--hold")
    for name in ("step.sh", "net.py", "ask.py"):
        me.write(name)
    me.run("release", "1", "2")
    me.run("wait", "1", "2")
    assert {"first step.sh", "submitted"} <= set(me.log(1).splitlines())
    assert me.job(2)["state"] == "succeeded"


@pytest.mark.parametrize("how", [["main.py"], ["exec", "sh", "-c", "PYTHONPATH= python main.py"]])
def test_a_printed_script_freezes_the_code_at_its_true_paths(me, how):
    me.write("net.py", "print(__file__)")
    me.write("main.py", WAIT + "import net")
    at = how[0] == "exec"
    me.write("../run.sh", me.run(*how[:at], "--taskset_debug", *how[at:]).stdout)
    job = me.spawn("bash", "../run.sh").wait_for("started")
    me.write("net.py", "x(")
    me.write("go")
    assert job.finish().stdout.endswith(f"{me.project}/net.py\n")
    assert "net.py has changed" in job.stderr
    assert me.workspaces() == []


def test_torch_compiles_and_loads_data_from_frozen_code(me):
    needs.torch()
    me.write(
        "net.py",
        """
        import os
        def scale(x):
            return x * 2 if os.path.exists(__file__) else x
        class Numbers:
            def __len__(self): return 2
            def __getitem__(self, at): return at + 1
        """,
    )
    me.write(
        "main.py",
        """
        import torch
        if __name__ == "__main__":
            import hold, net
            data = torch.utils.data.DataLoader(
                net.Numbers(), 2, num_workers=1, multiprocessing_context="spawn")
            print(torch.compile(net.scale, backend="eager")(next(iter(data))).tolist())
        """,
    )
    job = me.start("main.py").wait_for("started")
    for name in ("net.py", "main.py"):
        me.write(name, "x(")
    me.write("go")
    assert job.finish(patience=200).stdout.endswith("[2, 4]\n")


def test_a_breakpoint_at_the_true_path_shows_the_code_that_runs(me):
    me.write("net.py", "def step():\n    return 'submitted'\n")
    me.write("main.py", "breakpoint()\nimport net\nnet.step()\n")
    terminal = Terminal(me).type("tpython main.py\n").expect("(Pdb) ")
    me.write("net.py", "# Edited.\n")
    terminal.type(f"break {me.project}/net.py:2\n").expect("Breakpoint 1")
    terminal.type("continue\n").expect("-> return 'submitted'")
