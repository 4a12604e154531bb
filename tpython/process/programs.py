"""Run an outside program, such as conda or sbatch, to its end. Never the job."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Reply(NamedTuple):
    code: int
    out: str
    err: str


def run(argv: Sequence[str], *, env: Mapping[str, str], limit: float, cwd: str = "/") -> Reply:
    """`argv[0]` is a path. Raises TimeoutError, having killed the program."""
    from plumbum import local

    # Files, since a pipe stays open for as long as anything lives that the program started.
    with local.env(), tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        local.env.clear()
        local.env.update({"PATH": os.defpath, **env})  # plumbum's default is "."
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
        command = local[argv[0]][tuple(argv[1:])]
        # plumbum's own timeout leaves a thread behind, which would take signals that we block.
        process: Any = command.popen(cwd=cwd, new_session=True, **streams)
        try:
            code = process.wait(limit)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
            raise TimeoutError from None
        out.seek(0)
        err.seek(0)
        return Reply(code, out.read().decode(errors="replace"), err.read().decode(errors="replace"))
