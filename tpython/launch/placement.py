"""The CPUs of a job and of each of its ranks."""

from __future__ import annotations

from collections.abc import Sequence

from topology import cpulist, driver, shares, sysfs
from topology.machine import Machine
from topology.sysfs import Core
from tpython.gpus.claiming import Grant
from tpython.gpus.machine import divide_grant
from tpython.launch import gpu_needs
from tpython.model import CpuShare, JobSpec, Placement


def place(spec: JobSpec, machine: Machine, grant: Grant, among: int = 1) -> Placement:
    """Give each rank its CPUs. A job without GPUs that runs `among` others gets fewer threads."""
    request, context, ranks = spec.request, spec.context, spec.request.ddp or 1
    granted = gpu_needs.granted_elsewhere(request, context)
    # GPUs that tpython cannot see are not hidden from the job, unless it wants none.
    chooses = granted is None and (grant.gpus or gpu_needs.wants_no_gpu(request, context))
    devices = driver.current().environment(grant.gpus, context.env) if chooses else {}
    uuids = tuple(machine.gpus[gpu].uuid for gpu in grant.gpus) if machine.gpus else ()
    placed = Placement(grant.gpus, granted=granted, devices=devices, uuids=uuids)
    if request.cpu_range == "none":
        return placed._replace(pinned=False)
    quota = machine.hardware.quota
    quota = quota and max(1, quota // (1 if grant.gpus else among))
    if request.cpu_range != "parse_gpus":
        named = cpulist.parse(request.cpu_range) & machine.allowed
        parts, among = list(shares.split(sysfs.within(machine.hardware.cores, named), ranks)), 1
    elif machine.gpus and grant.gpus:
        parts, among = shares.by_rank(grant.shares, ranks), 1
    elif grant.shares:
        parts, among = list(shares.split(grant.shares[0], ranks)), 1
    elif granted:
        parts = divide_grant(machine.allowed, context.env, ranks)
    else:
        parts = list(shares.split(machine.cores, ranks))

    def share(cores: Sequence[Core], most: int | None) -> CpuShare:
        # A process with several GPUs probably starts a rank for each, which inherits the count.
        threads = min(len(cores) // among, most or len(cores)) // max(1, placed.gpu_count // ranks)
        return CpuShare(sysfs.cpus_of(cores), max(1, threads), most or 0)

    whole = share(tuple({core for part in parts for core in part}), quota)
    each = tuple(share(part, quota and max(1, quota // ranks)) for part in parts)
    return placed._replace(share=whole, rank_shares=each if request.ddp else ())
