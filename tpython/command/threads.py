"""The variables that size a job's thread pools, and those that would undo its pinning."""

from __future__ import annotations

from collections.abc import Mapping

from tpython.base import text
from tpython.model import CpuShare

_NUMEXPR_MOST = 64  # Above this, numexpr prints an error and uses one thread.
_INHERITED_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_BINDINGS = ("GOMP_CPU_AFFINITY", "KMP_AFFINITY", "OMP_PLACES", "OMP_PROC_BIND")


def counts(share: CpuShare) -> dict[str, str]:
    cpus = min(len(share.cpus), share.most or len(share.cpus))
    threads = min(share.cores, share.most or share.cores)
    return pool_size(threads) | {"PYTHON_CPU_COUNT": str(cpus)}


def pool_size(threads: int) -> dict[str, str]:
    env = {"OMP_NUM_THREADS": str(threads)}
    if threads > _NUMEXPR_MOST:
        env["NUMEXPR_MAX_THREADS"] = str(threads)
    return env


def excess_note(share: CpuShare, env: Mapping[str, str]) -> str:
    """Say which inherited thread counts exceed a process's CPUs. They are kept."""
    cpus = int(counts(share)["PYTHON_CPU_COUNT"])
    values = {name: env.get(name, "") for name in _INHERITED_COUNTS}
    over = [f"{n}={v}" for n, v in values.items() if v.isdecimal() and int(v[:9]) > cpus]
    if not over:
        return ""
    return (
        f"kept your {' and '.join(over)}, which is more threads than the share of "
        f"{text.count(cpus, 'CPU')} can run. Unset it, and they fit."
    )


def bindings(env: Mapping[str, str]) -> list[str]:
    """The inherited variables with which OpenMP would move the job, or narrow it to one CPU."""
    harmless = ("", "false", "none", "disabled")
    return [name for name in _BINDINGS if env.get(name, "").lower() not in harmless]
