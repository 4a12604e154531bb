"""One sweep on several servers."""

import json
import signal
from collections import Counter

import pytest
from bed.lab import probes, until
from bed.servers import cut, in_every_layout, logins_of

POINT = """
    import os, socket, sys
    x = sys.argv[2]
    open("ran", "a").write(f"{x} {socket.gethostname()}\\n")
    if os.path.exists("slow"):
        sys.argv[1:] = []
        import hold
    if os.path.exists("broken") and int(x) % 2:
        raise ValueError(f"bad point {x}")
    print(f"loss={int(x) / 10}")
"""
ALL = ("sweep", "lr.toml", "--host", "s1,s2,s3")


@pytest.fixture(autouse=True)
def sweep(me):
    me.write("point.py", POINT)
    me.write("lr.toml", 'command = "point.py"\nmetrics = ["loss"]\n[range]\nx = [0, 10]')


def ran(*places, on=None):
    """How often each point has run in these places' folders, or there on one server."""
    files = {place.project / "ran" for place in places}
    lines = (line.split() for f in files if f.exists() for line in f.read_text().splitlines())
    return Counter(int(x) for x, host in lines if on in (None, host))


@in_every_layout
def test_each_point_runs_once_and_a_second_run_takes_only_the_failed(me, servers):
    servers["s3"].occupy(0)
    for server in servers:
        server.write("broken")
    assert "bad point" in me.run(*ALL, "--wait", code=1).stderr
    assert ran(*servers) == Counter(range(10))
    assert [ran(server, on=server.name).total() for server in servers] == [4, 4, 2]
    shown = me.json("show", "lr")["sweep"]
    assert shown["counts"] == {"succeeded": 5, "failed": 5}
    assert [len(group["jobs"]) for group in shown["causes"]] == [5]
    assert "bad point" in me.run("logs", "lr", "--failed").stdout
    me.run("wait", "lr", code=1)
    for server in servers:
        (server.project / "broken").unlink(missing_ok=True)
    me.run("sweep", "lr.toml", "--host", "all", "--wait")
    assert ran(me, *servers) == Counter([*range(10), *range(1, 10, 2)])
    points = me.json("results", "lr", "--sort", "loss", "--descending")["points"]
    assert [point["metrics"]["loss"] for point in points] == [x / 10 for x in range(9, -1, -1)]
    assert len(me.json("jobs", "lr")["jobs"]) == 10
    me.run("wait", "lr")
    assert "10 already succeeded" in me.run(*ALL, "--wait").stderr
    assert ran(me, *servers).total() == 15


def test_kill_and_resume_cover_all_points(me, servers):
    for server in servers:
        server.write("slow")
    assert me.run(*ALL).stdout == "lr\n"
    assert "10 still queued" in me.run(*ALL).stderr
    me.run("kill", "lr")
    assert me.json("show", "lr")["sweep"]["counts"] == {"killed": 10}
    for server in servers:
        assert server.claims() == []
        server.write("go")
    me.run("sweep", "--resume", "lr", "--wait")
    assert me.json("show", "lr")["sweep"]["counts"] == {"succeeded": 10}


def test_the_points_of_a_silent_server_are_left_alone(me, servers):
    me.run(*ALL, "--wait")
    servers["s2"].power_off()
    assert "s2 does not answer" in me.run(*ALL, "--wait", code=125).stderr
    assert ran(*servers) == Counter(range(10))
    result = me.run("results", "lr", "--json", code=125)
    assert "s2" in result.stderr
    assert len(json.loads(result.stdout)["points"]) == 10 - ran(servers["s2"]).total()


def test_cuts_during_the_submission_run_no_point_twice(me, servers):
    for pause in (0, 0.3, 0.6, 0.9, 1.2, 1.6):
        servers.before_each_login(f"(sleep {pause}; kill -9 $$) >/dev/null 2>&1 </dev/null &")
        assert "Traceback" not in me.run(*ALL, code=None).stderr
    servers.before_each_login("")
    me.run(*ALL, "--wait")
    assert ran(*servers) == Counter(range(10))


def test_a_cut_while_waiting_leaves_the_sweep_running(me, servers):
    for server in servers:
        server.write("slow")
    running = me.start(*ALL, "--wait").wait_for("submitted")
    until(lambda: len(logins_of(running)) == 3)
    cut(running)
    running.finish(125)
    for server in servers:
        server.write("go")
    me.run("wait", "lr")
    assert ran(*servers) == Counter(range(10))


@in_every_layout
def test_extra_arguments_run_where_the_point_left_its_outputs(me, servers):
    me.run("sweep", "lr.toml", "--host", "s1,s2", "--wait")
    before = [ran(server, on=server.name) for server in servers]
    me.run(*ALL, "--wait", "--", "--evaluate")
    after = [ran(server, on=server.name) for server in servers]
    assert after == [points + points for points in before]


def test_a_job_here_cannot_wait_for_points_elsewhere(me, servers):
    me.run("sweep", "lr.toml", "--host", "local,s1", "--hold")
    assert "points on s1" in me.refused("--after", "lr", "probe.py", code=2)
    assert "s2:14" in me.refused("logs", "1", "--host", "s1", code=2)


def test_ctrl_c_while_waiting_stops_the_points_on_every_server(me, servers):
    for server in servers:
        server.write("slow")
    running = me.start(*ALL, "--wait").wait_for("submitted")
    until(lambda: len(logins_of(running)) == 3)
    running.signal(signal.SIGINT)
    running.finish(-signal.SIGINT)
    assert me.json("show", "lr")["sweep"]["counts"] == {"killed": 10}


@in_every_layout
def test_max_parallel_holds_for_all_servers_together(me, servers):
    for server in servers:
        server.write("slow")
    for _ in range(2):
        me.run(*ALL, "--max_parallel", "1")
    until(lambda: ran(*servers))
    assert me.json("show", "lr")["sweep"]["counts"] == {"running": 1, "queued": 9}
    me.run("kill", "lr")
    me.run(*ALL, "--hold")
    for words in (["update", "lr"], ALL):
        assert "points on 3 servers" in me.refused(*words, "--max_parallel", "1", code=2)
    assert "changed 10" in me.run("update", "lr", "--max_parallel", "4").stderr
    me.run("release", "lr")
    until(lambda: me.json("show", "lr")["sweep"]["counts"] == {"running": 4, "queued": 6})


def test_points_in_several_directories_are_not_sent_to_one(me, servers):
    me.write("two.toml", "command = '--workdir {d} probe.py'\n[grid]\nd = ['a', 'b']")
    for folder in "ab":
        me.write(f"{folder}/probe.py")
    assert "differ in --workdir" in me.refused("sweep", "two.toml", "--host", "s1", code=2)


def test_each_point_has_its_own_conda_environment_there(me, servers):
    server = servers["s1"]
    conda = '#!/bin/sh\nname=$3; shift 3; CONDA_PREFIX=/$name exec "$@"\n'
    server.write("../conda", conda).chmod(0o755)
    server.write("../.profile", "export CONDA_EXE=~/conda")
    me.write("envs.toml", "command = '--conda_env {env} probe.py'\n[grid]\nenv = ['x', 'y']")
    me.run("sweep", "envs.toml", "--host", "s1", "--wait")
    assert [seen["env"]["CONDA_PREFIX"] for seen in probes(me.log("envs"))] == ["/x", "/y"]
