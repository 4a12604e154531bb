"""Turn a window of samples into findings of why a job is slow. No I/O happens here.

A false alarm costs more than a missed one, so a condition must hold all through the window. Only
a job that oversteps what it was given is reported at once, since that harms others.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from topology import cpulist
from tpython.base import text, units

IDLE_LOAD = 25  # Percent.
_WAITING_LOAD = 40
_MOSTLY = 0.8  # Of the samples, for what a moment's noise can break.
_MANY_PAUSES = 10


class Sample(NamedTuple):
    """What a job did since the sample before. Times on a CPU are in cores: seconds a second."""

    seconds: float
    cpus: int = 1  # How many it may use.
    running: float = 0
    waiting: float = 0  # For a CPU.
    busiest: float = 0  # Its busiest thread's part of `running`.
    others: float = 0  # Other processes, on its CPUs.
    blocked: int = 0  # Threads in state D, at the moment of the sample.
    gpu_load: int | None = None  # Of its busiest GPU.
    printed: bool = False
    at_prompt: bool = False
    rivals: tuple[str, ...] = ()  # Who the others are, if that was looked up.


class Symptom(NamedTuple):
    kind: str
    text: str


class Rhythm(NamedTuple):
    """How regularly a job has printed, from its first line on. Times are in seconds."""

    samples: int = 0  # Those in which it printed.
    span: float = 0  # From the first of them to the last.
    longest_pause: float = 0
    silence: float = 0

    def after(self, sample: Sample) -> Rhythm:
        pause = self.silence + sample.seconds if self.samples else 0
        if not sample.printed:
            return self._replace(silence=pause)
        return Rhythm(self.samples + 1, self.span + pause, max(self.longest_pause, pause))

    def has_stopped(self, window: float) -> bool:
        """A few lines at the start are no rhythm: many jobs then work in silence."""
        was_steady = self.samples >= 5 and self.span >= window / 2
        return was_steady and self.silence >= max(window, _MANY_PAUSES * self.longest_pause)


def mean(window: Sequence[Sample], value: Callable[[Sample], float]) -> float:
    return sum(value(s) * s.seconds for s in window) / (sum(s.seconds for s in window) or 1)


def is_starved(sample: Sample) -> bool:
    return sample.waiting >= max(0.2, 0.3 * sample.running) and sample.others >= 0.3 * sample.cpus


def findings(
    window: Sequence[Sample], seconds: float, job_id: int, ranks: int, output: Rhythm
) -> list[Symptom]:
    """The most telling comes first. There are none until the samples span `seconds`."""
    if len(window) < 3 or sum(sample.seconds for sample in window) < seconds:
        return []
    found = (*_of_waiting(window, job_id), *_of_cpus(window, ranks), *_of_gpus(window))
    if output.has_stopped(seconds) and all(kind != "silent" for kind, _ in found):
        words = (
            f"no output for {units.show_time(output.silence)}, though it never paused for over "
            f"{units.show_time(output.longest_pause)} before, so it may hang; "
            f"see `tpython logs {job_id} -n 20`, and --kill_silent"
        )
        found = (Symptom("silent", words), *found)
    lasted = units.show_time(seconds)
    return [Symptom(kind, words.replace("{time}", lasted, 1)) for kind, words in found]


def wrong_gpu(process: str, gpu: int, given: Sequence[int]) -> Symptom:
    return Symptom(
        "wrong_gpu",
        f"{process} is on GPU {gpu}, but the job was given "
        f"{text.name_gpus(given) if given else 'no GPU'}; stop it, and let the program use only "
        "the GPUs that it is shown",
    )


def wrong_cores(outside: Collection[int], given: str) -> Symptom:
    return Symptom(
        "wrong_cores",
        f"it has pinned itself to CPUs {cpulist.render(outside)}, outside its own ({given}); "
        "turn off the program's own CPU affinity, or add --cpu_range none",
    )


def over_gpu_mem(used: int, declared: int) -> Symptom:
    return Symptom(
        "over_gpu_mem",
        f"it has used {units.show_size(used)} of a GPU, more than its --gpu_mem of "
        f"{units.show_size(declared)}, so jobs beside it may run out; declare more, or use auto",
    )


def _mostly(window: Sequence[Sample], holds: Callable[[Sample], bool]) -> bool:
    return mean(window, holds) >= _MOSTLY


def _of_waiting(window: Sequence[Sample], job_id: int) -> Iterator[Symptom]:
    blocked = mean(window, lambda s: s.blocked)
    running = mean(window, lambda s: s.running)
    if mean(window, lambda s: s.blocked > 0) >= 0.6 and blocked > running:
        yield Symptom(
            "disk_wait",
            f"for {{time}} its threads have spent {blocked / (blocked + running):.0%} of their "
            "time waiting for a disk or a driver; try the data on a local disk",
        )
    elif running < 0.02 and not any(s.printed or (s.gpu_load or 0) > 2 for s in window):
        if window[-1].at_prompt:
            yield Symptom("silent", f"waiting for input for {{time}}; `tpython attach {job_id}`")
        else:
            yield Symptom(
                "silent",
                "no output, CPU time or GPU load for {time}, so it may hang; "
                f"see `tpython logs {job_id} -n 20`",
            )


def _of_cpus(window: Sequence[Sample], ranks: int) -> Iterator[Symptom]:
    cpus = window[-1].cpus
    wanted = mean(window, lambda s: s.running + s.waiting)
    if _mostly(window, is_starved):
        rivals = next((s.rivals for s in reversed(window) if s.rivals), ("other processes",))
        yield Symptom(
            "cpu_starved",
            f"for {{time}} its threads have waited {mean(window, lambda s: s.waiting) / wanted:.0%}"
            f" of the time for cores used by {text.some(rivals, 3)}; stop or move those",
        )
    if _mostly(window, lambda s: s.running + s.waiting >= max(3 * s.cpus, s.cpus + 4)):
        yield Symptom(
            "too_many_threads",
            f"for {{time}} {wanted:.0f} threads have competed for {text.count(cpus, 'CPU')}; size "
            "pools by len(os.sched_getaffinity(0)), and give workers OMP_NUM_THREADS=1",
        )
    gpu_waits = all(s.gpu_load is not None and s.gpu_load < _WAITING_LOAD for s in window)
    alone = _mostly(window, lambda s: s.busiest >= 0.85 and s.running <= 1.3 * ranks)
    if gpu_waits and alone and cpus >= 2 * ranks:
        yield Symptom(
            "one_thread",
            f"for {{time}} one thread has been saturated while the GPU and {cpus - ranks} of its "
            f"{cpus} CPUs wait; give the data loader workers (num_workers)",
        )


def _of_gpus(window: Sequence[Sample]) -> Iterator[Symptom]:
    if all(s.gpu_load is not None and s.gpu_load < IDLE_LOAD for s in window):
        yield Symptom(
            "gpu_idle",
            f"GPU load has been {mean(window, lambda s: s.gpu_load or 0):.0f}% for {{time}}; "
            "check the data loader, or share the GPU with --gpu_mem",
        )
