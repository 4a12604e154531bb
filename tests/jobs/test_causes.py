"""Why a job failed, in one line."""

import os
import signal
from pathlib import Path

import pytest
from bed import needs
from hypothesis import given
from hypothesis import strategies as st

from tpython.jobs import cause, log_reading


def traceback(last, prefix=""):
    lines = ["Traceback (most recent call last):", '  File "a.py", line 1, in f', "    f()", last]
    return "".join(f"{prefix}{line}\n" for line in lines)


@pytest.mark.parametrize(
    ("source", "code", "expected"),
    [
        ("raise ValueError('no\\nbatch')", 1, "ValueError: no"),
        ("try: 1 / 0\nexcept Exception: {}['a']", 1, "KeyError: 'a'"),
        ("raise SystemExit(3)", 3, "exit code 3"),
        ("def f(:", 1, "SyntaxError: invalid syntax"),
        ("raise OSError('\\x07')", 1, "OSError: \\x07"),
        ("class A:\n def __del__(s): 1 / 0\na = A()\nassert 0", 1, "AssertionError: assert 0"),
        (
            "import os, traceback\ntry: 1 / 0\nexcept Exception: traceback.print_exc()\n"
            "os.kill(os.getpid(), 11)",
            -11,
            "SIGSEGV (Segmentation fault)",
        ),
        ("import os; os.kill(os.getpid(), 9)", -9, "SIGKILL (Killed)"),
    ],
)
def test_the_cause_is_everywhere(me, source, code, expected):
    me.write("bad.py", source)
    closing = me.run("bad.py", code=code).stderr.splitlines()[-1]
    assert me.jobs()[0]["cause"] == me.job()["cause"] == expected
    assert expected in me.run("jobs").stdout
    assert expected in me.run("show", "1").stdout
    assert expected.partition("(")[2].rstrip(")") in closing if code < 0 else expected in closing


LAUNCHER = "import subprocess, sys; subprocess.run([sys.executable, '-c', {!r}], check=True)"


@pytest.mark.parametrize(
    ("source", "code", "expected"),
    [
        (LAUNCHER.format("raise ValueError('no batch')"), 1, "ValueError: no batch"),
        (
            "import argparse; argparse.ArgumentParser().error('give --lr')",
            2,
            "bad.py: error: give --lr",
        ),
        ("raise SystemExit('the data is missing')", 1, "exit code 1, after: the data is missing"),
        ("raise OSError('in these files:\\n\\ta.pt')", 1, "OSError: in these files: a.pt"),
    ],
)
def test_the_cause_is_the_line_that_a_person_would_pick(me, source, code, expected):
    me.run(me.write("bad.py", source), code=code)
    assert me.job()["cause"] == expected


@pytest.mark.parametrize(
    ("output", "code", "expected"),
    [
        ("run.sh: line 3: trian: command not found\n", 127, "run.sh: line 3: trian: command not"),
        ("ERROR the disk is full\nclosing the files\nwandb: run ended\n", 1, "ERROR the disk is"),
        ("terminate called\n  what():  bad index\n", -signal.SIGABRT, "what():  bad index"),
        ("no such split\ntpython: rank 1 exited with code 1.\nError: a rank\n", 1, "no such split"),
        ("Error: once\n" + "step 1: loss=2\n" * 9, 1, "exit code 1$"),
        ("epoch 3 test error: 0.25\n", 1, "exit code 1$"),
        ("a.py:1: UserWarning: cannot pin memory\n", 1, "exit code 1$"),
        ("Error: once\n", -signal.SIGSEGV, "SIGSEGV"),
        (traceback("subprocess.CalledProcessError: status 3"), 1, "subprocess.CalledProcessError"),
    ],
)
def test_causes_without_a_traceback_of_their_own(output, code, expected):
    assert f"{cause.find(output, code).cause}$".startswith(expected)


@pytest.mark.parametrize(
    "form", ["exit code {}", "returned non-zero exit status {}.", "HTTP Error 40{}", "signal {}"]
)
def test_faults_with_different_codes_are_not_grouped(form):
    assert cause.pattern_of(form.format(1)) != cause.pattern_of(form.format(4))


def test_a_success_and_an_earlier_attempt_leave_no_cause(me):
    me.write("twice.py", "import os\nif os.path.exists('x'): exit(4)\nopen('x', 'w'); 1 / 0")
    me.run("--retries", "1", "twice.py", code=4)
    me.run("probe.py")
    assert [job["cause"] for job in me.jobs()] == ["exit code 4", None]
    assert [job["id"] for job in me.json("jobs", "--failed")["jobs"]] == [1]


@pytest.mark.parametrize("launcher", ["torchrun", "direct"])
def test_it_is_the_failing_ranks_and_not_its_neighbours(me, launcher):
    needs.torch()
    me.write(
        "ranks.py",
        """
        import atexit, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        if dist.get_rank() == 1:
            atexit.register(lambda: (dist.destroy_process_group(), time.sleep(3)))
            raise ValueError("the batch is empty")
        dist.all_reduce(torch.ones(1))
        """,
    )
    me.run("--launcher", launcher, "ranks.py", ddp=2, code=1)
    assert me.job()["cause"] == "ValueError: the batch is empty"


def test_a_rank_that_dies_silently_does_not_take_its_neighbours_exception():
    peer = traceback("RuntimeError: Connection closed by peer", "[rank0]: ")
    exits = [f"tpython: rank {rank} exited with code {c}.\n" for rank, c in ((0, 1), (1, 139))]
    found = cause.find(peer + "".join(exits) + traceback("x.ChildFailedError: "), 1)
    assert found == ("SIGSEGV (Segmentation fault)", "1")


def test_a_kill_for_lack_of_memory_is_named(me):
    needs.root("to limit memory")
    top = Path("/sys/fs/cgroup")
    first = (top / "memory").is_dir()
    group = (top / "memory" if first else top) / f"tpython-test-{os.getpid()}"
    try:
        group.mkdir()
    except OSError:
        pytest.skip("cannot make a cgroup")
    try:
        limit = group / ("memory.limit_in_bytes" if first else "memory.max")
        if not limit.exists():
            pytest.skip("cgroups have no memory controller here")
        limit.write_text("100M")
        joins = f"import os, pathlib; pathlib.Path('{group}/cgroup.procs').write_text('0')"
        me.write("big.py", f"{joins}; b'x' * 2**30")
        assert "for lack of memory" in me.run("big.py", code=-signal.SIGKILL).stderr
        assert me.job()["cause"] == cause.OUT_OF_MEMORY
    finally:
        group.rmdir()


def test_a_sweeps_failures_are_grouped(me):
    me.write(
        "p.py",
        """
        import sys
        x = int(sys.argv[2])
        print("line\\n" * 50)
        if x in (2, 3): raise MemoryError(f"tried {x}.5 GiB")
        if x == 4: raise KeyError("lr")
        """,
    )
    me.write("s.toml", "command = 'p.py'\n[range]\nx = [1, 5]")
    assert "2 like job 2: MemoryError" in me.run("sweep", "s.toml", "--wait", code=1).stderr
    assert me.json("show", "s")["sweep"] == {
        "name": "s",
        "counts": {"succeeded": 1, "failed": 3},
        "causes": [
            {"cause": "MemoryError: tried 2.5 GiB", "jobs": [2, 3]},
            {"cause": "KeyError: 'lr'", "jobs": [4]},
        ],
    }
    assert "KeyError" in me.run("show", "s").stdout
    ends = me.run("logs", "s", "--failed", "-n", "3").stdout.splitlines()
    assert (len(ends), ends[0]) == (8, "==> job 2 and 1 more: MemoryError: tried 2.5 GiB <==")
    assert me.run("logs", "4", "-n", "2").stdout.splitlines() == me.log(4).splitlines()[-2:]
    assert [job["id"] for job in me.json("jobs", "s", "--failed")["jobs"]] == [2, 3, 4]


@given(st.lists(st.sampled_from([0, 1, 80, 9000]), max_size=30), st.booleans(), st.integers(0, 35))
def test_the_last_lines_are_those_of_tail(tmp_path_factory, lengths, ended, count):
    content = b"\n".join(b"x" * length for length in lengths) + b"\n" * ended
    (path := tmp_path_factory.getbasetemp() / "log").write_bytes(content)
    expected = b"".join(content.splitlines(keepends=True)[-count:] if count else [])
    assert content[log_reading.start_of_last_lines(str(path), count) :] == expected


def test_a_sweeps_failure_is_shown_with_its_points_values(me):
    me.write("t.py", "import sys; 1 / (int(sys.argv[2]) - 2)")
    me.run("sweep", "t.py", "--set", "seed=1", "--set", "seed=2", "--wait", code=1)
    assert "job 2 (seed=2)  ZeroDivisionError" in me.run("show", "t").stdout
