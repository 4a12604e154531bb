"""What to ask SLURM for: the request under the site's policy. No I/O happens here."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence

from tpython.backends.slurm.client import Node
from tpython.base import text
from tpython.base.errors import usage
from tpython.launch.gpu_needs import check_ranks
from tpython.model import Partition, Policy, Request

_CHOOSES_CPUS = r"--exclusive$|--cpus-per-(gpu|task)\b|-c"


def gpu_count(request: Request) -> int:
    """On each node."""
    if request.gpu_words == ("none",):
        return 0
    if request.gpu_words is not None:
        raise usage(
            "SLURM chooses the GPUs, so they cannot be named.",
            "Give a count with --ngpus N, and perhaps a model with --gpu_type.",
        )
    count = request.ranks if request.ngpus is None else request.ngpus
    check_ranks(request, count)
    return count


def apply(
    request: Request,
    policy: Policy,
    named: Sequence[Node],
    site_sets_cpus: Callable[[str, int], bool],
) -> Request:
    """The request with all that the policy decides filled in.

    `named` are the nodes of --nodelist. `site_sets_cpus` says whether the defaults in SLURM give
    a CPU for each rank, in a partition and with that many GPUs.
    """
    gpus = gpu_count(request)
    if request.cpu_range not in ("parse_gpus", "none"):
        raise usage(
            "SLURM chooses the CPUs, so they cannot be named.", "Give a count with --cpus N."
        )
    for option in request.sbatch:
        if re.match(r"(--(array|clusters?|wait|wrap|test-only|quiet)([= ]|$)|-[aMQW])", option):
            fix = "Use `tpython sweep`, --wait or --taskset_debug, or log in to that cluster."
            raise usage(f"with --sbatch={option}, tpython could not follow the job.", fix)
    partition = (
        request.partition
        or (not gpus and policy.cpu_partition)
        or policy.priority.get(request.priority)
        or policy.defaults.get("partition")
        or policy.priority.get("standard", "")
    )
    rules = policy.partitions.get(partition, Partition())
    if gpus * (request.nodes or 1) < rules.min_gpus:
        raise usage(
            f"the partition {partition} is for jobs with at least "
            f"{text.count(rules.min_gpus, 'GPU')}.",
            "Ask for more with --ngpus, or choose another --partition or --priority.",
        )
    if request.nodelist and not rules.allow_nodelist:
        raise usage(
            f"nodes may not be named in the partition {partition}.", "Leave out --nodelist."
        )
    cpus, memory = rules.cpus_per_gpu * gpus or rules.cpus, rules.mem_per_gpu * gpus or rules.mem
    if gpus and (shared := [node for node in named if node.gpus >= gpus]):
        cpus = min(max(1, node.cpus * gpus // node.gpus) for node in shared)
        memory = min(node.memory_mib * gpus // node.gpus for node in shared)
    if any(re.match(_CHOOSES_CPUS, option) for option in request.sbatch):
        cpus = 0
    elif cpus or (request.ddp > 1 and not request.cpus and not site_sets_cpus(partition, gpus)):
        cpus = max(cpus, request.ddp)
    return request._replace(
        ngpus=gpus,
        gpus=None,
        partition=partition,
        cpus=request.cpus or cpus,
        mem=(memory or None) if request.mem is None else request.mem,
        constraint=policy.constraints.get(request.constraint, request.constraint),
    )


def options(request: Request, name: str) -> list[str]:
    """Those that sbatch and srun share, for a request that the policy has been applied to."""
    gres = ":".join(filter(None, ["gpu", request.gpu_type, str(request.ngpus)]))
    values = {
        "job-name": name,
        "nodes": request.nodes or 1,
        "ntasks-per-node": 1,
        "gres": request.ngpus and gres,
        "cpus-per-task": request.cpus,
        "mem": request.mem is not None and f"{request.mem}M",
        "time": math.ceil(request.time / 60),
    }
    for flag in ("partition", "account", "qos", "constraint", "nodelist", "exclude", "comment"):
        values[flag] = getattr(request, flag)
    for flag, rival in (("mem", r"--mem-per-(cpu|gpu)\b"), ("gres", r"--gpus(?!-per-socket)|-G")):
        if any(re.match(rival, option) for option in request.sbatch):
            del values[flag]  # SLURM would refuse the two together.
    return [f"--{flag}={value}" for flag, value in values.items() if value]
