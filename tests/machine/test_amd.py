"""The second Driver, on servers made of sysfs files."""

import os

import pytest
from bed import machines
from bed.amd import NODES, AmdServer


def chosen(probe):
    env = probe["env"]
    assert env["HIP_VISIBLE_DEVICES"] == env["CUDA_VISIBLE_DEVICES"]
    return env["HIP_VISIBLE_DEVICES"]


def test_numbers_are_in_pci_order_and_are_exported_in_hips(me, lab):
    AmdServer(lab)
    first, last = machines.real_cpus()
    gpus = me.json("topology")["gpus"]
    assert [(gpu["vendor"], gpu["cpus"]) for gpu in gpus[::3]] == [
        ("amd", str(first)),
        ("amd", str(last)),
    ]
    probe = me.probe("--gpus", "3", "0", "probe.py")
    assert (chosen(probe), "ROCR_VISIBLE_DEVICES" in probe["env"]) == ("1,3", False)
    assert chosen(me.probe("--gpus", "none", "probe.py")) == ""
    assert "amdgpu, 4 GPUs" in me.run("doctor").stdout


@pytest.mark.parametrize(
    ("env", "gpu", "exported"),
    [
        ({"HIP_VISIBLE_DEVICES": "0"}, 2, "0"),
        ({"CUDA_VISIBLE_DEVICES": "3"}, 0, "3"),
        ({"ROCR_VISIBLE_DEVICES": "2"}, 1, "0"),
        ({"ROCR_VISIBLE_DEVICES": "GPU-00000000000000a3"}, 3, "0"),
        ({"ROCR_VISIBLE_DEVICES": "1,2", "HIP_VISIBLE_DEVICES": "1"}, 1, "1"),
    ],
)
def test_an_inherited_choice_is_honoured(me, lab, env, gpu, exported):
    AmdServer(lab)
    assert (chosen(me.probe("probe.py", env=env)), me.job()["gpus"]) == (exported, [gpu])


def test_a_gpu_that_rocr_hides_is_refused(me, lab):
    AmdServer(lab)
    env = {"ROCR_VISIBLE_DEVICES": "0"}
    assert "hides GPU 0" in me.refused("--gpus", "0", "probe.py", env=env, code=2)
    assert "=9 does not name" in me.refused("probe.py", env={"HIP_VISIBLE_DEVICES": "9"}, code=2)


def test_an_idle_gpu_is_free_and_picking_follows_xgmi(me, lab):
    server = AmdServer(lab)
    assert me.gpu_states() == ["free"] * 4
    server.use(1, 30000, os.getpid())
    assert me.gpu_states() == ["free", "busy", "free", "free"]
    me.run("--ngpus", "2", "probe.py")
    assert me.job()["gpus"] == [2, 3]
    server.use(3, 2000)
    assert "idle_gpu_mem" in me.refused("--gpus", "3", "probe.py", code=125)
    assert "XGMI" in me.run("topology").stdout


def test_a_partition_is_a_gpu_of_its_own(me, lab):
    server = AmdServer(lab, partitions=4)
    server.use(5, 30000, os.getpid())
    me.start("--gpus", "6", "hold.py").wait_for("started")
    assert me.gpu_states() == ["free"] * 5 + ["busy", "reserved"] + ["free"] * 9
    assert me.json("status")["gpus"][0]["memory_total_mib"] == 196592 // 4


def test_the_queue_packs(me, lab):
    AmdServer(lab, kfd_order=(0,))
    jobs = [me.queue("--gpu_mem", "80G", "hold.py") for _ in range(3)]
    me.reaches(jobs[1], "running")
    assert me.job(jobs[2])["state"] == "queued"
    me.write("go")
    me.run("wait", *jobs)


def test_a_gpu_that_the_container_is_denied_is_not_counted(me, lab):
    server = AmdServer(lab)
    (server.root / NODES / f"{server.node_of[2]}/properties").unlink()
    assert len(me.gpu_states()) == 3
    assert chosen(me.probe("--gpus", "2", "probe.py")) == "0"
