"""Find the job's Python and programs, which torch it has, and whether someone types into it."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from tpython.base import files
from tpython.base.errors import NOT_EXECUTABLE, NOT_FOUND, TpythonError
from tpython.model import Request

# Finds torch's version file without importing torch, which takes seconds.
_FIND_TORCH = (
    "import importlib.util as u, sys; s = u.find_spec('torch'); "
    "print('\\ntorch for', sys.version_info[1], 'at', s.origin) if s and s.origin else None"
)
_SHELLS = r"(ba|da|z|k|t?c|fi)?sh"
_PYTHONS = r"i?python[\d.]*"
_NOTEBOOKS = (
    r"ipykernel(_launcher)?|jupyterlab|notebook|nbclassic"
    r"|jupyter[-_](lab|notebook|nbclassic|server|kernel|console|qtconsole)"
)
_FLAGS_WITH_A_VALUE = ("--rcfile", "--init-file", "--profile", "-W", "-X")


class Versions(NamedTuple):
    python: tuple[int, int]
    torch: tuple[int, int]


def locate(name: str, env: Mapping[str, str], cwd: str) -> str:
    """The file that `name` would run. Raises with the exit code that a shell would give."""
    folders = [""] if "/" in name else env.get("PATH", os.defpath).split(":")
    candidates = [os.path.join(cwd, folder, name) for folder in folders]
    for path in candidates:
        if os.access(path, os.X_OK) and os.path.isfile(path):
            return path
    if name and any(map(os.path.exists, candidates)):
        raise TpythonError(f"{name} cannot be run.", "Make it an executable file.", NOT_EXECUTABLE)
    fix = (
        "Install util-linux, or add --cpu_range none."
        if name == "taskset"
        else "Check its name and PATH."
    )
    raise TpythonError(f"{name or repr(name)} was not found.", fix, NOT_FOUND)


def first_found(names: Iterable[str], env: Mapping[str, str], cwd: str) -> str | None:
    """The first of `names` that can be run."""
    for name in names:
        with suppress(TpythonError):
            locate(name, env, cwd)
            return name
    return None


def find_python(env: Mapping[str, str], cwd: str) -> str | None:
    return first_found(("python", "python3"), env, cwd)


def inactive_environment(python: str, env: Mapping[str, str], cwd: str) -> str:
    """A hint for a failed import, if `cwd` has a virtual environment that `python` is not of."""
    with suppress(TpythonError):
        ran = locate(python, env, cwd)
        for name in (".venv", "venv", "env"):
            folder = os.path.realpath(f"{cwd}/{name}/bin")
            is_other = folder != os.path.realpath(os.path.dirname(ran))
            if is_other and os.path.exists(f"{folder}/python"):
                return f"the job ran in {ran}. To run it in {name}, add --python {name}"
    return ""


def ask_torch(python: str, env: Mapping[str, str], cwd: str) -> Callable[[], Versions | None]:
    """Start asking. The returned function waits for the versions, or None if there is no torch."""
    process = subprocess.Popen(
        [python, "-c", _FIND_TORCH],
        executable=locate(python, env, cwd),
        cwd=cwd,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )

    def answer() -> Versions | None:
        found = re.search(r"(?m)^torch for (\d+) at (.+)$", os.fsdecode(process.communicate()[0]))
        if not found:
            return None
        return Versions((3, int(found[1])), _version(os.path.join(cwd, os.path.dirname(found[2]))))

    return answer


def _version(package: str) -> tuple[int, int]:
    for name in ("version.py", "__init__.py"):
        source = files.read_if_there(f"{package}/{name}")
        if found := re.search(rb"""__version__[^=\n]*=\s*["'](\d+)\.(\d+)""", source):
            return int(found[1]), int(found[2])
    return (2, 0)  # An unusual build is far more likely new than old.


def is_interactive(request: Request) -> bool:
    """Whether it is a shell or Python without a script, or a Jupyter server or kernel."""
    if request.kind not in ("exec", "module"):
        return False
    return _waits_for_input(request.target, request.args)


def _waits_for_input(program: str, args: Sequence[str]) -> bool:
    name = os.path.basename(program).lower()
    if name == "jupyter" and args:
        name = f"jupyter-{args[0]}"
    if re.fullmatch(_NOTEBOOKS, name) or (name.startswith("ipython") and "kernel" in args[:1]):
        return True
    if not re.fullmatch(f"{_SHELLS}|{_PYTHONS}", name):
        return False
    words = iter(args)
    for word in words:
        if word.startswith("-m") and re.fullmatch(_PYTHONS, name):
            return _waits_for_input(word[2:] or next(words, ""), list(words))
        if word in _FLAGS_WITH_A_VALUE:
            next(words, "")
        elif not word.startswith("-") or re.match(r"-[A-Za-z]*c|--command", word):
            return False
    return True
