"""`status`, `jobs` and `doctor` for a whole lab, also when its servers are off or answer badly."""

import json
import re

import pytest
from bed.lab import until
from bed.servers import logins_of

from tpython import __version__
from tpython.servers.ssh import wire

OLDER = f"which speaks protocol 1. This one ({__version__}) speaks {wire.VERSION}."
MARKS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def test_status_and_jobs_are_one_table(me, servers):
    servers["s2"].occupy(1)
    assert me.run("--host", "s3", "--queue", "hold.py").stdout == "s3:1\n"
    me.run("probe.py")
    me.reaches("s3:1", "running")
    hosts = me.json("status", "--host", "all")["hosts"]
    assert [(h["host"], h["error"], len(h["gpus"])) for h in hosts] == [
        ("local", None, 8),
        *((name, None, 2) for name in ("s1", "s2", "s3")),
    ]
    assert [gpu["state"] for gpu in hosts[2]["gpus"]] == ["free", "busy"]
    table = me.run("status", "--host", "all").stdout
    assert table.count("STATE") == 1
    assert [name in table for name in ("s1", "s2", "s3", "Welcome")] == [True, True, True, False]
    listed = me.json("jobs", "--host", "all")["hosts"]
    assert [[job["id"] for job in host["jobs"]] for host in listed] == [[1], [], [], [1]]
    rows = me.run("jobs", "--host", "all").stdout.splitlines()
    assert [row.split()[0] for row in rows] == ["ID", "1", "s3:1"]
    report = me.run("doctor", "--host", "s1,s2,s3").stdout
    assert {line.split()[0] for line in report.splitlines() if line[0] != " "} == {"s1", "s2", "s3"}


@pytest.mark.parametrize("verb", ["status", "jobs", "doctor"])
def test_frozen_and_dead_servers_are_awaited_together_and_named(me, servers, verb):
    servers.settings('host_timeout = "4s"')
    servers["s1"].freeze()
    servers["s2"].freeze()
    servers["s3"].power_off()
    asking = me.start(verb, "--host", "all")
    until(lambda: len(logins_of(asking)) >= 2)
    output = asking.finish(int(verb == "doctor")).stdout + asking.stderr
    for words in ("s1 did not answer", "s2 did not answer", "cannot reach s3"):
        assert words in output


def test_if_none_answers_the_verb_fails(me, servers):
    servers["s1"].power_off()
    answer = json.loads(me.run("status", "--host", "s1", "--json", code=125).stdout)
    assert "cannot reach s1" in answer["hosts"][0]["error"]
    assert "cannot reach s1" in me.refused("--host", "s1", "probe.py", code=125)


def test_a_frozen_master_connection_costs_the_timeout(me, servers):
    master = ("-oControlMaster=auto", f"-oControlPath={servers.folder}/%n", "-oControlPersist=60")
    servers.before_each_login("", *master)
    me.run("status", "--host", "s1")
    servers["s1"].freeze()
    servers.settings('host_timeout = "1s"')
    assert "s1 did not answer" in me.run("status", "--host", "s1", code=125).stdout


def test_a_login_that_a_busy_server_drops_is_tried_again(me, servers):
    said = "kex_exchange_identification: read: Connection reset by peer"
    servers.before_each_login(f"mkdir {servers.folder}/once && echo '{said}' >&2 && exit 255")
    assert me.json("status", "--host", "s1")["hosts"][0]["error"] is None


def test_doctor_says_what_is_missing_and_how_to_mend_it(me, servers):
    servers.settings(s1='tpython = "~/none/tpython"', s3='python = "~/envs/ssl/bin/python"')
    (servers["s1"].home / ".bashrc").write_text(f"PATH={servers['s1'].home}/bare")
    (servers["s1"].home / "bare").mkdir()
    for program in ("sh", "tail"):
        (servers["s1"].home / "bare" / program).symlink_to(f"/usr/bin/{program}")
    old = '#!/bin/sh\n[ "$1" = --version ] && echo tpython 0.1.0 || exit 2'
    servers["s2"].replace_tpython(old)
    report = me.run("doctor", "--host", "all", code=1).stdout
    for words in (
        *("s1 has no tpython", "git archive HEAD | ssh s1", "no python3", "apt install rsync"),
        *("s2 has tpython 0.1.0, which is too old", "git archive HEAD | ssh s2"),
        *("there is no Python at ~/envs/ssl/bin/python", "python3 -m venv"),
    ):
        assert words in report


HELLO = f"""echo '{{"version": {wire.VERSION}, "release": "1"}}'; """
HELLO += """echo '{"kind": "Identity", "hostname": "s1", "boot": "", "store": ""}'; """


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (r"printf '\033]0;title\007rubbish\n'", "garbled"),
        (HELLO + r"""printf '{"kind": "MachineStatus", "gpus": "\\u001b[2J"}\n'""", "garbled"),
        (HELLO + r"""printf '{"kind": "End", "size": -1}\n'""", "garbled"),
        (HELLO + "printf '{'; head -c 70000000 /dev/zero | tr '\\0' x", "too large"),
        (HELLO + """echo '{"kind": "End", "size": 99999999999}'""", "too large"),
        (r"""printf '{"version": 9, "release": "9\\u001b[2J"}\n'""", "speaks protocol 9"),
        (r"""printf '{"version": 1, "release": "0.2.0"}\n'""", f"0.2.0, {OLDER}"),
        (r"printf '\033[2J\n' >&2; [ $1 = --version ] && printf '\033[2J'; exit 1", "not start"),
    ],
)
def test_a_bad_answer_is_named_and_prints_no_control_characters(me, servers, script, words):
    servers["s1"].replace_tpython(f"#!/bin/sh\n{script}\n")
    for verb, code in (("status", 0), ("jobs", 0), ("doctor", 1)):
        result = me.run(verb, "--host", "s1,s2", code=code)
        output = result.stdout + result.stderr
        assert words in " ".join(output.split())
        assert "s1" in output
        assert not MARKS.search(output)
        assert "Traceback" not in output


def test_text_in_a_good_answer_stays_text(me, servers):
    me.run("--host", "s1", "probe.py", "\x1b[2J[red]")
    for words in (["jobs", "--host", "all"], ["show", "s1:1"]):
        output = me.run(*words).stdout
        assert "[red]" in output
        assert not MARKS.search(output)
