"""Queued and packed jobs."""

import gzip
import json
import os
import shutil
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from bed import machines
from bed.lab import AWKWARD, BIN, PACKAGES, probes, until

# Takes memory late, and notes who else is on the GPU then.
USER = """
    import glob, os, sys, time, simgpu
    time.sleep(0.2)
    gpu = simgpu.claim(int(sys.argv[1]), int(sys.argv[2]))
    time.sleep(float(sys.argv[3]))
    others = glob.glob(f"{os.environ['SIMGPU_DIR']}/gpu/{gpu}/procs/[0-9]*")
    print("together", sum(bool(simgpu.start_time(os.path.basename(path))) for path in others))
"""


@pytest.fixture
def one_gpu(me, lab):
    lab.install(machines.runnable(1))
    me.write("use.py", USER)
    return me


def note(me, label, *flags):
    return me.run("exec", "--queue", *flags, "sh", "-c", f"echo {label} >>order").stdout.strip()


def together(me, job_id):
    return int(me.log(job_id).rpartition("together ")[2].split()[0])


def test_a_queued_job_has_its_submitters_surroundings(one_gpu, lab):
    me, other = one_gpu, one_gpu.home / "other"
    me.spawn(BIN / "python", "-m", "venv", "--without-pip", other).finish()
    me.queue("hold.py")
    me.write("sub/probe.py", me.read("probe.py"))
    env = {"FOO": "1", "MY_KEY": "k", "PATH": f"{other}/bin:/usr/bin:/bin"}
    ids = [
        me.queue("probe.py", *AWKWARD, env=env, cwd="sub", umask=0o027),
        me.queue("probe.py", umask=0o002),
    ]
    until(lambda: "no GPU is free" in me.job()["reason"])
    me.write("probe.py", "raise SystemExit('edited')")
    me.write("go")
    me.run("wait", *ids)
    first, second = (probes(me.log(job_id))[0] for job_id in ids)
    assert first["args"] == AWKWARD
    assert (first["python"], first["cwd"], first["umask"]) == (
        f"{other}/bin/python",
        f"{me.project}/sub",
        0o027,
    )
    assert (first["env"]["FOO"], first["env"]["MY_KEY"]) == ("1", "k")
    assert (second["env"].get("FOO"), second["python"], second["umask"]) == (
        None,
        f"{BIN}/python",
        0o002,
    )
    until(lambda: not lab.processes())


@pytest.mark.parametrize("config", ["run.yaml", "../outside.yaml"])
def test_each_job_reads_the_config_that_it_was_submitted_with(me, config):
    me.write(
        "main.py",
        "import sys; print('read', open(sys.argv[2]).read()); open(sys.argv[4], 'a').write('+')",
    )
    ids = []
    for version in ("one", "two"):
        me.write(config, version)
        me.write("result.yaml", version)
        ids.append(me.queue("--hold", "main.py", "--config", config, "--out", "result.yaml"))
    for job_id, version in zip(ids, ("one", "two"), strict=True):
        me.run("release", job_id)
        me.run("wait", job_id)
        assert f"read {version}" in me.log(job_id)
    assert str((me.project / config).resolve()) in me.job(ids[0])["changed_configs"]
    assert me.read("result.yaml") == "two++"
    assert "read one" in me.run("rerun", ids[0], "--wait").stdout


def test_priority_hold_and_after_order_the_queue(one_gpu):
    me = one_gpu
    me.queue("hold.py")
    me.reaches(1, "running")
    low, held = note(me, "low", "--priority", "low"), note(me, "held")
    after = note(me, "after", "--after", low, "--priority", "urgent")
    note(me, "standard")
    note(me, "high", "--priority", "high")
    me.run("hold", held)
    until(lambda: me.job(after)["reason"] == f"after job {low}")
    me.write("go")
    me.run("wait", after)
    assert me.job(held)["state"] == "held"
    me.run("release", held)
    me.run("wait", held)
    assert me.read("order").split() == ["high", "standard", "low", "after", "held"]


def test_after_sees_the_outputs_and_is_skipped_by_a_failure(me):
    me.write("make.py", "import hold; open(__file__ + '.out', 'w').write('made')")
    me.write(
        "take.py",
        "assert open(__file__.replace('take.py', 'make.py.out')).read() == 'made'; "
        "raise SystemExit(3)",
    )
    me.queue("make.py")
    me.queue("--after", "1", "take.py")
    me.queue("--after", "2", "probe.py")
    me.queue("--after", "3", "probe.py")
    me.write("go")
    me.run("wait", "4", code=125)
    assert [(job["state"], job["exit_code"]) for job in me.jobs()] == [
        ("succeeded", 0),
        ("failed", 3),
        ("skipped", None),
        ("skipped", None),
    ]
    assert me.workspaces() == []


def test_killing_the_dispatcher_loses_and_repeats_nothing(me, lab):
    lab.install(machines.runnable(2))
    for job_id in (me.queue("hold.py"), me.queue("hold.py")):
        me.reaches(job_id, "running")
    ids = [note(me, label) for label in "abcde"]
    os.kill(until(me.dispatcher), signal.SIGKILL)
    me.write("go")
    until(lambda: (me.project / "order").exists() and len(me.read("order").split()) == 5)
    me.run("wait", 1, 2, *ids)
    assert sorted(me.read("order").split()) == list("abcde")


def test_the_queue_survives_a_reboot(one_gpu, lab):
    me = one_gpu
    me.reaches(me.queue("hold.py"), "running")
    waiting = note(me, "ran")
    processes = until(lambda: me.dispatcher() and lab.processes())
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            process.send_signal(number)
    until(lambda: not lab.processes())
    me.run("wait", waiting)
    assert (me.read("order"), me.job(1)["state"]) == ("ran\n", "lost")


def test_a_large_job_is_not_starved_and_one_without_gpus_starts_at_once(me, colleague, lab):
    lab.install(machines.runnable(4))
    me.write("stream.txt", "".join(f"sleep 0.{3 + at % 5}\n" for at in range(400)))
    me.run("sweep", "stream.txt")
    me.reaches(1, "succeeded")
    large = colleague.queue("--ngpus", "4", "hold.py")
    colleague.reaches(large, "running")
    me.run("wait", note(me, "cpu", "--gpus", "none"))
    assert sum(job["state"] == "queued" for job in me.jobs()) > 300
    me.run("kill", "stream")
    assert {job["state"] for job in me.jobs()} == {"succeeded", "killed"}


def test_declared_memory_is_booked_before_it_is_used(one_gpu):
    me = one_gpu
    me.write(
        "ten.toml",
        "command = 'use.py 5000 10 1'\n[launch]\ngpu_mem = '5G'\n[grid]\nn = [0,1,2,3,4,5,6,7,8,9]",
    )
    me.run("sweep", "ten.toml", "--wait")
    assert max(together(me, job_id) for job_id in range(1, 11)) == 4


def test_usable_gpu_mem_limits_packing(one_gpu):
    me = one_gpu
    me.settings("usable_gpu_mem = '11019M'")
    ids = [me.queue("--gpus", "0", "--gpu_mem", "5G", "hold.py") for _ in range(3)]
    until(lambda: "GPU 0 is reserved" in me.job(ids[2])["reason"])
    assert [me.job(job_id)["state"] for job_id in ids] == ["running", "running", "queued"]


def test_per_gpu_shares_among_so_many_and_an_exclusive_job_runs_alone(one_gpu):
    me = one_gpu
    me.write("five.txt", "python use.py 100 10 1\n" * 5)
    me.run("sweep", "five.txt", "--per_gpu", "3")
    alone = me.queue("use.py", 100, 10, 0.5)
    late = me.queue("--per_gpu", "3", "use.py", 100, 10, 0)
    me.run("wait", "five", alone, late)
    assert (max(together(me, job_id) for job_id in range(1, 6)), together(me, alone)) == (3, 1)


def test_packed_jobs_divide_the_gpus_cores(me, lab):
    cpus = sorted(set(machines.real_cpus()))
    lab.install(machines.server(sockets=1, cores=len(cpus), threads=1, homes=[0], cpus=cpus))
    for _ in cpus:
        me.start("--per_gpu", len(cpus), "hold.py").wait_for("started")
    assert [job["cpus"] for job in me.jobs()] == list(map(str, cpus))


def test_auto_measures_packs_and_then_starts_the_lightest_first(one_gpu):
    me = one_gpu
    me.settings("settle_time = '0.3s'")
    me.write(
        "auto.toml",
        "command = 'use.py {mib} 20 2'\n[launch]\ngpu_mem = 'auto'\n[grid]\nmib = [5000, "
        "4000, 3000]",
    )
    me.run("sweep", "auto.toml", "--wait")
    assert max(together(me, job_id) for job_id in (1, 2, 3)) > 1
    me.run("sweep", "auto.toml", "--wait", "--again", "--max_parallel", "1")
    assert sorted((4, 5, 6), key=lambda job_id: me.job(job_id)["started"]) == [6, 5, 4]


def test_under_auto_a_job_that_runs_out_of_memory_in_company_is_retried_alone(one_gpu):
    me = one_gpu
    me.settings("settle_time = '0.2s'")
    me.write(
        "small.py",
        "import simgpu, sys; simgpu.claim(int(sys.argv[1])); del sys.argv[1]; import hold",
    )
    me.queue("--gpu_mem", "auto", "small.py", 5000)
    greedy = me.queue("--gpu_mem", "auto", "small.py", 22000)
    until(lambda: "once more, alone" in me.log(greedy))
    me.write("go")
    me.run("wait", greedy)
    assert me.job(greedy)["attempts"] == 2


@pytest.fixture
def inbox():
    """A notification server on loopback. Under /slow it does not answer; /broken fails."""
    received, over = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(
                json.loads(self.rfile.read(int(self.headers["Content-Length"])))["title"]
            )
            if "slow" in self.path:
                over.wait()
            self.send_response(500 if "broken" in self.path else 200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"json://user:s3cr3t-s3cr3t@127.0.0.1:{server.server_port}", received
        over.set()
        server.shutdown()


def test_notifications_tell_of_the_real_end_and_keep_their_secret(me, inbox):
    url, received = inbox
    me.run(
        "exec",
        "--notify",
        f"{url}/slow?rto=600",
        "--retries",
        "2",
        "--name",
        "flaky",
        "false",
        code=1,
    )
    until(lambda: received)
    me.write(
        "two.toml",
        f"command = 'exec test {{n}} = 1'\n[launch]\nnotify = '{url}'\n[grid]\nn = [1, 2]",
    )
    output = me.run("sweep", "two.toml", "--wait", code=1)
    until(lambda: len(received) == 3)
    assert sorted(received) == [
        "tpython: flaky failed",
        "tpython: sweep two ended: 1 succeeded, 1 failed",
        "tpython: sweep two submitted",
    ]
    shown = output.stdout + output.stderr + me.run("show", "1", "--json").stdout
    assert "s3cr3t" not in shown + me.spawn("grep", "-rl", "s3cr3t", me.state).finish(None).stdout


def test_one_string_may_hold_two_urls_and_a_failure_is_logged(me, inbox):
    url, received = inbox
    me.run("--notify", f"{url}/fine,{url}/broken", "probe.py")
    until(lambda: "a notification was not delivered" in me.log())
    assert received == ["tpython: probe.py succeeded"] * 2
    assert "127.0.0.1" not in me.log().partition("job 1 succeeded")[2]
    assert "does not understand" in me.refused("--notify", "json://[", "probe.py", code=2)


@pytest.mark.parametrize(
    "form",
    [
        'launch = { notify = "URL", quiet = true }',
        """[launch]\n"notify" = ['URL', \"\"\"URL/2\"\"\"]""",
        "# launch.notify = 'URL'\n[collections.other.launch]\nnotify = 'URL'",
    ],
)
def test_a_sweeps_url_is_not_stored_however_it_is_written(me, inbox, form):
    url, _ = inbox
    start = "command = 'exec test {notify} = 1'\ngrid.notify = [1, 2]\n"
    me.write("s.toml", start + form.replace("URL", url))
    me.run("sweep", "s.toml", "--archive", code=1)
    (archive,) = me.project.glob("s-*.tar.gz")
    assert b"s3cr3t" not in gzip.decompress(archive.read_bytes())
    assert me.spawn("grep", "-rl", "s3cr3t", me.state).finish(1).stdout == ""
    assert "1 already succeeded" in me.run("sweep", "--resume", "s", "--wait", code=1).stderr


def test_running_and_queued_jobs_outlast_an_upgrade(me, inbox):
    me.spawn(BIN / "python", "-m", "venv", "--without-pip", "../venv").finish()
    (installed,) = me.home.glob("venv/lib/*/site-packages")
    (installed / "libraries.pth").write_text(f"{PACKAGES}\n")
    for package in ("tpython", "topology"):
        shutil.copytree(PACKAGES / package, installed / package)
    me.write("exp/code/resume.py", "print('saved code')")
    meta = '__WRITE_META_SEP____START_META__{"exp_name": "exp"}__END_META__'
    me.write("resume.py", f"'--write_metas'; print({meta!r})")
    me.write("s.toml", "command = 'resume.py'")
    old = (me.home / "venv/bin/python", installed / "tpython/__main__.py")
    me.spawn(*old, "--queue", "--gpus", "0", "--notify", inbox[0], "hold.py").finish()
    me.spawn(*old, "sweep", "s.toml", "--gpus", "0").finish()
    me.reaches(1, "running")
    for module in installed.rglob("*.py"):
        module.write_text("raise ImportError('another release')")
    me.write("go")
    me.run("wait", "1", "2")
    assert "saved code\n" in me.log(2)
    until(lambda: not me.workspaces())


def test_the_dispatcher_leaves_if_an_expected_sweep_does_not_come(me, lab):
    me.write("lines.txt", "true")
    me.refused("sweep", "lines.txt", "--log_file", "/proc/none/log", code=125)
    until(lambda: not lab.processes())
    assert (me.jobs(), list(me.state.glob("hosts/*/queue/changes"))) == ([], [])
    me.run("sweep", "lines.txt", "--wait")
