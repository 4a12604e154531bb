"""Each kind of trouble, from a real process that has it."""

import os
import time
from functools import reduce

import pytest
from bed import needs
from bed.lab import BIN, until
from bed.terminal import Terminal
from hypothesis import given
from hypothesis import strategies as st

from tpython.jobs import health
from tpython.jobs.health import Rhythm, Sample

SPIN = "while True: pass"


@pytest.fixture
def me(me, lab):
    me.settings('health_window = "2s"')
    return me


def kinds(me):
    return {finding["kind"]: finding["text"] for finding in me.job(1)["health"]}


def finding(me, kind):
    def look():
        time.sleep(1)  # Looking takes CPU time too.
        return kinds(me).get(kind)

    words = until(look, lambda: kinds(me))
    assert me.log(1).count(f"tpython: {kind}: ") == 1
    return words


def test_gpu_idle_is_seen_by_colleagues_too_until_it_ends(me, colleague):
    me.write("job.py", "import simgpu; simgpu.claim(900, 7); import hold; simgpu.claim(900, 90)")
    me.write("job.py", me.read("job.py") + "; import time; time.sleep(600)")
    me.queue("--gpus", "0", "job.py")
    assert "7%" in finding(me, "gpu_idle")
    assert "GPU load has been 7%" in me.run("jobs").stdout
    assert ", idle " in colleague.run("status").stdout
    assert me.job(1)["usage"]["gpu_load"] == 7
    me.write("go")
    until(lambda: not kinds(me) and ", idle " not in colleague.run("status").stdout)


@pytest.mark.alone
def test_cpu_starved_names_the_others(me):
    cpu = str(min(os.sched_getaffinity(0)))
    hog = me.spawn("taskset", "-c", cpu, BIN / "python", "-c", SPIN)
    me.write("job.py", SPIN)
    me.queue("--gpus", "none", "-c", cpu, "job.py")
    assert f"python (pid {hog.pid})" in finding(me, "cpu_starved")
    assert list(kinds(me)) == ["cpu_starved"]


@pytest.mark.alone
def test_too_many_threads(me):
    me.write("job.py", f"import os\nfor _ in range(3): os.fork()\n{SPIN}")
    me.queue("--gpus", "none", "-c", str(min(os.sched_getaffinity(0))), "job.py")
    assert "competed for 1 CPU" in finding(me, "too_many_threads")
    assert "cpu_starved" not in kinds(me)


@pytest.mark.alone
def test_one_thread(me):
    if len(os.sched_getaffinity(0)) < 2:
        needs.lacking("needs two CPUs")
    me.write("job.py", f"import simgpu; simgpu.claim(900, 30)\n{SPIN}")
    me.queue("-c", "none", "job.py")
    assert "num_workers" in finding(me, "one_thread")
    assert "one_thread" in me.run("status").stdout


def test_disk_wait(me):
    """A parent waits in state D for as long as its child of vfork has not started a program."""
    needs.programs("cc")
    me.write("d.c", "#include <unistd.h>\nint main() { if (!vfork()) { sleep(600); _exit(0); } }")
    me.spawn("cc", "d.c", "-o", "d").finish()
    me.run("exec", "--queue", "--gpus", "none", "./d")
    assert "waiting for a disk" in finding(me, "disk_wait")


def test_silent(me):
    me.write("job.py", "import threading; threading.Event().wait()")
    me.queue("--gpus", "none", "job.py")
    assert "may hang" in finding(me, "silent")


def test_silent_at_full_load(me):
    steps = "for step in range(60): print(step); time.sleep(0.05)"
    me.write("job.py", f"import simgpu, time; simgpu.claim(900, 100)\n{steps}\ntime.sleep(600)")
    me.queue("job.py")
    assert "though it never paused" in finding(me, "silent")


def test_a_prompt_is_no_hang(me):
    me.write("job.py", "breakpoint()")
    Terminal(me).type("tpython --gpus none job.py\n").expect("(Pdb) ")
    assert "waiting for input" in finding(me, "silent")


@pytest.mark.alone
def test_a_real_training_with_workers_gets_no_finding(me):
    needs.torch()
    me.settings('health_window = "3s"')
    me.write(
        "train.py",
        """
        import simgpu; simgpu.claim(900, 90)
        import time, torch
        from torch.utils.data import DataLoader, TensorDataset
        data = TensorDataset(torch.randn(4096, 256), torch.randn(4096, 1))
        layers = torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 1)
        model = torch.nn.Sequential(*layers)
        optimizer, end = torch.optim.Adam(model.parameters()), time.time() + 13
        while time.time() < end:
            for x, y in DataLoader(data, 64, shuffle=True, num_workers=2):
                optimizer.zero_grad()
                (model(x) - y).square().mean().backward()
                optimizer.step()
        """,
    )
    me.run("-c", "none", "train.py")
    assert me.log(1).count("tpython: ") == 2, me.log(1)
    usage = me.job(1)["usage"]
    assert usage["cpu_cores"] > 0.5
    assert 100 < usage["peak_ram_mib"] < 2000
    assert usage["gpu_load"] > 80


def test_a_reservation_is_not_judged(me):
    me.run("reserve", "--gpus", "0", "--for", "4s")
    me.run("wait", "1")
    assert "gpu_idle" not in me.log(1)


def test_status_describes_an_outsider(me, lab, colleague):
    idle = lab.occupy(colleague, 1, 3000, program="jupyter")
    lab.occupy(colleague, 2, 3000, load=80)
    until(lambda: ", idle " in me.run("status").stdout)
    gpus = me.json("status")["gpus"]
    (seen,), (busy,) = gpus[1]["processes"], gpus[2]["processes"]
    assert time.time() - 100 < seen.pop("started") < time.time()
    assert seen.pop("idle_seconds") >= 1
    assert seen == {"pid": idle.pid, "user": "nobody", "program": "jupyter", "memory_mib": 3000}
    assert busy["idle_seconds"] == 0
    assert f"pid {idle.pid} jupyter, 2.9 GiB, " in me.run("status").stdout


samples = st.builds(
    Sample,
    seconds=st.just(10),
    cpus=st.integers(1, 8),
    running=st.floats(0, 8),
    waiting=st.floats(0, 50),
    busiest=st.floats(0, 1),
    others=st.floats(0, 8),
    blocked=st.integers(0, 1),
    gpu_load=st.none() | st.integers(0, 100),
)


@given(st.lists(samples, max_size=4))
def test_trouble_for_part_of_a_window_is_no_finding(troubled):
    healthy = Sample(10, cpus=8, running=4, busiest=0.7, gpu_load=95)
    assert health.findings(troubled, 100, 1, 1, Rhythm()) == []
    assert (
        health.findings([*troubled, *[healthy] * (10 - len(troubled))], 100, 1, 1, Rhythm()) == []
    )


@pytest.mark.parametrize(
    ("output", "hangs"),
    [
        ("x" * 30 + "." * 30, True),
        ("." * 90 + "x" * 30 + "." * 30, True),  # The wait for the first line is no pause.
        ("x" * 30 + "." * 29, False),
        ("x....." * 10 + "." * 54, False),
        ("x....." * 10 + "." * 55, True),
        ("x" * 6 + "." * 500, False),  # Only the lines of its start.
        ("." * 500, False),
    ],
)
def test_a_busy_job_is_silent_only_after_many_of_its_usual_pauses(output, hangs):
    window = [Sample(10, 8, 4, gpu_load=100, printed=mark == "x") for mark in output]
    found = health.findings(window[-30:], 300, 1, 1, reduce(Rhythm.after, window, Rhythm()))
    assert [finding.kind for finding in found] == ["silent"] * hangs
