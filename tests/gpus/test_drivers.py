"""Drivers that fail, hide a figure or count memory in their own way, and how they are opened."""

import json
from collections import Counter

import psutil
import pytest
from bed import machines, simgpu
from bed.amd import AmdServer
from bed.lab import probes, until

ALLOCATE = "import simgpu; simgpu.claim(900, 30); import hold"
# Samples as a keeper does, and prints how many descriptors and threads it has before and after.
SAMPLE = """
    import os
    from topology import driver
    from tpython.gpus.meter import Meter
    meter = Meter([driver.current().gpus()[0].index], alone=True)
    for samples in (10, 2000):
        for _ in range(samples):
            meter.sample(with_load=True)
            driver.current().pause()
        print(len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")))
"""


def openings(lab):
    """How often each process has opened NVML."""
    calls = (call.split(":") for call in (lab.sim / "calls").read_text().split())
    return Counter(pid for pid, name in calls if name.startswith("nvmlInit"))


def calls_of(lab, name):
    return (lab.sim / "calls").read_text().count(name)


def holding_the_driver(lab):
    device = str(lab.sim / "device")
    return [p.pid for p in lab.processes() if any(f.path == device for f in p.open_files())]


def test_each_process_opens_the_driver_once_while_jobs_run_and_wait(me, lab):
    me.settings("settle_time = '0.3s'\nhealth_window = '1s'")
    me.write("use.py", ALLOCATE)
    (lab.sim / "calls").touch()
    me.queue("--gpus", "0", "--gpu_mem", "auto", "use.py")
    until(lambda: calls_of(lab, "ComputeRunningProcesses") > 200)
    assert list(openings(lab).values()) == [1] * 3  # The launch, the dispatcher and the keeper.
    me.start("--gpus", "0", "--wait", "probe.py").wait_for("waits")
    me.queue("--gpus", "0", "probe.py")
    until(lambda: "GPU 0" in me.job(3)["reason"])
    me.queue("--gpus", "1", "--priority", "high", "probe.py")
    me.run("wait", "4")
    me.write("go")
    me.run("wait", "2", "3")
    assert set(openings(lab).values()) == {1}


def test_everyone_lets_go_while_a_gpu_needs_a_reset(me, lab):
    me.settings("health_window = '2s'")
    me.start("--gpus", "0", "hold.py").wait_for("started")
    me.start("--gpus", "0", "--wait", "probe.py").wait_for("waits")
    me.queue("--gpus", "0", "probe.py")
    until(lambda: "GPU 0" in me.job(3)["reason"])
    until(lambda: len(holding_the_driver(lab)) == 3)
    lab.set("gpu/5/reset", "")
    until(lambda: not holding_the_driver(lab))
    (lab.sim / "gpu/5/reset").unlink()
    until(lambda: len(holding_the_driver(lab)) == 3)


def test_the_queue_outlives_the_process_that_asks_the_driver_for_it(me, lab):
    me.start("--gpus", "0", "hold.py").wait_for("started")
    me.queue("--gpus", "0", "probe.py")
    until(lambda: "GPU 0" in me.job(2)["reason"])
    (child,) = psutil.Process(me.dispatcher()).children()
    child.kill()
    me.write("go")
    me.run("wait", "2")
    until(lambda: not lab.processes())


def test_two_thousand_samples_leave_no_descriptor_or_thread_behind(me):
    me.write("sample.py", SAMPLE)
    before, after = me.spawn("python", "sample.py").finish().stdout.splitlines()
    assert before == after


def test_waiting_jobs_start_after_the_driver_has_failed_for_a_while(me, lab):
    lab.install(machines.runnable(1))
    me.start("hold.py").wait_for("started")
    waiter = me.start("--wait", "probe.py").wait_for("waits")
    me.queue("probe.py")
    until(lambda: "GPU 0" in me.job(3)["reason"])
    faults = ("error", "gpu/0/error")
    for fault in faults:
        lab.set(fault, 999)
    me.write("go")
    until(lambda: "driver does not work" in me.job(3)["reason"], lambda: me.job(3)["reason"])
    assert waiter.code is None
    for fault in faults:
        (lab.sim / fault).unlink()
    me.run("wait", "2", "3")
    assert [probes(me.log(job_id))[0]["gpus"] for job_id in (2, 3)] == ["0", "0"]


def test_without_the_library_the_gpus_stay_visible(me, lab):
    (lab.sim / "lib/libnvidia-ml.so.1").write_text("It does not load, and hides any real one.")
    result = me.run("probe.py")
    assert probes(result.stdout)[0]["gpus"] is None
    assert "libnvidia-ml.so.1 is missing" in result.stderr
    assert me.probe("probe.py", env={"CUDA_VISIBLE_DEVICES": "3"})["gpus"] == "3"
    assert me.probe("--gpus", "none", "probe.py")["gpus"] == ""
    assert "libnvidia-ml.so.1 is missing" in me.refused("--gpus", "1", "probe.py", code=125)


def test_a_display_card_is_used_only_when_named_and_takes_no_cores(me, lab):
    machine = machines.server(sockets=1, threads=1, homes=[0] * 5)
    machine["gpus"][3] |= {"name": "Display", "memory_mib": 4096}
    lab.install(machine)
    shares = [gpu["cpus"] for gpu in me.json("topology")["gpus"]]
    assert shares == ["0-1", "2-3", "4-5", "0-1", "6-7"]

    def chosen(*words, **env):
        line = me.run("--basic", *words, "probe.py", env=env).stdout
        return line.partition("CUDA_VISIBLE_DEVICES=")[2].split()[0]

    assert chosen() == chosen(CUDA_VISIBLE_DEVICES="3,0") == "0"
    assert chosen("--gpus", "all") == "0,1,2,4"
    assert chosen("--gpus", "3") == chosen("--gpu_type", "display") == "3"
    assert chosen(CUDA_VISIBLE_DEVICES="3") == "3"


def test_the_file_cache_in_a_superchips_memory_is_no_tenant(me, lab):
    lab.set("gpu/0/numa_id", 4)
    lab.set("gpu/1/name", "NVIDIA GH200 120GB")
    lab.set("gpu/3/numa_id", 12)
    for gpu in range(4):
        lab.set(f"gpu/{gpu}/stray_mib", 9000)
    lab.occupy(me, 3, 500)
    assert me.gpu_states()[:4] == ["free", "free", "busy", "busy"]


def test_an_amd_desktop_leaves_its_card_free(me, lab):
    server = AmdServer(lab, kfd_order=(0, 1), card_mib=8192, idle_mib=400)
    simgpu.write(server.card(0), {"class": "0x030000"})
    assert me.gpu_states() == ["free", "busy"]
    server.use(0, 100, pid=4321)
    assert me.gpu_states() == ["busy", "busy"]


def test_processes_that_are_all_listed_as_pid_1_count_as_hidden(me, lab):
    lab.set("one_pid", "")
    me.write("use.py", ALLOCATE)
    job = me.start("--gpus", "0", "--gpu_mem", "1G", "use.py").wait_for("started")
    assert me.probe("--gpus", "0", "--gpu_mem", "1G", "probe.py")["gpus"] == "0"
    assert "pid" not in json.dumps(me.json("status")["gpus"][0]["notes"])
    lab.occupy(me, 1, 900)
    assert "an unknown user" in me.refused("--gpus", "1", "probe.py", code=125)
    me.settings("settle_time = '0.3s'")
    me.start("--gpus", "2", "--gpu_mem", "auto", "use.py").wait_for("Give --gpu_mem a size")
    assert "wrong_gpu" not in job.stderr


@pytest.mark.parametrize("size", ["4G", "auto"])
def test_a_gpu_without_a_size_names_the_setting_that_packing_needs(me, lab, size):
    (lab.sim / "gpu/0/memory_mib").unlink()
    words = ("--basic", "--gpus", "0", "--gpu_mem", size, "probe.py")
    assert "usable_gpu_mem" in me.run(*words).stderr
    me.settings("usable_gpu_mem = '100G'")
    assert "usable_gpu_mem" not in me.run(*words).stderr
