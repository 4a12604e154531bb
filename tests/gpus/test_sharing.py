"""Several people on one server, with no daemon."""

import json
import os
import random
import signal
import time
from contextlib import suppress

import pytest
from bed import machines, simgpu
from bed.lab import alive, probes, until
from bed.terminal import Terminal

from tpython.base import locks


def gpus_of(job):
    return job.wait_for("started").stdout.split()[2]


def test_nine_jobs_at_once_get_eight_gpus_and_one_refusal(me):
    jobs = [me.start("hold.py") for _ in range(9)]
    until(lambda: all("started" in job.stdout or job.code for job in jobs))
    (refused,) = (job for job in jobs if job.code)
    assert (refused.code, "no GPU is free" in refused.stderr) == (125, True)
    assert sorted(gpus_of(job) for job in jobs if not job.code) == list("01234567")
    waiter = me.start("--wait", "probe.py").wait_for("waits: no GPU is free")
    me.write("go")
    assert probes(waiter.finish().stdout)


def test_an_outside_process_makes_a_gpu_busy_and_is_named(me, colleague, lab):
    lab.occupy(colleague, 3, 300)
    lab.occupy(colleague, 4, 900, "G", "Xorg")
    assert me.probe("--ngpus", "7", "probe.py")["gpus"] == "0,1,2,4,5,6,7"
    message = me.refused("--gpus", "3", "probe.py", code=125)
    assert "GPU 3 is in use by nobody" in message
    assert "Free now: 0 1 2 4 5 6 7." in message
    assert (
        me.json("status")["gpus"][3].items()
        >= {"state": "busy", "users": ["nobody"], "memory_used_mib": 300}.items()
    )
    assert me.probe("--gpus", "3", "--force", "probe.py")["gpus"] == "3"


def test_ones_own_work_may_be_joined_but_not_by_a_job_that_waits(me):
    me.start("--gpus", "2", "hold.py").wait_for("started")
    assert "joining your own work" in me.run("--gpus", "2", "probe.py").stderr
    waiter = me.start("--gpus", "2", "--wait", "probe.py").wait_for("waits: GPU 2 is reserved")
    me.run("kill", "last")
    waiter.finish(-signal.SIGTERM)
    assert me.job()["state"] == "killed"


def test_two_users_racing_for_one_gpu_never_overlap(me, colleague, lab):
    mark = lab.shared / "in-use"
    script = f"mkdir {mark} || exit 9; sleep 0.02; rmdir {mark}"
    for _ in range(50):
        pair = [
            u.start("exec", "-n", "0", "--gpus", "0", "sh", "-c", script, umask=0o077)
            for u in (me, colleague)
        ]
        assert sorted(job.finish(None).code for job in pair) in ([0, 0], [0, 125])


def test_a_colleague_can_neither_stop_a_job_nor_read_about_it(me, colleague, lab):
    job = me.start("hold.py", "go", "--private-argument", env={"PLAIN": "private-value"}, umask=0)
    job.wait_for("started")
    assert f"reserved by {me.name} (job 1, hold.py)" in colleague.refused(
        "--gpus", "0", "probe.py", code=125
    )
    colleague.refused("kill", "1", code=2)
    colleague.run("kill", "1", env={"TPYTHON_HOME": str(me.state)}, code=None)
    assert (
        colleague.spawn("grep", "-rs", "private-", lab.shared, me.state).finish(None).stdout == ""
    )
    (claim,) = lab.claims()
    for attempt in (f"rm -f {claim}", f"echo >{claim}", f"touch {claim.parent}/forged.claim"):
        assert colleague.spawn("sh", "-c", attempt).finish(None).code
    assert job.code is None


def locked(path, content):
    file = path.open("wb", buffering=0)
    file.write(content)
    locks.take(file.fileno())
    return file


def test_malformed_claims_neither_crash_nor_hang_nor_drive_the_terminal(me, lab):
    folder = lab.shared / "tpython-1-odd"
    folder.mkdir()
    os.mkfifo(folder / "fifo.claim")
    os.mkfifo(lab.shared / "tpython-1-fifo")
    (folder / "link.claim").symlink_to("/dev/zero")
    (folder / "folder.claim").mkdir()
    uuid = (lab.sim / "gpu/0/uuid").read_text().strip()
    odd = {
        "version": 99,
        "gpus": [uuid, 5, []],
        "name": "\x1b[2J[bold]x",
        "since": 1e999,
        "job": -1,
        "booking": {"per_gpu": 9},
    }
    contents = [b"", b"[" * 60000, b"x" * 10**6, b'{"gpus": 3}', json.dumps(odd).encode()]
    held = [
        locked(folder / f"{at}.{kind}", content)
        for at, content in enumerate(contents)
        for kind in ("claim", "wait")
    ]
    screen = me.run("status").stdout
    assert "\x1b" not in screen
    assert "[bold]x" in screen
    assert me.probe("--per_gpu", "2", "probe.py")["gpus"] == "1"
    for file in held:
        file.close()
    assert me.gpu_states() == ["free"] * 8


def test_without_a_usable_shared_folder_it_says_so_once(me, lab):
    env = {"TPYTHON_SHARED_DIR": f"{lab.root}/missing"}
    first = me.start("hold.py", env=env).wait_for("started")
    assert first.stderr.count("cannot publish claims") == 1
    assert me.probe("probe.py", env=env)["gpus"] == "1"


def test_a_job_that_strays_onto_another_gpu_is_pointed_out(me):
    me.write("stray.py", "import simgpu; simgpu.claim(500, gpu=0); import hold")
    me.start("--gpus", "2", "stray.py").wait_for("started")
    assert "job 1 strayed here from GPU 2" in me.run("status").stdout
    assert me.gpu_states()[:3] == ["busy", "free", "reserved"]


def test_a_waiter_starts_when_the_launcher_and_its_job_are_killed(me, colleague):
    job = me.start("--gpus", "0", "hold.py").wait_for("started")
    waiter = colleague.start("--gpus", "0", "--wait", "probe.py").wait_for("waits")
    assert me.json("status")["waiting"][0]["user"] == "nobody"
    for pid in (job.pid, int(job.stdout.split()[1])):
        with suppress(ProcessLookupError):  # The keeper ends the job once its launcher has gone.
            os.kill(pid, signal.SIGKILL)
    assert probes(waiter.finish().stdout)[0]["gpus"] == "0"


def test_ctrl_c_at_any_moment_leaves_nothing_reserved(me, lab):
    me.start("--gpus", "0-4", "hold.py").wait_for("started")
    moments = random.Random(1)
    for attempt in range(16):
        if attempt == 8:
            me.run("kill", "1")
        job = me.start("--ngpus", "4", "--wait", "hold.py")
        time.sleep(moments.uniform(0.05, 0.4))
        job.signal(signal.SIGINT)
        job.finish(None)
        status = me.json("status")
        assert (status["waiting"], [gpu["state"] for gpu in status["gpus"][5:]]) == (
            [],
            ["free"] * 3,
        )
    me.run("clean")
    assert (lab.claims(), {job["state"] for job in me.jobs()} & {"queued", "running"}) == (
        [],
        set(),
    )


def test_waiting_users_take_turns(me, colleague, lab):
    lab.install(machines.runnable(1))
    order = lab.shared / "order"
    order.touch()
    order.chmod(0o666)
    me.start("hold.py").wait_for("started")
    waiters = [
        user.start("exec", "--wait", "sh", "-c", f"echo {label} >>{order}").wait_for("waits")
        for user, label in ((me, "a1"), (me, "a2"), (me, "a3"), (colleague, "b1"))
    ]
    me.write("go")
    for waiter in waiters:
        waiter.finish()
    assert order.read_text().split() == ["a1", "b1", "a2", "a3"]


def test_picking_honours_links_order_type_and_an_inherited_choice(me, lab):
    machine = machines.runnable() | {"links": machines.paired_links(8)}
    machine["gpus"][7]["name"] = "Other Model"
    lab.install(machine)
    lab.occupy(me, 0, 1000)

    def picked(*words, **options):
        return me.run("--basic", *words, "probe.py", **options).stdout.split()[0].partition("=")[2]

    assert picked("--ngpus", "2") in ("2,3", "4,5")
    assert picked() in ("1", "6", "7")
    assert picked("--gpu_type", "other") == "7"
    assert picked(env={"CUDA_VISIBLE_DEVICES": "0,5,4"}) == "5"
    me.settings("gpu_order = [6, 5, 4]")
    assert (picked(), picked("--ngpus", "2")) == ("6", "5,4")


def test_a_reservation_lasts_until_killed_or_its_time_is_up(me, colleague):
    assert me.run("reserve", "--gpus", "6", "7", "--for", "1h").stdout == "1 6,7\n"
    assert "reservation" in colleague.refused("--gpus", "7", "probe.py", code=125)
    me.run("kill", "1")
    me.run("reserve", "--ngpus", "1", "--for", "0.5s")
    me.run("wait", "2")
    assert me.gpu_states() == ["free"] * 8


@pytest.mark.parametrize("host", ["here", "elsewhere"])
def test_a_stale_record_never_gets_a_stranger_signalled(me, host):
    me.run("probe.py")
    stranger = me.spawn("sleep", "600")
    record = me.record(1) | {"state": "running", "pid": stranger.pid, "born": "earlier/1"}
    record["host"] = record["host"] if host == "here" else "another-host"
    me.write("../state/jobs/1/job.json", json.dumps(record))
    me.write(f"../state/hosts/{record['host']}/active/1")
    me.run("kill", "1", code=0 if host == "here" else 125)
    assert me.job(1)["state"] == ("lost" if host == "here" else "running")
    assert alive(stranger.pid)


def test_a_damaged_or_newer_record_is_named_and_kept(me):
    for _ in range(3):
        me.run("probe.py")
    zeroed = me.write("../state/jobs/1/job.json", "\0" * 200)
    me.write("../state/jobs/2/job.json", json.dumps(me.record(2) | {"version": 99}))
    listing = me.run("jobs", "--json")
    assert [job["id"] for job in json.loads(listing.stdout)["jobs"]] == [3]
    assert str(zeroed.resolve()) in listing.stderr
    assert "newer version" in me.refused("show", "2", code=125)
    me.run("clean", "--older_than", "0")
    assert zeroed.exists()


def test_rerun_repeats_code_environment_and_arguments(me):
    me.write(
        "main.py",
        "import os, sys; print('old', os.environ['FOO'], os.environ.get('MY_TOKEN'), "
        "sys.argv[1:])\n",
    )
    me.run("main.py", "a", env={"FOO": "1", "MY_TOKEN": "hush-1"})
    assert (
        me.spawn("grep", "-rl", "--exclude=log.txt", "hush-1", me.state).finish(None).stdout == ""
    )
    me.write("main.py", "print('new')\n")
    again = me.run("rerun", "1", "--", "b", env={"FOO": "2", "MY_TOKEN": "hush-2"}, cwd="..")
    assert again.stdout == "old 1 hush-2 ['a', 'b']\n"
    assert me.run("rerun", "1", "--fresh_code").stdout == "new\n"
    assert "+print('new')" in me.run("diff", "1").stdout
    assert len(list(me.state.glob("snapshots/*/code/main.py"))) == 2


def test_saved_code_is_pruned_oldest_first_and_logs_are_not(me):
    me.settings("saved_code_cap = '1M'")
    for version in range(3):
        me.write("big.py", f"# {version}" + "#" * 400_000)
        me.run("probe.py")
    assert "no longer kept" in me.refused("rerun", "1", code=125)
    me.run("diff", "2")
    assert probes(me.log(1))


def test_a_record_has_the_peak_memory_and_logs_follow_to_the_end(me):
    me.write("use.py", "import simgpu; simgpu.claim(1234); import hold; print('last words')")
    me.start("use.py").wait_for("started")
    follower = me.start("logs", "1", "-f").wait_for("started")
    time.sleep(2.5)  # The longest that the keeper goes without a sample.
    me.write("go")
    assert "last words" in follower.finish().stdout
    assert me.job()["peak_gpu_mem_mib"] == 1234
    assert "1.2 GiB" in me.run("show", "1").stdout


def test_jobs_lists_the_newest_twenty_that_finished(me):
    me.write("many.txt", "true\n" * 23)
    me.run("sweep", "many.txt", "--wait")
    assert (len(me.json("jobs")["jobs"]), len(me.jobs())) == (20, 23)
    assert "23 succeeded" in me.run("jobs").stdout


def test_the_screens_fit_eighty_columns_and_watch_updates(me, lab):
    me.start("--name", "a-very-long-name-" * 6, "--gpus", "0", "hold.py").wait_for("started")
    me.start("--wait", "--gpus", "0", "probe.py").wait_for("waits")
    for verb in ("status", "jobs", "topology", "doctor"):
        lines = me.run(verb, code=None, env={"COLUMNS": "80"}).stdout.splitlines()
        assert lines
        assert verb == "doctor" or max(map(len, lines)) <= 80
    terminal = Terminal(me).type("tpython status --watch\n").expect("\x1b[36mreserved")
    outsider = lab.occupy(me, 5, 4096)
    terminal.expect(f"pid {outsider.pid}").type("\x03")
    assert terminal.exit_code() == 130


def test_doctor_knows_whether_logging_out_kills_jobs(tmp_path):
    from tpython.control.doctor import logout

    (tmp_path / "systemd/logind.conf.d").mkdir(parents=True)
    assert logout(str(tmp_path)).level == "ok"
    (tmp_path / "systemd/logind.conf.d/a.conf").write_text(
        "KillUserProcesses=yes\nKillExcludeUsers=\n"
    )
    assert logout(str(tmp_path)).level == "FAULT"


@pytest.mark.parametrize("release", [470, 535])
def test_older_drivers_list_every_process(me, lab, release):
    lab.driver = simgpu.compile_driver(lab.root / "older.so", release)
    lab.install(machines.runnable())
    pids = [lab.occupy(me, 0, 1000).pid for _ in range(3)]
    notes = me.json("status")["gpus"][0]["notes"]
    expected = {f"{me.name}: pid {pid} python, 1000 MiB" for pid in pids}
    assert {note.rpartition(", ")[0] for note in notes} == expected
    assert me.probe("probe.py")["gpus"] == "1"
