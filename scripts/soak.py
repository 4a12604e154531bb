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
echo "$USER-$TPYTHON_JOB_ID $TPYTHON_ATTEMPT" >>"$1/ran"
for gpu in ${CUDA_VISIBLE_DEVICES//,/ }; do
    got=0
    for seat in a b; do
        ((got < $2)) && exec {fd}<"$1/$gpu$seat" && flock -n "$fd" && ((got += 1))
    done
    ((got == $2)) || echo "$USER-$TPYTHON_JOB_ID on GPU $gpu" >>"$1/overbooked"
done
if [[ $4 == saves ]]; then
    trap 'echo "$USER-$TPYTHON_JOB_ID $PPID" >>"$1/saving"; sleep 0.2; exit 0' TERM
    ((TPYTHON_ATTEMPT == 1)) && for _ in {1..8}; do sleep 0.1; done
fi
sleep "$3"
echo "$USER-$TPYTHON_JOB_ID" >>"$1/done"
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
            "done",
            "saving",
            "overbooked",
            *(f"{gpu}{seat}" for gpu in range(GPUS) for seat in "ab"),
        ):
            (self.marks / name).touch()
            (self.marks / name).chmod(0o666)
        self.saving, self.killed_saving = (self.marks / "saving").open(), dict[str, int]()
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

    def kill_keepers_that_give_way(self) -> None:
        """Half of those whose jobs have begun to save. Such a job must start again."""
        for line in self.saving.readlines():
            with suppress(psutil.Error, OSError, ValueError):  # A line may be half written.
                job, parent = line.split()
                name, _, number = job.partition("-")
                (user,) = (user for user in self.users if user.name == name)
                record = user.record(number)
                is_its_keeper = record.get("gives_way_by") and record.get("pid") == int(parent)
                if is_its_keeper and self.random.random() < 0.5:
                    psutil.Process(int(parent)).kill()
                    self.kills["keepers giving way"] += 1
                    self.killed_saving[job] = record["attempts"]

    def has_room(self, running: list, most_unfinished: int = 16) -> bool:
        self.kill_keepers_that_give_way()
        unfinished = sum(len(list(user.state.glob("hosts/*/active/*"))) for user in self.users)
        if unfinished > most_unfinished and self.random.random() < 0.02:
            self.random.choice(self.users).run("jobs")  # Settles those of killed launchers.
        return sum(job.code is None for job in running) < 8 and unfinished <= most_unfinished

    def launches(self, count: int) -> None:
        """A third are preemptible."""
        running: list = []
        for number in range(count):
            until(lambda: self.has_room(running))
            running[:] = [job for job in running if job.code is None or self.check_message(job)]
            flags = self.random.choice(
                [[], ["--ngpus", "2"], ["--gpus", str(self.random.randrange(GPUS))]]
            )
            # Without --wait, one may join one's own work on named GPUs.
            wait = ["--wait"] * ("--gpus" in flags or self.random.random() < 0.5)
            words = (
                [*wait, *self.job(2)] if number % 3 else ["--preemptible", *self.job(2), "saves"]
            )
            running.append(self.random.choice(self.users).start("exec", *flags, *words))
            if self.random.random() < 0.15:
                self.kill("launchers", self.random.choice(running).pid)
            if self.random.random() < 0.15:
                self.kill_a_keeper()
        until(lambda: self.has_room(running, 0))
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
        ran = Counter((self.marks / "ran").read_text().splitlines())
        done = set((self.marks / "done").read_text().split())
        listed = {
            f"{user.name}-{job['id']}": user.record(job["id"]) | job
            for user in self.users
            for job in user.jobs()
        }
        jobs = {name: job["state"] for name, job in listed.items()}
        states = [state for user in self.users for state in user.gpu_states()]
        faults = {
            "overbooked": (self.marks / "overbooked").read_text().splitlines(),
            "ran twice": [job for job, times in ran.items() if times > 1],
            "unfinished": [
                job for job, state in jobs.items() if state in ("queued", "held", "running")
            ],
            "succeeded without finishing": [
                j for j, state in jobs.items() if state == "succeeded" and j not in done
            ],
            "lost while giving way": [
                j for j, attempt in self.killed_saving.items() if listed[j]["attempts"] <= attempt
            ],
            "failed": [job for job, state in jobs.items() if state == "failed"],
            "claims left": [*map(str, self.lab.claims()), *(s for s in states if s != "free")],
            "dropped": [count - len(jobs)] if kind == "queue" and len(jobs) != count else [],
        }
        found = {name: items for name, items in faults.items() if items}
        gave_way = sum(max(0, job.get("attempts", 0) - 1) for job in listed.values())
        counts = {"states": Counter(jobs.values()), "gave way": gave_way, "killed": self.kills}
        return counts | {"faults": found}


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
