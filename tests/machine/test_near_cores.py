"""Jobs get GPUs that sit together, and the cores that are near those GPUs."""

import re
import tempfile
from itertools import combinations
from pathlib import Path

from bed import machines, simgpu
from hypothesis import given, settings
from hypothesis import strategies as st

from topology import machine, sysfs
from topology.protocol import Gpu, link_strength
from topology.sysfs import Core
from tpython.gpus import admission
from tpython.gpus.admission import GpuNeed
from tpython.gpus.usage import GpuUsage

SWITCHED = [["X" if a == b else "NV18" for b in range(8)] for a in range(8)]
# As on a DGX A100: four nodes on each socket, with the GPUs on the odd ones and out of order.
ODD_NODES = machines.server(nodes=4, cores=2, threads=1, homes=[3, 3, 1, 1, 7, 7, 5, 5])


def planned(me, *words, **options):
    """The GPUs, the CPUs and the threads that a launch would get."""
    line = me.run("--basic", *words, "probe.py", **options).stdout
    patterns = ("CUDA_VISIBLE_DEVICES=", "taskset -c ", "OMP_NUM_THREADS=")
    return tuple((re.findall(pattern + r"([\d,-]+)", line) or [""])[0] for pattern in patterns)


def shares_of(me):
    return [gpu["cpus"] for gpu in me.json("topology")["gpus"]]


def test_equal_links_are_picked_on_one_socket_and_threads_are_one_gpus(me, lab):
    lab.install(machines.server(homes=[0] * 4 + [1] * 4, links=SWITCHED))
    for gpu in range(3):
        lab.set(f"gpu/{gpu}/stray_mib", 9000)
    assert planned(me, "--ngpus", "4") == ("4,5,6,7", "8-15,24-31", "2")
    assert planned(me)[0] == "3"


def test_a_few_cpus_are_the_nearest_of_the_share(me, lab):
    lab.install(ODD_NODES)
    assert planned(me, "--gpus", "0")[1] == "0,6"
    assert planned(me, "--gpus", "0", "--cpus", "1")[1] == "6"


def test_ranks_inside_an_allocation_are_on_their_gpus_nodes(me, lab):
    lab.install(ODD_NODES)
    granted = {"SLURM_JOB_ID": "7", "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
    line = me.run("--basic", "--allow_on_slurm", "1", "probe.py", ddp=8, env=granted).stdout
    assert f" {'/'.join(shares_of(me))} " in line


def test_a_container_keeps_to_the_cores_of_the_gpus_that_it_sees(me, lab):
    lab.install(machines.server(threads=1, homes=[0] * 4 + [1] * 4))
    whole = shares_of(me)
    lab.set("count", 4)
    assert shares_of(me) == whole[:4]
    for gpu in range(4):
        lab.set(f"gpu/{gpu}/pci", (lab.sim / f"gpu/{gpu + 4}/pci").read_text().strip())
    assert shares_of(me) == whole[4:]


def test_isolated_cpus_are_used_only_when_named(me, lab):
    lab.install(machines.server(sockets=1, threads=1, homes=[0, 0]))
    lab.set("sys/devices/system/cpu/isolated", "6-7")
    assert shares_of(me) == ["0-2", "3-5"]
    assert planned(me, "--gpus", "none")[1] == "0-5"
    assert planned(me, "-c", "6-7")[1] == "6-7"


@st.composite
def hosts(draw):
    """Cores, each card's node and size, and the cards that one of two containers sees."""
    sockets, nodes, each, threads = (draw(st.integers(1, most)) for most in (3, 2, 8, 2))
    count = sockets * nodes * each
    cores = tuple(
        Core(at // (nodes * each), at // each, 0, tuple(at + t * count for t in range(threads)))
        for at in range(count)
    )
    homes = draw(st.lists(st.integers(0, sockets * nodes - 1), min_size=1, max_size=8))
    cpus = st.sampled_from(sorted(sysfs.cpus_of(cores)))
    mask = draw(st.just(sysfs.cpus_of(cores)) | st.frozensets(cpus, min_size=1))
    return cores, homes, mask, draw(st.frozensets(cpus, max_size=3))


def read(host, seen, small=()):
    """The machine as someone sees it who is shown only these cards."""
    cores, homes, mask, isolated = host
    addresses = [f"0000:{card:02x}:00.0" for card in range(len(homes))]
    gpus = tuple(
        Gpu(index, "model", pci=addresses[card], memory_mib=4000 if card in small else 80000)
        for index, card in enumerate(seen)
    )
    with tempfile.TemporaryDirectory() as root:
        simgpu.write(Path(root), {"devices/system/cpu/isolated": set(isolated)})
        for address, home in zip(addresses, homes, strict=True):
            files = {"numa_node": home, "vendor": "0x10de", "class": "0x030200"}
            simgpu.write(Path(root, "bus/pci/devices", address), files)
        return machine.build(machine.read_hardware(root, cores, gpus), mask)


@settings(max_examples=60)
@given(hosts(), st.data())
def test_shares_follow_the_rules_on_any_machine(host, data):
    cores, homes, mask, isolated = host
    cards = range(len(homes))
    small = data.draw(st.sets(st.sampled_from(cards), max_size=len(homes) - 1))
    whole = read(host, cards, small)
    large = [whole.shares[card] for card in cards if card not in small]
    usable = sysfs.within(cores, mask - isolated or mask)
    assert {core for share in large for core in share} == set(usable)
    assert all(whole.shares)
    if len(usable) >= len(large):
        assert sum(map(len, large)) == len(usable)
        assert min(map(len, large)) >= len(usable) // (2 * len(large))
    for card in set(cards) - small:
        near = [core.node == homes[card] for core in whole.nearest_first(card)]
        assert near == sorted(near, reverse=True)
        # Cores of its own node go to a GPU from elsewhere only if it has no use for more.
        others = (whole.shares[c] for c in set(cards) - small if homes[c] != homes[card])
        if not all(near) and len(usable) >= len(large):
            assert all(core.node != homes[card] for share in others for core in share)

    seen = sorted(data.draw(st.sets(st.sampled_from(cards), min_size=1)))
    container = read(host, seen).shares
    if mask == sysfs.cpus_of(cores):  # Containers then agree with the host, and so with each other.
        assert list(container) == [read(host, cards).shares[card] for card in seen]
    elif 2 * len(mask | isolated) <= len(sysfs.cpus_of(cores)):  # These CPUs are its own.
        assert {core for share in container for core in share} == set(usable)


@settings(max_examples=60)
@given(hosts(), st.data())
def test_picking_follows_the_rules_on_any_machine(host, data):
    seen = sorted(data.draw(st.sets(st.sampled_from(range(len(host[1]))), min_size=1)))
    gpus = read(host, seen).gpus
    indices = st.sampled_from(range(len(gpus)))
    labels = st.sampled_from(["NV2", "SYS", "PIX"][: data.draw(st.integers(1, 3))])
    links = {pair: data.draw(labels) for pair in combinations(range(len(gpus)), 2)}
    links |= {(b, a): label for (a, b), label in links.items()}
    busy = data.draw(st.sets(indices, max_size=3))
    allowed = data.draw(st.just(range(len(gpus))) | st.lists(indices, min_size=1, unique=True))
    need = GpuNeed(data.draw(st.integers(1, 4)), tuple(allowed), in_order=data.draw(st.booleans()))
    views = [GpuUsage(gpu, loaded=gpu.index in busy) for gpu in gpus]
    picked = admission.decide(need, views, {}, 0, lambda: links).gpus or ()

    def quality(chosen):
        pairs = list(combinations(chosen, 2))
        strengths = sorted(link_strength(links[pair]) for pair in pairs)
        return strengths, len({gpus[index].socket for index in chosen}) == 1

    free = set(allowed) - busy
    assert len(free.intersection(picked)) == (need.count if len(free) >= need.count else 0)
    if picked:
        assert quality(picked) == max(map(quality, combinations(free, need.count)))
