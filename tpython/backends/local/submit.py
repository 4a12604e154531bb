"""Put jobs in this machine's queue, or print what would run here."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from topology import sysfs
from topology.machine import Machine
from tpython.backends.protocol import Receipt
from tpython.base import paths, text
from tpython.base.errors import usage
from tpython.gpus import cores
from tpython.gpus.admission import GpuNeed, Verdict
from tpython.gpus.claiming import GpuReserver, Grant, offer
from tpython.gpus.shared_folder import SharedFolder
from tpython.jobs import changes
from tpython.launch import gpu_needs, placement, printed
from tpython.model import Env, JobSpec
from tpython.process import signals

if TYPE_CHECKING:
    from tpython.launch.draft import Draft


class QueueSubmitter:
    def __init__(self) -> None:
        self.host = paths.hostname()
        self.uses_gpus, self.room = False, 0

    def admit(self, spec: JobSpec, job_id: Callable[[], int]) -> tuple[tuple[int, ...], int]:
        machine, need = gpu_needs.survey(spec.request, spec.context)
        self.uses_gpus |= bool(need.count)
        request = spec.request
        most = len(sysfs.cpus_of(machine.cores) if request.cpus else machine.cores)
        most = min(most, machine.hardware.quota or most)
        self.room = max(1, most // (request.cpus or request.ddp or 1))
        if spec.point and not spec.request.hold:
            changes.expect()
        return (), need.count

    def submit(self, draft: Draft) -> Receipt:
        submission = draft.submission
        if submission.sweep and not (submission.max_parallel or self.uses_gpus):
            draft.submission = submission._replace(max_parallel=self.room)
        with signals.uninterrupted():
            draft.commit()
            changes.announce(submission.ids)
        job, label = draft.first, text.job_label(draft.first.id)
        return Receipt(job, f"job {label} {job.state}; follow it with `tpython logs {label} -f`.")

    def abandon(self) -> None:
        """A queued job takes nothing before it starts."""

    def render(self, spec: JobSpec, here: str) -> str:
        request, context = spec.request, spec.context
        machine, need = gpu_needs.survey(request, context)
        if note := gpu_needs.note_on_machine(request, context, machine, need):
            text.say(note)
        grant, free = _would_get(spec, machine, need)
        placed = placement.place(spec, machine, grant)
        if request.basic:
            return printed.one_line(spec, placed, here)
        from tpython.launch import probes
        from tpython.workspace import freeze, git

        commit = git.head(freeze.find_root(context.cwd, spec.program.script)[0])()
        spec = probes.with_metadata(spec, grant.gpus if free else (), placed.gpu_count)
        return printed.whole_script(spec, placed, commit)

    def shell_command(self, spec: JobSpec) -> tuple[list[str], Env]:
        fix = "For a shell on this machine's GPUs, use: tpython exec -n 0 bash"
        raise usage("shell needs --slurm.", fix)


def _would_get(spec: JobSpec, machine: Machine, need: GpuNeed) -> tuple[Grant, bool]:
    """The GPUs, and whether a real run would get them now. Nothing is reserved."""
    if not need.count and spec.request.cpus:
        shares = cores.least_used([machine.cores], spec.request.cpus, SharedFolder(()).read()[0])
        return Grant(need.among, shares), False
    if not need.count:
        return Grant(need.among), False
    need = gpu_needs.with_measurement(need, gpu_needs.peak_key(spec.request, spec.context, ""))
    reserver = GpuReserver(machine.gpus)
    overview = reserver.look(spec.context.settings)
    verdict = reserver.decide(need, overview)
    if not (free := bool(verdict.gpus)):
        text.say(f"a real run would not start now: {verdict.reason}.")
        verdict = reserver.decide(need._replace(force=True), overview)
    grant = offer(need, Verdict(verdict.gpus or verdict.wants), overview, machine)
    if grant.notice:
        text.say(grant.notice)
    return grant, free
