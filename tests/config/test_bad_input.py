"""One clear message, no traceback, nothing started."""

import resource

import pytest


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        ("--gpus 8 probe.py", 2, "there is no GPU 8"),
        ("--gpus 1 1 probe.py", 2, "GPU 1 is named twice"),
        ("--gpus 3-1 probe.py", 2, "runs backwards"),
        ("--ddp 2 --gpus 0 1 2 probe.py", 2, "2 ranks cannot share 3 GPUs"),
        ("--gpus 0 --ngpus 1 probe.py", 2, "both choose the GPUs"),
        ("--ngpus 9 probe.py", 125, "can only ever have 8"),
        ("--queue --gpu_mem 25G probe.py", 125, "less than 25.0 GiB"),
        ("--gpu_type H100 probe.py", 125, "no H100"),
        ("prob.py", 2, "Did you mean probe.py?"),
        ("statsu", 2, "Did you mean status?"),
        ("--quiet status", 2, "must be the first word"),
        ("--gpu 0 probe.py", 2, "Did you mean --gpus?"),
        ("-c 1-x probe.py", 2, "a CPU list"),
        ("-c 4000 probe.py", 2, "CPUs 4000"),
        ("--kill_after soon probe.py", 2, "a time such as"),
        ("--partition a probe.py", 2, "Add --slurm"),
        ("--slurm --gpus 0 probe.py", 2, "--ngpus"),
        ("--log_file /proc/no/log probe.py", 125, "cannot write the log"),
        ("exec no-such-program", 127, "was not found"),
        ("exec ./probe.py", 126, "cannot be run"),
        ("--after 99 probe.py", 2, "no job or sweep 99"),
        ("show 99", 2, "no job or sweep 99"),
        ("logs last", 2, "no job yet"),
        ("kill", 2, "needs a job"),
        ("reserve --ngpus 1", 2, "GPUs and a time"),
        ("sweep none.toml", 2, "cannot read none.toml"),
        ("sweep --resume none", 2, "no sweep none"),
        ("--notify nonsense://secret probe.py", 2, "does not understand"),
    ],
)
def test_a_wrong_command_line(me, lab, words, code, said):
    message = me.refused(*words.split(), code=code)
    assert said in message
    assert message.count("tpython: ") == 1
    assert "secret" not in message
    assert (me.jobs(), lab.claims(), me.workspaces()) == ([], [], [])


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("gpu_ordr = [0]", "Did you mean gpu_order?"),
        ("gpu_order = 3", "gpu_order must be a list"),
        ("[launch]\ngrace = 'x'", "launch.grace must be a time"),
        ("[launch]\nforce = true", "may not set force"),
        ("[slurm.defaults]\nsbatch = ['--x']", "may not set sbatch"),
        ("a = \n", "line 1"),
    ],
)
def test_a_wrong_settings_file(me, content, said):
    me.write(".tpython.toml", content)
    message = me.refused("probe.py", code=2)
    assert said in message
    assert ".tpython.toml" in message


def test_a_cpu_map_needs_a_list_for_each_gpu(me):
    me.settings("[[cpu_map]]\ncpus = ['0']")
    assert "1 CPU list" in me.refused("probe.py", code=2)


def test_later_settings_win(me):
    me.settings("[launch]\nname = 'user'\nngpus = 2")
    me.write(".tpython.toml", "[launch]\nname = 'project'")
    assert me.probe("probe.py")["gpus"] == "0,1"
    assert me.probe("--gpus", "4", "--name", "flag", "probe.py")["gpus"] == "4"
    assert [job["name"] for job in me.jobs()] == ["project", "flag"]


@pytest.mark.parametrize("how", [[], ["--queue"]])
def test_a_write_that_fails_for_lack_of_space_submits_nothing(me, lab, how):
    me.write("big.py", "#" * 300_000)

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    assert "Free some space" in me.refused(*how, "probe.py", code=125, preexec_fn=small_disk)
    assert (me.jobs(), lab.claims(), me.workspaces()) == ([], [], [])


def test_without_gpus_the_job_runs_on_the_cpu_and_says_so(me, lab):
    lab.remove_gpus()
    assert "runs on the CPU" in me.run("--launcher", "direct", "probe.py", ddp=2).stderr
    message = me.refused("--gpus", "0", "probe.py", code=125)
    assert "Leave out --gpus" in message
    assert "--force" in message
    assert me.probe("--gpus", "1", "--force", "probe.py")["gpus"] == "1"
    printed = me.run("--basic", "--gpus", "3", "probe.py")
    assert "CUDA_VISIBLE_DEVICES=3" in printed.stdout
    assert "has no GPU" in printed.stderr


def test_a_broken_driver_is_never_a_quiet_run_on_the_cpu(me, lab):
    lab.set("error", 18)
    assert "driver does not work" in me.refused("probe.py", code=125)
    assert "FAULT" in me.run("doctor", code=1).stdout
    assert me.probe("--gpus", "none", "probe.py")["gpus"] == ""


def test_a_lost_gpu_and_one_in_mig_mode_leave_the_others_working(me, lab):
    lab.set("gpu/0/error", 15)
    lab.set("gpu/1/mig_mode", 1)
    lab.set("gpu/2/error", 3)
    assert "GPU 0 is lost" in me.refused("--gpus", "0", "probe.py", code=125)
    assert "MIG mode" in me.refused("--gpus", "1", "probe.py", code=125)
    assert "cannot be checked" in me.refused("--gpus", "2", "probe.py", code=125)
    assert me.probe("probe.py")["gpus"] == (lab.sim / "gpu/3/uuid").read_text().strip()
    assert me.gpu_states()[:4] == ["unknown", "unknown", "unknown", "free"]


def test_inside_a_slurm_job_a_launch_is_refused_or_keeps_what_was_granted(me):
    env = {"SLURM_JOB_ID": "7", "CUDA_VISIBLE_DEVICES": "5,6"}
    assert "allow_on_slurm" in me.refused("probe.py", env=env, code=125)
    assert me.probe("probe.py", "--allow_on_slurm", "1", env=env)["gpus"] == "5,6"


def test_from_a_deleted_directory_verbs_work_and_a_launch_is_refused(me):
    def from_nowhere(command):
        return me.spawn("sh", "-c", f"mkdir gone; cd gone; rmdir ../gone; tpython {command}")

    assert "free" in from_nowhere("status").finish().stdout
    for command in ("probe.py", "exec true"):
        assert "has been deleted" in from_nowhere(command).finish(125).stderr


@pytest.mark.parametrize(
    ("words", "fix"),
    [
        (["torchrun", "--nnodes", "2", "probe.py"], "--nodes 2"),
        (["cancel", "3"], "tpython kill"),
        (["DEBUG=1", "python", "probe.py"], "DEBUG=... tpython"),
        (["python", "-c", "print(1)"], "tpython exec python -c"),
    ],
)
def test_habits_from_other_tools_are_shown_the_way(me, words, fix):
    assert fix in me.refused(*words, code=2)


def test_a_failure_that_the_command_line_explains_gets_a_hint(me):
    me.write("strict.py", "import argparse; argparse.ArgumentParser().parse_args()")
    assert "--queue went to the script" in me.run("strict.py", "--queue", code=2).stderr
    assert "went to the script" not in me.run("strict.py", "--other", code=2).stderr
    me.write("go.sh", "python probe.py --lr 1")
    assert "tpython exec bash go.sh" in me.refused("go.sh", code=2)


def test_a_jobs_name_leads_to_its_number(me):
    me.run("--name", "long", "probe.py")
    assert me.job("long")["id"] == 1
