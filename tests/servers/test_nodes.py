"""One torchrun job on two servers."""

import re
import signal

import pytest
from bed import needs
from bed.lab import until
from bed.servers import cut, in_every_layout

TWO = ("--host", "s1,s2", "--nodes", "2")
FAIL = """
    import os, sys, time
    print("started", os.environ["RANK"])
    while not os.path.exists("go"):
        time.sleep(0.02)
    sys.exit(int(open("go").read()))
"""


@pytest.fixture(autouse=True)
def job(me):
    needs.torch()
    me.write("job.py", FAIL)


def left_on(servers):
    return [
        it for s in servers for it in (*s.claims(), *(p for p in s.programs() if "job.py" in p))
    ]


def test_two_nodes_all_reduce(me, servers):
    me.write(
        "reduce.py",
        """
        import socket, sys, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.tensor([dist.get_rank() + 1])
        dist.all_reduce(total)
        sys.stdout.write(f"{socket.gethostname()} {dist.get_rank()} {total.item()}\\n")
        dist.destroy_process_group()
        """,
    )
    output = me.start(*TWO, "reduce.py", ddp=2).finish(patience=200).stdout
    expected = ["s1 0 10", "s1 1 10", "s2 2 10", "s2 3 10"]
    assert sorted(line for line in output.splitlines() if line.startswith("s")) == expected
    assert all(line in me.log("s1:1") for line in expected)
    assert left_on(servers) == []


@pytest.mark.parametrize("full", ["s1", "s2"])
def test_if_one_has_no_room_nothing_starts_or_stays_reserved(me, servers, full):
    servers[full].occupy(0)
    message = me.refused(*TWO, "job.py", ddp=2, code=125)
    assert full in message
    assert "Nothing was started" in message
    assert left_on(servers) == []
    assert [host["jobs"] for host in me.json("jobs", "--host", "s1,s2")["hosts"]] == [[], []]


@pytest.mark.parametrize("failing", ["s1", "s2"])
def test_a_failing_rank_stops_the_other_node(me, servers, failing):
    running = me.start(*TWO, "job.py", ddp=1).wait_for("started", 2)
    servers[failing].write("code", "7").rename(servers[failing].project / "go")
    running.finish(7, patience=20)
    assert left_on(servers) == []
    assert (me.job("s1:1")["state"], me.job("s1:1")["exit_code"]) == ("failed", 7)


@in_every_layout
def test_it_outlives_its_caller_and_is_killed_as_one(me, servers):
    running = me.start("--host", "s2,s3,s1", "--nodes", "2", "job.py", ddp=1).wait_for("started", 2)
    cut(running)
    job = re.search(r"attach (s2:\d)", running.finish(125).stderr)[1]
    assert [len(server.claims()) for server in servers] == [0, 1, 1]
    me.run("kill", job)
    until(lambda: not left_on(servers), patience=5)


def test_an_interrupt_stops_both(me, servers):
    running = me.start(*TWO, "job.py", ddp=1).wait_for("started", 2)
    running.signal(signal.SIGINT)
    assert running.finish(None).code != 0
    assert left_on(servers) == []


@pytest.mark.parametrize("lost", ["s1", "s2"])
def test_a_node_that_dies_takes_the_job_with_it(me, servers, lost):
    running = me.start(*TWO, "job.py", ddp=1).wait_for("started", 2)
    servers[lost].power_off()
    running.finish(125)
    until(lambda: not left_on(s for s in servers if s.name != lost), patience=30)
