"""What frozen code costs: at a launch, inside the job, and on the disk."""

from __future__ import annotations

import itertools
import shutil
import time
from collections.abc import Iterator

from bed.lab import PACKAGES, User

from benchmarks.launching import project
from benchmarks.measure import Result, against, medians, timer

DATA_LOOP = """
    import os, time
    names = [f"data/{folder}/{number}.jpg" for folder in range(1000) for number in range(100)]
    start = time.perf_counter()
    for name in names:
        with open(name, "rb") as file:
            file.read()
        os.stat(name)
    print(time.perf_counter() - start)
"""
WRITING_LOOP = """
    import os, tempfile, time
    with tempfile.TemporaryDirectory(dir="/dev/shm") as out:  # No disk hides the library's cost.
        names = [f"{out}/{number}.txt" for number in range(100_000)]
        start = time.perf_counter()
        for name in names:
            with open(name, "wb") as file:
                file.write(b"result")
        print(time.perf_counter() - start)
"""


def real_project(user: User) -> Iterator[Result]:
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(PACKAGES / "sympy", user.project / "sympy", ignore=ignore)
    user.write("main.py", "import sympy; assert 'site-packages' not in sympy.__file__")
    user.write(".gitignore", "__pycache__")
    time.sleep(1.1)
    user.commit()
    ours, theirs = medians(11, timer(user, "tpython", "main.py"), timer(user, "python", "main.py"))
    files = len(user.git("ls-files").split())
    work = f"A launch that imports sympy from its source ({files:,} files), over `python`"
    yield Result(work, ours / theirs, against(ours, theirs), 1.5)


def one_edit(user: User) -> Iterator[Result]:
    big, edits = project(user, "big", 5000, 10_000), itertools.count()
    launch = timer(user, "tpython", "first.py", cwd=big)
    copy = timer(
        user, "sh", "-c", "git ls-files -z | rsync -a --from0 --files-from=- . ../copy", cwd=big
    )

    def edited() -> float:
        user.write(f"{big}/package0/module0.py", f"# {next(edits)}")
        return launch()

    def rsync() -> float:
        took = copy()
        shutil.rmtree(user.project / "copy")
        return took

    ours, theirs = medians(9, edited, rsync)
    work = "A whole launch after one edit among 5,000 files (50 MB), over `git ls-files` into rsync"
    yield Result(work, ours / theirs, against(ours, theirs), 1)


def _loop(user: User, code: str, *, data: bool) -> list[float]:
    """The time that a script's own loop takes, under tpython and under python."""
    where = project(user, "beside", 300, data=data)
    user.write(f"{where}/loop.py", code)

    def inside(program: str):
        return lambda: float(user.spawn(program, "loop.py", cwd=where).finish().stdout)

    return medians(9, inside("tpython"), inside("python"))


def data_files(user: User) -> Iterator[Result]:
    ours, theirs = _loop(user, DATA_LOOP, data=True)
    work = "A loop in the job that opens and stats 100,000 data files, over `python`"
    yield Result(work, ours / theirs, against(ours, theirs), 1.05)


def small_writes(user: User) -> Iterator[Result]:
    ours, theirs = _loop(user, WRITING_LOOP, data=False)
    work = "A loop in the job that writes 100,000 small files to a tmpfs, over `python`"
    yield Result(work, ours / theirs, against(ours, theirs), 1.3)


def storage(user: User) -> Iterator[Result]:
    where = project(user, "edited", 1000, 10_000)

    def kib(*words: object) -> int:
        return int(user.spawn("du", "-sk", *words).finish().stdout.split()[0])

    for number in range(100):
        with (user.project / f"{where}/package{number // 25}/module{number}.py").open("a") as file:
            file.write("\n# Edited.\n")
        timer(user, "tpython", "first.py", cwd=where)()
    stored, size = kib(user.state), kib("--exclude=.git", where)
    work = "All that 100 launches with one edit each store, over the project's size"
    yield Result(work, stored / size, f"{stored / 1024:.1f} MiB against {size / 1024:.1f} MiB", 2)


ALL = (real_project, one_edit, data_files, small_writes, storage)
