"""Jobs that take more than they were given: another GPU, other cores, or a neighbour's memory."""

from bed import machines, needs
from bed.lab import until

# Takes memory as JAX does: three quarters of the GPU at once, unless it is told otherwise.
JAX = """
    import os, simgpu
    part = float(os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION", 0.75))
    grows = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") == "false"
    simgpu.claim(3000 if grows else int(24576 * part))
    import hold
"""


def health(me, job_id):
    return {finding["kind"]: finding["text"] for finding in me.job(job_id)["health"]}


def test_a_job_on_another_gpu_is_told_at_once(me):
    me.write("stray.py", "import simgpu; simgpu.claim(900); simgpu.claim(900, gpu=5); import hold")
    job = me.start("--quiet", "--gpus", "2", "stray.py").wait_for("wrong_gpu")
    assert "is on GPU 5, but the job was given GPU 2" in job.stderr
    assert list(until(lambda: health(me, 1))) == ["wrong_gpu"]
    assert me.log(1).count("tpython: wrong_gpu: ") == 1


def test_so_is_a_job_without_gpus_once_it_has_opened_the_driver(me):
    device = me.write("../dev/nvidia-uvm", "mapped")
    mapped = f"import mmap, os; kept = mmap.mmap(os.open('{device}', os.O_RDWR), 0)"
    me.write("stray.py", f"{mapped}; import simgpu; simgpu.claim(900, gpu=5); import hold")
    me.start("--gpus", "none", "stray.py").wait_for("is on GPU 5, but the job was given no GPU")


def test_a_job_that_pins_itself_outside_its_cores(me):
    own, other = machines.real_cpus()
    if own == other:
        needs.lacking("needs two CPUs")
    me.write("pin.py", f"import os; os.sched_setaffinity(0, {{{own}, {other}}}); import hold")
    jobs = [me.queue("--gpus", "1", "hold.py"), me.queue("--gpus", "0", "pin.py")]
    words = until(lambda: health(me, jobs[1]))["wrong_cores"]
    assert f"CPUs {other}, outside its own ({own})" in words
    assert health(me, jobs[0]) == {}


def test_a_job_over_its_size_is_told_and_is_named_to_the_neighbour_that_dies(me):
    me.write("greedy.py", "import simgpu; simgpu.claim(21 << 10); import hold")
    me.write("modest.py", "import simgpu; simgpu.claim(1000); import hold; simgpu.claim(4000)")
    modest = me.start("--gpus", "0", "--gpu_mem", "4G", "modest.py", "grow").wait_for("started")
    greedy = me.start("--gpus", "0", "--gpu_mem", "2G", "greedy.py").wait_for("over_gpu_mem")
    assert "21.0 GiB of a GPU, more than its --gpu_mem of 2.0 GiB" in greedy.stderr
    assert list(until(lambda: health(me, 2))) == ["over_gpu_mem"]
    me.write("grow")
    assert "over_gpu_mem" not in modest.finish(1).stderr
    assert me.job(1)["cause"].endswith("(job 2 beside it uses 21.0 GiB, and declared 2.0 GiB)")


def test_three_packed_jax_jobs_all_run(me):
    me.write("train.py", JAX)
    for _ in range(3):
        me.start("--gpus", "0", "--gpu_mem", "4G", "train.py").wait_for("started")
    own = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.1"}
    for words, env in ((["--per_gpu", "2"], own), ([], {})):
        assert "PREALLOCATE" not in me.run("--basic", *words, "train.py", env=env).stdout


def test_a_job_that_hip_crowds_out_runs_again_alone(me):
    me.write(
        "use.py",
        """
        import os, simgpu, sys
        simgpu.claim(1000)
        if sys.argv[1] == "go":
            import hold
        elif not os.path.exists("go"):
            open("go", "w").close()
            raise RuntimeError("HIP out of memory. Tried to allocate 2.00 GiB")
        """,
    )
    me.settings("settle_time = '0.3s'")
    jobs = [me.queue("--gpus", "0", "--gpu_mem", "auto", "use.py", w) for w in ("go", "fail")]
    me.run("wait", *jobs)
    assert "once more, alone" in me.log(jobs[1])
