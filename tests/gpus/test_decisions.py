"""Properties of picking, packing and turns."""

import json
from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from topology.protocol import Gpu, link_strength
from tpython.gpus import admission, claims, packing, picking
from tpython.gpus.admission import GpuNeed
from tpython.gpus.claims import Booking, Claim, Waiter
from tpython.gpus.usage import GpuUsage, Holder

SIZE = 24000


@st.composite
def linked_gpus(draw):
    count = draw(st.integers(2, 8))
    labels = st.sampled_from(["SYS", "NODE", "PIX", "NV1", "NV2"][: draw(st.integers(1, 5))])
    links = {pair: draw(labels) for pair in combinations(range(count), 2)}
    free = draw(st.lists(st.integers(0, count - 1), min_size=1, unique=True))
    return (
        links | {(b, a): label for (a, b), label in links.items()},
        free,
        draw(st.integers(1, len(free))),
    )


@settings(max_examples=300)
@given(linked_gpus(), st.booleans())
def test_no_free_set_has_better_links_than_the_one_picked(case, in_order):
    links, free, count = case

    def quality(gpus):
        return sorted(link_strength(links[pair]) for pair in combinations(gpus, 2))

    picked = picking.pick([list(map(Gpu, free))], count, links, in_order=in_order)
    assert len(set(picked) & set(free)) == count
    assert quality(picked) == max(map(quality, combinations(free, count)))


def views(count):
    return [GpuUsage(Gpu(index, "model", memory_mib=SIZE), 0) for index in range(count)]


BOOKINGS = st.one_of(
    st.just(Booking()),
    st.integers(1, SIZE).map(lambda mib: Booking(memory=mib)),
    st.integers(1, 4).map(lambda jobs: Booking(per_gpu=jobs)),
    st.builds(packing.from_peak, st.integers(1, 9000), st.integers(0, 100)),
    st.just(packing.guess([])),
)


@settings(max_examples=300)
@given(st.lists(st.tuples(BOOKINGS, st.integers(0, 1), st.integers(1, 2)), max_size=20))
def test_admission_never_overbooks_a_gpu(arrivals):
    scene = views(3)
    for booking, uid, count in arrivals:
        verdict = admission.decide(GpuNeed(count, (0, 1, 2), booking=booking), scene, {}, uid, dict)
        assert verdict.gpus or verdict.reason
        for gpu in verdict.gpus or ():
            claim = Claim(verdict.gpus, booking=booking, uid=uid)
            scene[gpu] = scene[gpu]._replace(claims=(*scene[gpu].claims, claim))
    for bookings in (
        [claim.booking for claim in view.claims] for view in scene if len(view.claims) > 1
    ):
        assert all(b.packs and b.measured and not 0 < b.per_gpu < len(bookings) for b in bookings)
        assert sum(b.memory for b in bookings) <= SIZE * (
            0.9 if any(b.auto for b in bookings) else 1
        )
        assert sum(b.load for b in bookings) <= 100
    assert all(len({claim.uid for claim in view.claims}) <= 1 for view in scene)


@given(st.integers(1, 8), st.permutations(range(8)))
def test_a_large_request_starts_as_soon_as_enough_of_the_running_jobs_have_ended(count, ending):
    every = tuple(range(8))
    scene = [view._replace(claims=(Claim((view.gpu.index,), uid=1),)) for view in views(8)]
    for ended, gpu in enumerate(ending, 1):
        scene[gpu] = scene[gpu]._replace(claims=())
        kept = admission.keep_for([Waiter(every, count, uid=2)], scene)
        assert bool(admission.decide(GpuNeed(1, every), scene, kept, 1, dict).gpus) == (
            ended > count
        )
        assert bool(admission.decide(GpuNeed(count, every), scene, {}, 2, dict).gpus) == (
            ended >= count
        )


def test_nothing_is_kept_for_a_request_that_an_outside_process_blocks():
    scene = views(2)
    scene[0] = scene[0]._replace(holders=(Holder(1, 300, 5),))
    assert admission.keep_for([Waiter((0, 1), 2)], scene) == {}


JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3),
)


@given(st.dictionaries(st.sampled_from([*Claim._fields, *Waiter._fields, "version"]), JSON))
def test_a_strangers_notice_is_made_safe(fields):
    for kind in (Claim, Waiter):
        notice = claims.decode(kind, json.dumps(fields | {"gpus": ["a"]}).encode(), {"a": 0})
        assert (notice.gpus, notice.name.isprintable(), notice.job >= 0, notice.since >= 0) == (
            (0,),
            True,
            True,
            True,
        )
