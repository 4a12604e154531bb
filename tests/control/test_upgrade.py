"""Replace a released tpython with this one, in place, under its jobs, queue and saved scripts."""

import shutil
import subprocess

import pytest
from bed.lab import BIN, PACKAGES, REPOSITORY, until

RELEASES = ["b522a2e"]
JOB = """
    import os, sys
    if sys.argv[2:] == ["wait"]:
        sys.argv[1:2], name = ["go"], sys.argv[1]
        import hold
        sys.argv[1] = name
    import net
    print("version", net.VERSION)
    open(os.path.join(os.path.dirname(__file__), sys.argv[1] + ".out"), "w").write(net.VERSION)
"""


class Installation:
    """An environment of its own, which holds a release until `upgrade`."""

    def __init__(self, me, commit):
        git = ["git", "-c", "safe.directory=*", "archive", commit, "tpython", "topology"]
        source = subprocess.run(git, cwd=REPOSITORY, capture_output=True)
        if source.returncode:
            pytest.skip("needs the repository's history")
        self.me, venv = me, me.home / "venv"
        me.spawn(BIN / "python", "-m", "venv", "--without-pip", venv).finish()
        (self.packages,) = venv.glob("lib/*/site-packages")
        (self.packages / "dependencies.pth").write_text(str(PACKAGES))
        subprocess.run(["tar", "-xC", self.packages], input=source.stdout, check=True)
        self.program = venv / "bin/tpython"
        self.program.write_text(f"#!{venv}/bin/python\nfrom tpython.__main__ import main\nmain()\n")
        self.program.chmod(0o755)

    def start(self, *words):
        return self.me.spawn(self.program, *words)

    def run(self, *words):
        return self.start(*words).finish()

    def upgrade(self):
        for name in ("tpython", "topology"):
            shutil.rmtree(self.packages / name)
            shutil.copytree(PACKAGES / name, self.packages / name)


@pytest.fixture(params=RELEASES)
def installed(me, request):
    me.write("job.py", JOB)
    me.write("net.py", "VERSION = 'old'")
    me.commit()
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


def test_old_code_reruns_and_old_scripts_freeze_what_is_there(me, installed):
    me.write("go")
    installed.run("job.py", "saved", "wait")
    me.write(
        "../ranks.sh",
        installed.run(
            "--ddp", "2", "--launcher", "direct", "--taskset_debug", "job.py", "ranks"
        ).stdout,
    )
    installed.upgrade()
    me.write("net.py", "VERSION = 'new'")
    assert installed.run("rerun", "1").stdout.endswith("version old\n")
    assert "+VERSION = 'new'" in installed.run("diff", "1").stdout
    assert me.spawn("bash", "../ranks.sh").finish().stdout.count("new") == 2
    (me.project / "go").unlink()
    script = me.spawn("bash", me.state / "jobs/1/run.sh").wait_for("started")
    me.write("net.py", "VERSION = 'edited'")
    me.write("go")
    script.finish()
    assert me.read("saved.out") == "new"
