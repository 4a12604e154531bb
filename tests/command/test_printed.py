"""What tpython prints of a command is fit to read."""

import re

import pytest
from bed import machines, needs
from bed.lab import probes


def test_the_line_for_four_ranks_is_short_and_holds_no_shell_source(me, lab):
    lab.install(machines.ten_gpus())
    me.write("TrainSSL2.py")
    words = ("--gpus", "0", "1", "2", "3", "TrainSSL2.py", "--lr", "1e-3")
    line = me.run("--basic", *words, ddp=4).stdout
    assert len(re.sub(r" /\S*/", " ", line)) <= 380
    assert not set("$;'\"") & set(line)
    script = me.run("--taskset_debug", *words, ddp=4).stdout
    assert "rsync --" in script
    assert "LOCAL_RANK" not in script
    assert len(script.splitlines()) < 35


def test_ranks_with_unequal_shares_get_their_own_thread_counts(me, lab):
    lab.install(machines.ten_gpus())
    line = me.run("--basic", "-c", "0-4", "--gpus", "0", "1", "probe.py", ddp=2).stdout
    assert "OMP_NUM_THREADS=3 " in line
    assert " 0-2/3-4:OMP_NUM_THREADS=2:PYTHON_CPU_COUNT=2 " in line
    rank = re.search(r"sh (\S+rank.sh)", line)[1]
    ran = me.spawn("sh", rank, "1/0:A=2", "python", "probe.py", env={"RANK": "1"}).finish()
    assert [(found["cpus"], found["env"]["A"]) for found in probes(ran.stdout)] == [([0], "2")]


@pytest.mark.parametrize("launcher", ["torchrun", "direct"])
def test_a_ranks_own_exception_is_among_the_last_lines(me, launcher):
    needs.torch()
    me.write(
        "boom.py",
        """
        import os, time
        if os.environ["RANK"] == "1":
            raise ValueError("the batch is empty")
        time.sleep(600)
        """,
    )
    result = me.run("--launcher", launcher, "boom.py", ddp=2, code=1)
    last = result.stderr.splitlines()[-5:]
    assert last[-2] == "tpython: rank 1 failed first."
    assert last[-1].endswith(": ValueError: the batch is empty")
    assert "trap" not in me.run("show", "1").stdout


def test_the_hint_for_another_program_keeps_its_arguments(me):
    hint = me.refused("uv", "run", "probe.py", "--lr", "a b", code=2)
    assert "tpython exec uv run probe.py --lr 'a b'" in hint
