"""Running a job again: on which code and in which environment, and what is said to have changed."""

import sys

import pytest
from bed.lab import probes, until


@pytest.fixture
def venv(me):
    """The site-packages of the project's .venv, which is not active."""
    me.spawn(sys.executable, "-m", "venv", "--without-pip", ".venv").finish()
    (site,) = me.project.glob(".venv/lib/*/site-packages")
    return site


def recorded(me, job_id):
    until((me.state / f"jobs/{job_id}/surroundings.json").exists)


def test_a_changed_secret_data_file_and_package_are_named(me, venv):
    (package := venv / "timm-0.9.dist-info").mkdir()
    me.write(".gitignore", ".venv")
    for name in ("split.csv", "same.csv"):
        me.write(name, "a")
    me.commit()
    me.write("same.csv", "edited before")
    first, second = {"DATASET_KEY": "first-value"}, {"DATASET_KEY": "second-value"}
    me.run("--python", ".venv", "probe.py", env=first)
    recorded(me, 1)
    me.commit()
    assert "changed" not in me.run("rerun", "1", env=first).stderr
    recorded(me, 2)
    assert "no difference" in me.run("diff", "1", "2").stderr
    package.rename(venv / "timm-1.0.dist-info")
    me.write("split.csv", "b")
    names = ["the value of DATASET_KEY", "split.csv", "timm from 0.9 to 1.0"]
    said = me.run("rerun", "1", env=second).stderr
    assert said.startswith(f"tpython: changed since job 1 ran: {', '.join(names)}.\n")
    recorded(me, 3)
    for jobs in (["1", "3"], ["1"]):
        shown = me.run("diff", *jobs, env=second).stdout
        assert shown.splitlines() == [f"changed: {name}" for name in names]


def test_a_waiting_job_records_the_packages_that_it_starts_with(me, venv):
    me.queue("--hold", "--python", ".venv", "probe.py")
    (venv / "timm-1.0.dist-info").mkdir()
    me.run("release", "1")
    me.run("wait", "1")
    recorded(me, 1)
    assert "same as today's" in me.run("diff", "1").stderr


def test_env_sets_a_variable_and_replaces_a_stored_one(me):
    assert me.probe("--env", "A=x=1", "probe.py")["env"]["A"] == "x=1"
    assert me.probe("rerun", "last", env={"A": "2"})["env"]["A"] == "x=1"
    assert me.probe("rerun", "last", "--env", "A", env={"A": "2"})["env"]["A"] == "2"
    assert "A=VALUE" in me.refused("rerun", "last", "--env", "A", code=2)
    line = me.run("--basic", "--env", "A=b c", "probe.py").stdout
    assert probes(me.spawn("bash", "-c", line).finish().stdout)[0]["env"]["A"] == "b c"


def test_env_in_a_sweep(me):
    def seen():
        last = [probes(me.log(job["id"]))[0]["env"] for job in me.jobs()[-2:]]
        return [env["A"] + env["B"] for env in last]

    me.write("s.toml", "command = '--env A={a} probe.py'\ngrid.a = [1, 2]")
    me.run("sweep", "s.toml", "--wait", env={"B": "x"})
    assert seen() == ["1x", "2x"]
    me.run("sweep", "--resume", "s", "--again", "--wait", "--env", "B=y")
    assert seen() == ["1y", "2y"]


def test_env_code_and_python_on_another_server(me, servers):
    me.write("net.py", "print('old')")
    servers["s1"].start(sys.executable, "-m", "venv", "--without-pip", "other").finish()
    seen = me.probe("--host", "s1", "--env", "A=1", "--python", "~/other", "probe.py")
    assert (seen["env"]["A"], seen["python"]) == ("1", f"{servers['s1'].home}/other/bin/python")
    me.write("net.py", "print('new')")
    assert me.run("--host", "s1", "--code", "s1:1", "net.py").stdout == "old\n"


@pytest.mark.parametrize("path", [".venv", ".venv/bin/python"])
def test_python_runs_the_job_as_if_that_environment_were_active(me, venv, path):
    for seen in (me.probe("--python", path, "probe.py"), me.probe("rerun", "last")):
        assert seen["python"] == f"{me.project}/.venv/bin/python"
        assert seen["env"]["VIRTUAL_ENV"] == f"{me.project}/.venv"
    assert "no Python at" in me.refused("--python", "nowhere", "probe.py", code=127)


def test_a_failed_import_beside_an_inactive_venv_gets_a_hint(me, venv):
    (venv / "only_there.py").touch()
    me.write("t.py", "import only_there")
    said = me.run("t.py", code=1).stderr
    assert "/bin/python. To run it in .venv, add --python .venv" in said
    me.run("rerun", "last", "--python", ".venv")
    me.write("t.py", "import nowhere")
    assert "--python" not in me.run("--python", ".venv", "t.py", code=1).stderr


@pytest.mark.parametrize("cwd", ["project", "copy"])
def test_code_runs_an_earlier_jobs_code_with_todays_new_script(me, cwd):
    me.write("net.py", "WORD = 'old'")
    me.run("--name", "base", "probe.py")
    me.write("net.py", "WORD = 'new'")
    me.write("evaluate.py", "import net, os; print(net.WORD, os.environ['A'])")
    job = me.queue("--cwd", cwd, "--hold", "--code", "base", "evaluate.py", env={"A": "today"})
    me.write("evaluate.py", "print('edited')")
    me.run("release", job)
    me.run("wait", job)
    assert "\nold today\n" in me.log(job)
    assert me.run("rerun", job, "--wait", "--queue=0").stdout == "old today\n"


def test_code_is_refused_for_another_project(me):
    me.run("probe.py")
    me.write("../other/t.py")
    assert "Run this from there" in me.refused("--code", "1", "t.py", cwd="../other", code=2)


def test_a_name_stands_for_its_newest_job_unless_it_is_a_sweeps(me):
    for name in ("a", "a", "b", "1"):
        me.run("--name", name, "probe.py")
    assert [me.job(word)["id"] for word in ("a", "b", "1")] == [2, 3, 1]
    me.run("sweep", "probe.py", "--name", "b", "--set", "x=1", "--wait")
    assert "sweep" in me.json("show", "b")


def test_a_saved_script_runs_its_jobs_code(me):
    me.write("t.py", "print('old')")
    me.run("t.py")
    me.write("t.py", "print('new')")
    assert me.spawn("bash", me.state / "jobs/1/run.sh").finish().stdout == "old\n"


@pytest.mark.parametrize(
    ("words", "instead"),
    [
        ([".venv/bin/python", "t.py"], "tpython --python .venv/bin/python t.py"),
        (["a.ipynb"], "tpython exec jupyter execute a.ipynb"),
        (["-c", "import torch"], "tpython exec python -c 'import torch'"),
    ],
)
def test_what_is_no_script_is_refused_with_the_line_to_type(me, venv, words, instead):
    me.write("a.ipynb", "{}")
    assert me.refused(*words, code=2).endswith(f"{instead}\n")
