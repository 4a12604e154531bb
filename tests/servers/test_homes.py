"""Servers with a home each or one for all, used from a laptop or from one of them."""

import json
import shutil
from collections import Counter

import pytest
from bed import needs
from bed.lab import until
from bed.servers import SEPARATE, SHARED, LoggedIn, Servers, in_every_layout

POINT = """
    import os, socket, sys
    x = sys.argv[2]
    open(f"{LOG}/ran", "a").write(f"{x} {socket.gethostname()}\\n")
    if os.path.exists(f"{LOG}/broken"):
        raise ValueError("broken")
    sys.argv[1:] = [f"{LOG}/go"]
    import hold
    print(f"loss={x}")
"""
SWEEP = ("sweep", "lr.toml")
BOTH = (*SWEEP, "--host", "s1,s2")


class Site:
    """Two servers with two GPUs each, and a sweep of six points that run until `go`."""

    def __init__(self, laptop, layout):
        self.servers = Servers(laptop, 2, share_home=layout.startswith("shared"))
        self.is_on_s1 = layout.endswith("s1")
        self.me = LoggedIn(self.servers["s1"]) if self.is_on_s1 else laptop
        self.log = self.servers.folder
        laptop.lab.remove_gpus()
        self.me.write("point.py", POINT.replace("{LOG}", str(self.log)))
        self.points(6)

    def points(self, count):
        self.me.write(
            "lr.toml", f'command = "point.py"\nmetrics = ["loss"]\n[range]\nx = [0, {count}]'
        )

    def go(self):
        (self.log / "go").touch()

    def ran(self, column=0):
        lines = (self.log / "ran").read_text().splitlines() if (self.log / "ran").exists() else []
        return Counter(line.split()[column] for line in lines)

    def counts(self, user=None):
        return (user or self.me).json("show", "lr")["sweep"]["counts"]


@pytest.fixture
def layout():
    return "shared home, from s1"


@pytest.fixture
def site(laptop, layout):
    needs.root("to start servers")
    needs.programs("sshd", "ssh", "unshare", "nsenter")
    site = Site(laptop, layout)
    yield site
    site.servers.close()


@in_every_layout
def test_a_sweep_runs_each_point_once_however_often_it_is_given(site):
    me = site.me
    me.run(*SWEEP, "--host", "all")
    until(lambda: site.ran().total() == 4)
    assert "nothing to run; 6 still queued" in me.run(*SWEEP, "--host", "all").stderr
    assert site.counts() == {"running": 4, "queued": 2}
    site.go()
    assert "6 succeeded" in me.run(*BOTH, "--wait").stderr
    points = me.json("results", "lr")["points"]
    assert [point["metrics"]["loss"] for point in points] == list(range(6))
    for server in site.servers:
        server.start(server.commands / "tpython", "clean", "--older_than", "0s").finish()
    for _ in range(2):
        assert "nothing to run; 6 already succeeded" in me.run(*BOTH, "--wait").stderr
    assert (site.ran(), site.ran(1)) == (Counter("012345"), {"s1": 3, "s2": 3})
    assert "no job of that sweep is left" in me.refused(
        "update", "lr", "--priority", "low", code=125
    )
    (record,) = me.state.glob("sweeps/*.json")
    assert "local" not in json.loads(record.read_text())["servers"][""].values()


@in_every_layout
def test_each_machine_counts_once_and_verbs_find_a_jobs_machine(site):
    me = site.me
    hosts = me.json("status", "--host", "all")["hosts"]
    assert sum(len(host["gpus"]) for host in hosts) == 4, hosts
    first, second = (
        me.run("--host", name, "--queue", "hold.py").stdout.strip() for name in ("s1", "s2")
    )
    assert [me.job(f"{name}:last")["host"] for name in ("s1", "s2")] == ["s1", "s2"]
    listed = me.json("jobs", "--host", "all")["hosts"]
    assert sorted(job["host"] for host in listed for job in host["jobs"]) == ["s1", "s2"]
    if site.servers.share_home:  # Any name of the store will do.
        second = second.removeprefix("s2:") if site.is_on_s1 else second.replace("s2", "s1")
    me.reaches(second, "running")
    attached = me.start("attach", second).wait_for("started")
    assert "stopped 2 jobs" in me.run("kill", first, second).stderr
    assert attached.finish(None).code != 0
    assert [server.claims() for server in site.servers] == [[], []]


@in_every_layout
def test_kill_and_resume_keep_each_point_on_its_server(site):
    me = site.me
    me.run(*BOTH)
    until(lambda: site.ran().total() == 4)
    assert "held 2 jobs" in me.run("hold", "lr").stderr
    assert "stopped 6 jobs" in me.run("kill", "lr").stderr
    site.go()
    me.run("sweep", "--resume", "lr", "--wait")
    assert (site.counts(), site.ran(1)) == ({"succeeded": 6}, {"s1": 5, "s2": 5})


@in_every_layout
def test_a_sweep_goes_on_after_a_server_has_lost_its_power(site):
    me = site.me
    me.run(*BOTH)
    until(lambda: site.ran().total() == 4)
    site.servers["s2"].power_off()
    assert "--force" in me.run("kill", "lr", code=125).stderr
    assert "gave up 3 jobs" in me.run("kill", "lr", "--force").stderr
    assert me.run("wait", "lr", code=None).code != 0
    site.go()
    me.run(*SWEEP, "--host", "s1", "--wait")
    assert site.counts() == {"succeeded": 6}


@pytest.mark.parametrize("layout", SHARED)
def test_one_job_of_a_server_without_power_is_given_up_by_another(site):
    me = site.me
    me.run("--host", "s2", "--queue", "hold.py")
    me.reaches("s2:1", "running")
    site.servers["s2"].power_off()
    job = "1" if site.is_on_s1 else "s1:1"
    assert "--force" in me.refused("kill", job, code=125)
    if not site.is_on_s1:
        assert "shares the home of s2" in me.refused("kill", "s2:1", "--force", code=125)
    assert "gave up 1 job" in me.run("kill", job, "--force").stderr
    assert me.job(job)["state"] == "lost"


def test_a_plain_sweep_is_the_same_sweep_on_every_server(site):
    me, on_s2 = site.me, LoggedIn(site.servers["s2"])
    me.run(*SWEEP)
    until(lambda: site.ran().total() == 2)
    assert "nothing to run" in me.run(*BOTH).stderr
    assert "changed --priority" in on_s2.run(*SWEEP, "--priority", "high").stderr
    assert len(on_s2.json("jobs", "lr")["jobs"]) == 6
    assert "no job yet" in on_s2.refused("show", "last", code=2)
    waiting = on_s2.start("wait", "lr")
    assert "stopped 6 jobs" in on_s2.run("kill", "lr").stderr
    assert waiting.finish(None).stderr.count("was killed") == 6
    assert (site.counts(), site.servers["s1"].claims()) == ({"killed": 6}, [])
    on_s2.run("probe.py")
    assert (me.job("last")["id"], me.job("s2:last")["id"]) == (6, 7)


def test_points_that_are_held_on_one_server_go_when_another_runs_them(site):
    site.points(9)
    (site.log / "broken").touch()
    on_s2 = LoggedIn(site.servers["s2"])
    assert "more are held" in on_s2.run(*SWEEP, "--wait", code=1).stderr
    (site.log / "broken").unlink()
    site.go()
    site.me.run(*SWEEP, "--wait")
    assert site.counts() == {"succeeded": 9}
    assert {job["state"] for job in on_s2.jobs()} == {"failed", "killed", "succeeded"}


def test_the_callers_own_folder_is_left_as_it_is(site):
    me = site.me
    me.write("module.py", "WORD = 'old'")
    me.write("main.py", "import module; print(module.WORD)")
    me.run("--host", "s2", "main.py")
    assert not (me.state / "received").exists()
    assert me.job("s2:1")["fetch"] is None
    (me.project / "module.py").unlink()
    for host in ("s1", "s2"):
        assert me.run("rerun", "1", "--host", host).stdout == "old\n"
    assert not (me.project / "module.py").exists()


@pytest.mark.parametrize("layout", SHARED)
def test_two_nodes_share_an_experiment_and_a_log(site):
    needs.torch()
    me = site.me
    me.write(
        "TrainSSL2.py",
        """
        import os, socket, sys
        if "--write_metas" in sys.argv:
            sys.exit(print('__WRITE_META_SEP____START_META__{"exp_name": "runs/a"}__END_META__'))
        sys.stdout.write(f"rank {os.environ['RANK']} on {socket.gethostname()}\\n")
        """,
    )
    for flags, log in (((), "runs/a/log.txt"), (("--log_file", "both.log"), "both.log")):
        me.run("--host", "any", "--nodes", "2", "--quiet", *flags, "TrainSSL2.py", ddp=1)
        lines = site.servers["s1"].read(log).splitlines()
        assert sorted(x for x in lines if x.startswith("rank")) == ["rank 0 on s1", "rank 1 on s2"]
    if site.is_on_s1:
        message = me.refused("--host", "local,s1", "--nodes", "2", "probe.py", ddp=1, code=2)
        assert "are one machine" in message


def test_a_sweeps_notification_url_is_not_saved_with_the_callers_own_code(site):
    with (site.me.project / "lr.toml").open("a") as file:
        file.write('\n[launch]\nnotify = "json://127.0.0.1:1/hush"\n')
    site.me.run(*SWEEP, "--host", "all", "--hold")
    saved = [path for path in site.me.state.glob("snapshots/**/*") if path.is_file()]
    assert [path for path in saved if path.name == "point.py"]
    assert [path for path in saved if b"hush" in path.read_bytes()] == []


@pytest.mark.parametrize("layout", SEPARATE)
def test_a_copied_home_is_another_store_and_one_server_can_be_given_up(site):
    me, (s1, s2) = site.me, site.servers
    me.run("status", "--host", "s1")
    shutil.copytree(s1.home / ".local/state", s2.home / ".local/state", symlinks=True)
    me.run(*BOTH)
    until(lambda: site.counts() == {"running": 4, "queued": 2})
    s2.power_off()
    assert "gave up 3 jobs" in me.run("kill", "s2:lr", "--force").stderr
    site.go()
    assert "has lost 3 points" in me.run("wait", "lr", code=125).stderr
    me.run(*SWEEP, "--host", "s1", "--wait")
    assert (site.counts(), site.ran(1)) == ({"succeeded": 6}, {"s1": 6, "s2": 2})
