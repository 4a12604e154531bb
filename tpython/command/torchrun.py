"""torchrun's own command line: its flags, and which of them tpython decides."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from itertools import dropwhile
from typing import NamedTuple

from tpython.base.errors import usage
from tpython.config.flags import FLAGS, GPU_CHOICES, Options

OLD_MODULE = "torch.distributed.launch"
MODULES = ("torch.distributed.run", OLD_MODULE)
_LAUNCHERS = (
    *MODULES,
    "torchrun",
    "accelerate",
    "accelerate-launch",
    "accelerate.commands.launch",
    "deepspeed",
    "deepspeed.launcher.runner",
)


class Option(NamedTuple):
    """One of torchrun's flags. Those that tpython does not decide reach torchrun as typed."""

    takes_value: bool = True
    decided: bool = False
    short: str = ""
    # What replaces an inherited PET_ variable, which would undo tpython's decision.
    neutral: str | None = None


OPTIONS = {
    "nnodes": Option(decided=True, neutral="1"),
    "nproc_per_node": Option(decided=True),
    "rdzv_backend": Option(decided=True, neutral="static"),
    "rdzv_endpoint": Option(decided=True, neutral=""),
    "rdzv_conf": Option(decided=True, neutral=""),
    "node_rank": Option(decided=True),
    "master_addr": Option(decided=True),
    "master_port": Option(decided=True),
    "standalone": Option(takes_value=False, decided=True, neutral="0"),
    "module": Option(takes_value=False, decided=True, short="-m", neutral="0"),
    "run_path": Option(takes_value=False, decided=True, neutral="0"),
    "no_python": Option(takes_value=False, decided=True),
    "use_env": Option(takes_value=False, decided=True),  # Only the old module has it.
    "rdzv_id": Option(),
    "local_addr": Option(),
    "max_restarts": Option(),
    "monitor_interval": Option(),
    "start_method": Option(),
    "event_log_handler": Option(),
    "role": Option(),
    "log_dir": Option(),
    "redirects": Option(short="-r"),
    "tee": Option(short="-t"),
    "local_ranks_filter": Option(),
    "duplicate_stdout_filters": Option(),
    "duplicate_stderr_filters": Option(),
    "logs_specs": Option(),
    "numa_binding": Option(),
    "signals_to_handle": Option(),
    "shutdown_timeout": Option(),
    "virtual_local_rank": Option(takes_value=False),
}


def name_of(spelled: str, *, abbreviated: bool = False) -> str:
    """The option that `--a-b`, `--a_b` or `-t` spells, if any. torchrun also takes prefixes."""
    if not spelled.startswith("--"):
        return next((name for name, option in OPTIONS.items() if option.short == spelled), "")
    typed = spelled[2:].replace("-", "_")
    if typed in OPTIONS:
        return typed
    longer = [name for name in OPTIONS if abbreviated and name.startswith(typed)]
    return longer[0] if len(longer) == 1 else ""


def launcher_in(words: Sequence[str]) -> tuple[str, list[str]]:
    """The module of torch that a command starts, if any, and the words that are left for it."""
    program, rest = os.path.basename(words[0]), list(words[1:])
    if program == "torchrun":
        return MODULES[0], rest
    while rest[:1] == ["-u"]:
        del rest[0]
    if rest[:1] == ["-um"]:
        rest[0] = "-m"
    if re.fullmatch(r"python[\d.]*", program) and rest[:2] in (["-m", name] for name in MODULES):
        return rest[1], rest[2:]
    return "", []


def has_several_nodes(typed: Mapping[str, str]) -> bool:
    nodes = typed.get("nnodes", "1")
    if not re.fullmatch(r"([1-9]\d*:)?[1-9]\d*", nodes, re.ASCII):
        raise usage(f"--nnodes takes a number of nodes, not {nodes!r}.", "For one, leave it out.")
    return nodes not in ("1", "1:1")


def apply(options: Options, typed: Mapping[str, str], launcher: str = "") -> Options:
    """tpython's options, with all that the `typed` flags of torchrun mean in its terms."""
    if not (typed or launcher):
        return options
    if has_several_nodes(typed):
        nodes = typed["nnodes"].rpartition(":")[2]
        raise usage(
            f"--nnodes asks for {nodes} nodes, and tpython calls that --nodes.",
            f"Write --nodes {nodes} in its place, with --slurm or --host. "
            "To start each node yourself, use: tpython exec torchrun ...",
        )
    options = options | _ranks(options, typed.get("nproc_per_node"))
    if {"module", "no_python"} <= typed.keys():
        raise usage("--module and --no_python exclude each other.", "Give one of them.")
    if options.get("kind") == "script" and "run_path" not in typed:
        if "module" in typed:
            options["kind"] = "module"
        elif "no_python" in typed:
            options["kind"] = "exec"
    if "use_env" in typed or launcher == OLD_MODULE:
        options["local_rank"] = "use_env" not in typed
    passed_on = tuple(
        f"--{name}={value}" if OPTIONS[name].takes_value else f"--{name}"
        for name, value in typed.items()
        if not OPTIONS[name].decided
    )
    return options | {"torchrun": passed_on} if passed_on else options


def _ranks(options: Options, asked: str | None) -> Options:
    """What `--nproc_per_node ASKED` adds to the options."""
    ddp = options.get("ddp")
    if asked is None:
        return {} if ddp else {"ranks_from": "default"}
    if asked in ("gpu", "auto"):
        if not ddp:
            return {"ranks_from": "gpus"}
        if options.keys().isdisjoint(GPU_CHOICES):
            return {}  # The job has a GPU for each rank.
    else:
        try:
            count = FLAGS["ddp"].parse(asked)
        except ValueError as error:
            raise usage(f"--nproc_per_node takes gpu, auto or {error}, not {asked!r}.") from None
        if ddp in (None, count):
            return {"ddp": count}
    raise usage(
        f"the number of ranks is given twice, as {ddp} and as {asked}.",
        "Use one of tpython_ddpN, --ddp N and --nproc_per_node N.",
    )


def own_ranks(count: str) -> Options:
    """A GPU for each rank of a launcher that runs as it was typed, if it names their number."""
    return {"own_ranks": int(count)} if re.fullmatch("[1-9][0-9]{0,2}", count) else {}


def ranks_of_other_launcher(command: Sequence[str]) -> Options:
    """The same for DeepSpeed, accelerate, and a torchrun behind a program such as `uv run`."""
    words = dropwhile(lambda word: os.path.basename(word) not in _LAUNCHERS, command)
    # The launcher's flags end at the script or the module. Later ones are the script's.
    line = re.split(r"\.py | (?:-m|--module) [^-]", " ".join(words), maxsplit=1)[0] + " "
    if re.search(r" --num[-_]machines[ =](?!1\b)", line):
        return {}  # accelerate then counts the processes of all machines.
    if count := re.search(r" --(?:num[-_]gpus|num[-_]processes|nproc[-\w]*)[ =](\S+)", line):
        return own_ranks(count[1])
    listed = re.search(r" --(?:include[ =]localhost:|gpu[-_]ids[ =])([\d,]+) ", line)
    return own_ranks(str(len(listed[1].split(",")))) if listed else {}


def neutralised(env: Mapping[str, str]) -> dict[str, str]:
    """New values for the PET_ variables that a pod or an outer job has left in `env`."""
    neutral = {f"PET_{name.upper()}": option.neutral for name, option in OPTIONS.items()}
    return {name: value for name, value in neutral.items() if name in env and value is not None}
