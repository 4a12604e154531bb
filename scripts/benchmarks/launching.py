"""What one launch costs."""

from __future__ import annotations

import os
import shutil
import signal
import time
from collections.abc import Iterator

from bed.lab import User, until

from benchmarks.measure import STRACE, Result, against, calls_in_home, medians, timer


def project(user: User, name: str, files: int, size: int = 2000, data: bool = False) -> str:
    for number in range(files - 2):
        user.write(
            f"{name}/package{number // 25}/module{number}.py", f"# {number}\n".ljust(size, "#")
        )
    user.write(f"{name}/first.py", "print('first line', flush=True)")
    user.write(f"{name}/.gitignore", "data/")
    for folder in range(1000 * data):
        (user.project / f"{name}/data/{folder}").mkdir(parents=True)
        for number in range(100):
            os.mknod(user.project / f"{name}/data/{folder}/{number}.jpg")
    time.sleep(1.1)  # Git rereads files that are as new as its index.
    user.commit(name)
    os.sync()
    return name


def first_line(user: User, where: str):
    return timer(user, "tpython", "first.py", mark=b"first line", cwd=where)


def start(user: User) -> Iterator[Result]:
    plain, beside = project(user, "plain", 300), project(user, "beside", 300, data=True)
    for name in ("bare", "full"):
        user.spawn("/usr/bin/python3", "-m", "venv", "--without-pip", user.lab.root / name).finish()
    (site,) = user.lab.root.glob("full/lib/*/site-packages")
    for number in range(500):
        (site / f"package{number}-1.0.dist-info").mkdir()
    full = {"PATH": f"{user.lab.root}/full/bin:{user.env['PATH']}"}
    user.env["PATH"] = f"{user.lab.root}/bare/bin:{user.env['PATH']}"
    python, basic, launch, with_data, with_packages = medians(
        21,
        timer(user, "python", "-c", "pass"),
        timer(user, "tpython", "--basic", "first.py", cwd=plain),
        first_line(user, plain),
        first_line(user, beside),
        timer(user, "tpython", "first.py", mark=b"first line", cwd=plain, env=full),
    )
    yield Result("`--basic`, over `python -c pass`", basic / python, against(basic, python), 6)
    work = "Launch to the first line in a 300-file git project, over `python -c pass`"
    yield Result(work, launch / python, against(launch, python), 10)
    work = "The same beside 100,000 ignored files, over without"
    yield Result(work, with_data / launch, against(with_data, launch), 1.15)
    work = "The same with the versions of 500 packages to record, over with none"
    yield Result(work, with_packages / launch, against(with_packages, launch), 1.05)
    trace = user.lab.root / "trace"
    user.spawn(*STRACE, trace, "tpython", "first.py", cwd=plain).finish()
    calls = len(calls_in_home(user, trace.read_text()))
    yield Result("Calls on paths in the home and the project, for that launch", calls, "", 1000)


def large(user: User) -> Iterator[Result]:
    big, small = project(user, "big", 5000, 10_000, True), project(user, "small", 500, 10_000, True)
    copy = timer(
        user, "sh", "-c", "git ls-files -z | rsync -a --from0 --files-from=- . ../copy", cwd=big
    )

    def rsync() -> float:
        took = copy()
        shutil.rmtree(user.project / "copy")
        return took

    def first_launch(where: str):
        def run() -> float:
            shutil.rmtree(user.state / "snapshots", ignore_errors=True)
            return first_line(user, where)()

        return run

    ours, theirs, tenth = medians(7, first_launch(big), rsync, first_launch(small))
    work = (
        "First launch of 5,000 files (50 MB) beside 100,000 ignored, over `git ls-files` into rsync"
    )
    yield Result(work, ours / theirs, against(ours, theirs), 1.3)
    yield Result("The same, over a tenth of the files", ours / tenth, against(ours, tenth), 11)


def own_memory(user: User) -> float:
    """MiB of PSS in tpython's processes."""
    ours = [p for p in user.lab.processes() if "tpython" in " ".join(p.cmdline()[:4])]
    ours = [p for p in ours if "/workspaces/" not in " ".join(p.cmdline()[:2])]
    return sum(process.memory_full_info().pss for process in ours) / 2**20


def memory(user: User) -> Iterator[Result]:
    project(user, ".", 300)
    job = user.start("hold.py").wait_for("started")
    time.sleep(3)
    yield Result("tpython's own processes while a job runs, MiB of PSS", own_memory(user), "", 40)
    job.signal(signal.SIGTERM)


def output(user: User) -> Iterator[Result]:
    source = (
        "import os\nblock = (b'x' * 99 + b'\\n') * 1000\nfor _ in range({}): os.write(1, block)\n"
    )
    user.write("flood.py", source.format(10_000))
    log = user.home / "log"

    def logged(*argv: object):
        def run() -> float:
            took = timer(user, *argv)()
            assert log.stat().st_size >= 10**9
            log.unlink()
            return took

        return run

    ours, theirs = medians(
        5,
        logged("tpython", "--log_file", log, "flood.py"),
        logged("sh", "-c", f"python flood.py | tee {log}"),
    )
    yield Result(
        "1 GB of output, over a pipe into `tee`", ours / theirs, against(ours, theirs), 1.2
    )
    sizes = []
    for blocks in (1000, 10_000):
        user.write("flood.py", source.format(blocks) + "open('done', 'w'); import hold")
        with open(os.devnull, "w") as nowhere:
            job = user.start("--log_file", log, "flood.py", stdout=nowhere)
        until((user.project / "done").exists)
        time.sleep(2)
        sizes.append(own_memory(user))
        user.run("kill", "last")
        job.finish(None)
        (user.project / "done").unlink()
    yield Result(
        "Memory after 1 GB, over after 100 MB",
        sizes[1] / sizes[0],
        f"{sizes[1]:.0f} MiB against {sizes[0]:.0f} MiB",
        1.25,
    )


def handover(user: User) -> Iterator[Result]:
    project(user, ".", 300)
    user.write("now.py", "import time; print(time.time())")
    user.write("ends.py", "import hold, time; print(time.time())")

    def gap() -> float:
        holder = user.start("--gpus", "0", "ends.py").wait_for("started")
        waiter = user.start("--gpus", "0", "--wait", "now.py").wait_for("waits")
        time.sleep(1)
        go = user.write("go")
        took = float(waiter.finish().stdout) - float(holder.finish().stdout.split()[-1])
        go.unlink()
        return took

    ours, launch = medians(7, gap, first_line(user, "."))
    work = "From a job's end to a waiter's first line, over one launch plus 100 ms"
    yield Result(work, ours / (launch + 0.1), against(ours, launch + 0.1), 1)


ALL = (start, large, memory, output, handover)
