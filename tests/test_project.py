"""The package as a whole: its layers, its installation, its shell files and its soaks."""

import json
import shutil
import sys

import pytest
from bed import needs
from bed.lab import BIN, PACKAGES, REPOSITORY
from bed.terminal import Terminal


@pytest.mark.parametrize("gpus", ["idle", "busy"])
def test_the_script_waits_for_no_heavy_import(me, lab, gpus):
    me.commit()
    if gpus == "busy":
        me.start("--gpus", "0", "hold.py").wait_for("started")
        lab.occupy(me, 1, 9000)
        lab.occupy(me, 2, 50)
        lab.occupy(me, 3, 300, "G", "Xorg")
    trace = me.run("exec", "true", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    imported = {
        line.rpartition("|")[2].strip() for line in trace.split("tpython: job")[0].splitlines()
    }
    assert "pynvml" in imported
    assert imported.isdisjoint({"rich", "psutil", "apprise", "tarfile", "dataclasses"})


@pytest.mark.parametrize("source", ["sdist", "git"])
def test_installed_elsewhere_it_runs_the_main_job_in_another_environments_python(me, source):
    needs.torch()
    checkout = me.project / "checkout"
    for name in ("tpython", "topology", "scripts"):
        shutil.copytree(
            REPOSITORY / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "hatch_build.py"):
        shutil.copy(REPOSITORY / name, checkout)
    pip, venv = [BIN / "python", "-m", "pip", "-q"], me.home / "own"
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    me.commit("checkout")
    if source == "sdist":
        me.spawn(
            BIN / "python", "-m", "hatchling", "build", "-t", "sdist", "-d", me.home, cwd=checkout
        ).finish()
    me.spawn(
        *pip,
        "wheel",
        *offline,
        "-w",
        me.home,
        next(me.home.glob("*.tar.gz")) if source == "sdist" else f"git+file://{checkout}",
    ).finish()
    shutil.rmtree(checkout)
    me.spawn(BIN / "python", "-m", "venv", "--without-pip", venv).finish()
    me.spawn(
        *pip, "--python", venv / "bin/python", "install", *offline, *me.home.glob("*.whl")
    ).finish()
    # Its dependencies, and no torch: that is in the environment on PATH alone.
    (packages,) = venv.glob("lib/*/site-packages")
    for name in ("pynvml.py", "psutil"):
        (packages / name).symlink_to(PACKAGES / name)
    shutil.copy(REPOSITORY / "examples/TrainSSL2.py", me.project)
    job = me.spawn(venv / "bin/tpython_ddp4", "--gpus", 0, 1, 2, 3, "TrainSSL2.py", "--lr", "1e-3")
    assert "finished at step 60" in job.finish(patience=240).stdout
    assert f"{venv}/bin/python" in (me.state / "jobs/1/run.sh").read_text()
    assert len(list(venv.glob("bin/tpython*"))) == 17


def test_the_aliases_are_plain_torchrun(me):
    needs.torch()
    terminal = Terminal(me).type(f"source {REPOSITORY}/scripts/aliases.sh\n").expect("ready$ ")
    terminal.type(
        'python_ddp2 probe.py --log x | grep -c \'"--log", "x"\' | sed s/^/ranks=/\n'
    ).expect("ranks=2")
    assert not me.state.exists()


@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_completion_offers_verbs_flags_gpus_and_jobs(me, shell):
    needs.programs(shell)
    me.write("../state/last_id", "4710")
    me.run("probe.py")
    terminal = Terminal(me, ("bash", "--norc", "-i") if shell == "bash" else ("zsh", "-f", "-i"))
    first = "autoload compinit; compinit -uD; " * (shell == "zsh")
    terminal.type(f"{first}source {REPOSITORY}/scripts/completion.{shell}; echo load''ed\n").expect(
        "loaded"
    )
    for typed, added in (
        ("tpython topo", "logy"),
        ("tpython_ddp2 --launc", "her"),
        ("tpython logs 47", "11"),
        ("tpython --gpus 0 a", "ll"),
        ("tpython --gpus 0 prob", "e.py"),
    ):
        terminal.expect("ready$ ").type(f"{typed}\t\x01echo \x05 :end\n").expect(
            f"{typed}{added} :end\r\n"
        )
    assert me.run("_step", "complete", "--gpus", "").stdout.split() == [*"01234567", "all", "none"]


@pytest.mark.parametrize(("kind", "count"), [("launches", 60), ("queue", 120)])
def test_a_short_soak_finds_no_fault(me, kind, count):
    needs.other_user("nobody")
    soak = me.spawn(sys.executable, REPOSITORY / "scripts/soak.py", kind, "--count", count).finish(
        patience=280
    )
    verdict = json.loads(soak.stdout)
    assert verdict["faults"] == {}
    assert verdict["killed"]
    assert verdict["states"]["succeeded"] > count / 5
