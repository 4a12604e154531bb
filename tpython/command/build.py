"""Build the plan. No I/O happens here."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from topology import cpulist
from tpython.command import arguments, ranks
from tpython.command.program import Program
from tpython.plan import CpuShare, Placement, Plan
from tpython.request import Request


class Code(NamedTuple):
    """Where the job finds its code. By default it is the project's own, as it was typed."""

    cwd: str
    script: str = ""
    hook: str = ""
    commit: str = ""
    configs: Mapping[int, str] = {}
    env: Mapping[str, str] = {}  # What else the hook needs.
    runner: tuple[str, ...] = ()  # Stands before a program that the hook cannot enter.
    shell_lines: tuple[str, ...] = ()  # The commands of `each`, with the runner before scripts.


def build(
    request: Request,
    program: Program,
    placement: Placement,
    code: Code,
    caller: Mapping[str, str],
    *,
    logged: bool = True,
    port: int = 0,
    pin: str | None = None,
) -> Plan:
    """`caller` is the user's environment. `pin` replaces the shell text that pins each rank."""
    request = request._replace(args=code.shell_lines or request.args)
    args, changes = arguments.rewrite(request, program, placement.gpu_count, code.configs)
    argv = [*code.runner, *plain_command(request, program, code.script, args)]
    env: dict[str, str] = {}
    if placement.granted is None:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, placement.gpus))
        env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # CUDA's own order is fastest first.
    if share := placement.rank_shares[0] if placement.rank_shares else placement.share:
        env |= _thread_counts(share, caller)
    if request.ddp:
        if pin is None:
            pin = ranks.pin_by_rank(
                [_rank_prefix(own, placement, caller) for own in placement.rank_shares]
            )
        argv = ranks.launch(request, program, argv, pin, port)
        defaults = ranks.torchrun_defaults(request, program)
        env |= {name: value for name, value in defaults.items() if name not in caller}
    if placement.share and placement.pinned:
        argv = ["taskset", "-c", cpulist.render(placement.share.cpus), *argv]
    if logged and "PYTHONUNBUFFERED" not in caller:
        env["PYTHONUNBUFFERED"] = "1"  # Into a pipe, Python would hold prints back from the log.
    if code.hook:
        env["PYTHONPATH"] = ":".join(filter(None, [code.hook, caller.get("PYTHONPATH")]))
    env |= code.env
    if code.commit and "WANDB_GIT_COMMIT" not in caller:
        env["WANDB_GIT_COMMIT"] = code.commit
    return Plan(tuple(argv), env, code.cwd, bool(request.ddp), tuple(changes))


def plain_command(request: Request, program: Program, script: str, args: list[str]) -> list[str]:
    """One process's command, with no launcher and no pinning."""
    if request.kind == "each":
        return ranks.side_by_side(request.shell or "bash", args)
    if request.kind == "exec":
        return [script or request.target, *args]
    python = [program.python, *(["-u"] if request.ddp else []), *request.python_flags]
    if request.kind == "module":
        return [*python, "-m", request.target, *args]
    if request.kind == "prompt":
        return python
    path = script or request.target
    return [*python, f"./{path}" if path.startswith("-") and path != "-" else path, *args]


def _thread_counts(share: CpuShare, caller: Mapping[str, str]) -> dict[str, str]:
    counts = {"OMP_NUM_THREADS": share.cores, "PYTHON_CPU_COUNT": len(share.cpus)}
    return {name: str(count) for name, count in counts.items() if name not in caller}


def _rank_prefix(share: CpuShare, placement: Placement, caller: Mapping[str, str]) -> list[str]:
    prefix = []
    counts = _thread_counts(share, caller)
    if counts != _thread_counts(placement.rank_shares[0], caller):
        prefix += ["env", *(f"{name}={count}" for name, count in counts.items())]
    if placement.pinned and len(placement.rank_shares) > 1:
        prefix += ["taskset", "-c", cpulist.render(share.cpus)]
    return prefix
