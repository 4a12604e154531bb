"""Periodic checks on a running job: its health, its GPU use, its frozen files and its outputs."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from resource import RUSAGE_CHILDREN, getrusage
from typing import TYPE_CHECKING

from topology import driver
from tpython.base import units
from tpython.base.errors import TpythonError
from tpython.gpus import packing, peaks
from tpython.gpus.claiming import Grant
from tpython.gpus.claims import Booking
from tpython.gpus.meter import Meter
from tpython.gpus.shared_folder import Published
from tpython.jobs import records, reservations
from tpython.jobs.records import Job, Usage
from tpython.model import Placement, Workspace
from tpython.process.supervisor import Supervisor
from tpython.workspace.copy_mode.manifest import read_manifest, stamp
from tpython.workspace.running import Run

if TYPE_CHECKING:
    from tpython.backends.local.health_watch import HealthWatch

_SLOWEST, _SAMPLE_EVERY = 2.0, 10.0
_WARN_BEFORE = 600  # Seconds before a reservation ends.


class Monitor:
    """Runs the checks in a thread, since a driver or a network disk may hang."""

    def __init__(self, say: Callable[[str], None], window: float) -> None:
        self.say, self.window = say, window
        self.every = max(0.05, min(_SAMPLE_EVERY, window / 10))
        self.watch: HealthWatch | None = None
        self.began, self.used_before = time.monotonic(), getrusage(RUSAGE_CHILDREN)
        self.checks: list[Callable[[], bool]] = []  # Each returns whether it is done.
        self.started, self.over = False, threading.Event()
        self.slowest = min(_SLOWEST, self.every)
        self.meter: Meter | None = None
        self.key: peaks.Key | None = None

    def gpus(self, grant: Grant, booking: Booking, key: peaks.Key | None, settle: float) -> None:
        meter = self.meter = Meter(grant.gpus, alone=not booking.packs)
        self.key = key
        if key:
            self.slowest = max(0.02, min(1.0, self.slowest, settle / 8))
        started = time.monotonic()
        due = started if booking.packs else started + 0.2

        def check() -> bool:
            nonlocal booking, due
            if (now := time.monotonic()) < due:
                return False
            meter.sample(with_load=bool(key))
            driver.current().pause()
            if not booking.packs:  # Only a job that shares its GPU needs close watching.
                due = now + min(self.every, max(0.25, (now - started) / 2))
            settled = meter.first_seen and time.monotonic() - meter.first_seen >= settle
            needed = packing.from_peak(meter.peak, meter.load)._replace(per_gpu=booking.per_gpu)
            if (
                key
                and (booking.measured or settled)
                and (not booking.measured or needed.memory > booking.memory)
            ):
                booking = needed
                peaks.remember(key, meter.peak, meter.load)
            elif not key and meter.peak > booking.memory > 0:
                booking = booking._replace(memory=meter.peak)
            else:
                return False
            if grant.published and not self.over.is_set():
                grant.published.measured(booking)
            return False

        def check_that_it_measures() -> bool:
            if not meter.peak and meter.blind and time.monotonic() - started >= settle:
                self.say(
                    "the driver does not say how much GPU memory this job uses, so --gpu_mem auto "
                    "runs one job to a GPU. Give --gpu_mem a size, or use --per_gpu."
                )
                return True
            return bool(meter.peak)

        self.checks += [check, check_that_it_measures] if key else [check]

    def health(
        self, job: Job, placement: Placement, supervisor: Supervisor, claim: Published | None
    ) -> None:
        due = self.began + min(0.5, self.every)

        def check() -> bool:
            nonlocal due
            if (now := time.monotonic()) >= due:
                from tpython.backends.local.health_watch import HealthWatch

                due = now + min(self.every, now - self.began)
                self.watch = self.watch or HealthWatch(
                    job, placement, supervisor, self.meter, claim, self.window
                )
                due = max(due, now + self.watch.sample())
            return False

        self.checks.append(check)

    def usage(self) -> Usage:
        """Of the whole run, once it has ended."""
        used, before = getrusage(RUSAGE_CHILDREN), self.used_before
        cores = (sum(used[:2]) - sum(before[:2])) / (time.monotonic() - self.began)
        # The kernel's figure is of the largest process that this keeper has ever had.
        largest = used.ru_maxrss / 1024 if used.ru_maxrss > before.ru_maxrss else 0
        peak = round(max(largest, self.watch.peak_mib if self.watch else 0))
        return Usage(
            round(cores, 2), peak or None, self.meter.mean_whole_load if self.meter else None
        )

    def reservation(self, job_id: int) -> None:
        """Warn before the reservation that the job runs on ends."""
        warned_of = 0.0

        def check() -> bool:
            nonlocal warned_of
            held = records.read(job_id)
            end = reservations.end_of(held)
            if not held.finished and end != warned_of and end - time.time() < _WARN_BEFORE:
                warned_of = end
                self.say(
                    f"reservation {job_id} ends in {units.show_time(end - time.time())}. This job "
                    f"keeps its GPUs; `tpython update {job_id} --for 1h` keeps them after it too."
                )
            return held.finished

        self.checks.append(check)

    def configs(self, files: Sequence[str]) -> None:
        """Say when a config that is not frozen changes."""
        stamps = {path: stamp(path) for path in files}

        def check() -> bool:
            for path in [path for path, before in stamps.items() if stamp(path) != before]:
                self.say(f"{path} has changed. The job sees that if it reads the file again.")
                del stamps[path]
            return not stamps

        self.checks.append(check)

    def library(self, run: Run) -> None:
        """Pass on the library's notes, and stop a job of which one process has given up."""

        def check() -> bool:
            for note in run.new_notes():
                self.say(note)
            if (damaged := bool(run.damage())) and not self.over.is_set():
                os.kill(os.getpid(), signal.SIGTERM)
            return damaged

        self.checks.append(check)

    def outputs(self, workspace: Workspace) -> None:
        from tpython.workspace.copy_mode import outputs

        next_look = time.monotonic() + 1
        started = time.monotonic()

        def check() -> bool:
            nonlocal next_look
            if (now := time.monotonic()) < next_look:
                return False
            next_look = now + min(600, now - started)
            if not (first := next(outputs.written(read_manifest(workspace.folder)), None)):
                return False
            self.say(
                f"outputs are collecting in the copy, on the disk at {_mount(workspace.folder)}: "
                f"{workspace.copy_of(first)}. They move to the project when the job ends."
            )
            return True

        self.checks.append(check)

    def start(self) -> None:
        if self.checks and not self.started:
            self.started = True
            threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        pause = 0.05
        while self.checks and not self.over.wait(pause := min(self.slowest, pause * 1.2)):
            for check in list(self.checks):
                with suppress(OSError, TpythonError):
                    if check():
                        self.checks.remove(check)

    def stop(self, succeeded: bool) -> None:
        self.over.set()
        if self.key and self.meter and self.meter.peak and succeeded:
            peaks.remember(self.key, self.meter.peak, self.meter.load)


def _mount(path: str) -> str:
    while not os.path.ismount(path):
        path = os.path.dirname(path)
    return path
