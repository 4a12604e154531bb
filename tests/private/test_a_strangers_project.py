"""A cloned project's .tpython.toml may set only what is listed, and only inside the project."""

import json
import re

import pytest
from bed.lab import REPOSITORY

from tpython.base.errors import TpythonError
from tpython.config import settings
from tpython.config.flags import FLAGS
from tpython.model import Policy, Settings

# To allow a new flag, list it in config/settings.py and in this row of the manual.
MANUAL = (REPOSITORY / "docs/settings.md").read_text()
LISTED_FLAGS = set(re.findall(r"\w+", re.search(r"`\[slurm.defaults\]` \|(.*)", MANUAL)[1]))
LISTED_SETTINGS = set(
    "gpu_order health_window settle_time probe_time meta_scripts "
    "workspace.copy workspace.link workspace.dir".split()
)


@pytest.fixture
def verdict(tmp_path, monkeypatch):
    """Whether a project may have this line. None if the line is wrong in any file."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))

    def judge(line):
        (tmp_path / ".tpython.toml").write_text(line)
        try:
            settings.load(str(tmp_path))
        except TpythonError as error:
            return False if "may not set" in error.cause else None
        return True

    return judge


@pytest.mark.parametrize("table", ["launch", "slurm.defaults"])
def test_every_flag_is_refused_unless_it_is_listed(verdict, table):
    allowed = set()
    for name, flag in FLAGS.items():
        for word in ("1", "1G", "a", "-a", "none", flag.value.partition("|")[0]):
            if verdict(f"{table}.{name} = {json.dumps(word)}"):
                allowed.add(name)
                break
        else:
            assert verdict(f"{table}.{name} = 'anything'") is False, name
    assert allowed == LISTED_FLAGS


def test_every_setting_is_refused_unless_it_is_listed(verdict):
    names = {name.replace("workspace_", "workspace.") for name in Settings._fields} | {"hosts"}
    names |= {f"slurm.{name}" for name in Policy._fields if name != "defaults"}
    names.remove("cpu_map_file")  # It is the place of `cpu_map`, and no setting.
    values = ("[1]", "['a']", "'1m'")
    verdicts = {name: {verdict(f"{name} = {value}") for value in values} for name in names}
    assert {name for name in names if verdicts[name] != {False}} == LISTED_SETTINGS
    assert all(True in verdicts[name] for name in LISTED_SETTINGS)


@pytest.mark.parametrize(
    "line",
    [
        "idle_gpu_mem = '1T'",
        "saved_code_cap = '0M'",
        "launch.log_file = '~/.ssh/config'",
        "launch.log_file = 'out/config'",
        "launch.log_file = 'logs/{name}.txt'",
        "launch.log_file = '.git/hooks/pre-commit'",
        "launch.log_file = '%x'",
        "slurm.defaults.log_file = '../.ssh/config'",
        "launch.workdir = 'logs'\nlaunch.log_file = 'a.txt'",
        "launch.workdir = 'out'",
        "launch.taskset_scripts_dir = '..'",
        "workspace.dir = '~'",
        "workspace.copy = ['out']",
        "workspace.copy = ['logs']",
        "workspace.copy = ['**/config']",
    ],
)
def test_it_cannot_reach_beyond_its_project(me, line):
    config = me.write("../.ssh/config", "mine")
    (me.project / "out").symlink_to(config.parent)
    me.write("logs/.keep").with_name("a.txt").symlink_to(config)
    me.write(".tpython.toml", line)
    message = me.refused("probe.py", code=2)
    assert "may not set" in message
    assert str(me.home / ".config/tpython/config.toml") in message
    assert config.read_text() == "mine"


@pytest.mark.parametrize("pattern", ["**/*.txt", "*/a.txt"])
def test_a_link_that_its_patterns_take_nothing_from_is_no_obstacle(verdict, tmp_path, pattern):
    (outside := tmp_path.with_name(f"{tmp_path.name}-data")).mkdir()
    (tmp_path / "data").symlink_to(outside)
    assert verdict(f"workspace.copy = ['{pattern}']")
    (outside / "a.txt").touch()
    assert verdict(f"workspace.copy = ['{pattern}']") is False


def test_it_may_name_its_own_places(me):
    me.write("src/main.py", "print('ran')")
    me.write(".tpython.toml", "workspace.copy = ['src']\n[launch]\nworkdir = 'src'")
    me.write(".tpython.toml", me.read(".tpython.toml") + "\nlog_file = 'logs/all.txt'")
    me.run("main.py")
    assert "ran" in me.read("src/logs/all.txt")


@pytest.mark.parametrize(
    "line", ["", "shell = 'bash'", "conda_env = './e'", "ddp = 2", "slurm = 1", "nodelist = 'n'"]
)
def test_looking_at_it_runs_no_program(me, line):
    for name in ("python", "python3", "bash", "conda", "sinfo", "scontrol", "sbatch", "ssh"):
        me.write(f"../bin/{name}", f"#!/bin/sh\necho {name} >> ~/ran").chmod(0o755)
    me.write("probe.py", "import argparse; argparse.ArgumentParser().add_argument('--write_metas')")
    me.write("s.toml", "command = 'probe.py'\n[grid]\nx = [1]")
    me.write(".tpython.toml", f"meta_scripts = ['probe.py']\n[launch]\nngpus = 2\n{line}")
    env = {"PATH": f"{me.home}/bin:{me.env['PATH']}"}
    for words in (["--basic", "probe.py"], ["sweep", "s.toml", "--list"], ["status"]):
        me.run(*words, env=env, code=2 if line else 0)
    assert not (me.home / "ran").exists()
