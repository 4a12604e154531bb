"""Put the library of `preload/` into a job's processes, and ask it questions."""

from __future__ import annotations

import os
import shlex
import subprocess
import zlib
from collections.abc import Mapping, Sequence
from functools import cache

from topology.driver import FENCED_VARIABLES
from tpython.base import files, paths, runtime
from tpython.base.errors import TpythonError
from tpython.model import Env, Placement, Preload

_ANSWERED = 77  # The exit code of a program in which the library has answered a question.
_WAY_OUT = (
    "Set TPYTHON_HOME to a disk on which programs may run, and use a dynamically linked Python. "
    "Or add --cwd copy or --new_dir 0, which need no library."
)


def path() -> str:
    """The library's file, under a name without the spaces and colons that split LD_PRELOAD."""
    real = runtime.path_of("workspace/preload/libtpython.so")
    if " " not in real and ":" not in real:
        return real
    folder = paths.private(f"/var/tmp/.tpython-links-{os.getuid()}")
    if (about := os.lstat(folder)).st_uid != os.getuid() or about.st_mode & 0o077:
        cause = f"{folder} is not yours alone."
        raise TpythonError(cause, "Set TPYTHON_HOME to a path without spaces and colons.")
    link = f"{folder}/{zlib.crc32(os.fsencode(real)):08x}-libtpython.so"
    files.attempt(os.symlink, real, link)
    return link


def variables(preload: Preload, env: Mapping[str, str]) -> Env:
    """What to add to `env` for the library. The user's own preloaded libraries stay first."""
    added = {
        "LD_PRELOAD": ":".join(filter(None, [env.get("LD_PRELOAD"), preload.library])),
        "TPYTHON_NOTES": preload.notes,
        "TPYTHON_STATE": paths.home(),
    }
    if preload.frozen:
        added["TPYTHON_FROZEN"] = preload.frozen
    return added


def fence(placement: Placement, env: Mapping[str, str]) -> Env:
    """The variables that keep a job on its GPUs. If SLURM chose those, `env` names them."""
    chosen = placement.devices or env
    names = [name for name in FENCED_VARIABLES if name in chosen]
    if placement.on_node or not names:
        return {}
    added = {"TPYTHON_FENCE": " ".join(names), "TPYTHON_GPUS": chosen[names[0]]}
    if placement.uuids:
        added["TPYTHON_GPU_UUIDS"] = ",".join(placement.uuids)
    if "SLURM_JOB_ID" in env:  # Another step has other GPUs.
        added["TPYTHON_SLURM_STEP"] = f"{env['SLURM_JOB_ID']}.{env.get('SLURM_STEP_ID', '')}"
    return added


def entry_on_node(preload: Preload, gpu_count: int) -> str:
    """Shell text for each node of a SLURM job, which only now learns its GPUs."""
    name, text = FENCED_VARIABLES[0], ""
    if preload.frozen:
        refusal = shlex.quote(
            "tpython: this node cannot load the library that serves the frozen code. "
            "Set TPYTHON_HOME to a disk that the nodes see, or add --new_dir 0."
        )
        text += f'TPYTHON_QUESTION=loads sh -c :; [ $? = {_ANSWERED} ] && [ -d "$TPYTHON_NOTES" ]'
        text += f" || {{ echo {refusal} >&2; exit 125; }}; "
    if not gpu_count:
        text += f'export {name}="${name}"; '
    return (
        f'{text}[ -z "${{{name}+set}}" ] || export TPYTHON_FENCE={name} TPYTHON_GPUS="${name}" '
        'TPYTHON_SLURM_STEP="$SLURM_JOB_ID.$SLURM_STEP_ID"; '
    )


def loads(python: str, env: Mapping[str, str], *, needed: bool) -> bool:
    """Whether the library loads into this Python, or with none into sh. If `needed`, it must."""
    problem = _why_it_fails(python, env.get("LD_LIBRARY_PATH", ""))
    if problem and needed:
        raise TpythonError(
            f"the library that serves frozen code does not load: {problem}", _WAY_OUT
        )
    return not problem


@cache
def _why_it_fails(python: str, library_path: str) -> str:
    """A Python from a cluster's modules does not start without its `library_path`."""
    argv = [python, "-V"] if python else ["/bin/sh", "-c", ":"]
    reply = _put("loads", argv, {"LD_PRELOAD": path(), "LD_LIBRARY_PATH": library_path})
    if reply.returncode == _ANSWERED:
        return ""
    return os.fsdecode(reply.stderr).strip().partition("\n")[0] or f"{argv[0]} passes over it."


def ask(question: str, preload: Preload, job_id: str) -> list[str]:
    """Have the library answer for a job. preload/start.c has the questions."""
    env = variables(preload, {}) | {"TPYTHON_JOB_ID": job_id}
    return os.fsdecode(_put(question, ["/bin/sh", "-c", ":"], env).stdout).split("\0")[:-1]


def _put(question: str, argv: Sequence[str], env: Env) -> subprocess.CompletedProcess[bytes]:
    env = env | {"TPYTHON_QUESTION": question}
    return subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True)
