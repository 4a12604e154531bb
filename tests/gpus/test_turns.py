"""Properties of backfill and giving way, on a simulated clock."""

import json
import time

from bed.turns import GRACE, Server, Work
from hypothesis import given, settings
from hypothesis import strategies as st

from topology.protocol import Gpu
from tpython.gpus import admission, claims
from tpython.gpus.admission import GpuNeed, Watch
from tpython.gpus.claims import LONGEST_GRACE, Claim, Waiter
from tpython.gpus.usage import GpuUsage, Holder, with_claims

EVERY = tuple(range(4))


@st.composite
def works(draw):
    kind = draw(st.sampled_from(["limited", "limited", "reservation", "preemptible", "open"]))
    takes, gpus = draw(st.sampled_from([5, 100, 400, 2000, 9000])), draw(st.integers(1, 4))
    named = draw(st.none() | st.permutations(EVERY))
    return Work(
        user=draw(st.integers(0, 3)),
        arrives=draw(st.integers(0, 30)) * 50,
        gpus=gpus,
        takes=takes,
        limit=takes * draw(st.sampled_from([0.5, 1, 3])) if kind == "limited" else 0,
        preemptible=kind == "preemptible",
        reserves=kind == "reservation",
        saves_in=draw(st.sampled_from([1, 30, GRACE])),
        among=tuple(named[:gpus]) if named else (),
    )


def promised_start(waiter, server):
    """When enough of its GPUs will be free, or None if that rests on a job with no stated end."""
    ends = dict.fromkeys(waiter.gpus, server.now)
    for work in server.running:
        for gpu in set(work.claim.gpus) & set(ends) if not work.preemptible else ():
            ends[gpu] = work.claim.until or float("inf")
    start = sorted(ends.values())[waiter.count - 1]
    return start if start < float("inf") else None


@settings(max_examples=300)
@given(st.lists(works(), min_size=4, max_size=16))
def test_the_oldest_waiter_starts_as_promised_and_no_gpu_is_booked_twice(jobs):
    promises = {}
    for server in Server(4, jobs).run():
        assert all(len(view.claims) <= 1 for view in server.views)
        for waiter in admission.in_turn(server.waiters.values())[:1]:
            if (start := promised_start(waiter, server)) is not None:
                promises.setdefault(waiter.job, []).append(start)
    assert all(work.starts for work in jobs)
    for work, number in server.ids.items():
        assert all(work.starts[0] <= start + GRACE for start in promises.get(number, ()))


def scene(*claimed):
    return with_claims([GpuUsage(Gpu(index, "model"), 0) for index in range(8)], claimed)


def admit(need, views, ahead=(), watch=None):
    return admission.admit(need, views, ahead, 0, dict, watch or Watch(1000))


@settings(max_examples=300)
@given(st.lists(st.integers(0, 5), min_size=8, max_size=8), st.integers(1, 8))
def test_free_gpus_go_first_and_no_job_gives_way_that_could_be_spared(owners, count):
    """Job 0 stands for free GPUs, and job 1 is not preemptible. A higher one is younger."""
    held = {job: tuple(g for g in range(8) if owners[g] == job) for job in set(owners) - {0}}
    views = scene(*(Claim(on, job, since=job, preemptible=job > 1) for job, on in held.items()))
    verdict, free = admit(GpuNeed(count, tuple(range(8))), views), owners.count(0)
    assert bool(verdict.gpus) == (free >= count)
    assert len(verdict.wants) == (count if free < count <= 8 - owners.count(1) else 0)
    asked = {owners[gpu] for gpu in verdict.wants} - {0}
    assert 1 not in asked
    for job in asked:
        assert free + sum(len(held[other]) for other in asked - {job}) < count
        younger = [other for other in held if other > job or other in asked - {job}]
        assert free + sum(len(held[other]) for other in younger) < count


def test_a_job_that_was_asked_is_not_joined_by_another():
    need = GpuNeed(2, (0, 1, 2))
    pair, young = (
        Claim((0, 1), 1, since=1, preemptible=True),
        Claim((2,), 2, 2, 2, preemptible=True),
    )
    assert admit(need, scene(pair, young)).wants == (0, 1)
    watch = Watch(1000).asking(scene(pair, young), (0, 1))
    assert 2 not in admit(need._replace(among=(0, 1, 2, 3)), scene(pair, young), (), watch).wants
    leaving = scene(young)
    leaving[0] = leaving[0]._replace(holders=(Holder(7, 300, 5),))
    assert admit(need, leaving, (), watch.seeing(leaving, 1001)).wants == (0, 1)


def test_no_job_gives_way_to_one_that_an_older_waiter_would_then_keep_out():
    views = scene(Claim((0, 1)), Claim((2,), preemptible=True))
    assert not admit(GpuNeed(1, (0, 1, 2)), views, [Waiter((0, 1, 2), 2, wants=())]).wants


def test_backfill_needs_a_stated_end_that_is_late_enough():
    waiter, short = Waiter(tuple(range(8)), 8, wants=()), GpuNeed(1, (1,), lasts=100)
    for until, fits in ((0, False), (900, False), (1099, False), (1100, True)):
        assert bool(admit(short, scene(Claim((0,), until=until)), [waiter]).gpus) == fits


def test_a_request_that_is_never_used_stops_a_job_once_and_not_for_long():
    need = GpuNeed(1, (0,), preemptible=True)
    forged = [Waiter((0,), wants=(0,), asked=1000)]
    watch = Watch().seeing(scene(), 1001)
    assert admission.is_asked_for((0,), 900, forged)
    assert not admit(need, scene(), forged, watch.seeing(scene(), 1010)).gpus
    later = watch.seeing(scene(), 1010 + LONGEST_GRACE)
    assert admit(need, scene(), forged, later).gpus
    assert not admission.is_asked_for((0,), later.now, forged)


def test_a_claim_that_never_goes_is_waited_for_once():
    need = GpuNeed(1, tuple(range(8)))
    views = scene(Claim(need.among, preemptible=True, grace=30))
    watch = Watch(1000).asking(views, admit(need, views).wants)
    assert admit(need, views, (), watch.seeing(views, 1035)).wants
    assert not admit(need, views, (), watch.seeing(views, 1036)).wants


def test_a_job_that_slips_onto_a_wanted_gpu_gets_its_whole_grace_time():
    first, second = (Claim((gpu,), preemptible=True, grace=30) for gpu in (0, 1))
    watch = Watch(1000).asking(scene(first), (0, 1))
    watch = watch.seeing(scene(first, second), 1001).asking(scene(first, second), (0, 1))
    assert watch.due == {0: 1035, 1: 1036}


def test_forged_marks_are_cut_down_or_dropped():
    def read(kind, **fields):
        content = json.dumps({"version": 1, "gpus": ["a"], **fields}).encode()
        return claims.decode(kind, content, {"a": 0})

    assert read(Claim, preemptible=True, grace=1e9)[7:10] == (0, True, LONGEST_GRACE)
    assert read(Claim, preemptible="yes", grace=-1, until=1e50)[7:10] == (0, False, 0)
    assert not read(Claim, preemptible=True, version=2).preemptible
    waiter = read(Waiter, wants=["a", 3, "b", ["a"]], asked=time.time() + 3600)
    assert (waiter.wants, waiter.asked) == ((0,), 0)


@given(st.integers(0, 9), st.integers(0, 3))
def test_any_count_in_a_strangers_request_is_safe(count, listed):
    waiter = Waiter(tuple(range(listed)), count, wants=(7,), asked=1000)
    assert admit(GpuNeed(1, (5,), lasts=10), scene(), [waiter]).gpus == (5,)
