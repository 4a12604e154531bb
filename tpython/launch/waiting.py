"""Get GPUs for a job in the foreground: at once, or when its turn comes."""

from __future__ import annotations

import time
from collections.abc import Callable

from topology import cpulist
from topology.machine import Machine
from tpython.errors import TpythonError
from tpython.sharing import admission
from tpython.sharing.admission import Demand
from tpython.sharing.broker import Broker, Grant, Scene
from tpython.sharing.notices import Claim

# A claim this young may be a racer's that is about to be withdrawn.
_YOUNG = 0.3
_LOOK_EVERY = 1.0


def refusal(demand: Demand, reason: str, scene: Scene) -> TpythonError:
    kept = admission.keep_for(admission.in_turn(scene.waiters), scene.views)
    free = [v.gpu.index for v in scene.views if v.state == "free" and v.gpu.index not in kept]
    now = f"Free now: {' '.join(map(str, free))}." if free else "No GPU is free now."
    if len(free) > 16:
        now = f"Free now: {cpulist.render(free)}."
    other = ", or leave out --gpus" if demand.named and free else ", or --queue to run it later"
    force = (
        " --force runs it anyway."
        if "cannot be checked" in reason or "not visible" in reason
        else ""
    )
    return TpythonError(f"{reason}.", f"{now} Add --wait to wait for it{other}.{force}")


def at_once(demand: Demand, machine: Machine, idle_mib: int, claim: Callable[[], Claim]) -> Grant:
    broker, give_up = Broker(machine.gpus), time.monotonic() + 5
    while True:
        scene = broker.look(idle_mib)
        verdict = broker.decide(demand, scene)
        if verdict.gpus:
            if grant := broker.take(demand, verdict, scene, machine, claim()):
                return grant
            continue
        newest = max((c.since for gpu in demand.among for c in scene.views[gpu].claims), default=0)
        if time.time() - newest > _YOUNG or time.monotonic() > give_up:
            raise refusal(demand, verdict.reason, scene)
        time.sleep(0.03)


def in_turn(
    demand: Callable[[], Demand],
    machine: Machine,
    idle_mib: int,
    claim: Claim,
    tell: Callable[[str], None],
) -> Grant:
    """`tell` hears why the job waits, whenever that changes."""
    from tpython.sharing.wakeup import Wakeup

    broker, wakeup, told = Broker(machine.gpus), Wakeup(_LOOK_EVERY), ""
    try:
        while True:
            wakeup.watch(broker.board.folders())
            scene, wanted = broker.look(idle_mib), demand()
            verdict = broker.decide(wanted, scene)
            if verdict.gpus:
                if grant := broker.take(wanted, verdict, scene, machine, claim):
                    return grant
                continue
            broker.wait(wanted, claim.job, claim.name, verdict.reason, scene)
            if verdict.reason != told:
                tell(told := verdict.reason)
            wakeup.sleep()
    finally:
        broker.stop_waiting()
        wakeup.close()
