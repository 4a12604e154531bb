"""Refuse a line whose own words about GPUs may mean other GPUs than the job would get."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from topology import driver
from tpython.base.errors import usage
from tpython.command import arguments, shell
from tpython.command.declared import Declared
from tpython.config.flags import looks_like_gpus
from tpython.launch import gpu_needs
from tpython.model import Context, Request


def _line_without_gpus(request: Request, args: Sequence[str]) -> str:
    """The job's ranks, script and these arguments, to follow `tpython` and a choice of GPUs."""
    ranks = [f"--ddp={request.ddp}", *request.torchrun] if request.ddp else []
    return shell.join([*ranks, *request.python_flags, *request._replace(args=(*args,)).command])


def refuse_two_numberings(request: Request, context: Context) -> None:
    """Under python, the script's `--gpus 0` is the first of the GPUs that it inherits."""
    if (at := request.gpus_at) is None or request.slurm or "SLURM_JOB_ID" in context.env:
        return
    variable, visible = driver.current().inherited(context.env)
    allowed, words = (visible or "").replace(" ", "").split(","), request.gpus or ()
    numbers = ",".join(words).strip(",").split(",")
    if not all(map(looks_like_gpus, allowed)):
        return
    if not all(number.isdigit() and int(number) < len(allowed) for number in numbers):
        return
    if sorted(meant := [allowed[int(number)] for number in numbers]) == sorted(numbers):
        return
    renumbered = arguments.renumber(words, len(numbers))
    args = [*request.args[:at], "--gpus", *renumbered, *request.args[at:]]
    line = _line_without_gpus(request, args)
    raise usage(
        f"with {variable}={context.env[variable]}, "
        f"`--gpus {' '.join(words)}` may count within that list or name this machine's GPUs.",
        f"Within the list: tpython --gpus {','.join(meant)} {line}\n"
        f"The machine's:   tpython --gpus {','.join(numbers)} {line}",
    )


def refuse_count_or_choice(request: Request, found: Declared) -> None:
    if found.gpus != "integer" or request.forward_gpus is not None:
        return
    args, words = list(request.args), request.gpus or ()
    if (at := request.gpus_at) is None:
        # `--gpus=4` goes to the script, which would then count on GPUs that the job lacks.
        at = next((at for at, arg in enumerate(args) if re.fullmatch("--gpus=[0-9]{1,4}", arg)), -1)
        if at < 0 or request.gpu_words or request.ngpus is not None:
            return
        words = (args.pop(at).partition("=")[2],)
        if int(words[0]) <= request.ranks:
            return
    typed = " ".join(words)
    count = typed if typed.isdigit() else str(len(words))
    with_count = _line_without_gpus(request, [*args[:at], "--gpus", count, *args[at:]])
    raise usage(
        f"{request.target} takes --gpus as one number, "
        f"so `--gpus {typed}` may mean a count or which GPUs.",
        f"For a count:    tpython --ngpus {count} {with_count}\n"
        f"For which GPUs: tpython --gpus {typed} {_line_without_gpus(request, args)}",
    )


def refuse_open_container(request: Request, context: Context) -> None:
    """Docker's daemon starts the container, which so inherits nothing from the job."""
    line = " ".join([os.path.basename(request.target), *request.args])
    if not re.match(r"(nvidia-docker|docker|podman)( container)? run ", line):
        return
    if gpu_needs.wants_no_gpu(request, context):
        return
    asked = re.search(r" (?:--gpus[ =]|\S*\.com/gpu=|\S*_DEVICES=)(\S+)", line)
    shown = asked[1].strip('"') if asked else "all"
    variables = list(driver.current().environment((), context.env))
    if shown == "all" and re.search(f" (-e ?|--env[ =]){variables[0]} ", line):
        return
    flag = " -e ".join(["--gpus all", *variables])
    if re.fullmatch("[0-9,]+", named := ",".join(request.gpu_words or ()).strip(",")):
        is_count = asked and "--gpus" in asked[0] and not shown.startswith("device=")
        if not is_count and set(shown.removeprefix("device=").split(",")) <= set(named.split(",")):
            return
        flag = f"--gpus '\"device={named}\"'"
    raise usage(
        f"{request.target} run would not keep the container on the job's GPUs.",
        f"After `run`, {'replace its choice of GPUs with' if asked else 'add'}: {flag}\n"
        "If it needs no GPU, give tpython --gpus none.",
    )
