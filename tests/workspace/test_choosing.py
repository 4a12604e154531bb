"""Which files are frozen, what is recorded of them, and how experiments resume."""

import io
import os
import tarfile
from pathlib import Path

import pytest
from bed import needs
from bed.lab import BIN, until

WAIT = """
    import os, sys, time
    def wait():
        print("started")
        while not os.path.exists("go"):
            time.sleep(0.02)
    here = os.path.dirname(os.path.abspath(__file__))
"""
EXPERIMENT = """
    import sys
    if "--write_metas" in sys.argv:
        print('__WRITE_META_SEP____START_META__{"exp_name": "%s"}__END_META__' % sys.argv[1])
        sys.exit()
    import model
    print("model", model.VERSION)
"""


@pytest.mark.parametrize(
    "how", [["late.py"], ["-m", "late"], ["exec", "sh", "-c", "python -m late"]]
)
def test_an_edit_reaches_neither_the_job_nor_its_spawned_workers(me, how):
    me.write(
        "late.py",
        WAIT
        + """
    def show():
        sys.path.append("./lib")
        import model, helper
        print("sees", model.VERSION, helper.VERSION)
    if __name__ == "__main__":
        import multiprocessing
        wait()
        show()
        worker = multiprocessing.get_context("spawn").Process(target=show)
        worker.start()
        worker.join()
    """,
    )
    me.write(".gitignore", "lib/")
    me.commit()
    for name in ("model.py", "lib/helper.py"):
        me.write(name, "VERSION = 1")
    job = me.start(*how).wait_for("started")
    for name in ("model.py", "lib/helper.py"):
        me.write(name, "VERSION = 2")
    me.write("go")
    assert job.finish().stdout.count("sees 1 1") == 2


@pytest.mark.parametrize("place", [".", "../library"])
@pytest.mark.parametrize("top", ["src/", ""])
def test_an_editable_install_is_frozen_too(me, place, top):
    """With `src`, setuptools writes a path file. Without it, an import finder."""
    listed = "" if top else "[tool.setuptools]\npackages = ['pkg']"
    me.write(f"{place}/pyproject.toml", f"[project]\nname = 'pkg'\nversion = '1'\n{listed}")
    me.write(f"{place}/{top}pkg/__init__.py")
    me.write(f"{place}/{top}pkg/model.py", "VERSION = 1")
    me.write(
        "tools/late.py", WAIT + "    wait(); import pkg.model; print('sees', pkg.model.VERSION)"
    )
    venv = me.home / "venv"
    me.spawn(BIN / "python", "-m", "venv", "--without-pip", venv).finish()
    me.spawn(
        BIN / "python",
        "-m",
        "pip",
        "install",
        "-q",
        "--no-index",
        "--no-build-isolation",
        "--prefix",
        venv,
        "-e",
        place,
    ).finish()
    job = me.start("tools/late.py", env={"PATH": f"{venv}/bin:/usr/bin:/bin"}).wait_for("started")
    me.write(f"{place}/{top}pkg/model.py", "VERSION = 2")
    me.write("go")
    assert job.finish().stdout.endswith("sees 1\n")


def test_an_existing_sitecustomize_still_runs(me):
    me.write("../site/sitecustomize.py", "import builtins; builtins.MARK = 'mine'")
    me.write(
        "main.py", "import sitecustomize; print(MARK, 'site' in sitecustomize.__file__.split('/'))"
    )
    assert me.run("main.py", env={"PYTHONPATH": str(me.home / "site")}).stdout == "mine True\n"


def test_a_module_that_the_job_generates_can_be_imported(me):
    me.write("main.py", "open('made.py', 'w').write('print(42)'); import made")
    assert me.run("main.py").stdout == "42\n"


@pytest.mark.parametrize("git", ["none", "no commit", "submodule"])
def test_everything_is_found_and_no_data_is_copied(me, git):
    root = "my project"
    files = [
        "flowers_dataset.py",
        "a.png",
        "../data/x.bin",
        "lib/inner.py",
        "data/1/x.npy",
        ".env",
        "#odd.py",
    ]
    for name in files:
        me.write(f"{root}/{name}", "1")
    me.write(f"{root}/.venv/pyvenv.cfg")
    me.write(
        f"{root}/main.py", WAIT + f"    assert all(open(f'{{here}}/{{n}}').read() for n in {files})"
    )
    if git == "no commit":
        me.git("init", "-q", cwd=root)
    if git == "submodule":
        me.commit(f"{root}/lib")
        me.write(f"{root}/gone.py")
        me.commit(root)
        (me.project / root / "gone.py").unlink()
    me.run("--remove_temp_dir", "0", "main.py", cwd=root)
    copy = Path(me.job()["workspace"])
    copied = {
        str(Path(folder, name).relative_to(copy))
        for folder, _, names in os.walk(copy)
        for name in names
        if not Path(folder, name).is_symlink()
    }
    assert copied == {"main.py", "flowers_dataset.py", "lib/inner.py", "#odd.py"}


def test_a_data_set_is_not_walked_and_the_code_beside_it_is_still_frozen(me):
    for folder in range(120):
        for name in range(100):
            me.write(f"shard{folder}/{name}.dat")
    me.write("zoo/model.py")
    result = me.run("--remove_temp_dir", "0", "probe.py")
    assert "too big to search" in result.stderr
    assert Path(me.job()["workspace"], "zoo/model.py").exists()


def test_settings_say_what_is_copied_and_where(me):
    me.write(".tpython.toml", "[workspace]\ncopy = ['*.txt']\nlink = ['vendor']")
    me.settings("workspace.dir = '../../spaces'")
    me.write("vocab.txt")
    me.write("vendor/big.py")
    me.run("--remove_temp_dir", "0", "probe.py")
    copy = Path(me.job()["workspace"])
    assert copy.is_relative_to(me.home / "spaces")
    assert [(copy / name).exists() for name in ("vocab.txt", "vendor")] == [True, False]


def test_a_home_folder_is_not_frozen_whole(me):
    me.write("../main.py", "print(__file__)")
    result = me.run("--remove_temp_dir", "0", "main.py", cwd="..")
    assert "only the source directly in it" in result.stderr
    assert os.listdir(me.job()["workspace"]) == ["main.py"]


def test_without_rsync_and_git_the_code_is_frozen_all_the_same(me):
    me.commit()
    (me.home / "bin").mkdir()
    (me.home / "bin/taskset").symlink_to("/usr/bin/taskset")
    me.run("probe.py", env={"PATH": f"{me.home}/bin:{BIN}"})
    assert "same as today's" in me.run("diff", "last").stderr


def test_the_commit_and_the_edits_are_recorded(me):
    needs.programs("git")
    me.write("old.py", "OLD = 1\n")
    commit = me.commit()
    me.write("old.py", "OLD = 2\n")
    me.write("new.py", "NEW = 1\n")
    status = me.git("status", "--porcelain")
    assert me.probe("probe.py")["env"]["WANDB_GIT_COMMIT"] == commit
    job = me.job()
    assert (job["commit"], job["dirty"]) == (commit, True)
    patch = Path(job["edits"]).read_text()
    assert "+OLD = 2" in patch
    assert "+NEW = 1" in patch
    assert me.git("status", "--porcelain") == status


@pytest.fixture
def experiment(me):
    me.write("train.py", EXPERIMENT)
    me.write("model.py", "VERSION = 'today'")
    return me


def write_tar(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content.encode()))


@pytest.mark.parametrize("form", ["code/", "", "./code/"])
def test_an_experiment_resumes_with_its_saved_code(experiment, form):
    me, saved = (
        experiment,
        {"train.py": experiment.read("train.py"), "model.py": "VERSION = 'saved'"},
    )
    if form == "code/":
        for name, content in saved.items():
            me.write(f"runs/a/code/{name}", content)
    else:
        write_tar(
            me.project / "runs/a/code.tar",
            {form + name: content for name, content in saved.items()},
        )
    result = me.run("train.py", "runs/a")
    assert result.stdout == "model saved\n"
    assert "resuming" in result.stderr
    assert me.run("--fresh_code", "train.py", "runs/a").stdout == "model today\n"
    assert me.read("model.py") == "VERSION = 'today'"


@pytest.mark.parametrize("damage", ["garbage", "cut", "climbs"])
def test_a_damaged_code_tar_is_refused_and_kept(experiment, damage):
    me, path = experiment, experiment.project / "runs/a/code.tar"
    write_tar(
        path, {"train.py": "#" * 512, "../../../escaped.py" if damage == "climbs" else "b.py": "#"}
    )
    if damage != "climbs":
        path.write_bytes(b"garbage" if damage == "garbage" else path.read_bytes()[:1024])
    assert "code.tar" in me.refused("train.py", "runs/a", code=125)
    assert path.exists()
    assert me.workspaces() == []


def test_experiments_that_share_a_last_name_keep_their_files(experiment):
    me = experiment
    for folder in ("one/run/", "two/run/"):
        me.write(f"{folder}keep.txt", "kept")
        me.run("train.py", folder)
    assert [me.read(f"{top}/run/keep.txt") for top in ("one", "two")] == ["kept"] * 2
    assert all("model today" in me.read(f"{top}/run/log.txt") for top in ("one", "two"))


def test_one_experiment_folder_takes_one_run_and_warns_of_another_commit(experiment):
    me = experiment
    me.write("train.py", EXPERIMENT + WAIT + "    wait()")
    me.commit()
    me.write("runs/a/cur_git_sha.txt", "0123456789")
    me.start("train.py", "runs/a").wait_for("started\n").wait_for("was started at commit 0123456")
    assert "already running" in me.refused("train.py", "runs/a", code=125)


def test_an_edit_to_a_config_that_is_not_frozen_is_noted(me):
    me.write("run.yaml", "a: 1")
    job = me.start("--new_dir", 0, "hold.py", "go", "--config", "run.yaml").wait_for("started")

    def noted():
        me.write("run.yaml", "a: 22")
        return "run.yaml has changed" in job.stderr

    until(noted)


def test_a_runs_own_configs_beside_its_checkpoints_are_not_code(me):
    me.write("out/step-1/config.json")
    me.write("out/step-1/model.safetensors")
    me.run("--remove_temp_dir", "0", "probe.py")
    assert not Path(me.job()["workspace"], "out").exists()


def test_rerun_keeps_the_commit_and_needs_no_script_today(me):
    commit = me.commit()
    me.run("probe.py")
    (me.project / "probe.py").unlink()
    assert me.probe("rerun", "1")["env"]["WANDB_GIT_COMMIT"] == commit


def test_an_rsync_that_copies_nothing_is_not_believed(me):
    me.write("../bin/rsync", "#!/bin/sh\n").chmod(0o755)
    me.run("probe.py", env={"PATH": f"{me.home}/bin:{me.env['PATH']}"})
    assert "same as today's" in me.run("diff", "last").stderr


def test_a_library_that_leaves_handlers_alone_can_take_the_requeue_warning(me):
    me.write(
        "main.py",
        """
        import os, signal
        os.kill(os.getpid(), signal.SIGUSR1)
        if signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:
            signal.signal(signal.SIGUSR1, lambda *_: print("saved"))
        os.kill(os.getpid(), signal.SIGUSR1)
        """,
    )
    as_on_a_node = "trap '' USR1; SLURM_JOB_ID=1 python main.py"
    assert me.run("exec", "sh", "-c", as_on_a_node).stdout == "saved\n"
