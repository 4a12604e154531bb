"""The map from GPUs to cores."""

from itertools import combinations

import pytest
from bed import machines
from hypothesis import given, settings
from hypothesis import strategies as st

from topology import cpulist, shares, sysfs
from topology.sysfs import Core


@st.composite
def servers(draw):
    """Cores, allowed CPUs, and each GPU's node."""
    sockets, nodes, each, threads = (draw(st.integers(1, most)) for most in (4, 4, 8, 2))
    count = sockets * nodes * each
    cores = [
        Core(at // (nodes * each), at // each * 2, 0, tuple(at + t * count for t in range(threads)))
        for at in range(count)
    ]
    every = sorted(sysfs.cpus_of(cores))
    allowed = draw(st.just(frozenset(every)) | st.frozensets(st.sampled_from(every), min_size=1))
    home = st.none() | st.sampled_from(sorted({core.node for core in cores}))
    return cores, allowed, draw(st.lists(home, min_size=1, max_size=16))


@settings(max_examples=400)
@given(servers())
def test_shares_use_every_allowed_cpu_once_and_split_no_core(server):
    cores, allowed, homes = server
    usable = sysfs.within(cores, allowed)
    found = shares.divide(cores, allowed, homes)
    assert len(found) == len(homes)
    assert {core for share in found for core in share} == set(usable)
    assert min(map(len, found)) >= max(1, len(usable) // (2 * len(homes)))
    if len(usable) >= len(homes):
        assert all(set(one).isdisjoint(other) for one, other in combinations(found, 2))


@given(st.frozensets(st.integers(0, 300)))
def test_a_cpu_list_reads_back(cpus):
    assert cpulist.parse(cpulist.render(cpus)) == cpus


def cpus_of(me):
    reply = me.json("topology")
    return reply["source"], [gpu["cpus"] for gpu in reply["gpus"]]


@pytest.mark.parametrize(
    ("machine", "cpus"),
    [
        (
            machines.server(homes=[1, 1, 0, 0]),
            ["8-11,24-27", "12-15,28-31", "0-3,16-19", "4-7,20-23"],
        ),
        (machines.server(threads=1, homes=[None] * 2), ["0-7", "8-15"]),
        (machines.server(threads=1, homes=[0, 0]), ["0-3,8-11", "4-7,12-15"]),
        (machines.server(threads=1, homes=[0, 1, 1, 1]), ["0-7", "8-10", "11-13", "14-15"]),
        (machines.server(nodes=2, cores=2, threads=1, homes=[1, 3]), ["0-3", "4-7"]),
    ],
)
def test_each_gpu_gets_the_cores_near_it(me, lab, machine, cpus):
    lab.install(machine)
    assert cpus_of(me) == ("computed", cpus)
    lab.set("gpu/0/error", 15)
    assert cpus_of(me) == ("computed", cpus)


def test_a_sites_table_wins_over_the_built_in_one(me, lab):
    lab.install(machines.ten_gpus())
    assert cpus_of(me)[0] == "static"
    table = [str(cpu) for cpu in range(10)]
    me.settings(
        "[[cpu_map]]\nhosts = ['no-such-host']\ncpus = ['0']\n[[cpu_map]]\nhosts = ['*']\n"
        f"cpus = {table}"
    )
    assert cpus_of(me) == ("config", table)


def test_the_drawing_shows_sockets_nodes_cores_and_links(me, lab):
    lab.install(machines.server(links=machines.paired_links(4)))
    drawing = me.run("topology").stdout
    assert all(
        part in drawing for part in ("socket 1", "node 1", "GPU 3", "12-15,28-31", "NV4", "PIX")
    )


def test_the_callers_cpu_mask_narrows_the_map(me, lab):
    del lab.env["TPYTHON_SYSFS"]
    cpu = machines.real_cpus()[1]
    assert (
        f"taskset -c {cpu} " in me.spawn("taskset", "-c", cpu, "tpython", "--basic").finish().stdout
    )
