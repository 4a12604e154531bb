"""A program that someone types into sees each edit, so its code is not frozen."""

import subprocess

import pytest

from tpython.command.interpreter import is_interactive
from tpython.command.split import split_exec
from tpython.model import Request

INTERACTIVE = [
    *("bash", "/bin/zsh -l", "bash --norc -i", "bash --rcfile my.rc", "python3.12", "python -i -q"),
    *("python -W ignore", "ipython", "python -m IPython", "python -mipykernel_launcher -f k.json"),
    *("jupyter lab --port 1", "jupyter-notebook", "python -m jupyter server", "ipython kernel"),
]
SCRIPTED = [
    *("bash run.sh", "bash -c true", "bash -lc true", "bash -m run.sh", "fish --command=true"),
    *("python -c pass", "python -cpass", "python -i train.py", "python -m train", "ipython a.py"),
    *("jupyter nbconvert --execute a.ipynb", "jupyter", "python -m", "ssh", "make"),
]


@pytest.mark.parametrize("line", INTERACTIVE + SCRIPTED)
def test_which_commands_are_interactive(line):
    assert is_interactive(Request(**split_exec(line.split()))) == (line in INTERACTIVE)


def test_a_shell_sees_edits(me):
    me.write("say.py", "print('first')")
    shell = me.start("exec", "bash", stdin=subprocess.PIPE).wait_for("code not frozen")
    me.write("say.py", "print('edited')")
    shell.process.communicate(b"python say.py\n")
    assert shell.finish().stdout == "edited\n"


@pytest.mark.parametrize("flags", [["-n", "1"], ["--cwd", "copy"]])
def test_a_shell_is_frozen_if_that_is_asked_for(me, flags):
    me.run("exec", "--hold", *flags, "bash")
    me.run("exec", "--hold", "bash")
    assert len(me.workspaces()) == 1


def test_a_point_that_runs_a_shell_script_is_frozen(me):
    me.write("run.sh", "echo first")
    me.write("s.toml", "command = 'exec bash run.sh'\n[grid]\nn = [1]")
    me.run("sweep", "s.toml", "--hold")
    me.write("run.sh", "echo edited")
    me.run("release", "s")
    me.run("wait", "s")
    assert "\nfirst\n" in me.log(1)
