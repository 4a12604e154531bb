"""What many jobs cost."""

from __future__ import annotations

import os
import random
import shutil
import time
from collections.abc import Iterator
from subprocess import DEVNULL

import psutil
from bed import machines
from bed.lab import User, until

from benchmarks.launching import project
from benchmarks.measure import STRACE, Result, against, calls_in_home, medians, timer


def trivial(user: User) -> Iterator[Result]:
    user.write("lines.txt", "true\n" * 200)
    project(user, ".", 300)
    if not (shutil.which("parallel") and shutil.which("tsp")):
        raise SystemExit("this benchmark needs GNU parallel and task-spooler")
    spool = user.home / "spool"
    spool.mkdir()
    spooler = "tsp -S 2; for i in $(seq 200); do tsp sh -c true; done; tsp -w; tsp -K"
    ours, parallel, tsp = medians(
        11,
        timer(
            user,
            "tpython",
            "sweep",
            "lines.txt",
            "--wait",
            "--again",
            "--max_parallel",
            "2",
            "--gpus",
            "none",
        ),
        timer(user, "parallel", "-j2", "-a", "lines.txt"),
        timer(
            user,
            "sh",
            "-c",
            spooler,
            env={"TS_SOCKET": f"{user.home}/socket", "TMPDIR": str(spool)},
        ),
    )
    yield Result(
        "200 trivial commands on two slots, over GNU parallel",
        ours / parallel,
        against(ours, parallel),
        1.5,
    )
    yield Result("The same, over task-spooler", ours / tsp, against(ours, tsp))
    user.lab.install(machines.runnable(2))
    ours, parallel = medians(
        11,
        timer(user, "tpython", "sweep", "lines.txt", "--wait", "--again"),
        timer(user, "parallel", "-j2", "-a", "lines.txt"),
    )
    yield Result(
        "The same with two GPUs as the slots, over GNU parallel",
        ours / parallel,
        against(ours, parallel),
        1.5,
    )


def waiting(user: User) -> Iterator[Result]:
    user.lab.install(machines.runnable(2))
    user.write("s.toml", f"command = 'hold.py go'\n[grid]\nn = {list(range(200))}")
    user.run("sweep", "s.toml")
    trace = user.lab.root / "trace"
    start, waiter = time.time(), user.spawn(*STRACE, trace, "tpython", "wait", "s")
    time.sleep(25)
    user.run("kill", "s")
    waiter.finish(None)
    calls = sum(5 <= at - start < 25 for at in calls_in_home(user, trace.read_text()))
    work = "Calls on paths in the home, each second of `wait` on 200 points"
    yield Result(work, calls / 20, "from its 5th second to its 25th", 20)


def packing(user: User) -> Iterator[Result]:
    gpus, size, draw = 2, 24576, random.Random(1)
    user.lab.install(machines.runnable(gpus))
    user.settings("settle_time = '0.25s'")
    jobs = [
        (round(draw.uniform(0.1, 0.3) * size), draw.randint(10, 30), round(draw.uniform(4, 8), 1))
        for _ in range(40)
    ]
    user.write(
        "use.py",
        "import sys, time, simgpu; simgpu.claim(*map(int, sys.argv[2:6:2])); "
        "time.sleep(float(sys.argv[6]))",
    )
    points = "".join(
        f"[[include]]\nmib = {mib}\nload = {load}\nseconds = {seconds}\n"
        for mib, load, seconds in jobs
    )
    user.write("mixed.toml", f"command = 'use.py'\n{points}")
    sweep = ("tpython", "sweep", "mixed.toml", "--wait", "--again")
    alone, packed = timer(user, *sweep)(), timer(user, *sweep, "--gpu_mem", "auto")()
    assert {user.record(job["id"])["attempts"] for job in user.jobs()} == {1}, (
        "a job ran out of memory"
    )
    bound = (
        max(sum(mib * s for mib, _, s in jobs) / size, sum(load * s for _, load, s in jobs) / 100)
        / gpus
    )
    work = "40 mixed jobs one to a GPU, over `--gpu_mem auto` with nothing measured beforehand"
    yield Result(work, alone / packed, against(alone, packed), least=2.5)
    yield Result("`--gpu_mem auto`, over the lower bound", packed / bound, against(packed, bound))


def scale(user: User) -> Iterator[Result]:
    for count in (1000, 10_000):
        user.write(f"s{count}.toml", f"command = 'probe.py'\n[grid]\nn = {list(range(count))}")

    def submit(count: int) -> float:
        home = user.home / f"state-{time.monotonic_ns()}"
        return timer(
            user, "tpython", "sweep", f"s{count}.toml", "--hold", env={"TPYTHON_HOME": str(home)}
        )()

    many, few = medians(3, lambda: submit(10_000), lambda: submit(1000), warm=False)
    yield Result("Submitting 10,000 points, over 1,000", many / few, against(many, few), 12)

    user.run("reserve", "--gpus", "all", "--for", "1h")
    user.run("sweep", "s10000.toml")
    until(lambda: "GPU" in user.job()["reason"])
    time.sleep(5)
    dispatcher = psutil.Process(user.dispatcher())
    before = sum(dispatcher.cpu_times()[:2])
    time.sleep(30)
    busy = (sum(dispatcher.cpu_times()[:2]) - before) / 30 * 100
    processes = f"{len(user.lab.processes())} processes in all, three of them a reservation's"
    yield Result(
        "The dispatcher with 10,000 waiting, MiB of RSS",
        dispatcher.memory_info().rss / 2**20,
        processes,
        100,
    )
    yield Result("The same, percent of a core", busy, "over 30 s", 1)
    user.start("kill", "s10000", "1").finish(patience=600)

    short = {"TPYTHON_HOME": str(user.home / "short")}
    for _ in range(10):
        user.run("probe.py", env=short)
    for verb in ("jobs", "status"):
        long, few = medians(
            11, timer(user, "tpython", verb), timer(user, "tpython", verb, env=short)
        )
        yield Result(
            f"`{verb}` with 10,000 finished runs, over 10", long / few, against(long, few), 2
        )


def huge(user: User) -> Iterator[Result]:
    """POINTS in the environment replaces the 20,000."""
    most = int(os.environ.get("POINTS", "20000"))

    def cost(count: int, *words: str) -> tuple[float, float]:
        """Seconds, and MiB of peak memory."""
        env, start = {"TPYTHON_HOME": str(user.home / f"state-{count}")}, time.perf_counter()
        usage = user.home / "usage"
        timed = ("/usr/bin/time", "-f", "%M", "-o", usage, "tpython", *words)
        assert not user.popen(timed, env=env, stdout=DEVNULL, stderr=DEVNULL).wait()
        return time.perf_counter() - start, int(usage.read_text()) / 1024

    def sizes(many: float, few: float) -> str:
        return f"{many:.0f} MiB against {few:.0f} MiB"

    submitted = {}
    for count in (1000, most // 10, most):
        user.write("s.toml", f"command = 'probe.py'\n[grid]\nn = {list(range(count))}")
        submitted[count] = cost(count, "sweep", "s.toml", "--hold")
    many, few = submitted[most][1], submitted[1000][1]
    yield Result(f"Memory to submit {most:,} points, over 1,000", many / few, sizes(many, few), 2)
    many, few = medians(7, lambda: cost(most, "jobs")[0], lambda: cost(1000, "jobs")[0])
    yield Result(f"`jobs` with {most:,} waiting, over 1,000", many / few, against(many, few), 2)
    many, few = (cost(count, "jobs", "--all")[1] for count in (most, most // 10))
    work = f"Memory of `jobs --all` for {most:,} rows, over a tenth"
    yield Result(work, many / few, sizes(many, few), 2)
    killed, took = cost(most, "kill", "s")[0], submitted[most][0]
    yield Result(
        f"`kill` of {most:,} points, over their submission",
        killed / took,
        against(killed, took),
        0.5,
    )


ALL = (trivial, waiting, packing, scale, huge)
