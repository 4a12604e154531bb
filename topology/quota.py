"""A container's CPU quota, which leaves the CPU mask and the CPU count whole."""

from __future__ import annotations

from topology.sysfs import read_text


def read(root: str) -> int | None:
    """The tightest quota on this process's cgroup or one above it, in whole CPUs."""
    limits = []
    for line in read_text("/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            # A container often has its own group mounted as the top, so that is always read.
            parts = group.rstrip("/").split("/")
            for depth in range(len(parts)):
                limits += _limits(f"{root}/fs/cgroup", "/".join(parts[: depth + 1]))
    return min(limits, default=None)


def _limits(top: str, group: str) -> list[int]:
    """Those of cgroup v2 and v1. No limit is spelled `max` or `-1`."""
    pairs = [read_text(f"{top}{group}/cpu.max").split()]
    for folder in (f"{top}/cpu{group}", f"{top}/cpu,cpuacct{group}"):
        pairs.append([read_text(f"{folder}/cpu.cfs_{name}_us") for name in ("quota", "period")])
    numbers = (map(int, pair) for pair in pairs if len(pair) == 2 and all(map(str.isdigit, pair)))
    return [max(1, quota // period) for quota, period in numbers if period]
