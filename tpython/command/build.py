"""Build a job's command line and environment. No I/O happens here."""

from __future__ import annotations

from collections.abc import Mapping

from topology import cpulist, driver
from tpython.base import paths, runtime, text
from tpython.command import arguments, ranks, torchrun
from tpython.model import Code, CpuShare, JobSpec, Placement, Plan, Program, Request

_NUMEXPR_MOST = 64  # Above this, numexpr prints an error and uses one thread.
_INHERITED_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_BINDINGS = ("GOMP_CPU_AFFINITY", "KMP_AFFINITY", "OMP_PLACES", "OMP_PROC_BIND")


def build(spec: JobSpec, placement: Placement, code: Code, port: int) -> Plan:
    plan = _plan(spec, placement, code, port, [])
    if not spec.request.resume_with:
        return plan
    words = arguments.to_resume(spec.request, spec.point, spec.values)
    return plan._replace(resumed=_plan(spec, placement, code, port, words).argv)


def _plan(spec: JobSpec, placement: Placement, code: Code, port: int, added: list[str]) -> Plan:
    request, program, caller = spec.request, spec.program, spec.context.env
    args, changes = arguments.rewrite(request, program, placement.gpu_count, code.configs)
    args = arguments.extended(request, args, added)
    if program.local_rank_flag:
        args.insert(0, f"{program.local_rank_flag}={ranks.LOCAL_RANK}")
        changes.append(f"added {program.local_rank_flag}=RANK")
    python = caller.get("PYTHON_EXEC") if request.ddp else None  # As under torchrun.
    argv = plain_command(
        request, program._replace(python=python or program.python), code.script, args
    )
    env = dict(placement.devices)
    defaults: dict[str, str] = {}
    notes = []
    if share := placement.rank_shares[0] if placement.rank_shares else placement.share:
        defaults |= thread_counts(share)
        notes.append(_too_many_threads(share, caller))
    elif placement.on_node and request.cpus and not request.ddp:
        defaults |= _pool_size(max(1, request.cpus // (placement.gpu_count or 1)))
    if placement.gpus and (request.gpu_mem or request.per_gpu):
        defaults |= driver.allocating_as_needed(caller)
    if request.ddp:
        rank = [
            "sh",
            code.rank_script or runtime.path_of("command/rank.sh"),
            *_pins(spec, placement),
            *argv,
        ]
        argv = ranks.launch(request, program, rank, port, caller)
        env |= torchrun.neutralised(caller) if request.launcher == "torchrun" else {}
        defaults |= ranks.torchrun_defaults(request, program)
    if placement.share and placement.pinned:
        argv = ["taskset", "-c", cpulist.render(placement.share.cpus), *argv]
    if placement.pinned and (placement.share or request.ddp) and (names := _bindings(caller)):
        argv = ["env", *(word for name in names for word in ("-u", name)), *argv]
        notes.append(
            f"unset {' and '.join(names)} for the job, so that it stays on all of its cores. "
            "--cpu_range none keeps your binding."
        )
    if code.preload and argv[0] == request.target and "=" not in argv[0]:
        # Only a process that has the library can start a frozen program, or fence a container.
        argv = ["env", *argv]
    if not request.basic:
        defaults["PYTHONUNBUFFERED"] = "1"  # Into a pipe, Python would hold prints back.
    if code.commit:
        defaults["WANDB_GIT_COMMIT"] = code.commit
    env |= {name: value for name, value in defaults.items() if name not in caller}
    if code.hook:
        env["PYTHONPATH"] = ":".join(filter(None, [code.hook, caller.get("PYTHONPATH")]))
    said = tuple(filter(None, notes))
    return Plan(tuple(argv), env, code.cwd, bool(request.ddp), tuple(changes), said)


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
        counts = thread_counts(share).items()
        own = [f"{n}={v}" for n, v in counts if n not in spec.context.env and v != first.get(n)]
        entries.append(":".join([cpulist.render(share.cpus), *own]))
    return ["/".join(entries)]


def thread_counts(share: CpuShare) -> dict[str, str]:
    """The variables that size the thread pools of a process with this share."""
    cpus = min(len(share.cpus), share.most or len(share.cpus))
    threads = min(share.cores, share.most or share.cores)
    return _pool_size(threads) | {"PYTHON_CPU_COUNT": str(cpus)}


def _pool_size(threads: int) -> dict[str, str]:
    env = {"OMP_NUM_THREADS": str(threads)}
    if threads > _NUMEXPR_MOST:
        env["NUMEXPR_MAX_THREADS"] = str(threads)
    return env


def _too_many_threads(share: CpuShare, env: Mapping[str, str]) -> str:
    """Say which inherited thread counts exceed a process's CPUs. They are kept."""
    cpus = int(thread_counts(share)["PYTHON_CPU_COUNT"])
    values = {name: env.get(name, "") for name in _INHERITED_COUNTS}
    over = [f"{n}={v}" for n, v in values.items() if v.isdecimal() and int(v[:9]) > cpus]
    if not over:
        return ""
    return (
        f"kept your {' and '.join(over)}, which is more threads than the share of "
        f"{text.count(cpus, 'CPU')} can run. Unset it, and they fit."
    )


def _bindings(env: Mapping[str, str]) -> list[str]:
    """The inherited variables with which OpenMP would move the job, or narrow it to one CPU."""
    harmless = ("", "false", "none", "disabled")
    return [name for name in _BINDINGS if env.get(name, "").lower() not in harmless]
