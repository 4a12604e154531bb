"""tpython leaves the last room on a disk to the job, and one project's room to that project."""

import os
import stat
import subprocess

import pytest
from bed import needs
from bed.lab import BIN, until

PRINT_AND_SAVE = """
    import os, sys
    for number in range(60_000):
        print(f"line {number} ".ljust(999, "x"))
    with open(os.environ["TPYTHON_HOME"] + "/checkpoint.pt", "wb") as file:
        file.write(bytes(30 << 20))
    print("saved")
"""


@pytest.fixture
def small_home(me):
    """tpython's folder is on a file system of 44 MiB."""
    needs.root("to mount a file system")
    me.state.mkdir()
    if subprocess.call(["mount", "-t", "tmpfs", "-o", "size=44m,mode=700", "none", me.state]):
        needs.lacking("needs to mount a file system")
    yield me.state
    subprocess.check_call(["umount", "--lazy", me.state])


def test_a_log_keeps_its_head_and_tail_and_the_checkpoint_is_saved(me, small_home):
    me.write("main.py", PRINT_AND_SAVE)
    job = me.run("main.py")
    assert job.stdout.count("\n") == 60_001
    assert "nearly full" in job.stderr
    assert (small_home / "checkpoint.pt").stat().st_size == 30 << 20
    head, _, tail = me.log().partition("MiB of output is left out here")
    assert "\nline 0 x" in head
    assert "\nline 59999 x" in tail
    assert "\nsaved\ntpython: job 1 succeeded" in tail


def test_a_log_that_is_no_file_takes_no_room(me, small_home):
    os.mknod(null := small_home / "null", stat.S_IFCHR | 0o600, os.stat(os.devnull).st_rdev)
    me.write("main.py", "print('x' * 5_000_000)")
    assert "nearly full" not in me.run("--log_file", null, "main.py").stderr


def test_output_that_nobody_reads_yet_neither_fills_the_disk_nor_is_lost(me, small_home):
    me.write("main.py", PRINT_AND_SAVE)
    with me.popen([BIN / "tpython", "--quiet", "main.py"], stdout=subprocess.PIPE) as job:

        def waits_for_its_reader():
            log = small_home / "jobs/1/log.txt"
            return log.exists() and os.statvfs(log).f_bavail * 4096 < (39 << 20)

        until(waits_for_its_reader)
        assert job.stdout.read().count(b"\n") == 60_001
    assert job.returncode == 0


def test_another_projects_libraries_do_not_push_out_your_code(me):
    me.settings("saved_code_cap = '1M'")
    me.write("main.py", "print('mine')")
    me.run("main.py")
    me.write("../other/main.py")
    for size in (2 << 20, 3 << 20):
        me.write("../other/big.so", "x" * size)
        me.run("main.py", cwd="../other")
    me.write("main.py", "print('today')")
    again = me.run("rerun", "1")
    assert again.stdout == "mine\n"
    assert f"removed the saved code of {me.home}/other" in again.stderr


def test_a_snapshot_does_not_take_the_last_room(me, small_home):
    me.write("big.so", "x" * (30 << 20))
    assert "over half of the free space" in me.refused("probe.py", code=125)


def test_a_failures_last_line_is_shown_by_its_end(me):
    me.write("main.py", "print('x' * (20 << 20) + 'the end', end=''); exit(1)")
    me.run("main.py", code=1)
    shown = me.run("logs", "1", "--failed").stdout
    assert "xthe end" in shown
    assert len(shown) < 200_000
