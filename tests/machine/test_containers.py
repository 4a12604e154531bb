"""Real namespaces: lxcfs, a container that is made again, and two that are both root."""

import json

import psutil
import pytest
from bed import machines, needs
from bed.lab import probes, until


class Container:
    """A host name and process ids of its own, with the user's home."""

    def __init__(self, user, name):
        needs.root("to make namespaces")
        spaces = ("--uts", "--pid", "--mount-proc", "--kill-child")
        self.user = user
        self.init = user.spawn(
            "unshare", *spaces, "sh", "-c", f"hostname {name}; echo up; sleep 999"
        )
        self.init.wait_for("up")
        (self.first,) = psutil.Process(self.init.pid).children()

    def start(self, *words):
        enter = ("nsenter", "-t", self.first.pid, "-u", "-p", "-m", f"--wd={self.user.project}")
        return self.user.spawn(*enter, "tpython", *words)

    def remove(self):
        self.first.kill()
        self.init.finish(None)


def test_a_job_stays_in_its_real_mask_when_lxcfs_renumbers_the_cpus(me, lab):
    needs.root("to make namespaces")
    first, other = machines.real_cpus()
    del lab.env["TPYTHON_SYSFS"]
    online = me.write("../online", f"{first}\n")
    script = f"mount --bind {online} /sys/devices/system/cpu/online; taskset -c {other} tpython $@"
    for words in (["probe.py"], ["--queue", "probe.py"]):
        me.spawn("unshare", "--mount", "sh", "-c", script, "sh", *words).finish()
        me.run("wait", "last")
        assert probes(me.log())[0]["cpus"] == [other]


@pytest.fixture
def old(me):
    """A container with one job running and two waiting."""
    container = Container(me, "old")
    container.start("--gpus", "0", "hold.py").wait_for("started")
    for _ in range(2):
        container.start("--gpus", "0", "--queue", "probe.py").finish()
    return container


def test_a_live_containers_jobs_are_left_alone(me, old):
    assert [job["state"] for job in me.jobs()] == ["running", "queued", "queued"]
    for job_id in (1, 2):
        assert "on the host old" in me.refused("kill", job_id, code=125)
    assert "on the host old" in me.refused("release", "2", code=125)
    assert me.job(2)["host"] == "old"


def test_a_container_that_was_made_again_loses_ends_and_takes_over_its_jobs(me, old):
    old.remove()
    until(lambda: me.job(1)["state"] == "lost")
    assert "tpython release 2" in me.job(2)["reason"]
    me.run("kill", "3")
    me.run("release", "2")
    me.run("wait", "2")
    assert [job["state"] for job in me.jobs()] == ["lost", "succeeded", "killed"]


def test_the_jobs_of_another_machine_are_never_judged(me, old):
    old.remove()
    path = me.state / "jobs/1/job.json"
    path.write_text(json.dumps(me.record(1) | {"born": "00000000/1"}))
    assert me.job(1)["state"] == "running"


def test_two_containers_that_are_both_root_are_two_people(me):
    one, two = Container(me, "one"), Container(me, "two")
    one.start("--gpus", "0", "--gpu_mem", "1G", "hold.py").wait_for("started")
    for words in ([], ["--gpu_mem", "1G"]):
        refused = two.start("--gpus", "0", *words, "probe.py").finish(125)
        assert "root in another container" in refused.stderr
    assert "joining your own work" in one.start("--gpus", "0", "probe.py").finish().stderr
