"""`tpython shell --slurm`."""

from __future__ import annotations

import os
import signal

from tpython.base.errors import usage
from tpython.cli import common
from tpython.command import shell
from tpython.config import flags
from tpython.control import submit
from tpython.launch import resolve
from tpython.model import JobSpec, Program

FLAGS = flags.FLAGS


def run(words: list[str]) -> int:
    request, context = resolve.resolve(common.only_flags("shell", words, FLAGS) | {"kind": "exec"})
    if "--host" in words or any(word.startswith("--host=") for word in words):
        raise usage("shell does not take --host.", "Use: tpython exec --host NAME -n 0 bash")
    argv, env = submit.shell_command(JobSpec(request, Program(), context))
    if request.prints_only:
        print(shell.join(argv))
        return 0
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec keeps that.
        signal.signal(number, signal.SIG_DFL)
    return os.execve(argv[0], argv, env)
