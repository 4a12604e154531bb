"""The environment that a shell's rc file, or a conda environment, would give."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence

from tpython.base.errors import TpythonError
from tpython.command.interpreter import first_found, locate
from tpython.model import Env
from tpython.process import programs

_LIMIT = 60
_DUMP = ["/bin/sh", "-c", 'cat /proc/$$/environ >"$0"']
_SHELL_STATE = ("_", "SHLVL", "PWD", "OLDPWD", "PS1")


def after_rc_file(shell: str, env: Env, cwd: str) -> Env:
    # Interactive, because most rc files return at once otherwise. In a session of its own, so
    # that it cannot take the terminal.
    argv = [locate(shell, env, cwd), "-i", "-c", '"$@"', shell]
    return _capture(argv, env, cwd, f"{shell}'s rc file", "Mend it, or leave out --shell.")


def in_conda_env(name: str, env: Env, cwd: str) -> Env:
    names = [env.get("CONDA_EXE"), "conda", env.get("MAMBA_EXE"), "mamba", "micromamba"]
    if not (conda := first_found(filter(None, names), env, cwd)):
        raise TpythonError(
            f"--conda_env {name} needs conda, mamba or micromamba, and none was found.",
            "Put one on PATH, or add --shell bash if your rc file sets it up.",
        )
    argv = [locate(conda, env, cwd), "run", "-p" if "/" in name else "-n", name]
    return _capture(argv, env, cwd, f"the conda environment {name}", "See `conda env list`.")


def _capture(argv: Sequence[str], env: Env, cwd: str, what: str, fix: str) -> Env:
    with tempfile.NamedTemporaryFile(prefix="tpython-env-") as file:
        try:
            reply = programs.run([*argv, *_DUMP, file.name], env=env, cwd=cwd, limit=_LIMIT)
        except TimeoutError:
            raise TpythonError(f"{what} did not load in {_LIMIT} s.", fix) from None
        entries = os.fsdecode(file.read()).split("\0")
    if reply.code or not any(entries):
        last = (reply.err.strip() or "it ended early").splitlines()[-1]
        raise TpythonError(f"cannot load {what}: {last}", fix)
    found = dict(entry.split("=", 1) for entry in entries if "=" in entry)
    kept = {name: env[name] for name in _SHELL_STATE if name in env}
    return {name: value for name, value in found.items() if name not in _SHELL_STATE} | kept
