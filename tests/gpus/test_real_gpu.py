"""On a real driver and a CUDA build of torch. These skip everywhere else, CI included."""

import os
import shutil
import subprocess

import pytest
from bed.lab import REPOSITORY, alive, until

pytestmark = [
    pytest.mark.real_gpu,
    pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU"),
]
ALLOCATE = "import torch; kept = torch.zeros(2**30, dtype=torch.uint8, device='cuda'); import hold"


@pytest.fixture
def me(me, lab):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    lab.env = {"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH")}
    me.settings("[launch]\nallow_on_slurm = true")
    return me


def test_the_job_gets_the_gpu_that_nvidia_smi_calls_by_that_number(me):
    me.write(
        "which.py",
        "import torch; print(torch.cuda.device_count(), torch.cuda.get_device_properties(0).uuid)",
    )
    count, uuid = me.run("which.py").stdout.split()
    query = [
        "nvidia-smi",
        "--query-gpu=uuid",
        "--format=csv,noheader",
        f"--id={me.job()['gpus'][0]}",
    ]
    assert (count, f"GPU-{uuid}") == ("1", subprocess.check_output(query, text=True).strip())


def test_memory_is_measured_and_given_back(me):
    me.write("use.py", ALLOCATE)
    pid = int(me.start("use.py").wait_for("started").stdout.split()[1])
    (gpu,) = me.job()["gpus"]
    for _ in range(20):  # Long enough for the keeper to take a sample.
        assert me.json("status")["gpus"][gpu]["memory_used_mib"] > 1024
    me.run("kill", "last")
    assert not alive(pid)
    assert me.job()["peak_gpu_mem_mib"] > 1024
    until(lambda: me.gpu_states()[gpu] == "free")


@pytest.mark.parametrize("launcher", ["torchrun", "direct"])
def test_the_example_trains_on_cuda(me, launcher):
    shutil.copy(REPOSITORY / "examples/TrainSSL2.py", me.project)
    ranks = min(2, me.gpu_states().count("free"))
    output = me.start("--launcher", launcher, "TrainSSL2.py", ddp=ranks).finish(patience=240).stdout
    assert "on cuda:0" in output
    assert "finished at step 60" in output
