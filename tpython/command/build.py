"""Build a job's command line and environment. No I/O happens here."""

from __future__ import annotations

from topology import cpulist
from tpython.base import paths
from tpython.command import arguments, ranks
from tpython.model import Code, CpuShare, JobSpec, Placement, Plan, Program, Request


def build(spec: JobSpec, placement: Placement, code: Code, port: int) -> Plan:
    request, program, caller = spec.request, spec.program, spec.context.env
    request = request._replace(args=code.shell_lines or request.args)
    args, changes = arguments.rewrite(request, program, placement.gpu_count, code.configs)
    argv = [*code.runner, *plain_command(request, program, code.script, args)]
    env = dict(placement.devices)
    defaults: dict[str, str] = {}
    if share := placement.rank_shares[0] if placement.rank_shares else placement.share:
        defaults |= thread_counts(share)
    elif placement.on_node and request.cpus and not request.ddp:
        defaults["OMP_NUM_THREADS"] = str(request.cpus)
    if request.ddp:
        rank = ["sh", code.rank_script or f"{ranks.HERE}/rank.sh", *_pins(spec, placement), *argv]
        argv = ranks.launch(request, program, rank, port)
        defaults |= ranks.torchrun_defaults(request, program)
    if placement.share and placement.pinned:
        argv = ["taskset", "-c", cpulist.render(placement.share.cpus), *argv]
    if not request.basic:
        defaults["PYTHONUNBUFFERED"] = "1"  # Into a pipe, Python would hold prints back.
    if code.commit:
        defaults["WANDB_GIT_COMMIT"] = code.commit
    env |= {name: value for name, value in defaults.items() if name not in caller}
    if code.hook:
        env["PYTHONPATH"] = ":".join(filter(None, [code.hook, caller.get("PYTHONPATH")]))
    return Plan(tuple(argv), env | dict(code.env), code.cwd, bool(request.ddp), tuple(changes))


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


def thread_counts(share: CpuShare) -> dict[str, str]:
    return {"OMP_NUM_THREADS": str(share.cores), "PYTHON_CPU_COUNT": str(len(share.cpus))}


def _pins(spec: JobSpec, placement: Placement) -> list[str]:
    """The words that tell rank.sh where each rank runs."""
    ours = [
        name for name in ("OMP_NUM_THREADS", "PYTHON_CPU_COUNT") if name not in spec.context.env
    ]
    if placement.on_node and placement.pinned:
        return [":".join(["ask", str(spec.request.ddp), *ours]), *paths.step()[:2]]
    if len(placement.rank_shares) < 2:
        return ["-"]
    first, entries = thread_counts(placement.rank_shares[0]), []
    for share in placement.rank_shares:
        counts = thread_counts(share)
        own = [f"{name}={counts[name]}" for name in ours if counts[name] != first[name]]
        entries.append(":".join([cpulist.render(share.cpus), *own]))
    return ["/".join(entries)]
