"""What a job is told when it starts again, and stopping one that has gone silent."""

import signal

import pytest
from bed.lab import probes, until

FAILS = "import probe, os; raise SystemExit(os.environ['TPYTHON_ATTEMPT'] != '3')"
HANGS = """
    import os, signal, sys, time
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    print("attempt", os.environ["TPYTHON_ATTEMPT"], sys.argv[1:])
    if "--again" not in sys.argv:
        time.sleep(600)
    for _ in range(40):
        print("step", time.sleep(0.1))
"""


def starts(output):
    return [(probe["env"]["TPYTHON_ATTEMPT"], probe["args"]) for probe in probes(output)]


@pytest.mark.parametrize("ranks", [[], ["--ddp", "1", "--launcher", "direct"]])
def test_every_start_but_the_first_gets_the_words(me, ranks):
    me.write("job.py", FAILS)
    flags = ["--retries", "5", "--resume_with", "--from 'a b' $HOME {name}", *ranks]
    later = ["-x", "--from", "a b", "$HOME", "{name}", "--", "y"]
    assert starts(me.run(*flags, "job.py", "-x", "--", "y").stdout) == [
        ("1", ["-x", "--", "y"]),
        ("2", later),
        ("3", later),
    ]


def test_a_sweep_fills_in_each_points_keys_and_so_does_a_rerun(me):
    me.write("job.py", FAILS)
    launch = "[launch]\nretries = 2\nresume_with = '--from {tag}/{name}.pt'"
    me.write("s.toml", f"command = 'job.py'\n{launch}\n[grid]\ntag = [\"it's a\", 'b']")
    me.run("sweep", "s.toml", "--wait")
    me.run("wait", me.run("rerun", "1").stdout.strip())
    for job_id, point, tag in ((1, 1, "it's a"), (2, 2, "b"), (3, 1, "it's a")):
        path = f"{tag}/{me.record(point)['point']}.pt"
        assert starts(me.log(job_id))[2] == ("3", ["--tag", tag, "--from", path])


def test_a_line_of_a_list_gets_the_words(me):
    me.write("job.py", FAILS)
    me.write("s.txt", "python job.py")
    me.run("sweep", "s.txt", "--retries", "2", "--resume_with", "'a;b'", "--wait")
    assert [args for _, args in starts(me.log(1))] == [[], ["a;b"], ["a;b"]]


def test_bad_words_are_refused_at_once(me):
    for words in ("--from 'a", " ", "a\nb"):
        assert "--resume_with takes" in me.refused("--resume_with", words, "probe.py", code=2)
    me.write("s.toml", "command = 'probe.py'\n[grid]\nseed = [1]")
    assert "{sede}" in me.refused("sweep", "s.toml", "--resume_with", "{sede}.pt", code=2)
    assert me.jobs() == []


def test_a_silent_job_fails_and_is_retried_while_one_that_prints_goes_on(me):
    me.write("job.py", HANGS)
    result = me.run("--kill_silent", "3s", "--retries", "1", "--resume_with=--again", "job.py")
    assert "attempt 2 ['--again']" in result.stdout
    assert result.stderr.count("it printed nothing for 3s") == 1
    me.run("--kill_silent", "2s", "job.py", code=-signal.SIGTERM)
    assert (me.job()["state"], me.job()["cause"]) == (
        "failed",
        "it printed nothing for 2s (--kill_silent)",
    )


def test_a_kill_during_the_stop_of_a_silent_job_is_not_followed_by_a_retry(me):
    me.write("job.sh", "trap 'echo stubborn' TERM; while :; do sleep 0.1; done")
    me.run("exec", "--queue", "--kill_silent", "1s", "--retries", "3", "bash", "job.sh")
    until(lambda: "stubborn" in me.log(1))
    me.run("kill", "1", "--grace", "0")
    assert (me.job()["state"], me.job()["attempts"]) == ("killed", 1)
