"""Where a job runs, and exactly how. The real run and every printed form come from one plan."""

from __future__ import annotations

from typing import NamedTuple


class CpuShare(NamedTuple):
    """Some CPUs, and the number of physical cores that they stand for."""

    cpus: frozenset[int]
    cores: int


class Placement(NamedTuple):
    """GPUs in the order of the ranks, and the CPUs of the job and of each rank."""

    gpus: tuple[int, ...] = ()
    share: CpuShare | None = None
    rank_shares: tuple[CpuShare, ...] = ()
    pinned: bool = True
    # How many GPUs someone else (SLURM) chose. Their CUDA_VISIBLE_DEVICES is then left alone.
    granted: int | None = None

    @property
    def gpu_count(self) -> int:
        return len(self.gpus) if self.granted is None else self.granted


class Plan(NamedTuple):
    argv: tuple[str, ...]
    env: dict[str, str]  # Changes to the caller's environment.
    cwd: str
    # Whether `argv` starts an agent, whose children each wrap one rank.
    ranked: bool = False
    # Each way in which the script's arguments differ from what was typed.
    changes: tuple[str, ...] = ()
