"""Against a real two-node SLURM on loopback."""

import os
import re
import shutil
import signal
from pathlib import Path

import pytest
from bed import machines, needs
from bed.lab import AWKWARD, REPOSITORY, probes, until
from bed.slurm import ARRAY_LIMIT
from bed.terminal import Terminal
from sweeps.test_own_context import edit_both, expected, told, two_projects

from topology import sysfs

POLICY = """
    [slurm]
    cpu_partition = "short"
    defaults = { time = "20m" }
    priority = { urgent = "short", standard = "main", high = "big" }
    constraints = { old = "volta32gb" }
    partitions.main = { cpus_per_gpu = 3, mem_per_gpu = "2G" }
    partitions.big = { min_gpus = 4, allow_nodelist = false }
"""


@pytest.fixture
def me(me, lab, cluster):
    lab.remove_gpus()
    me.env["SLURM_CONF"] = cluster
    yield me
    me.spawn("sh", "-c", "squeue -h -o %F | sort -u | xargs -r scancel").finish(None)
    until(lambda: not me.spawn("squeue", "-h").finish().stdout)


def submit(me, *words, **options):
    return int(me.run("--slurm", *words, **options).stdout)


def asked(me, job_id):
    return me.spawn("scontrol", "show", "job", me.job(job_id)["slurm_id"]).finish().stdout


def stand_in(me, program, script):
    me.write(f"../bin/{program}", f"#!/bin/sh\n{script}\n").chmod(0o755)
    return {"PATH": f"{me.home}/bin:{me.env['PATH']}"}


def test_the_example_trains_on_two_nodes_with_two_ranks_each(me):
    needs.torch()
    shutil.copy(REPOSITORY / "examples/TrainSSL2.py", me.project)
    me.start("--slurm", "--nodes", "2", "--wait", "TrainSSL2.py", ddp=2).finish(patience=240)
    log = me.read("runs/ssl-lr0.001/log.txt")
    assert sorted(re.findall(r"rank (\d) of 4", log)) == list("0123")
    assert "finished at step 60" in log
    assert "NodeList=node[1-2]" in asked(me, 1)


@pytest.mark.timeout(600)
def test_a_warned_job_checkpoints_and_is_requeued_with_its_old_code(me):
    needs.torch()
    source = (REPOSITORY / "examples/TrainSSL2.py").read_text()
    # Slow until it has been requeued, so that the warning comes first.
    me.write(
        "TrainSSL2.py",
        source.replace(
            "sleep(args.pause)", "sleep(5 * (not os.environ.get('SLURM_RESTART_COUNT')))"
        ),
    )
    job_id = submit(me, "--time", "4m", "--requeue", "1", "TrainSSL2.py", ddp=2)
    me.write("TrainSSL2.py", "raise SystemExit('edited')")
    me.start("wait", job_id).finish(None, patience=500)
    log = me.log()
    assert re.search(
        r"stopped at step (\d+)\n.*requeued.*resumed at step \1\n.*finished at step 60",
        log,
        re.DOTALL,
    ), log
    assert (me.job()["state"], me.job()["attempts"], me.workspaces()) == ("succeeded", 2, [])


def test_a_sweep_runs_as_arrays_and_resuming_runs_only_the_failures(me):
    me.write(
        "point.py",
        "import os, sys; open('ran', 'a').write(sys.argv[2] + ' '); "
        "sys.exit(os.path.exists('fail' + sys.argv[2]))",
    )
    me.write("s.toml", f"command = 'point.py'\n[grid]\nn = {list(range(12))}")
    marks = [me.write("fail3"), me.write("fail10")]
    result = me.start("sweep", "s.toml", "--slurm", "--max_parallel", "4", "--wait").finish(
        1, patience=200
    )
    assert "10 succeeded, 2 failed" in result.stderr
    tasks = [job["slurm_id"].split("_") for job in me.jobs()]
    assert [int(task) for _, task in tasks] == [*range(ARRAY_LIMIT), *range(12 - ARRAY_LIMIT)]
    assert "ArrayTaskThrottle=4" in asked(me, 1)
    for path in (*marks, me.project / "ran"):
        path.unlink()
    me.run("sweep", "--resume", "s", "--wait")
    assert sorted(me.read("ran").split()) == ["10", "3"]


def test_each_way_of_ending_gives_the_right_state(me):
    me.write("three.py", "raise SystemExit(3)")
    timed_out = submit(me, "--time", "1m", "hold.py")
    failed = submit(me, "--hold", "--requeue", "2", "three.py")
    dependent = submit(me, "--after", failed, "probe.py")
    cancelled, running = (
        submit(me, "--sbatch=--begin=now+1hour", "probe.py"),
        submit(me, "--requeue", "2", "hold.py"),
    )
    me.run("hold", cancelled)
    assert [me.job(job_id)["state"] for job_id in (failed, cancelled)] == ["held", "held"]
    me.run("release", failed)
    me.run("kill", cancelled)
    until(lambda: "started" in me.log(running))
    me.run("kill", running)
    codes = {
        failed: 3,
        dependent: 125,
        cancelled: 128 + signal.SIGTERM,
        running: None,
        timed_out: None,
    }
    assert all(
        me.start("wait", job_id).finish(code, patience=200).code for job_id, code in codes.items()
    )
    assert [job["state"] for job in me.jobs()] == [
        "killed",
        "failed",
        "skipped",
        "killed",
        "killed",
    ]
    assert me.job(timed_out)["reason"] == "time limit"
    assert (me.job(failed)["attempts"], me.job(running)["attempts"], me.workspaces()) == (1, 1, [])


def test_arguments_and_names_stay_text(me):
    name = 'a "b" #c \\ $d --time=1'
    me.run(
        "--slurm",
        "--wait",
        "--name",
        name,
        "--comment",
        "x #SBATCH --hold",
        "--log_file",
        "new logs/%4j.txt",
        "probe.py",
        *AWKWARD,
    )
    log = me.read(f"new logs/{me.job()['slurm_id']:0>4}.txt")
    assert probes(log)[0]["args"] == AWKWARD
    assert re.match(r"tpython: job 1 submitted.*Submitted batch job", log, re.DOTALL)
    assert f"JobName={name}\n" in asked(me, 1)
    assert "control characters" in me.refused(
        "--slurm", "--name", "a\n#SBATCH --hold", "probe.py", code=2
    )


def test_the_printed_forms_run(me):
    words = ["--slurm", "--name", 'a "b" #c', "--ngpus", "2", "probe.py", *AWKWARD]
    (line,) = probes(me.spawn("bash", "-c", me.run("--basic", *words).stdout).finish().stdout)
    (me.home / "job.sh").write_bytes(os.fsencode(me.run("--taskset_debug", *words).stdout))
    assert me.jobs() == []
    me.spawn("sbatch", "--wait", me.home / "job.sh").finish()
    assert me.workspaces() == []
    (script,) = probes(next(me.project.glob("slurm-*.out")).read_text())
    for found in (line, script):
        assert (found["args"], found["gpus"], found["env"]["SLURM_JOB_NAME"]) == (
            AWKWARD,
            "0,1",
            'a "b" #c',
        )


def test_ranks_are_pinned_within_the_grant_and_a_ranks_exit_code_is_kept(me):
    me.write("main.py", "import probe, os, time; time.sleep(1); raise SystemExit(5)")
    me.run("--slurm", "--wait", "--launcher", "direct", "main.py", ddp=2, code=5)
    one, other = (set(rank["cpus"]) for rank in probes(me.log()))
    assert one | other == os.sched_getaffinity(0)
    assert (
        one.isdisjoint(other)
        or len(sysfs.within(sysfs.read_cores("/sys"), frozenset(one | other))) == 1
    )


def test_each_rank_is_on_the_node_of_the_gpu_that_slurm_gave_it(me, lab):
    cpus = sorted(set(machines.real_cpus()))
    homes = [len(cpus) - 1, 0, 0, 0]
    lab.install(machines.server(sockets=len(cpus), cores=1, threads=1, homes=homes, cpus=cpus))
    me.run("--slurm", "--wait", "--launcher", "direct", "probe.py", ddp=2)
    assert [rank["cpus"] for rank in probes(me.log())] == [cpus[-1:], cpus[:1]]


def test_from_inside_an_allocation_the_outer_job_is_left_behind(me):
    inner = "tpython --slurm --gpus none --wait probe.py"
    me.spawn("srun", "--gres=gpu:2", "--mem=100", "--cpus-per-task=2", "sh", "-c", inner).finish()
    (found,) = probes(me.log())
    assert (found["gpus"], found["env"]["SLURM_CONF"]) == ("", me.env["SLURM_CONF"])
    assert {"SLURM_CPUS_PER_TASK", "SLURM_STEP_GPUS"}.isdisjoint(found["env"])


def test_the_sites_policy_decides_what_was_left_open(me):
    me.settings(POLICY)

    def options(*words):
        return set(me.run("--slurm", "--basic", *words, "probe.py").stdout.split())

    assert {"--partition=main", "--cpus-per-task=6", "--mem=4096M", "--time=20"} <= options(
        "--ngpus", "2"
    )
    assert {"--partition=short", "--constraint=volta32gb"} <= options(
        "--priority", "urgent", "--constraint", "old"
    )
    assert "--partition=short" in options("--gpus", "none")
    assert {"--cpus-per-task=4", "--mem=16000M"} <= options("--nodelist", "node2")
    assert "at least 4 GPUs" in me.refused("--slurm", "--priority", "high", "probe.py", code=2)
    assert "may not be named" in me.refused(
        "--slurm", "--partition", "big", "--ngpus", "4", "--nodelist", "node1", "probe.py", code=2
    )
    me.run("--slurm", "--wait", "--gpu_type", "v100", "probe.py")
    assert "NodeList=node2" in asked(me, "last")


def test_a_refusal_comes_in_slurms_words_and_records_nothing(me):
    assert (
        "nvalid partition" in me.run("--slurm", "--partition", "none", "probe.py", code=125).stderr
    )
    assert "login node" in me.refused("probe.py", code=125)
    assert "does not exist" in me.refused(
        "--slurm", "probe.py", env={"SLURM_CONF": "/none"}, code=125
    )
    assert (me.jobs(), me.workspaces()) == ([], [])


def test_a_submission_whose_answer_is_lost_never_runs(me):
    env = stand_in(
        me,
        "sbatch",
        f'{shutil.which("sbatch")} "$@" >/dev/null; echo "Socket timed out" >&2; exit 1',
    )
    assert "does not answer" in me.run("--slurm", "probe.py", env=env, code=125).stderr
    assert me.spawn("squeue", "-h", "-o", "%r").finish().stdout == "JobHeldUser\n"
    assert me.jobs() == []


def test_a_listing_is_one_query_and_works_after_slurm_has_forgotten(me):
    me.write("many.txt", "true\n" * 30)
    me.run("sweep", "many.txt", "--slurm", "--hold")
    counting = stand_in(me, "squeue", f'echo >>{me.home}/calls; exec {shutil.which("squeue")} "$@"')
    assert {job["state"] for job in me.json("jobs", env=counting)["jobs"]} == {"held"}
    assert (me.home / "calls").read_text() == "\n"
    me.run("kill", "many")

    # As on a node that lacks tpython, so that only the script's own note tells how it ended.
    me.write("out.py", "open(__file__ + '.out', 'w').write('made'); raise SystemExit(4)")
    job_id = submit(me, "--hold", "out.py")
    number = me.job(job_id)["slurm_id"]
    me.spawn("scancel", number).finish()
    script = Path(me.state, f"jobs/{job_id}/run.sh").read_text().replace("[[ -x /", "[[ -x /none/")
    me.spawn("sbatch", "--wait", me.write("../job.sh", script)).finish(4)
    me.run("wait", job_id, env=stand_in(me, "squeue", "true"), code=4)
    assert me.read("out.py.out") == "made"


def test_each_rerun_and_a_changed_config_work_on_the_cluster(me):
    me.run(
        "exec", "--slurm", "--wait", "--each", "echo one-$SLURM_JOB_ID", "echo two-$SLURM_JOB_ID"
    )
    assert {f"{word}-{me.job()['slurm_id']}" for word in ("one", "two")} <= set(
        me.log().splitlines()
    )
    me.write("main.py", "import sys; print('read', open(sys.argv[1]).read())")
    me.write("run.yaml", "old")
    job_id = submit(me, "--hold", "main.py", "run.yaml")
    me.write("run.yaml", "newer")
    me.run("release", job_id)
    me.run("wait", job_id)
    me.run("rerun", job_id, "--wait")
    assert ["read old" in me.log(which) for which in (job_id, "last")] == [True, True]


def test_shell_opens_a_shell_in_an_allocation(me):
    terminal = Terminal(me).type("tpython shell --slurm --ngpus 2\n")
    until(lambda: "RUNNING" in me.spawn("squeue", "-h", "-o", "%T").finish().stdout)
    terminal.type('echo "<$CUDA_VISIBLE_DEVICES>"; exit\n').expect("<0,1>")


def test_another_cluster_that_shares_the_home_leaves_the_job_alone(me):
    job_id = submit(me, "--hold", "probe.py")
    env = stand_in(me, "squeue", "true") | {
        "SLURM_CONF": str(me.write("../other.conf", "ClusterName=other"))
    }
    assert me.json("jobs", env=env)["jobs"][0]["state"] != "killed"
    assert "on the cluster local" in me.refused("kill", job_id, env=env, code=125)
    assert me.job(job_id)["state"] == "held"


def test_a_cluster_whose_file_does_not_name_it_is_asked(me):
    job_id = submit(me, "--hold", "probe.py")
    stand_in(me, "scontrol", "echo 'ClusterName     = other'")
    env = stand_in(me, "squeue", "true") | {"SLURM_CONF": None}
    assert me.json("jobs", env=env)["jobs"][0]["state"] != "killed"
    assert me.job(job_id)["state"] == "held"


@pytest.mark.timeout(600)
def test_a_preempted_job_that_saves_is_requeued_or_recorded_as_preempted(me):
    me.write(
        "save.py",
        """
        import os, signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        print("started", os.environ["TPYTHON_ATTEMPT"], sys.argv[1:])
        time.sleep(0 if os.environ.get("SLURM_RESTART_COUNT") else 600)
        """,
    )
    returns, ends = (
        submit(me, "--partition", "spare", *more, "save.py")
        for more in (["--requeue", "1", "--resume_with", "--from 'a b'"], [])
    )
    until(lambda: all("started" in me.log(job_id) for job_id in (returns, ends)))
    me.spawn("sbatch", "-p", "short", "-c", "16", "-o", "/dev/null", "--wrap", "true").finish()
    me.start("wait", returns).finish(patience=400)
    me.run("wait", ends, code=143)
    assert (me.job(returns)["attempts"], me.workspaces()) == (2, [])
    assert re.findall("started (.*)", me.log(returns)) == ["1 []", "2 ['--from', 'a b']"]
    assert (me.job(ends)["state"], me.job(ends)["reason"]) == ("killed", "preempted")


def test_a_job_does_not_run_after_a_point_that_was_cancelled_while_it_waited(me):
    me.write("four.txt", "true\n" * 4)
    me.run("sweep", "four.txt", "--slurm", "--hold")
    dependent = submit(me, "--after", "2", "probe.py")
    me.run("kill", "2")
    me.start("wait", dependent).finish(125, patience=200)
    assert (me.job(dependent)["state"], probes(me.log(dependent))) == ("skipped", [])


def test_a_sites_wrapper_and_the_users_sbatch_defaults_do_not_mislead(me):
    env = stand_in(me, "sbatch", f'echo 99 hours left; exec {shutil.which("sbatch")} "$@"')
    env |= {"SBATCH_ARRAY_INX": "0-1", "SBATCH_WAIT": "1", "SBATCH_EXPORT": "NONE", "MINE": "1"}
    env |= {"SBATCH_GRES": "gpu:2", "SLURM_MEM_PER_CPU": "100"}
    me.run("--slurm", "--wait", "--gpus", "none", "--mem", "1G", "probe.py", env=env)
    (found,) = probes(me.log())
    assert (found["gpus"], found["env"]["MINE"]) == ("", "1")
    assert "SBATCH_CLUSTERS" in me.refused(
        "--slurm", "probe.py", env={"SBATCH_CLUSTERS": "far"}, code=125
    )


def test_the_users_own_options_replace_their_rivals(me):
    rivals = ["--sbatch=--mem-per-cpu=100", "--sbatch=--gpus-per-node=2"]
    me.run("--slurm", "--wait", "--mem", "1G", "--cpus", "3", *rivals, "probe.py")
    (found,) = probes(me.log())
    assert (found["gpus"], found["env"]["SLURM_CPUS_PER_TASK"]) == ("0,1", "3")


def test_a_local_job_is_skipped_when_the_job_that_it_awaits_is_cancelled_from_outside(me):
    first = submit(me, "--hold", "--ngpus", "0", "probe.py")
    second = me.queue("--allow_on_slurm", "1", "--after", first, "probe.py")
    me.spawn("scancel", me.job(first)["slurm_id"]).finish()
    until(lambda: me.record(second).get("state") == "skipped")


def test_the_log_of_a_job_with_ranks_ends_with_the_first_exception(me):
    me.write("boom.py", "raise ValueError('boom')")
    me.run("--slurm", "--wait", "--launcher", "direct", "boom.py", ddp=2, code=1)
    assert me.log().splitlines()[-1].endswith("ValueError: boom")


@pytest.mark.parametrize(
    ("words", "cpus"),
    [
        ([], 2),
        (["--partition", "generous"], 8),
        (["--sbatch=--exclusive"], 16),
        (["--sbatch=--cpus-per-gpu=3"], 6),
    ],
)
def test_the_site_and_sbatchs_flags_decide_the_cpus(me, words, cpus):
    me.run("--slurm", "--wait", "--launcher", "direct", *words, "probe.py", ddp=2)
    assert [rank["env"]["SLURM_CPUS_ON_NODE"] for rank in probes(me.log())] == [str(cpus)] * 2


def test_causes_and_results_of_a_sweep(me):
    me.write("p.py", "import sys; x = int(sys.argv[2]); print(f'score={6 / x}')")
    me.write("s.toml", "command = 'p.py'\nmetrics = ['score']\n[grid]\nx = [0, 2]")
    me.run("sweep", "s.toml", "--slurm", "--gpus", "none", "--wait", code=1)
    assert [p["metrics"]["score"] for p in me.json("results", "s")["points"]] == [None, 3]
    assert me.job(1)["cause"] == "ZeroDivisionError: division by zero"
    later = me.run("--slurm", "--gpus", "none", "--after_any", "s", "--wait", "probe.py")
    assert me.job(int(later.stdout))["state"] == "succeeded"


def test_each_run_of_a_point_keeps_its_part_of_a_file_and_a_log(me):
    appends = "print(json.dumps({'a': x}), file=open('m.jsonl', 'a'))"
    me.write("p.py", f"import json, sys; x = int(sys.argv[-1]); print('b', x); {appends}")
    me.write("s.toml", "command = 'p.py 1'\nmetrics = ['min:a', 'b']\nmetrics_from = 'm.jsonl'")
    for extra in ((), ("--", "2")):
        me.run("sweep", "s.toml", "--slurm", "--gpus", "none", "--log_file", "l", "--wait", *extra)
    found = [point["metrics"] for point in me.json("results", "s")["points"]]
    assert found == [{"min:a": 1, "b": 1}, {"min:a": 2, "b": 2}]


def test_update_does_what_slurm_allows_and_refuses_the_rest(me):
    me.settings(POLICY)
    me.write("s.toml", "command = 'probe.py'\n[grid]\nx = [1, 2, 3]")
    me.run("sweep", "s.toml", "--slurm", "--hold")
    me.run("update", "s", "--max_parallel", "2", "--ngpus", "2", "--priority", "urgent")
    shown = me.spawn("scontrol", "show", "job", me.job(3)["slurm_id"]).finish().stdout
    assert "ArrayTaskThrottle=2" in shown
    assert "Partition=short" in shown
    assert re.search(r"TresPerNode=\S*gpu:2", shown)
    for flag, value in (("--gpu_mem", "2G"), ("--per_gpu", "2"), ("--gpus", "1")):
        assert flag in me.refused("update", "s", flag, value, code=2)
    assert "--priority low" in me.refused("update", "s", "--priority", "low", code=2)
    me.run("kill", "s")


def test_after_any_waits_for_a_job_that_fails(me):
    me.write("bad.py", "import hold; raise SystemExit(3)")
    me.run("--slurm", "--gpus", "none", "bad.py")
    me.run("--slurm", "--gpus", "none", "--after_any", "1", "probe.py")
    me.reaches(1, "running")
    assert me.job(2)["state"] == "queued"
    me.write("go")
    me.run("wait", "2")


def test_each_point_of_a_sweep_has_its_own_directory_environment_and_code(me):
    two_projects(me)
    me.run("sweep", "s.toml", "--slurm", "--hold")
    edit_both(me)
    me.run("release", "s")
    me.run("wait", "s")
    assert told(me, range(1, 5)) == expected(me)


def test_a_job_on_a_node_gets_frozen_code_and_stays_on_the_gpus_that_slurm_chose(me):
    show = "printenv CUDA_VISIBLE_DEVICES"
    me.write("study/run.sh", f"grep lr ../c.yaml; {show}; CUDA_VISIBLE_DEVICES=7,6 {show}")
    me.write("c.yaml", "lr: 1\n")
    me.commit()
    flags = ("--slurm", "--hold", "--ngpus", 1, "--workdir", "study")
    job_id = me.run("exec", *flags, "bash", "run.sh").stdout.strip()
    me.write("c.yaml", "lr: 22\n")
    (me.project / "study/run.sh").unlink()
    (me.project / "study").rmdir()
    me.run("release", job_id)
    me.run("wait", job_id)
    until(lambda: "CUDA_VISIBLE_DEVICES was set to 7,6" in me.log())
    config, granted, fenced = re.findall(r"(?m)^(?:lr: )?\d+$", me.log())
    assert (config, fenced) == ("lr: 1", granted)


def test_a_node_that_cannot_load_the_library_does_not_start_the_job(me):
    job_id = submit(me, "--hold", "probe.py")
    next(me.state.glob("runtimes/*/tpython/workspace/preload/libtpython.so")).write_bytes(b"")
    me.run("release", job_id)
    me.run("wait", job_id, code=125)
    assert "this node cannot load the library" in me.log()
    assert probes(me.log()) == []


def test_a_job_gets_its_secrets_and_its_script_does_not_keep_them(me):
    check = "sys.argv[-1] == os.environ['DB_PASS'] == 'pl4' + 'nted-value'"
    me.write("main.py", f"import os, sys; assert {check}")
    me.write("s.toml", "command = 'main.py'\ngrid.x = [1]")
    flag, env = ("--hf_token", "pl4nted-value"), {"DB_PASS": "pl4nted-value"}
    me.run("--slurm", "--wait", "main.py", *flag, env=env)
    me.run("sweep", "s.toml", "--slurm", "--wait", "--", *flag, env=env)
    assert me.spawn("grep", "-rl", "pl4nted", me.home).finish(None).stdout == ""
