"""Joining a job's terminal again, and whose Ctrl-C it is."""

import signal
import time

import pytest
from bed import needs
from bed.lab import BIN, until
from bed.terminal import Terminal

COUNTS = """
    import os, signal, time
    signal.signal(signal.SIGINT, lambda *_: os.write(1, b"interrupt\\n"))
    print("started")
    while not os.path.exists("go"):
        time.sleep(0.02)
"""


def test_a_job_waits_at_its_prompt_for_whoever_attaches(me):
    me.write("debug.py", "x = 41\nbreakpoint()\nimport os; print(os.get_terminal_size()); exit(7)")
    Terminal(me).type("tpython debug.py\n").expect("(Pdb) ").hang_up()
    second = Terminal(me).type("tpython attach 1\n").expect("(Pdb) ")
    second.type("p x + 1\n").expect("42").type("\x1c").expect("left job 1 running")
    assert (second.exit_code(), me.job(1)["state"]) == (0, "running")
    third = Terminal(me).type("tpython attach last\n").expect("(Pdb) ")
    third.hang_up()
    fourth = Terminal(me)
    fourth.resize(30, 120)
    fourth.type("tpython attach 1\n").expect("(Pdb) ").type("c\n").expect("columns=120")
    assert fourth.expect("job 1 failed").exit_code() == 7
    assert "42" in me.log(1)


def test_a_queued_job_shows_its_output_and_takes_ctrl_c(me):
    me.write("counts.py", COUNTS)
    me.queue("counts.py")
    me.reaches(1, "running")
    terminal = Terminal(me).type("tpython attach 1\n").expect("started")
    terminal.type("\x03").expect("interrupt")
    me.write("go")
    assert terminal.exit_code() == 0
    assert "has ended" in me.refused("attach", "1", code=125)


def test_only_the_owner_can_attach(me, colleague):
    me.start("hold.py").wait_for("started")
    me.start("attach", "1").wait_for("started")
    name = f"\\0tpython-{me.record(1)['tag']}-1"
    asks = f"import socket; s = socket.socket(1); s.connect('{name}'); print(s.recv(99))"
    assert colleague.spawn(BIN / "python", "-c", asks).finish().stdout == "b''\n"


def test_each_sigint_from_a_program_arrives_once(me):
    me.write("counts.py", COUNTS)
    job = me.start("counts.py").wait_for("started")
    for times in range(1, 5):
        job.signal(signal.SIGINT)
        job.wait_for("interrupt\n", times)
    time.sleep(0.2)
    me.write("go")
    assert job.finish().stdout.count("interrupt") == 4


def test_ctrl_c_escalates_also_in_a_pipeline(me):
    me.write("counts.py", COUNTS)
    terminal = Terminal(me).type("tpython counts.py > >(trap '' INT; cat)\n").expect("started")
    terminal.type("\x03").expect("interrupt").type("\x03").expect("stopped with Ctrl-C")
    me.reaches(1, "killed")


@pytest.mark.parametrize("ddp", [0, 2])
def test_the_pid_is_the_scripts(me, ddp):
    needs.torch()
    me.write("who.py", "import os; open(os.getenv('RANK', '0'), 'w').write(str(os.getpid()))")
    me.write("who.py", me.read("who.py") + "; import hold")
    job = me.start("who.py", ddp=ddp).wait_for("started", ddp or 1)
    until(lambda: me.job(1)["pid"] == int(me.read("0")))
    me.write("go")
    job.finish()
    assert me.job(1)["pid"] is None
