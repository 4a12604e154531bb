"""Sample a running job, and report its usage and health. The monitor's thread calls this."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from resource import RUSAGE_CHILDREN, getrusage

from topology import cpulist, driver
from tpython.gpus.machine import BrokenDriverError, read_hardware
from tpython.gpus.meter import Meter, used_by
from tpython.gpus.shared_folder import Published
from tpython.gpus.usage import user_name
from tpython.jobs import health, usage
from tpython.jobs.health import Rhythm, Sample, Symptom
from tpython.jobs.records import Job, Usage
from tpython.model import Placement
from tpython.process import sampling, tree
from tpython.process.sampling import Counters
from tpython.process.supervisor import Supervisor

# The parts of a core that reading the threads, and measuring shared memory, may take.
_FOR_THREADS, _FOR_MEMORY = 0.002, 0.001
_SHOWN = ("wrong_gpu", "over_gpu_mem")  # On the terminal too: they can end another's job.


class HealthWatch:
    def __init__(
        self,
        job: Job,
        placement: Placement,
        supervisor: Supervisor,
        meter: Meter | None,
        claim: Published | None,
        window: float,
    ) -> None:
        self.job, self.supervisor, self.meter, self.claim = job, supervisor, meter, claim
        self.placement, self.seconds = placement, window
        self.cpus_outside: set[int] = set()
        self.window: deque[Sample] = deque()
        self.output = Rhythm()
        self.before: tuple[float, Counters, int] | None = None
        self.rivals: dict[int, float] = {}
        self.told: set[str] = set()
        self.peak_mib = self.memory_due = self.idle_since = 0.0

    def sample(self) -> float:
        """Take a sample. Returns the shortest pause that keeps the cost down."""
        now, began = time.monotonic(), time.thread_time()
        reading, moved = sampling.read(self.supervisor.helpers), self.supervisor.streams.moved
        reading = reading._replace(cpu_time=reading.cpu_time + sum(getrusage(RUSAGE_CHILDREN)[:2]))
        if self.supervisor.suspended:
            self.window.clear()
        elif self.before:
            then, earlier, moved_then = self.before
            self.window.append(self._between(earlier, reading, now - then, moved != moved_then))
            self.output = self.output.after(self.window[-1])
            while len(self.window) > 3 and self._span_without_oldest() >= self.seconds:
                self.window.popleft()
        self.before, cost = (now, reading, moved), time.thread_time() - began
        self._measure_memory(reading)
        self._report(list(self._overstepping(reading)))
        return min(self.seconds / 4, cost / _FOR_THREADS)

    def _span_without_oldest(self) -> float:
        return sum(sample.seconds for sample in self.window) - self.window[0].seconds

    def _between(self, earlier: Counters, now: Counters, seconds: float, printed: bool) -> Sample:
        ran, waited = [0.0], 0.0
        for tid, (on_cpu, waiting) in now.threads.items():
            before = earlier.threads.get(tid, (0, 0))
            ran.append(max(0, on_cpu - before[0]))
            waited += max(0, waiting - before[1])
        running = max(sum(ran), now.cpu_time - earlier.cpu_time)
        busy = sum(now.busy.get(cpu, 0) - earlier.busy.get(cpu, 0) for cpu in now.cpus)
        quiet = not printed and running < 0.02 * seconds
        sample = Sample(
            seconds,
            max(1, len(now.cpus)),
            running=running / seconds,
            waiting=waited / seconds,
            busiest=max(ran) / seconds,
            others=max(0, busy - running) / seconds,
            blocked=now.blocked,
            gpu_load=self.meter.whole_load if self.meter else None,
            printed=printed,
            at_prompt=quiet and self._is_at_prompt(now),
        )
        if not health.is_starved(sample):
            self.rivals = {}
            return sample
        return sample._replace(rivals=self._name_rivals(now, seconds))

    def _is_at_prompt(self, reading: Counters) -> bool:
        """A line editor waits in select, so it is known by its unfinished line."""
        line = self.supervisor.streams.tail.rpartition(b"\n")[2].lstrip(b"\r")
        asks = self.supervisor.terminal is not None and line.endswith(b" ") and b"\r" not in line
        return asks or (self.job.foreground and any(map(sampling.reads_stdin, reading.pids)))

    def _name_rivals(self, reading: Counters, seconds: float) -> tuple[str, ...]:
        before, self.rivals = self.rivals, dict(sampling.others_on(reading.cpus, reading.pids))
        used = {pid: self.rivals[pid] - before[pid] for pid in self.rivals.keys() & before.keys()}
        names = []
        for pid in sorted(used, key=used.__getitem__, reverse=True)[:5]:
            with suppress(OSError):
                if used[pid] > 0.05 * seconds:
                    names.append(f"{user_name(tree.owner(pid))}'s {tree.name_of(pid)}")
        return tuple(names)

    def _measure_memory(self, reading: Counters) -> None:
        if len(reading.pids) == 1:
            self.peak_mib = max(self.peak_mib, reading.resident_mib)
        elif reading.resident_mib > self.peak_mib and time.monotonic() >= self.memory_due:
            began = time.thread_time()
            self.peak_mib = max(self.peak_mib, sampling.proportional_mib(reading.pids))
            self.memory_due = time.monotonic() + (time.thread_time() - began) / _FOR_MEMORY

    def _overstepping(self, reading: Counters) -> Iterator[Symptom]:
        """What the job takes beyond what it was given."""
        job, given = self.job, self.placement.gpus
        # For a job without GPUs, the driver is opened only once the job has opened it too.
        if self.placement.devices and (self.meter or any(map(driver.has_gpu_open, reading.pids))):
            with suppress(BrokenDriverError):
                others = (gpu for gpu in read_hardware(True).gpus if gpu.index not in given)
                if strays := used_by(others, reading.pids):
                    yield health.wrong_gpu(tree.name_of(min(strays)), strays[min(strays)], given)
            driver.current().pause()
        declared = job.request.gpu_mem
        if self.meter and isinstance(declared, int) and self.meter.peak > declared > 0:
            yield health.over_gpu_mem(self.meter.peak, declared)
        before = self.cpus_outside  # One sample could be of a process that taskset has yet to pin.
        self.cpus_outside = reading.cpus - cpulist.parse(job.cpus) if job.cpus else set()
        if outside := before & self.cpus_outside:
            yield health.wrong_cores(outside, job.cpus)

    def _report(self, found: list[Symptom]) -> None:
        window, job = list(self.window), self.job
        found += health.findings(window, self.seconds, job.id, job.request.ddp or 1, self.output)
        kinds = {finding.kind for finding in found}
        for finding in found:
            if finding.kind not in self.told:
                words = f"{finding.kind}: {finding.text}."
                self.supervisor.streams.say(words, shown=finding.kind in _SHOWN)
        self.told |= kinds
        idle = "gpu_idle" in kinds
        if self.claim and (idle or self.idle_since):
            self.idle_since = (self.idle_since or time.time() - self.seconds) if idle else 0
            self.claim.mark_idle(self.idle_since)
        loads = [sample.gpu_load for sample in window if sample.gpu_load is not None]
        now = Usage(
            round(health.mean(window, lambda sample: sample.running), 2) if window else None,
            round(self.peak_mib) or None,
            round(sum(loads) / len(loads)) if loads else None,
        )
        usage.write(job, now, found)
