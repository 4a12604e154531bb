"""Wrap a command so that it runs once for each rank, or several commands side by side."""

from __future__ import annotations

import re
import signal
from collections.abc import Mapping, Sequence

from tpython.base import paths, runtime
from tpython.command import torchrun
from tpython.command.arguments import has_flag
from tpython.model import Program, Request

# A file to which each failing rank adds its exit code, since torchrun turns them all into 1.
RANK_EXITS = "TPYTHON_RANK_EXITS"
# In an argument, rank.sh replaces this with the rank's number.
LOCAL_RANK = "@tpython-local-rank@"

# bash makes background commands ignore INT, and `trap -` undoes that.
_EACH = (
    'shell=$1; shift; for c; do (trap - INT QUIT; exec "$shell" -c "$c") & p+=($!); done; '
    'trap "wait; exit 130" INT; for i in "${p[@]}"; do wait "$i" || s=${s:-$?}; done; '
    'exit "${s:-0}"'
)


def launch(
    request: Request, program: Program, rank: Sequence[str], port: int, env: Mapping[str, str]
) -> list[str]:
    """The command `rank` under the launcher. Only some old versions of torch need `port`."""
    if request.launcher == "direct":
        agent = runtime.path_of("command/direct.py")
        return [paths.python(), "-I", "-S", agent, str(request.ddp), f"{request.grace:g}", *rank]
    ranks = f"--nproc_per_node={request.ddp}"
    if program.old_torch:
        older = ["torch.distributed.launch", ranks, f"--master_port={port}", "--use_env"]
        return [program.python, "-m", *older, *request.torchrun, "--no_python", "--", *rank]
    has_id = "PET_RDZV_ID" in env or has_flag(request.torchrun, "--rdzv_id")
    if request.nodes > 1:
        # The node's rank and the first node's address arrive as PET_ variables.
        meeting = [f"--nnodes={request.nodes}"]
    elif program.static_rendezvous:
        meeting = ["--master_addr=127.0.0.1", f"--master_port={port}", "--node_rank=0"]
    elif program.early_torchrun or has_id:
        # Port 0 lets the kernel choose. Older versions of --standalone all use one port.
        meeting = ["--rdzv_backend=c10d", "--rdzv_endpoint=localhost:0"]
    else:
        meeting = ["--standalone"]  # The same, with a new TORCHELASTIC_RUN_ID.
    agent_line = [program.python, "-m", torchrun.MODULES[0], ranks, *meeting, *request.torchrun]
    return [*agent_line, "--no_python", "--", *map(_escape_macros, rank)]


def exit_code(reported: int) -> int:
    """A rank's, from rank.sh, which reports a signal as 128 and its number."""
    return 128 - reported if 128 < reported < 128 + signal.SIGSTOP else reported


def torchrun_defaults(request: Request, program: Program) -> dict[str, str]:
    """As variables, which a version that lacks the option passes over, and a user can set."""
    if request.launcher == "direct" or program.old_torch:
        return {}
    defaults = {}
    if request.nodes <= 1:
        defaults["PET_LOCAL_ADDR"] = "127.0.0.1"  # Or it hangs if the host's name does not resolve.
    if program.early_torchrun:
        # These look at the ranks only every 5 s, and 1.9.0 restarts a failed job three times.
        defaults |= {"PET_MONITOR_INTERVAL": "0.1", "PET_MAX_RESTARTS": "0"}
    return defaults


def _escape_macros(word: str) -> str:
    """torchrun reads each argument as a string.Template, which would change these."""
    return word.replace("$", "$$") if re.search(r"\$(\$|\{?local_rank)", word) else word


def _failing_with_its_pipe(line: str) -> str:
    """Make `python t.py | tee log` fail if Python does. A writer's SIGPIPE, 141, is no failure."""
    if not (from_pipe := re.search(r"(?s)(?<!\|)\|(?!\|).*", line)):
        return line
    if re.search(r"&&|\)", from_pipe[0]):
        # Here a 141 cannot be taken back at the line's end, so its usual makers are left alone.
        return line if re.search(r"\byes\s*\||\|\s*head\b", line) else f"set -o pipefail; {line}"
    of_the_reader = "${PIPESTATUS[*]: -1}${pipestatus[*]: -1}"  # bash has one, and zsh the other.
    return f"set -o pipefail; {line}\nexit $(($? == 141 ? {of_the_reader} : $?))"


def side_by_side(shell: str, commands: Sequence[str]) -> list[str]:
    """All commands run to their end. The first in the list that failed gives the exit code."""
    commands = [re.sub("^(?=[-+])", " ", line) for line in commands]  # Or it is the shell's option.
    commands = list(map(_failing_with_its_pipe, commands))
    if len(commands) == 1:
        return [shell, "-c", commands[0]]
    return ["bash", "-c", _EACH, "each", shell, *commands]
