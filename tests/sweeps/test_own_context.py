"""Each point of a sweep runs in its own directory, environment and code."""

import json
import tarfile
from itertools import pairwise
from pathlib import Path

import pytest
from bed.lab import until

# Says which code runs, where, and in which conda environment.
TELL = """
    import json, os, sys, model
    env = [os.environ.get(name) for name in ("CONDA_PREFIX", "ENV_TOKEN")]
    print(json.dumps([model.NAME, os.getcwd(), os.environ["PWD"], *env]))
    open(f"out-{sys.argv[-1]}.txt", "w").write(model.NAME)
    sys.exit(os.path.exists("fail"))
"""
CONDA = '#!/bin/sh\nname=$3; shift 3; CONDA_PREFIX=/$name ENV_TOKEN=secret-$name-value exec "$@"\n'


def two_projects(me, launch=""):
    me.env["CONDA_EXE"] = str(me.write("../conda", CONDA))
    (me.home / "conda").chmod(0o755)
    for name in "ab":
        me.write(f"{name}/tell.py", TELL)
        me.write(f"{name}/model.py", f"NAME = 'old {name}'")
        me.commit(cwd=name)
    me.write(
        "s.toml",
        "command = '--workdir {dir} --conda_env {env} tell.py {env}'\n"
        f"[grid]\ndir = ['a', 'b']\nenv = ['x', 'y']\n[launch]\n{launch}",
    )


def edit_both(me):
    for name in "ab":
        me.write(f"{name}/model.py", f"NAME = 'newer {name}'")


def told(me, job_ids):
    logs = (Path(me.record(job_id)["log"]).read_text() for job_id in job_ids)
    return [json.loads(line) for log in logs for line in log.splitlines() if line[:1] == "["]


def expected(me, age="old", *, secrets=True):
    return [
        [f"{age} {name}", *[str(me.project / name)] * 2, f"/{env}", secret]
        for name in "ab"
        for env in "xy"
        for secret in [f"secret-{env}-value" if secrets else None]
    ]


def test_points_that_differ_in_workdir_and_conda_env_each_run_in_their_own(me):
    two_projects(me)
    me.run("sweep", "s.toml", "--hold", "--max_parallel", "1")
    edit_both(me)
    me.run("release", "s")
    me.run("wait", "s")
    assert told(me, range(1, 5)) == expected(me)
    jobs = [me.record(job_id) for job_id in range(1, 5)]
    assert all(one["ended"] <= later["started"] for one, later in pairwise(jobs))
    until(lambda: not me.workspaces())
    stored = (path for path in (me.state / "submissions").rglob("*") if path.is_file())
    assert not [path for path in stored if b"secret-y-value" in path.read_bytes()]

    me.run("rerun", "4", "--wait")
    assert told(me, [5]) == expected(me, secrets=False)[3:]


def test_a_point_has_the_settings_of_its_own_directory(me):
    me.write("b/.tpython.toml", "[launch]\nlog_file = 'of-b.log'")
    me.write("a/.tpython.toml", "[workspace]\nlink = ['model.py']")
    two_projects(me)
    me.run("sweep", "s.toml", "--hold", "--only", "env=x")
    edit_both(me)
    me.run("release", "s")
    me.run("wait", "s")
    assert me.record(2)["log"] == str(me.project / "b/of-b.log")
    assert [said[0] for said in told(me, [1, 2])] == ["newer a", "old b"]


def test_points_of_one_project_share_one_snapshot(me):
    me.write("model.py", "NAME = 'old'")
    me.write("tell.py", TELL)
    for name in "abc":
        me.write(f"runs/{name}/.keep")
    me.commit()
    me.write("s.toml", "command = '--workdir runs/{d} ../../tell.py'\n[grid]\nd = ['a', 'b', 'c']")
    me.run("sweep", "s.toml", "--hold")
    assert len(me.workspaces()) == 1


def test_a_missing_workdir_of_a_later_point_submits_nothing(me):
    two_projects(me)
    said = me.refused("sweep", "s.toml", "--set", "dir=a", "--set", "dir=nowhere", code=2)
    assert "cannot work in nowhere" in said
    assert (me.jobs(), me.workspaces()) == ([], [])


@pytest.mark.parametrize("most", ["1", "4"])
def test_a_sweep_in_copies_runs_old_code_and_brings_each_output_back(me, most):
    two_projects(me, "cwd = 'copy'")
    me.run("sweep", "s.toml", "--hold", "--max_parallel", most)
    edit_both(me)
    me.run("release", "s")
    me.run("wait", "s")
    places = [said[1] for said in told(me, range(1, 5))]
    assert [Path(place).is_relative_to(me.state) for place in places] == [True] * 4
    outputs = [me.read(f"{name}/out-{env}.txt") for name in "ab" for env in "xy"]
    assert outputs == ["old a", "old a", "old b", "old b"]
    until(lambda: not me.workspaces())


def test_the_archive_has_the_code_of_each_project(me):
    two_projects(me)
    path = me.run("sweep", "s.toml", "--archive").stdout.splitlines()[-1]
    with tarfile.open(me.project / path) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {"code/a/model.py", "code/b/model.py"} <= names
