"""Real PyTorch, on the CPU."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from bed import machines
from bed.lab import User

from benchmarks.launching import project
from benchmarks.measure import Result, against, medians, timer

ALL_REDUCE = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(1))
    print("reduced", flush=True)
    dist.destroy_process_group()
"""
# Both start together, and count their steps over the same five seconds.
TRAIN = """
    import os, sys, time, torch
    from torch import nn
    model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 10))
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.01), torch.randn(128, 256)
    print("ready", flush=True)
    while not os.path.exists("go"):
        time.sleep(0.01)
    steps, end = 0, time.monotonic() + 5
    while time.monotonic() < end:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        steps += 1
    print(steps)
"""


def ranks(user: User) -> Iterator[Result]:
    user.write("reduce.py", ALL_REDUCE)
    project(user, ".", 300)
    user.lab.install(machines.runnable(2))
    del user.lab.env["TPYTHON_SYSFS"]
    bare, direct, through = medians(
        21,
        timer(user, "torchrun", "--standalone", "--nproc_per_node=2", "reduce.py", mark=b"reduced"),
        timer(user, "tpython_ddp2", "--launcher", "direct", "reduce.py", mark=b"reduced"),
        timer(user, "tpython_ddp2", "reduce.py", mark=b"reduced"),
    )
    work = "`tpython_ddp2 --launcher direct` to the first all-reduce, over bare torchrun"
    yield Result(work, direct / bare, against(direct, bare), 0.7)
    yield Result("The same through torchrun", through / bare, against(through, bare), 1.05)


def side_by_side(user: User) -> Iterator[Result]:
    user.write("train.py", TRAIN)
    user.lab.install(machines.runnable(2))
    del user.lab.env["TPYTHON_SYSFS"]

    def steps(commands: Sequence[Sequence[str]]) -> float:
        jobs = [user.spawn(*command, "train.py") for command in commands]
        for job in jobs:
            job.wait_for("ready")
        go = user.write("go")
        total = sum(int(job.finish().stdout.split()[-1]) for job in jobs)
        go.unlink()
        return total

    cpus = sorted(os.sched_getaffinity(0))
    halves = cpus[: len(cpus) // 2], cpus[len(cpus) // 2 :]
    by_hand = [
        ["env", f"OMP_NUM_THREADS={len(h)}", "taskset", "-c", ",".join(map(str, h)), "python"]
        for h in halves
    ]
    ours, hand, plain = medians(
        5,
        lambda: steps([["tpython"]] * 2),
        lambda: steps(by_hand),
        lambda: steps([["python"]] * 2),
        warm=False,
    )
    work = "Steps of two trainings side by side, over threads and cores set by hand"
    yield Result(work, ours / hand, f"{ours:.0f} against {hand:.0f}", least=0.95)
    yield Result("The same, over plain `python`", ours / plain, f"{ours:.0f} against {plain:.0f}")


ALL = (ranks, side_by_side)
