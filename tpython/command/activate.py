"""The environment that a shell's rc file, or an environment's activation, would give."""

from __future__ import annotations

import glob
import json
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress

from tpython.base.errors import TpythonError
from tpython.command import shell
from tpython.command.interpreter import first_found, locate
from tpython.model import Env
from tpython.process import programs

_LIMIT = 60
_DUMP = ["/bin/sh", "-c", 'cat /proc/$$/environ >"$0"']
_SHELL_STATE = ("_", "SHLVL", "PWD", "OLDPWD", "PS1")


def after_rc_file(name: str, env: Env, cwd: str) -> Env:
    # Interactive, because most rc files return at once otherwise. In a session of its own, so
    # that it cannot take the terminal.
    argv = [locate(name, env, cwd), "-i", "-c", '"$@"', name]
    return _capture(argv, env, cwd, f"{name}'s rc file", "Mend it, or leave out --shell.")


def in_conda_env(name: str, env: Env, cwd: str) -> Env:
    names = [env.get("CONDA_EXE"), "conda", env.get("MAMBA_EXE"), "mamba", "micromamba"]
    if not (conda := first_found(filter(None, names), env, cwd)):
        raise TpythonError(
            f"--conda_env {name} needs conda, mamba or micromamba, and none was found.",
            "Put one on PATH, or add --shell bash if your rc file sets it up.",
        )
    argv = [locate(conda, env, cwd), "run", "-p" if "/" in name else "-n", name]
    return _capture(argv, env, cwd, f"the conda environment {name}", "See `conda env list`.")


def with_python(python: str, env: Env, cwd: str) -> Env:
    """Do what `conda activate` or a venv's `activate` does, with the scripts that they read."""
    folder = os.path.dirname(python)
    prefix, commands = os.path.dirname(folder), []
    first_on_path = f'export PATH={shell.quote(folder)}:"$PATH"'
    if os.path.isdir(f"{prefix}/conda-meta"):
        if active := env.get("CONDA_PREFIX"):
            commands += _sourcing(active, "etc/conda/deactivate.d/*.sh")
        commands += [first_on_path, shell.join(["export", *_conda_variables(prefix)])]
        commands += _sourcing(prefix, "etc/conda/activate.d/*.sh")
    elif os.path.exists(f"{prefix}/pyvenv.cfg"):
        commands += _sourcing(prefix, "bin/activate")
        # That script names the folder where the venv was made, which may have moved since.
        commands += [first_on_path, shell.join(["export", f"VIRTUAL_ENV={prefix}"])]
    else:
        commands.append(first_on_path)
    argv = [locate("bash", env, cwd), "--norc", "-c", "\n".join([*commands, '"$@"']), "bash"]
    return _capture(argv, env, cwd, f"the environment {prefix}", "Try to activate it in bash.")


def _sourcing(prefix: str, pattern: str) -> list[str]:
    scripts = sorted(glob.glob(f"{glob.escape(prefix)}/{pattern}"))
    return [shell.join([".", script]) for script in scripts]


def _conda_variables(prefix: str) -> list[str]:
    """NAME=VALUE for conda's own variables, its packages', and `conda env config vars`."""
    variables = {"CONDA_PREFIX": prefix, "CONDA_DEFAULT_ENV": os.path.basename(prefix)}
    for path in sorted(glob.glob(f"{glob.escape(prefix)}/etc/conda/env_vars.d/*")):
        with suppress(OSError, ValueError), open(path, "rb") as file:
            variables |= json.load(file)
    with suppress(OSError, ValueError), open(f"{prefix}/conda-meta/state", "rb") as file:
        variables |= json.load(file).get("env_vars", {})
    return [f"{name}={value}" for name, value in variables.items() if value != "***unset***"]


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
