"""Thread counts, inherited bindings and --cpus."""

import re

import pytest
from bed import machines, needs, simgpu
from bed.lab import probes
from hypothesis import given
from hypothesis import strategies as st

from topology import shares, sysfs
from topology.sysfs import Core

V1 = {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}


def counts(me, *words, **options):
    line = me.run("--basic", *words, "probe.py", **options).stdout
    return dict(re.findall(r"(\w+_(?:THREADS|COUNT))=(\d+)", line))


@pytest.mark.parametrize("files", [{"cpu.max": "465000 100000"}, V1], ids=["v2", "v1"])
def test_thread_counts_fit_a_quota_over_all_ranks(me, lab, files):
    lab.install(machines.server(cores=56))
    simgpu.write(lab.sim / "sys/fs/cgroup", files)
    assert counts(me, "--gpus", "none") == {"OMP_NUM_THREADS": "4", "PYTHON_CPU_COUNT": "4"}
    assert counts(me, ddp=2) == {"OMP_NUM_THREADS": "2", "PYTHON_CPU_COUNT": "2"}
    simgpu.write(lab.sim / "sys/fs/cgroup", {"cpu.max": "max 100000", "cpu/cpu.cfs_quota_us": -1})
    assert counts(me, "--gpus", "none")["OMP_NUM_THREADS"] == "112"


def test_numexpr_gets_more_than_64_threads(me, lab):
    lab.install(machines.server(cores=56))
    env = counts(me, "--gpus", "none")
    done = me.spawn("python", "-c", "import numexpr; print(numexpr.MAX_THREADS)", env=env).finish()
    assert (done.stdout, done.stderr) == ("112\n", "")


@pytest.mark.parametrize("name", ["MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"])
def test_an_inherited_count_is_kept_and_named_if_it_is_too_high(me, name):
    result = me.run("probe.py", env={name: "32"})
    assert (probes(result.stdout)[0]["env"][name], f"{name}=32" in result.stderr) == ("32", True)
    assert name not in me.run("probe.py", env={name: "1"}).stderr


def test_openmp_does_not_move_the_job(me):
    first, other = machines.real_cpus()
    me.write("omp.py", "import ctypes; ctypes.CDLL('libgomp.so.1'); import probe")
    moved = {"GOMP_CPU_AFFINITY": str(other)}
    assert probes(me.spawn("python", "omp.py", env=moved).finish().stdout)[0]["cpus"] == [other]
    assert me.probe("--gpus", "0", "omp.py", env=moved)["cpus"] == [first]
    line = me.run("--gpus", "0", "--basic", "omp.py", env=moved).stdout
    assert probes(me.spawn("bash", "-c", line, env=moved).finish().stdout)[0]["cpus"] == [first]
    narrowed = me.probe("--gpus", "none", "omp.py", env={"OMP_PROC_BIND": "true"})
    assert narrowed["cpus"] == sorted({first, other})
    assert me.probe("-c", "none", "omp.py", env=moved)["cpus"] == [other]


def test_jobs_without_gpus_take_the_least_used_cpus(me, colleague):
    first, other = machines.real_cpus()
    colleague.start("--gpus", "none", "--cpus", "1", "hold.py").wait_for("started")
    assert me.probe("--gpus", "none", "--cpus", "1", "probe.py")["cpus"] == [other]
    colleague.run("kill", "1")
    me.start("--gpus", "7", "hold.py").wait_for("started")
    job_id = me.queue("--gpus", "none", "--cpus", "1", "probe.py")
    me.run("wait", job_id)
    assert probes(me.log(job_id))[0]["cpus"] == [first]
    assert me.probe("rerun", job_id, "--queue=0")["cpus"] == [first]


def test_cpus_come_from_the_gpus_share_and_a_default_is_for_slurm(me, lab):
    lab.install(machines.server())
    me.settings("[launch]\ncpus = 2")
    assert "-c 8-11,24-27 " in me.run("--basic", "--gpus", "2", "probe.py").stdout
    assert "-c 8-9,24-25 " in me.run("--basic", "--gpus", "2", "--cpus", "4", "probe.py").stdout
    assert "has 8 at most" in me.refused("--cpus", "9", "probe.py", code=2)
    assert "both choose" in me.refused("--cpus", "1", "-c", "0", "probe.py", code=2)


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.sampled_from([1, 2, 4]), st.data())
def test_exactly_the_cpus_that_were_asked_for_are_taken(sizes, threads, data):
    numbers = iter(range(1000))
    groups = [
        [Core(0, 0, 0, tuple(next(numbers) for _ in range(threads))) for _ in range(size)]
        for size in sizes
    ]
    count = data.draw(st.integers(1, sum(sizes) * threads))
    taken = shares.take(groups, count)
    assert sum(len(core.cpus) for share in taken for core in share) == count
    assert all(sysfs.cpus_of(own) <= sysfs.cpus_of(g) for own, g in zip(taken, groups, strict=True))
    assert all(taken) or count < len(groups)
    if count >= threads * len(groups):
        assert sum(len(core.cpus) < threads for share in taken for core in share) <= 1


@pytest.mark.parametrize(
    ("python", "torch", "static"), [(12, "2.3.1", True), (12, "2.4.0", False), (11, "2.2.0", False)]
)
def test_the_static_rendezvous_is_used_where_the_other_crashes(me, python, torch, static):
    needs.torch()
    # The real torchrun, under other version numbers for the question that tpython asks.
    me.write("../fake/torch/__init__.py", f"__version__ = '{torch}'")
    me.write(
        "../site/sitecustomize.py",
        f"""
        import importlib.util, sys
        if sys.argv == ["-c"]:
            sys.version_info = (3, {python})
            sys.path.insert(0, "{me.home}/fake")
        """,
    )
    result = me.run("probe.py", ddp=2, env={"PYTHONPATH": str(me.home / "site")})
    assert len(probes(result.stdout)) == 2
    assert ("--master_addr=127.0.0.1" in me.job()["argv"]) == static
