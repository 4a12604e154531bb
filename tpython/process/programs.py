"""Run an outside program, such as conda or sbatch, within a time limit. Never the job."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

_MOST_OUTPUT = 64 << 20


class Reply(NamedTuple):
    code: int
    out: str
    err: str


def run(
    argv: Sequence[str],
    *,
    env: Mapping[str, str],
    limit: float,
    cwd: str = "/",
    end_leftovers: bool = False,
) -> Reply:
    """Raises TimeoutError after `limit` seconds, having killed the program and its children.

    With `end_leftovers`, its children are killed even if it ends in time.
    """
    # Files, since a pipe stays open for as long as anything lives that the program started.
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        process = subprocess.Popen(
            argv,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            start_new_session=True,
        )
        try:
            code = process.wait(limit)
        except subprocess.TimeoutExpired:
            raise TimeoutError from None
        finally:
            if end_leftovers or process.returncode is None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        out.seek(0)
        err.seek(0)
        return Reply(code, os.fsdecode(out.read(_MOST_OUTPUT)), os.fsdecode(err.read(_MOST_OUTPUT)))
