"""Run a project under plain python and under tpython, at the same path, and compare the two."""

import difflib
import os
import shutil
import textwrap
from pathlib import Path
from typing import NamedTuple

from bed.lab import until

# What each script starts with. `pause` lets the test make its edit.
PREAMBLE = """\
import glob, importlib, io, json, os, shutil, subprocess, sys, time
from pathlib import Path
HERE = Path(os.path.abspath(__file__)).parent
def pause():
    Path(os.environ["HOME"], "paused").touch()
    while not Path(os.environ["HOME"], "go").exists():
        time.sleep(0.01)
"""


class Case(NamedTuple):
    """Someone else runs `edit` when the job is `queued`, at its `pause`, or there to be `seen`."""

    script: str
    files: dict = {}  # noqa: RUF012
    edit: str = ""
    when: str = "pause"
    command: tuple = ("python", "main.py")
    setup: str = ""


def tree(top):
    """Each path's mode, and its content or target."""
    found = {}
    for folder, folders, names in os.walk(top):
        folders[:] = [name for name in folders if name not in ("__pycache__", ".git")]
        for path in (Path(folder, name) for name in folders + names):
            body = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
            found[str(path.relative_to(top))] = (oct(path.lstat().st_mode), body)
    return found


def run(user, case, *, wrapped, env=None):
    """The exit code, stdout, and the files afterwards."""
    for leftover in ("project", "beside"):
        shutil.rmtree(user.home / leftover, ignore_errors=True)
    for marker in ("paused", "go"):
        (user.home / marker).unlink(missing_ok=True)
    for name, content in {"main.py": PREAMBLE + textwrap.dedent(case.script), **case.files}.items():
        user.write(name, content)
    user.commit()

    def shell(text):
        user.spawn("sh", "-ec", text, env=env).finish()

    shell(case.setup)
    words = case.command[1:] if case.command[0] == "python" else ("exec", "--", *case.command)
    if wrapped:
        at = words[0] == "exec"
        words = (*words[:at], "--gpus", "none", *words[at:])
    if wrapped and case.edit and case.when == "queued":
        # A job that waits in the foreground keeps its stdout apart from tpython's words.
        first = user.queue("--hold", "--gpus", "none", "--new_dir", "0", "-m", "site")
        job = user.start(*words[:at], "--wait", "--after", first, *words[at:], env=env)
        job.wait_for("waits")
        shell(case.edit)
        user.run("release", first)
    else:
        job = user.start(*words, env=env) if wrapped else user.spawn(*case.command, env=env)
        if case.edit and (wrapped or case.when == "seen"):
            until(lambda: (user.home / "paused").exists() or job.code is not None)
            shell(case.edit)
    (user.home / "go").touch()
    job.finish(None if wrapped else 0)
    if case.edit and not wrapped and case.when != "seen":
        shell(case.edit)
    return job, {"code": job.code, "stdout": job.stdout.splitlines(), **tree(user.project)}


def check(user, case, env=None):
    """Returns tpython's run, for a look at what it said."""
    _, plain = run(user, case, wrapped=False, env=env)
    job, ours = run(user, case, wrapped=True, env=env)
    assert plain["stdout"], "the case prints nothing"
    changes = "\n".join(difflib.unified_diff(plain["stdout"], ours["stdout"], lineterm="", n=99))
    differing = {key for key in plain | ours if plain.get(key) != ours.get(key)}
    assert not differing, f"{case.edit}\n{changes or plain['stdout']}\n{job.stderr}"
    return job
