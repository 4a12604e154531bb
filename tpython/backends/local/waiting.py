"""Get GPUs for a job in the foreground: at once, or when its turn comes."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress

from topology import cpulist, driver
from topology.machine import Machine
from tpython.base import text, units
from tpython.base.errors import TpythonError
from tpython.gpus import admission
from tpython.gpus.admission import GpuNeed
from tpython.gpus.claiming import GpuReserver, Grant, Overview
from tpython.gpus.claims import Claim
from tpython.gpus.machine import look_again
from tpython.launch import gpu_needs
from tpython.model import JobSpec

# A claim this young may be a racer's that is about to be withdrawn.
_YOUNG = 0.3
_LOOK_EVERY, _WHILE_SAVING = 1.0, 0.1


def free_gpus(overview: Overview) -> list[int]:
    """Less those that are kept for someone who waits."""
    kept = admission.keep_for(admission.in_turn(overview.waiters), overview.views)
    return [v.gpu.index for v in overview.views if v.state == "free" and v.gpu.index not in kept]


def refusal(need: GpuNeed, reason: str, overview: Overview) -> TpythonError:
    free = free_gpus(overview)
    now = f"Free now: {' '.join(map(str, free))}." if free else "No GPU is free now."
    if len(free) > 16:
        now = f"Free now: {cpulist.render(free)}."
    other = ", or leave out --gpus" if need.named and free else ", or --queue to run it later"
    fix = f"{now} Add --wait to wait for it{other}."
    views = [overview.views[gpu] for gpu in need.among]
    # The driver names nobody there, so the GPU may well be usable.
    if any(v.state != "free" and not (v.gpu.problem or v.claims or v.outsiders) for v in views):
        fix += " --force runs it anyway."
    return TpythonError(f"{reason}.", fix + _ways_onto_kept_gpus(need, overview), kind="no_room")


def _ways_onto_kept_gpus(need: GpuNeed, overview: Overview) -> str:
    views = overview.views
    kept = admission.keep_for(admission.in_turn(overview.waiters), views)
    idle = [gpu for gpu in need.among if gpu in kept and not admission.is_taken(views[gpu])]
    if not idle or len({*idle, *free_gpus(overview)}.intersection(need.among)) < need.count:
        return ""
    left = min(admission.earliest_start(kept[gpu], views) for gpu in idle) - time.time()
    short = "--kill_after would do too, if the GPUs that are waited for had a stated end"
    if left > 0:
        short = f"So does a --kill_after that, with --grace, is under {units.show_time(left)}"
    return f"\n--preemptible uses kept GPUs until they are needed. {short}."


def at_once(spec: JobSpec, machine: Machine, need: GpuNeed, claim: Callable[[], Claim]) -> Grant:
    """Waits only for preemptible jobs to give way."""
    need = gpu_needs.with_measurement(need, gpu_needs.peak_key(spec.request, spec.context, ""))
    reserver, give_up = GpuReserver(machine.gpus), time.monotonic() + 5
    try:
        while True:
            overview = reserver.look(spec.context.settings)
            verdict = reserver.decide(need, overview)
            if verdict.gpus:
                if grant := reserver.take(need, verdict, overview, machine, claim()):
                    return grant
                continue
            if verdict.wants:
                if not (reserver.waiter or spec.request.quiet):
                    text.say(f"waiting: {verdict.reason}.")
                reserver.wait(need, claim().job, claim().name, verdict, overview)
                time.sleep(_WHILE_SAVING)
                continue
            claims = (other for gpu in need.among for other in overview.views[gpu].claims)
            newest = max((other.since for other in claims), default=0)
            if time.time() - newest > _YOUNG or time.monotonic() > give_up:
                late = ", and a job has not given way in time" if reserver.watch.overdue else ""
                raise refusal(need, verdict.reason + late, overview)
            time.sleep(0.03)
    finally:
        reserver.stop_waiting()


def in_turn(spec: JobSpec, claim: Claim, tell: Callable[[str], None]) -> tuple[Machine, Grant]:
    """Wait for the GPUs. `tell` hears why the job waits."""
    from tpython.base.wakeup import Wakeup

    request, context = spec.request, spec.context
    machine, need = gpu_needs.survey(request, context)
    if not need.count:
        return machine, Grant(need.among)
    reserver, wakeup = GpuReserver(machine.gpus), Wakeup(_LOOK_EVERY)
    try:
        while True:
            wakeup.watch(reserver.folder.folders())
            overview = reserver.look(context.settings)
            if not all(view.known for view in overview.views) and look_again():
                with suppress(TpythonError):  # It waits on for a GPU that is still lost.
                    machine = gpu_needs.machine_for(request, context)
                    reserver.use(machine.gpus)
                    overview = reserver.look(context.settings)
                    need = gpu_needs.need_of(request, context, machine)
            wanted = gpu_needs.with_measurement(need, gpu_needs.peak_key(request, context, ""))
            verdict = reserver.decide(wanted, overview)
            if verdict.gpus:
                if grant := reserver.take(wanted, verdict, overview, machine, claim):
                    return machine, grant
                continue
            reserver.wait(wanted, claim.job, claim.name, verdict, overview)
            tell(verdict.reason)
            driver.current().pause()
            wakeup.sleep()
    finally:
        reserver.stop_waiting()
        wakeup.close()
