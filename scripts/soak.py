#!/usr/bin/env python
"""Two Unix users on simulated GPUs, while tpython's processes are killed at random. Needs root.

scripts/soak.py launches --count 1000 --seed 1
scripts/soak.py queue --count 2000 --seed 1
"""

from __future__ import annotations

import argparse
import json
import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from bed import machines, simgpu
from bed.lab import Lab, User, until

GPUS = 4
# Each job locks one of its GPUs' seats, of which a packed GPU has two. The kernel drops a lock
# only when its process has gone, so finding no seat means that the GPU was overbooked.
JOB = """\
echo "$USER-$TPYTHON_JOB_ID" >>"$1/ran"
for gpu in ${CUDA_VISIBLE_DEVICES//,/ }; do
    got=0
    for seat in a b; do
        ((got < $2)) && exec {fd}<"$1/$gpu$seat" && flock -n "$fd" && ((got += 1))
    done
    ((got == $2)) || echo "$USER-$TPYTHON_JOB_ID on GPU $gpu" >>"$1/overbooked"
done
sleep "$3"
"""


class Soak:
    def __init__(self, lab: Lab, seed: int) -> None:
        lab.install(machines.runnable(GPUS))
        self.lab, self.random, self.kills = lab, random.Random(seed), Counter[str]()
        self.users = [User(lab), User(lab, "nobody")]
        self.marks = lab.root / "marks"
        self.marks.mkdir()
        for name in (
            "ran",
            "overbooked",
            *(f"{gpu}{seat}" for gpu in range(GPUS) for seat in "ab"),
        ):
            (self.marks / name).touch()
            (self.marks / name).chmod(0o666)
        for user in self.users:
            user.env["USER"] = user.name
            user.write("job.sh", JOB)

    def job(self, seats: int) -> list[str]:
        return [
            "bash",
            "job.sh",
            str(self.marks),
            str(seats),
            f"{self.random.uniform(0, 0.15):.3f}",
        ]

    def kill(self, what: str, pid: int | None) -> None:
        """Only a process of this lab's."""
        for process in self.lab.processes():
            if process.pid == pid:
                with suppress(psutil.Error):
                    process.kill()
                    self.kills[what] += 1

    def kill_a_keeper(self) -> None:
        guards = []
        for process in self.lab.processes():
            with suppress(psutil.Error):
                if "tpython-guard" in process.cmdline():
                    guards += process.children()
        if guards:
            self.kill("keepers", self.random.choice(guards).pid)

    def launches(self, count: int) -> None:
        running: list = []
        for _ in range(count):
            until(lambda: sum(job.code is None for job in running) < 8)
            running[:] = [job for job in running if job.code is None or self.check_message(job)]
            flags = self.random.choice(
                [[], ["--ngpus", "2"], ["--gpus", str(self.random.randrange(GPUS))]]
            )
            # Without --wait, one may join one's own work on named GPUs.
            wait = ["--wait"] * ("--gpus" in flags or self.random.random() < 0.5)
            running.append(
                self.random.choice(self.users).start("exec", *flags, *wait, *self.job(2))
            )
            if self.random.random() < 0.15:
                self.kill("launchers", self.random.choice(running).pid)
            if self.random.random() < 0.15:
                self.kill_a_keeper()
        for job in running:
            self.check_message(job.finish(None))

    def check_message(self, job) -> None:
        assert "Traceback" not in job.stderr and "internal error" not in job.stderr, job.stderr

    def queue(self, count: int) -> None:
        for user in self.users:
            for name, flags, seats, share in (
                ("one", [], 2, 0.5),
                ("two", ["--ngpus", "2"], 2, 0.2),
                ("packed", ["--per_gpu", "2"], 1, 0.3),
            ):
                lines = [" ".join(self.job(seats)) for _ in range(round(count / 2 * share))]
                user.write(f"{name}.txt", "\n".join(lines))
                user.run("sweep", f"{name}.txt", *flags)
        while any(list(user.state.glob("hosts/*/active/*")) for user in self.users):
            time.sleep(self.random.uniform(0.1, 0.6))
            user = self.random.choice(self.users)
            if self.random.random() < 0.5:
                self.kill("dispatchers", user.dispatcher())
            else:
                self.kill_a_keeper()
            if self.random.random() < 0.3:
                user.run("wait", "1", code=None)  # Any job verb revives a dispatcher.

    def verdict(self, kind: str, count: int) -> dict[str, object]:
        for user in self.users:
            user.run("clean")
        until(lambda: not self.lab.processes(), lambda: [p.cmdline() for p in self.lab.processes()])
        ran = Counter((self.marks / "ran").read_text().split())
        jobs = {
            f"{user.name}-{job['id']}": job["state"] for user in self.users for job in user.jobs()
        }
        states = [state for user in self.users for state in user.gpu_states()]
        faults = {
            "overbooked": (self.marks / "overbooked").read_text().splitlines(),
            "ran twice": [job for job, times in ran.items() if times > 1],
            "unfinished": [
                job for job, state in jobs.items() if state in ("queued", "held", "running")
            ],
            "succeeded without running": [
                j for j, state in jobs.items() if state == "succeeded" and j not in ran
            ],
            "failed": [job for job, state in jobs.items() if state == "failed"],
            "claims left": [*map(str, self.lab.claims()), *(s for s in states if s != "free")],
            "dropped": [count - len(jobs)] if kind == "queue" and len(jobs) != count else [],
        }
        found = {name: items for name, items in faults.items() if items}
        return {"states": Counter(jobs.values()), "killed": self.kills, "faults": found}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("kind", choices=("launches", "queue"))
    parser.add_argument("--count", type=int, default=1000, help="for the queue, a multiple of 20")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    if os.geteuid():
        parser.error("acting as two users needs root")
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(simgpu.compile_driver(Path(folder, "driver")))
        try:
            soak = Soak(lab, args.seed)
            getattr(soak, args.kind)(args.count)
            verdict = soak.verdict(args.kind, args.count)
        finally:
            lab.close()
    print(json.dumps(verdict))
    return bool(verdict["faults"])


if __name__ == "__main__":
    sys.exit(main())
