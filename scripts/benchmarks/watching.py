"""What it costs to watch a job, and to ask what happened."""

import os
import time
from collections.abc import Iterator

from bed.lab import User

from benchmarks.launching import first_line, project
from benchmarks.measure import Result, against, medians, timer

LOADER = """
    import os, time
    for _ in range(4):
        if not os.fork():
            break
    print("started", flush=True)
    time.sleep(600)
"""
FLOOD = """
    import os, sys
    block = b"step 1200 of 9000, 0.31 s, lr=0.001, train_loss=0.6931".ljust(99) + b"\\n"
    for _ in range(int(sys.argv[1])):
        os.write(1, block * 10_000)
"""
EPOCHS = """
    import os
    block = b"step 1200 of 9000, 0.31 s, lr=0.001, train_loss=0.6931".ljust(99) + b"\\n"
    for epoch in range(100):
        loss = 0.1 + abs(epoch - 80) / 99
        os.write(1, block * 100 + b"epoch %d: val_loss=%.4f\\n" % (epoch, loss))
"""


def slow_driver(user: User) -> Iterator[Result]:
    launch = first_line(user, project(user, "plain", 300))

    def with_delay(microseconds: int) -> float:
        user.lab.set("delay_us", microseconds)
        return launch()

    slow, quick = medians(11, lambda: with_delay(1000), lambda: with_delay(0))
    work = "Launch to the first line with 1 ms on each driver call, over without"
    yield Result(work, slow / quick, against(slow, quick))


def watching(user: User) -> Iterator[Result]:
    user.write("loader.py", LOADER)
    job = user.start("loader.py").wait_for("started", 5)
    time.sleep(5)
    ours = [p for p in user.lab.processes() if "tpython" in " ".join(p.cmdline()[:2])]

    def seconds() -> float:
        return sum(sum(process.cpu_times()[:4]) for process in ours)

    before = seconds()
    time.sleep(60)
    busy = (seconds() - before) / 60 * 100
    work = "tpython's own processes beside a job of five, percent of a core"
    yield Result(work, busy, "over 60 s", 0.5)
    user.run("kill", "last")
    job.finish(None)


def long_log(user: User) -> Iterator[Result]:
    ending = "    import time; open('end', 'w').write(str(time.time())); raise ValueError('boom')"
    user.write("flood.py", FLOOD + ending)

    def cause(megabytes: int) -> float:
        user.run("clean", "--older_than", "0s")
        with open(os.devnull, "w") as nowhere:
            user.popen(["tpython", "flood.py", megabytes], stdout=nowhere, stderr=nowhere).wait()
        took = time.time() - float(user.read("end"))
        assert user.job()["cause"] == "ValueError: boom"
        return took

    def tail(megabytes: int) -> float:
        cause(megabytes)
        return medians(11, timer(user, "tpython", "logs", "last", "-n", "20"))[0]

    long, short = tail(1000), tail(1)
    yield Result("`logs -n 20` of 1 GB, over 1 MB", long / short, against(long, short), 2)
    long, short = medians(5, lambda: cause(1000), lambda: cause(1), warm=False)
    work = "From an exception to the end with its cause, after 1 GB over after 1 MB"
    yield Result(work, long / short, against(long, short), 2)


def results(user: User) -> Iterator[Result]:
    user.write("flood.py", FLOOD)
    user.write("epochs.py", EPOCHS)
    # `first_loss` is only on the first line, `val_loss` on every 100th, and `train_loss` on all.
    for name, count, script in (("many", 1000, "epochs.py"), ("long", 1, "flood.py 1000")):
        line = f"echo first_loss=0.5; python -S {script}; : {{}}\n"
        user.write(f"{name}.txt", "".join(map(line.format, range(count))))
        user.start("sweep", f"{name}.txt", "--gpus", "none", "--wait").finish(patience=900)
    logs = [user.state / f"jobs/{number}/log.txt" for number in range(1, 1001)]

    def peak(name: str, metric: str) -> float:
        timed = ("/usr/bin/time", "-f", "%M", "tpython", "results", name, "--metric", metric)
        return int(user.spawn(*timed).finish().stderr.split()[-1]) / 1024

    for metric, value in (("first_loss", 0.5), ("min:val_loss", 0.1), ("min:train_loss", 0.6931)):
        words = ("results", "many", "--metric", metric)
        assert {point["metrics"][metric] for point in user.json(*words)["points"]} == {value}
        name = metric.removeprefix("min:")
        grep = timer(user, "sh", "-c", f'grep {name} "$@" >found', "sh", *logs)
        ours, theirs = medians(5, timer(user, "tpython", *words), grep)
        work = f"`results --metric {metric}` over 1,000 logs of 1 MB, over `grep`"
        yield Result(work, ours / theirs, against(ours, theirs), 3)
    detail = f"{peak('long', 'min:first_loss'):.0f} MiB for 1 GB in one"
    yield Result("The same, MiB at most", peak("many", "min:val_loss"), detail, 100)


ALL = (slow_driver, watching, long_log, results)
