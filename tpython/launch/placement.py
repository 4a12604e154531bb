"""The CPUs of a job and of each of its ranks."""

from __future__ import annotations

from collections.abc import Sequence

from topology import cpulist, driver, shares, sysfs
from topology.machine import Machine
from topology.sysfs import Core
from tpython.gpus.reserve import Grant
from tpython.launch import gpu_needs
from tpython.model import CpuShare, JobSpec, Placement


def place(spec: JobSpec, machine: Machine, grant: Grant, among: int = 1) -> Placement:
    """Give each rank its CPUs. A job without GPUs that runs `among` others gets fewer threads."""
    request, ranks = spec.request, spec.request.ddp or 1
    granted = gpu_needs.granted_elsewhere(request, spec.context)
    devices = driver.current().environment(grant.gpus, spec.context.env) if granted is None else {}
    uuids = tuple(machine.gpus[gpu].uuid for gpu in grant.gpus) if machine.gpus else ()
    placed = Placement(grant.gpus, granted=granted, devices=devices, uuids=uuids)
    if request.cpu_range == "none":
        return placed._replace(pinned=False)
    quota = machine.hardware.quota
    quota = quota and max(1, quota // (1 if grant.gpus else among))
    if machine.gpus and grant.gpus and request.cpu_range == "parse_gpus":
        each = len(grant.shares) // ranks
        groups = [grant.shares[rank * each : (rank + 1) * each] for rank in range(ranks)]
        parts = [tuple({core for share in group for core in share}) for group in groups]
        parts, among = [part or parts[0] for part in parts], 1  # --cpus may leave a rank none.
    else:
        cores = machine.cores
        if request.cpu_range != "parse_gpus":
            cores, among = sysfs.within(cores, cpulist.parse(request.cpu_range)), 1
        elif grant.shares:
            cores, among = grant.shares[0], 1
        parts = list(shares.split(cores, ranks))
    whole = _share(tuple({core for part in parts for core in part}), among, quota)
    each_most = quota and max(1, quota // ranks)
    rank_shares = tuple(_share(part, among, each_most) for part in parts) if request.ddp else ()
    return placed._replace(share=whole, rank_shares=rank_shares)


def _share(cores: Sequence[Core], among: int, most: int | None) -> CpuShare:
    return CpuShare(sysfs.cpus_of(cores), max(1, len(cores) // among), most or 0)
