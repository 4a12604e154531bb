"""A job feels like plain Python, and leaves nothing behind."""

import os
import re
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, suppress

import psutil
import pytest
from bed import machines, needs
from bed.lab import BIN, PACKAGES, REPOSITORY, alive, probes, until
from bed.terminal import Terminal

SAVER = """
    import os, signal, sys, time
    caught = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: caught.append(number))
    sys.stdout.write("started\\n")
    while not caught and not os.path.exists("go"):
        time.sleep(0.02)
    sys.stdout.write("saving\\n")
    time.sleep(float(sys.argv[1 + int(os.environ.get("RANK", 0))]))
    sys.stdout.write(f"saved after {caught}\\n")
"""


def started_pid(job):
    return int(re.search(r"started (\d+)", job.wait_for("started").stdout)[1])


def test_the_main_job_trains_on_four_ranks_and_resumes(me):
    needs.torch()
    shutil.copy(REPOSITORY / "examples/TrainSSL2.py", me.project)
    words = ["--gpus", "0", "1", "2", "3", "TrainSSL2.py", "--lr", "1e-3"]
    output = me.start(*words, ddp=4).finish(patience=240).stdout
    assert sorted(re.findall(r"rank (\d) of 4", output)) == list("0123")
    losses = list(map(float, re.findall(r"loss ([\d.]+)", me.read("runs/ssl-lr0.001/log.txt"))))
    assert losses[-1] < losses[0]
    assert "resumed at step 60" in me.run("TrainSSL2.py", "--epochs", "4").stdout


@pytest.mark.parametrize("launcher", ["torchrun", "direct"])
def test_each_rank_gets_its_own_gpus_cores(me, launcher):
    needs.torch()
    first, second = machines.real_cpus()
    ranks = probes(me.run("--launcher", launcher, "--gpus", "6", "1", "probe.py", ddp=2).stdout)
    assert [rank["cpus"] for rank in ranks] == [[second], [first]]
    assert {rank["env"]["OMP_NUM_THREADS"] for rank in ranks} == {"1"}


def test_the_direct_launcher_sets_all_that_torchrun_does(me):
    needs.torch()
    theirs, ours = (
        probes(me.run("--launcher", way, "probe.py", ddp=2).stdout)[1]["env"]
        for way in ("torchrun", "direct")
    )
    assert set(theirs) - set(ours) <= {"TORCHINDUCTOR_CACHE_DIR", "PET_LOCAL_ADDR"}
    same = [
        name for name in theirs if re.search("RANK$|WORLD_SIZE|ROLE_NAME|NCCL|MASTER_ADDR", name)
    ]
    assert [ours[name] for name in same] == [theirs[name] for name in same]


@pytest.mark.parametrize("launcher", ["torchrun", "direct"])
def test_a_failing_rank_stops_the_others_and_gives_its_code(me, lab, launcher):
    needs.torch()
    me.write(
        "fail.py",
        "import os, sys, time\nsys.exit(3) if os.environ['RANK'] == '1' else time.sleep(600)",
    )
    result = me.run("--launcher", launcher, "fail.py", ddp=2, code=3)
    assert launcher == "torchrun" or "rank 1 exited with code 3" in result.stderr
    until(lambda: not lab.processes())


@pytest.mark.parametrize(
    ("source", "code"), [("sys.exit(3)", 3), ("os.kill(os.getpid(), 11)", -11)]
)
def test_tpython_ends_as_the_script_did(me, source, code):
    me.write("end.py", f"import os, sys; {source}")
    me.run("end.py", code=code)
    me.run("wait", "last", code=code)
    assert me.job()["state"] == "failed"


def test_stdin_arrives_and_the_streams_stay_apart(me):
    me.write(
        "echo.py", "import sys; print(sys.stdin.read().upper()); print('aside', file=sys.stderr)"
    )
    with me.write("input", "words").open() as stdin:
        result = me.run("--quiet", "echo.py", stdin=stdin)
    assert (result.stdout, result.stderr) == ("WORDS\n", "aside\n")
    assert "WORDS" in me.log()
    assert "aside" in me.log()


def test_ctrl_c_is_one_sigint_and_the_save_finishes(me):
    me.write("save.py", SAVER)
    terminal = Terminal(me).type("tpython --grace 0.1s save.py 1\n").expect("started")
    terminal.type("\x03").expect("^C").expect("saved after [2]")
    assert terminal.exit_code() == 0


def test_more_ctrl_c_escalates(me):
    me.write("save.py", SAVER)
    terminal = Terminal(me).type("tpython save.py 600\n").expect("started")
    terminal.type("\x03").expect("saving").type("\x03").expect("once more").type("\x03")
    assert terminal.exit_code() == 137
    assert me.job()["state"] == "killed"


def test_a_slow_rank_outlasts_torchruns_own_thirty_seconds(me):
    needs.torch()
    me.write("save.py", SAVER + "    sys.exit(1)\n")
    job = me.start("save.py", "0", "33", ddp=2).wait_for("started", 2)
    job.signal(signal.SIGINT)
    assert job.finish(1).stdout.count("saved after [2]") == 2


def test_the_gpu_is_free_only_when_the_last_descendant_has_gone(me, lab):
    me.write(
        "forks.py",
        """
        import os, signal, time
        if not os.fork():
            os.setsid()
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            print("started", os.getpid())
        time.sleep(600)
        """,
    )
    job = me.start("exec", "--grace", "600s", "--", "bash", "-c", "python forks.py; true")
    worker = started_pid(job)
    job.signal(signal.SIGTERM)
    until(
        lambda: (
            not alive(psutil.Process(worker).ppid())
            or psutil.Process(worker).ppid() == me.record(1)["pid"]
        )
    )
    assert me.gpu_states()[0] == "reserved"
    me.run("kill", "1", "--grace", "0")
    assert not alive(worker)
    assert me.gpu_states()[0] == "free"
    job.finish(-signal.SIGTERM)


def test_after_a_success_only_detached_processes_off_the_gpu_stay(me, lab):
    me.write(
        "leave.py",
        """
        import os, sys, time, simgpu
        for kind in ("attached", "gpu", "uploader"):
            if not os.fork():
                kind == "attached" or os.setsid()
                kind == "gpu" and simgpu.claim(100)
                with open(kind + ".tmp", "w") as file:
                    file.write(str(os.getpid()))
                os.rename(kind + ".tmp", kind)
                while not os.path.exists("go"):
                    time.sleep(0.02)
                import late
                sys.exit()
            while not os.path.exists(kind):
                time.sleep(0.02)
        """,
    )
    me.write("late.py", "print('uploaded')")
    assert "left running" in me.run("leave.py").stderr
    assert [alive(int(me.read(kind))) for kind in ("attached", "gpu", "uploader")] == [
        False,
        False,
        True,
    ]
    assert lab.claims() == []
    me.write("go")
    until(lambda: not lab.processes())
    assert "uploaded" in me.log()
    assert me.workspaces() == []


def test_closing_the_terminal_leaves_a_two_rank_job_running(me):
    needs.torch()
    me.write("save.py", SAVER)
    terminal = Terminal(me).type("tpython_ddp2 save.py 0 0\n").expect("started").expect("started")
    terminal.hang_up()
    assert me.job()["state"] == "running"
    me.write("go")
    me.run("wait", "last")
    assert me.log().count("saved after []") == 2


@pytest.mark.parametrize("victim", ["front", "keeper", "guard"])
def test_if_one_of_tpythons_processes_is_killed_the_others_end_the_job(me, lab, victim):
    job = me.start("hold.py")
    script, keeper = started_pid(job), me.record(1)["pid"]
    os.kill(
        {"front": job.pid, "keeper": keeper, "guard": psutil.Process(keeper).ppid()}[victim],
        signal.SIGKILL,
    )
    until(lambda: not lab.processes())
    assert not alive(script)
    assert me.job()["state"] == ("lost" if victim == "keeper" else "killed")
    assert (me.gpu_states()[0], me.workspaces()) == ("free", [])


def test_breakpoint_suspend_and_resize_work_on_a_terminal(me):
    me.write(
        "debug.py",
        """
        import os, sys
        print("terminal", sys.stdin.isatty(), sys.stdout.isatty(), os.getpid())
        breakpoint()
        print("done")
        """,
    )
    terminal = Terminal(me).type("tpython debug.py\n").expect("(Pdb) ")
    pid = int(re.search(r"terminal True True (\d+)", terminal.screen)[1])
    terminal.type("6 * 7\n").expect("42").type("\x1a").expect("Stopped").expect("ready$ ")
    until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    terminal.type("fg\n")
    until(lambda: psutil.Process(pid).status() != psutil.STATUS_STOPPED)
    terminal.resize(30, 123)
    terminal.type(
        "p [__import__('time').sleep(.01) for _ in iter(lambda: "
        "__import__('os').get_terminal_size()[0], 123)] and 0, 'wide'*2\n"
    )
    terminal.expect("widewide").type("c\n").expect("done")
    assert terminal.exit_code() == 0


def test_with_no_script_pythons_prompt_opens(me):
    terminal = Terminal(me).type("tpython --gpus 3\n").expect(">>> ")
    for _ in range(3):
        terminal.type("\x03").expect("KeyboardInterrupt").expect(">>> ")
    terminal.type("import os; os.environ['CUDA_VISIBLE_DEVICES']\n").expect("'3'").type("exit()\n")
    assert terminal.exit_code() == 0


def test_redraws_make_a_short_log_and_an_unflushed_print_reaches_it(me):
    me.write(
        "bar.py",
        """
        import os, sys, time
        for step in range(10000):
            sys.stderr.write(f"\\rstep {step}")
        sys.stderr.write("\\n")
        print("unflushed", end="")
        while not os.path.exists("go"):
            time.sleep(0.02)
        """,
    )
    terminal = Terminal(me).type("tpython bar.py\n").expect("unflushed")
    assert "\rstep 5000\rstep 5001" in terminal.screen
    until(lambda: "unflushed" in me.log())
    assert "step 9999\n" in me.log()
    assert len(me.log()) < 400


def test_a_full_log_disk_costs_one_warning(me):
    me.write("talk.py", "for line in range(5000): print(line)")
    result = me.run("--log_file", "/dev/full", "talk.py")
    assert result.stdout.endswith("4999\n")
    assert result.stderr.count("cannot write the log") == 1


def test_a_reader_that_leaves_does_not_end_the_job(me):
    me.write("talk.py", "for line in range(100000): print(line)")
    result = me.spawn("bash", "-o", "pipefail", "-c", "tpython --quiet talk.py | head -1").finish()
    assert (result.stdout, result.stderr) == ("0\n", "")
    assert "99999\n" in me.log()


def test_a_stalled_reader_holds_up_neither_job_nor_signals_and_loses_nothing(me):
    me.write("flood.py", "    print('x' * 20_000_000)" + SAVER)
    job = me.start("flood.py", "0", stdout=subprocess.PIPE)
    log = me.state / "jobs/1/log.txt"
    until(lambda: log.exists() and log.read_bytes().endswith(b"started\n"))
    job.signal(signal.SIGINT)
    me.run("wait", "1")
    assert job.process.stdout.read() == b"x" * 20_000_000 + b"\nstarted\nsaving\nsaved after [2]\n"
    job.finish()


def test_eight_jobs_start_while_the_usual_ports_are_taken(me, lab):
    needs.torch()
    lab.install(machines.runnable(16))
    with ExitStack() as stack:
        for port in (29400, 29500):
            with suppress(OSError):  # Then someone else has taken it.
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
        jobs = [me.start("probe.py", ddp=2) for _ in range(8)]
        worlds = [[rank["env"] for rank in probes(job.finish(patience=240).stdout)] for job in jobs]
    assert [[rank["WORLD_SIZE"] for rank in world] for world in worlds] == [["2", "2"]] * 8
    assert len({world[0]["TORCHELASTIC_RUN_ID"] + world[0]["MASTER_PORT"] for world in worlds}) == 8


def test_every_rank_uses_the_active_python(me):
    needs.torch()
    other = me.home / "other"
    me.spawn(BIN / "python", "-m", "venv", "--without-pip", other).finish()
    (packages,) = other.glob("lib/*/site-packages")
    (packages / "torch.pth").write_text(str(PACKAGES))
    me.write("bin/torchrun", "#!/bin/sh\nexit 9").chmod(0o755)
    env = {"PATH": f"{me.project}/bin:{other}/bin:/usr/bin:/bin"}
    ranks = probes(me.run("probe.py", ddp=2, env=env).stdout)
    assert [rank["python"] for rank in ranks] == [f"{other}/bin/python"] * 2


def test_modules_named_like_tpythons_own_break_nothing(me):
    for name in ("topology", "git", "json", "psutil", "pynvml"):
        me.write(f"{name}.py", f"WHOSE = 'my {name}'")
    me.write("main.py", "import topology, git, json; print(topology.WHOSE, git.WHOSE, json.WHOSE)")
    me.commit()
    env = {"PYTHONPATH": f"{me.project}:."}
    assert me.run("main.py", env=env).stdout == "my topology my git my json\n"
    me.run("wait", me.queue("main.py", env=env), env=env)


def test_the_users_thread_count_is_kept(me):
    assert me.probe("probe.py", env={"OMP_NUM_THREADS": "7"})["env"]["OMP_NUM_THREADS"] == "7"
    assert me.probe("-c", "none", "probe.py")["cpus"] == sorted(os.sched_getaffinity(0))


def test_ranks_save_within_the_grace_time_or_are_killed(me):
    needs.torch()
    me.write("save.py", SAVER)
    for grace, pause, saves in (("60s", "3", 2), ("1s", "600", 0)):
        job = me.start("--grace", grace, "save.py", pause, pause, ddp=2).wait_for("started", 2)
        me.run("kill", "last")
        assert job.finish(None).stdout.count("saved after [15]") == saves
        assert me.job()["state"] == "killed"
        assert ("grace time" in me.job()["reason"]) == (not saves)


def test_kill_after_stops_a_job_and_retries_repeat_a_failure(me):
    me.run("--kill_after", "0.3s", "--retries", "5", "hold.py", code=-signal.SIGTERM)
    assert (me.job()["state"], me.job()["attempts"]) == ("killed", 1)
    me.run("exec", "--retries", "5", "sh", "-c", "echo >>tries; [ $(wc -l <tries) = 3 ]")
    assert (me.job()["state"], me.job()["attempts"]) == ("succeeded", 3)


def test_a_job_may_launch_and_queue_jobs_of_its_own(me):
    result = me.run(
        "exec", "--gpus", "5", "--", "sh", "-c", "tpython probe.py && tpython --queue probe.py"
    )
    assert probes(result.stdout)[0]["gpus"] == "5"
    assert "left running" not in result.stderr
    me.run("wait", "3")


def test_tpythons_words_start_a_line_of_their_own(me):
    result = me.run("exec", "sh", "-c", "printf unfinished >&2")
    assert "unfinished\ntpython: job 1 succeeded" in result.stderr
    assert "unfinished\ntpython: job 1 succeeded" in me.log()


@pytest.mark.parametrize("launcher", ["torchrun", "direct"])
def test_ranks_that_were_told_to_stop_are_not_reported_as_a_crash(me, launcher):
    needs.torch()
    job = me.start("--launcher", launcher, "hold.py", ddp=2).wait_for("started", 2)
    me.run("kill", "last")
    assert "Traceback" not in job.finish(-signal.SIGTERM).stderr
    assert "exited with code" not in job.stderr


def test_no_zombie_sits_beside_a_running_job(me):
    job = me.start("hold.py").wait_for("started")
    until(lambda: all(alive(child.pid) for child in psutil.Process(job.pid).children()))
    me.write("go")
    job.finish()


def test_a_suspended_job_is_listed_as_such(me):
    terminal = Terminal(me).type("tpython hold.py\n").expect("started")
    terminal.type("\x1a").expect("Stopped")
    until(lambda: me.job()["reason"] == "suspended with Ctrl-Z")
    terminal.type("fg\n")
    until(lambda: me.job()["reason"] == "")
    me.write("go")
    me.reaches(1, "succeeded")
