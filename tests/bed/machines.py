"""Servers made from a few parameters, in the form that simgpu reads."""

import os

from bed.simgpu import format_list


def server(*, sockets=2, nodes=1, cores=8, threads=2, homes=(0, 0, 1, 1), links=None, cpus=None):
    """`nodes` counts per socket and `cores` per node. `homes` has each GPU's node, or None."""
    count = sockets * nodes * cores
    cpus = cpus or list(range(count * threads))
    siblings = [{cpus[core + thread * count] for thread in range(threads)} for core in range(count)]

    def groups(size):
        return [format_list(set().union(*siblings[at : at + size])) for at in range(0, count, size)]

    return {
        "name": "made-up",
        "cpus": {"online": groups(count)[0], "cores": groups(1), "packages": groups(nodes * cores)},
        "numa": {str(node): {"cpus": listed} for node, listed in enumerate(groups(cores))},
        "gpus": [
            {"index": index, "name": "Simulated GPU", "memory_mib": 24576, "numa": home}
            for index, home in enumerate(homes)
        ],
        "links": links,
    }


def ten_gpus():
    """The hyperthreaded server that the built-in table is for."""
    return server(cores=32, homes=[0] * 5 + [1] * 5)


def real_cpus():
    """Two CPUs that this process may use. On a single CPU, that one twice."""
    allowed = sorted(os.sched_getaffinity(0))
    return allowed[0], allowed[1 % len(allowed)]


def runnable(gpus=8):
    """Half the GPUs on each of two one-core sockets, which are real CPUs of this host."""
    cpus = sorted(set(real_cpus()))
    homes = [index * len(cpus) // gpus for index in range(gpus)]
    return server(sockets=len(cpus), cores=1, threads=1, homes=homes, cpus=cpus)


def paired_links(gpus):
    """NVLink within pairs, one PCIe switch for each four, and the sockets' link beyond."""

    def label(a, b):
        return (
            "X" if a == b else "NV4" if a // 2 == b // 2 else "PIX" if a // 4 == b // 4 else "SYS"
        )

    return [[label(a, b) for b in range(gpus)] for a in range(gpus)]
