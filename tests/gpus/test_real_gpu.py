"""On a real driver and a CUDA build of torch. These skip everywhere else, CI included."""

import os
import shutil
import subprocess
import time

import pytest
from bed.lab import REPOSITORY, alive, until
from gpus.test_drivers import SAMPLE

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


def test_a_script_that_sets_the_variable_stays_on_the_jobs_gpu(me):
    free = [gpu for gpu, state in enumerate(me.gpu_states()) if state == "free"]
    other = 0 if free[-1] else 1  # On a machine with one GPU, this one does not exist.
    me.write(
        "other.py",
        f"""
        import os
        os.environ["CUDA_VISIBLE_DEVICES"] = "{other}"
        import torch
        print(torch.cuda.get_device_properties(torch.zeros(1, device="cuda").device).uuid)
        """,
    )
    job = me.run("--gpus", free[-1], "other.py")
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader", f"--id={free[-1]}"]
    assert f"GPU-{job.stdout}" == subprocess.check_output(query, text=True)
    assert f"CUDA_VISIBLE_DEVICES was set to {other}" in job.stderr


def test_memory_is_measured_and_given_back(me):
    me.write("use.py", ALLOCATE)
    pid = int(me.start("use.py").wait_for("started").stdout.split()[1])
    (gpu,) = me.job()["gpus"]
    deadline = time.monotonic() + 12  # Long enough for the keeper to take a sample.
    while time.monotonic() < deadline:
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


def test_cudnn_loads_under_the_library_and_the_fence_holds(me):
    me.write(
        "conv.py",
        """
        import os
        os.environ["CUDA_VISIBLE_DEVICES"] = "13,14"
        import torch
        images = torch.ones(2, 3, 16, 16, device="cuda")
        torch.nn.Conv2d(3, 4, 3).cuda()(images).sum().backward()
        maps = open("/proc/self/maps").read()
        print("libcudnn" in maps, "libtpython" in maps, torch._C._cuda_getDeviceCount())
        """,
    )
    job = me.start("conv.py").finish(patience=240)
    assert job.stdout == "True True 1\n"
    assert "CUDA_VISIBLE_DEVICES was set to 13,14" in job.stderr


def test_the_probe_finds_no_fault(me):
    report = me.start("doctor", "--probe").finish(None, patience=240).stdout
    print(report)
    lines = [line for line in report.splitlines() if " probe " in line]
    assert any("that was meant" in line for line in lines)
    assert [line for line in lines if line.startswith("FAULT")] == []


def test_an_outside_process_is_seen_with_its_memory(me):
    gpu = me.gpu_states().index("free")
    me.write("use.py", ALLOCATE)
    env = {"CUDA_VISIBLE_DEVICES": str(gpu), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    outsider = me.spawn("python", "-u", "use.py", env=env).wait_for("started")
    seen = me.json("status")["gpus"][gpu]
    assert (seen["state"], seen["memory_used_mib"] > 1024) == ("busy", True)
    assert [(p["pid"], p["memory_mib"] > 1024) for p in seen["processes"]] == [(outsider.pid, True)]


def test_jobs_are_packed_by_memory_and_a_kill_leaves_nothing(me):
    gpu = me.gpu_states().index("free")
    size = f"{me.json('status')['gpus'][gpu]['memory_total_mib'] * 2 // 5}M"
    me.write("use.py", f"import os; os.fork() or os.setsid(); {ALLOCATE}")
    jobs = [me.queue("--gpus", gpu, "--gpu_mem", size, "use.py") for _ in range(3)]
    until(lambda: all(me.log(job_id).count("started") == 2 for job_id in jobs[:2]), patience=120)
    assert me.job(jobs[2])["state"] == "queued"
    me.run("kill", *jobs)
    query = ["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader", f"--id={gpu}"]
    assert subprocess.check_output(query, text=True).strip() == ""
    assert me.gpu_states()[gpu] == "free"


def test_two_thousand_samples_leave_no_descriptor_or_thread_behind(me):
    me.write("sample.py", SAMPLE)
    before, after = me.spawn("python", "sample.py").finish(patience=240).stdout.splitlines()
    assert before == after
