"""A job lands on the GPUs that it was given, and its children on those that its caller allowed."""

import json
import os
import shlex

import pytest
from bed.lab import probes

# Uses each GPU that a child is shown, as the driver would count them.
SHOW = "import os; os.system('printenv CUDA_VISIBLE_DEVICES')\n"
# As DeepSpeed's launcher does with --num_gpus, and accelerate's with gpu_ids.
LAUNCHER = """\
#!/usr/bin/env python
import os, subprocess, sys
del os.environ["CUDA_VISIBLE_DEVICES"]
env = os.environ | {"CUDA_VISIBLE_DEVICES": "0,1"}
sys.exit(subprocess.call([sys.executable, sys.argv[-1]], env=env))
"""
# As `exec --cleanenv` does, in a container that lacks tpython's library.
APPTAINER = """\
#!/usr/bin/env python
import json, os, sys
prefix = os.path.basename(sys.argv[0]).upper() + "ENV_"
print(json.dumps({n[len(prefix):]: v for n, v in os.environ.items() if n.startswith(prefix)}))
"""


def install(me, name, content):
    me.write(f"../bin/{name}", content).chmod(0o755)
    me.env["PATH"] = f"{me.home}/bin:{me.env['PATH']}"


def test_a_script_that_copies_its_gpus_into_the_variable_is_on_those(me):
    me.write(
        "t.py",
        f"import os, sys; os.environ['CUDA_VISIBLE_DEVICES'] = ','.join(sys.argv[2:])\n{SHOW}",
    )
    assert me.run("t.py", "--gpus", "6", "7").stdout == "6,7\n"


def test_zero_is_the_jobs_first_gpu_and_the_log_says_so(me):
    me.write("t.py", f"import os; os.environ['CUDA_VISIBLE_DEVICES'] = '0'\n{SHOW}")
    me.write("show.py", SHOW)
    assert me.run("--gpus", "5", "3", "t.py").stdout == "5\n"
    assert "CUDA_VISIBLE_DEVICES was set to 0 in the job. It becomes 5" in me.log()
    loop = "for gpu in 0 1; do CUDA_VISIBLE_DEVICES=$gpu python show.py; done"
    assert me.run("exec", "--gpus", "5", "3", "--", "bash", "-c", loop).stdout == "5\n3\n"


@pytest.mark.parametrize("line", ["deepspeed --num_gpus 2", "accelerate launch --num_processes 2"])
def test_a_launcher_that_numbers_gpus_from_zero_stays_on_the_jobs(me, line):
    install(me, line.split()[0], LAUNCHER)
    me.write("show.py", SHOW)
    assert me.run("exec", "--gpus", "4", "5", *line.split(), "show.py").stdout == "4,5\n"
    allowed = {"CUDA_VISIBLE_DEVICES": "6,7"}
    assert me.run("exec", *line.split(), "show.py", env=allowed).stdout == "6,7\n"


@pytest.mark.parametrize("name", ["apptainer", "singularity"])
def test_a_container_with_a_clean_environment_sees_only_the_jobs_gpus(me, name):
    install(me, name, APPTAINER)
    start = [name, "exec", "--cleanenv", "image.sif", "true"]
    inside = me.run("exec", "--gpus", "3", "-c", "none", "-n", "0", *start).stdout
    assert json.loads(inside) == {"CUDA_VISIBLE_DEVICES": "3", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    choices = ["", "CUDA_VISIBLE_DEVICES=5", f"{name.upper()}ENV_CUDA_VISIBLE_DEVICES=0"]
    script = "; ".join(f"{choice} {shlex.join(start)}" for choice in choices)
    lines = me.run("exec", "--gpus", "4", "5", "--", "sh", "-c", script).stdout.splitlines()
    assert [json.loads(line)["CUDA_VISIBLE_DEVICES"] for line in lines] == ["4,5", "5", "4"]


def test_docker_run_is_refused_until_it_has_the_flag_that_is_offered(me):
    install(me, "docker", "#!/bin/sh\necho ran")
    for choice, wrong in (
        (["--gpus", "2", "3"], "--gpus 2"),
        (["--ngpus", "1"], "--gpus device=0"),
    ):
        start = ["exec", *choice, "docker", "run"]
        assert "replace" in me.refused(*start, *wrong.split(), "image", code=2)
        flag = me.refused(*start, "image", code=2).splitlines()[1].partition("add: ")[2]
        assert me.run(*start, *shlex.split(flag), "image").stdout == "ran\n"
        assert ("device=2,3" if "2" in choice else "-e CUDA_VISIBLE_DEVICES") in flag
    assert me.run("exec", "--gpus", "none", "docker", "run", "image").stdout == "ran\n"


def test_a_jobs_queued_children_pick_from_all_that_its_caller_could(me):
    # The middle job joins the outer one on its GPU, which stays taken while they wait.
    children = "tpython --wait probe.py && tpython wait $(tpython --queue --ngpus 2 probe.py)"
    env = {"CUDA_VISIBLE_DEVICES": "5,6,7"}
    outer = me.run("exec", "tpython", "exec", "sh", "-c", children, env=env)
    assert [me.job(job_id)["gpus"] for job_id in (1, 2, 3, 4)] == [[5], [5], [6], [6, 7]]
    assert probes(outer.stdout)[0]["gpus"] == "6"


def test_they_also_get_back_the_cpus_that_its_caller_had(me, lab):
    lab.remove_gpus()
    cpus = sorted(os.sched_getaffinity(0))
    job = me.run("exec", "--cpu_range", cpus[0], "tpython", "--wait", "probe.py")
    assert probes(job.stdout)[0]["cpus"] == cpus
