"""A launch on another server behaves as one here, and harms nothing that is there."""

import os
import random
import re
import signal
import subprocess
import time

import pytest
from bed.lab import AWKWARD, BIN, probes, until
from bed.servers import cut, in_every_layout, logins_of
from bed.terminal import Terminal

COUNT_INTERRUPTS = """
    import signal, time
    seen = []
    signal.signal(signal.SIGINT, lambda *_: seen.append(1))
    print("started")
    while not seen:
        time.sleep(0.02)
    time.sleep(1)
    print(f"got {len(seen)}.")
"""


@in_every_layout
def test_arguments_arrive_byte_for_byte(me, servers):
    seen = me.probe("--host", "s3", "--gpus", "1", "probe.py", *AWKWARD)
    assert (seen["args"], seen["gpus"]) == (AWKWARD, "1")
    assert seen["file"] == str(servers["s3"].project / "probe.py")
    assert seen["cwd"] == str(servers["s3"].project)
    assert me.json("jobs", "--host", "local")["hosts"][0]["jobs"] == []
    assert me.run("exec", "--host", "s1", "--", "hostname").stdout == "s1\n"
    assert me.run("exec", "--host", "s1", "--", "python", "-c", "print(6 * 7)").stdout == "42\n"
    assert me.run("--host", "s1", "-m", "probe").stdout.startswith('{"args"')


@pytest.mark.parametrize("code", [0, 1, 125, 255, -signal.SIGTERM])
def test_streams_stay_apart_and_the_exit_code_is_the_jobs(me, servers, code):
    ending = f"sys.exit({code})" if code >= 0 else f"os.kill(os.getpid(), {-code})"
    copy = "sys.stdout.buffer.write(sys.stdin.buffer.read()); print('aside', file=sys.stderr)"
    me.write("copy_.py", f"import os, sys; {copy}; sys.stdout.flush(); {ending}")
    (me.home / "input").write_bytes(data := random.Random(0).randbytes(1 << 20))
    with (me.home / "input").open("rb") as stdin:
        result = me.run("--host", "s3", "--quiet", "copy_.py", stdin=stdin, code=code)
    assert os.fsencode(result.stdout) == data
    assert result.stderr.startswith("aside\n")


def test_a_job_that_reads_nothing_leaves_stdin_to_a_loop(me, servers):
    loop = "printf 'a\\nb\\n' | while read x; do tpython --host s1 probe.py $x; done"
    output = me.spawn("bash", "-c", loop).finish().stdout
    assert [probe["args"] for probe in probes(output)] == [["a"], ["b"]]


@in_every_layout
def test_todays_code_runs_and_stays_frozen(me, servers):
    me.write("late.py", "WORD = 'committed'")
    me.write("gone.py")
    me.write("main.py", "import hold, late, new; print(late.WORD)")
    me.commit()
    me.write("late.py", "WORD = 'edited'")
    me.write("new.py")
    first = me.start("--host", "s1", "main.py").wait_for("started")
    me.write("late.py", "WORD = 'second'")
    (me.project / "gone.py").unlink()
    second = me.start("--host", "s1", "main.py").wait_for("started")
    servers["s1"].write("go")
    assert [run.finish().stdout.split()[-1] for run in (first, second)] == ["edited", "second"]
    assert "No module" in me.run("--host", "s1", "-m", "gone", code=1).stderr
    assert "+WORD = 'second'" in me.run("diff", "s1:1", "s1:2", code=None).stdout
    assert me.run("rerun", "s1:1").stdout.split()[-1] == "edited"
    servers["s2"].write("go")
    assert me.run("rerun", "s1:1", "--host", "s2").stdout.split()[-1] == "edited"
    assert me.run("rerun", "s1:1", "--fresh_code").stdout.split()[-1] == "second"
    me.write("go")
    me.run("main.py")
    assert me.run("rerun", "last", "--host", "s2").stdout.split()[-1] == "second"


def test_the_terminal_has_a_debugger_a_size_and_one_interrupt(me, servers):
    me.write("debug.py", "import os; x = 41; breakpoint()\nprint(os.get_terminal_size())")
    me.write("count.py", COUNT_INTERRUPTS)
    terminal = Terminal(me).type("tpython --host s3 debug.py\n").expect("(Pdb) ")
    terminal.resize(30, 100)
    terminal.type("p x + 1\n").expect("42").type("c\n").expect("columns=100, lines=30")
    assert terminal.exit_code() == 0
    for ending in ("", " </dev/null", " </dev/null 2>&1 | (trap '' INT; cat)"):
        terminal.type(f"tpython --host s3 count.py{ending}\n").expect("started")
        assert terminal.type("\x03").expect("got 1.").exit_code() == 0
    terminal.type("tpython --host s3 hold.py\n").expect("started").type("\x1a").expect("Stopped")
    terminal.type("fg\n").expect("hold.py")
    time.sleep(0.5)
    assert terminal.type("\x03").expect("KeyboardInterrupt").exit_code() == 130


def test_signals_without_a_terminal_reach_the_job_once(me, servers):
    me.write("count.py", COUNT_INTERRUPTS)
    running = me.start("--host", "s1", "count.py").wait_for("started")
    os.killpg(running.pid, signal.SIGINT)
    assert "got 1." in running.finish().stdout
    running = me.start("--host", "s1", "hold.py").wait_for("started")
    running.signal(signal.SIGTERM)
    running.finish(-signal.SIGTERM)
    assert servers["s1"].claims() == []


def test_it_reads_the_data_there_and_the_config_from_here(me, servers):
    me.write(
        "train.py",
        """
        import pathlib, sys, helper
        print(open("data/a.txt").read(), (pathlib.Path(__file__).parent / "data/a.txt").read_text())
        print(open(sys.argv[1]).read(), open("conf/base.yaml").read(), helper.WORD)
        open("result.txt", "w").write("done")
        """,
    )
    me.write("helper.py", "WORD = 'ours'")
    me.write("conf/base.yaml", "base-ours")
    me.write("../run.yaml", "run-ours")
    me.commit()
    server = servers["s2"]
    theirs = {name: f"# their {name}" for name in ("train.py", "helper.py", "conf/base.yaml")}
    theirs |= {"data/a.txt": "rows", "notes.py": "# mine", "../run.yaml": "theirs"}
    for name, content in theirs.items():
        server.write(name, content)
    for _ in range(2):
        output = me.run("--host", "s2", "train.py", "../run.yaml").stdout
        assert output == "rows rows\nrun-ours base-ours ours\n"
    assert {name: server.read(name) for name in theirs} == theirs
    me.spawn("sh", "-c", me.job("s2:2")["fetch"]).finish()
    assert (me.read("result.txt"), me.read("helper.py")) == ("done", "WORD = 'ours'")


def test_a_file_that_the_user_edits_there_is_theirs_from_then_on(me, servers):
    for name in ("a.py", "b.py"):
        me.write(name, "first")
    me.run("--host", "s1", "probe.py")
    for name in ("a.py", "b.py"):
        servers["s1"].write(name, "mine!")
    me.write("a.py", "second")
    (me.project / "b.py").unlink()
    me.run("--host", "s1", "probe.py")
    assert [servers["s1"].read(name) for name in ("a.py", "b.py")] == ["mine!", "mine!"]


@pytest.mark.parametrize("in_git", [True, False])
def test_secrets_and_data_travel_only_when_asked(me, servers, in_git):
    if in_git:
        me.write(".gitignore", "local.yaml")
        me.commit()
        me.write("local.yaml", "private-0")
    for name in (".env", "secrets.yaml", "id_rsa", "data/rows.json", "data/x.csv", "model.pt"):
        me.write(name, "private-1")
    env = {"WANDB_API_KEY": "private-2", "ASKED": "wanted"}
    seen = me.probe("--host", "s1", "--env", "ASKED", "probe.py", env=env)
    assert (seen["env"]["ASKED"], "WANDB_API_KEY" in seen["env"]) == ("wanted", False)
    files = [path for path in servers["s1"].home.rglob("*") if path.is_file()]
    assert [path for path in files if b"private-" in path.read_bytes()] == []
    me.write(".tpython.toml", '[workspace]\ncopy = ["data/rows.json"]')
    assert me.run("exec", "--host", "s1", "--", "cat", "data/rows.json").stdout == "private-1"


def test_roots_and_python_say_where_things_are(me, servers):
    server = servers["s1"]
    subprocess.run([BIN / "python", "-m", "venv", "--without-pip", server.home / "env"], check=True)
    servers.settings(
        s1='python = "~/env/bin/python"\nroots = { "~/project" = "~/disk/p" }',
        s2='python = "~/env/bin/python"',
    )
    me.write("sub/run.py", me.read("probe.py"))
    me.commit()
    seen = me.probe("--host", "s1", "run.py", cwd="sub")
    assert seen["cwd"] == f"{server.home}/disk/p/sub"
    assert seen["python"] == f"{server.home}/env/bin/python"
    assert "no Python at ~/env/bin/python" in me.refused("--host", "s2", "probe.py", code=125)


def test_a_python_under_the_home_is_the_servers_own_also_in_a_rerun(me, servers):
    homes = {"s1": servers["s1"].home / "env", "s2": servers["s2"].home / "other"}
    for prefix in (*homes.values(), servers["s2"].home / "env"):
        subprocess.run([BIN / "python", "-m", "venv", "--without-pip", prefix], check=True)
    servers.settings(s1='python = "~/env/bin/python"', s2='python = "~/other/bin/python"')
    assert me.probe("--host", "s1", "probe.py")["python"] == f"{homes['s1']}/bin/python"
    assert me.probe("rerun", "s1:1", "--host", "s2")["python"] == f"{homes['s2']}/bin/python"
    seen = me.probe("--host", "s2", "--python", me.home / "env", "probe.py")
    assert seen["python"] == f"{servers['s2'].home}/env/bin/python"


def test_a_rerun_with_fresh_code_or_on_another_server_keeps_its_conda_environment(me, servers):
    conda = '#!/bin/sh\nname=$3; shift 3; CONDA_PREFIX=/$(hostname)/$name exec "$@"\n'
    for server in servers:
        server.write("../conda", conda).chmod(0o755)
        server.write("../.profile", "export CONDA_EXE=~/conda")
    me.run("--host", "s1", "--conda_env", "ssl", "probe.py")
    for flags, prefix in ((["--fresh_code"], "/s1/ssl"), (["--host", "s2"], "/s2/ssl")):
        assert me.probe("rerun", "s1:1", *flags)["env"].get("CONDA_PREFIX") == prefix


@in_every_layout
def test_the_printed_command_runs_there(me, servers):
    me.run("--host", "s1", "probe.py")
    command = me.run("--host", "s1", "--basic", "--gpus", "1", "probe.py", "a b", "it's").stdout
    (servers["s1"].home / ".bashrc").write_text("")  # What it prints would precede the probe.
    (seen,) = probes(me.spawn("bash", "-c", command).finish().stdout)
    assert (seen["args"], seen["gpus"]) == (["a b", "it's"], "1")
    script = me.run("--host", "s1", "--taskset_debug", "probe.py", "x").stdout
    server = servers["s1"]
    (seen,) = probes(server.start("bash", server.write("../saved.sh", script)).finish().stdout)
    assert (seen["args"], seen["cwd"]) == (["x"], str(server.project))


@in_every_layout
def test_a_cut_leaves_the_job_running_and_every_verb_finds_it(me, servers):
    me.write("job.py", "import hold, sys; print('ended'); sys.exit(7)")
    running = me.start("--host", "s2", "job.py").wait_for("started")
    cut(running)
    assert "tpython attach s2:1" in running.finish(125).stderr
    assert me.job("s2:1")["state"] == "running"
    assert "started" in me.log("s2:1")
    following = [me.start(*words, "s2:1") for words in (["attach"], ["wait"], ["logs", "-f"])]
    following[0].wait_for("started")
    servers["s2"].write("go")
    assert "ended" in following[0].finish(7).stdout
    following[1].finish(7)
    assert "ended" in following[2].finish(None).stdout
    me.run("rerun", "s2:1", code=7)
    assert "s2" in me.refused("show", "s2:99", code=2)


def test_a_server_that_falls_silent_ends_the_session_but_not_the_job(me, servers):
    servers.settings('host_timeout = "3s"')
    running = me.start("--host", "s1", "hold.py").wait_for("started")
    servers["s1"].freeze()
    assert "tpython attach s1:1" in running.finish(125).stderr
    servers["s1"].thaw()
    assert me.job("s1:1")["state"] == "running"


@in_every_layout
def test_queued_work_is_steered_from_here(me, servers):
    assert me.run("reserve", "--host", "s1", "--ngpus", "2", "--for", "1h").stdout.count("s1:1")
    assert me.run("--host", "s1", "--queue", "probe.py").stdout == "s1:2\n"
    assert me.run("--host", "any", "--queue", "--after", "s1:2", "probe.py").stdout == "s1:3\n"
    assert me.probe("--host", "s1", "--reservation", "s1:1", "probe.py")["gpus"] in ("0", "1")
    me.run("hold", "s1:2")
    me.run("update", "s1:2-3", "--priority", "high")
    assert [job["state"] for job in me.json("jobs", "s1:2", "s1:3")["jobs"]] == ["held", "queued"]
    me.run("kill", "s1:1")
    me.run("release", "s1:2")
    me.run("wait", "s1:2", "s1:3")
    assert "own server" in me.refused("--host", "s2", "--after", "s1:2", "probe.py", code=2)


def test_a_cut_at_any_moment_leaves_no_unnamed_job_and_none_twice(me, servers):
    me.write("mark.py", "import sys; open('ran', 'a').write(sys.argv[1] + '\\n')")
    start = time.monotonic()
    me.run("--host", "s1", "--queue", "mark.py", "whole")
    span, chance, told = time.monotonic() - start, random.Random(0), {}
    for number in map(str, range(16)):
        running = me.start("--host", "s1", *["--queue"] * (int(number) % 2), "mark.py", number)
        time.sleep(chance.uniform(0.3, 1.2) * span)
        for login in logins_of(running):
            login.kill()
        told[number] = running.finish(None).stdout + running.stderr
        assert running.code in (0, 125), told[number]
    until(lambda: not any("_step serve" in line for line in servers["s1"].programs()))
    me.run("wait", "s1:1-99", code=None)
    jobs = me.json("jobs", "--host", "s1", "--all")["hosts"][0]["jobs"]
    for job in (job for job in jobs if job["id"] > 1):
        number = me.job(f"s1:{job['id']}")["command"][-1]
        assert re.search(rf"s1:{job['id']}\b", told[number]), told[number]
    ran = servers["s1"].read("ran").split()
    assert len(ran) == len(set(ran))


@in_every_layout
def test_any_goes_where_there_is_room(me, servers, layout):
    me.lab.remove_gpus()
    servers["s1"].occupy(0, 1)
    servers["s2"].occupy(0)
    me.write("name.py", "import socket; print(socket.gethostname())")
    assert me.run("--host", "any", "--ngpus", "2", "name.py").stdout == "s3\n"
    servers["s3"].power_off()
    assert me.run("--host", "any", "name.py").stdout == "s2\n"
    message = me.refused("--host", "any", "--ngpus", "2", "name.py", code=125)
    s1 = "local:" if layout.endswith("s1") else "s1:"
    assert all(words in message for words in (s1, "s2:", "cannot reach s3", "--queue"))
    me.run("--host", "s1", "--queue", "--ngpus", "2", "name.py")
    assert me.run("--host", "any", "--queue", "--ngpus", "2", "name.py").stdout.startswith("s2:")


def test_any_goes_on_after_losing_a_race(me, servers):
    servers["s2"].occupy(0)
    folder = servers.folder  # The third login is the launch. It waits until s1 has been taken.
    count = f"echo >>{folder}/logins; [ $(wc -l <{folder}/logins) = 3 ] && touch {folder}/held"
    servers.before_each_login(f"{count} && until [ -e {folder}/go ]; do sleep 0.02; done")
    running = me.start("exec", "--host", "s1,s2", "--", "hostname")
    until((folder / "held").exists)
    servers["s1"].occupy(0, 1)
    (folder / "go").touch()
    assert running.finish().stdout == "s2\n"
    assert "Trying the next server" in running.stderr


def test_a_closed_terminal_leaves_a_prompt_to_attach_to(me, servers):
    me.write("debug.py", "x = 41; breakpoint()\nraise SystemExit(3)")
    Terminal(me).type("tpython --host s3 debug.py\n").expect("(Pdb) ").hang_up()
    terminal = Terminal(me).type("tpython attach s3:1\n").expect("(Pdb) ")
    assert terminal.type("p x + 1\n").expect("42").type("\x1c").exit_code() == 0
    assert me.job("s3:1")["state"] == "running"
    terminal.type("tpython attach s3:1\n").expect("(Pdb) ").type("c\n")
    assert terminal.exit_code() == 3


def test_a_job_does_not_take_input_that_was_cut_off_for_the_whole(me, servers):
    source = "import sys\nfor line in sys.stdin: print('read', line, flush=True)\nprint('total')"
    me.write("count.py", source)
    job = me.start("--host", "s1", "count.py", stdin=subprocess.PIPE)
    job.process.stdin.write(b"1\n")
    job.process.stdin.flush()
    cut(job.wait_for("read 1"))
    job.finish(125).process.stdin.close()
    me.reaches("s1:1", "killed")
    assert "total" not in me.log("s1:1")
