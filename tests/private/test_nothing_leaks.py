"""A job gets its secrets, and nothing else that tpython stores, prints or sends has them."""

import hashlib
import json
import os
import signal
import stat
import tarfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from bed.lab import until

from tpython.cli.verbs import VERBS

MARK = "pl4nted"
NAMES = (
    "HF_TOKEN HUGGING_FACE_HUB_TOKEN WANDB_API_KEY OPENAI_API_KEY ANTHROPIC_API_KEY GITHUB_TOKEN "
    "GITHUB_PAT AWS_SECRET_ACCESS_KEY AWS_ACCESS_KEY_ID AWS_SESSION_TOKEN DB_PASS PGPASSWORD "
    "MYSQL_PWD KAGGLE_KEY NEPTUNE_API_TOKEN MLFLOW_TRACKING_PASSWORD AZURE_CLIENT_SECRET "
    "SLACK_WEBHOOK_URL SENTRY_DSN REDISCLI_AUTH"
).split()
VARIABLES = {name: f"{MARK}-{number}-value" for number, name in enumerate(NAMES)} | {
    "PIP_INDEX_URL": f"https://{MARK}-index@example.invalid/simple",
    "ALERTS": f"https://hooks.slack.com/services/T0/B0/{MARK}-hook",
}
FLAGS = [
    *("--hf_token", f"{MARK}-first", f"--api-key={MARK} second", f"wandb.token={MARK}-third"),
    *("--db", f"pg://me:{MARK}-url@db/a"),
]
# Prints a digest of what it was given, and fails with some of it.
TRAIN = f"""
    import hashlib, os, sys, time
    given = [sys.argv[-{len(FLAGS)}:], [os.environ[name] for name in {list(VARIABLES)}]]
    print(hashlib.sha256(repr(given).encode()).hexdigest())
    while os.path.exists("stay"):
        time.sleep(0.02)
    raise RuntimeError(f"refused {{os.environ['HF_TOKEN']}} and {{sys.argv[-5]}}")
"""
ALL_ARRIVED = hashlib.sha256(repr([FLAGS, list(VARIABLES.values())]).encode()).hexdigest()


@pytest.fixture
def inbox():
    """The URL of a notification server on loopback, and what it has received."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"json://me:{MARK}-notify@127.0.0.1:{server.server_port}", received
        server.shutdown()


def holders(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path for path in files if MARK.encode() in path.read_bytes()}


def archived(me, path):
    with tarfile.open(me.project / path) as archive:
        return {
            member.name.partition("/")[2]: (archive.extractfile(member).read(), member.mode)
            for member in archive
        }


def test_only_a_jobs_own_log_holds_a_secret(me, lab, servers, inbox):
    url, received = inbox
    me.env |= VARIABLES
    me.write("train.py", TRAIN)
    key = me.write("service-account.json", json.dumps({"private_key": f"{MARK}-file"}))
    me.write("s.toml", "command = 'train.py'\n[grid]\nlr = [1, 2]")
    shown, used = [], set()

    def run(*words, code=0):
        result = me.run(*words, code=code)
        shown.append(result.stdout + result.stderr)
        used.add(words[0])
        return result.stdout

    def look(*jobs):
        for words in (["jobs"], ["jobs", "--all"], ["status"], *(["show", job] for job in jobs)):
            run(*words)
            run(*words, "--json")

    me.write("stay")
    run("--queue", "--notify", url, "--taskset_scripts_dir", "scripts", "train.py", *FLAGS)
    run("exec", "--hold", "--each", f"python train.py --hf_token {MARK}-line")
    until(lambda: ALL_ARRIVED in me.log(1))
    look(1, 2)
    for words in (["update", 2, "--priority", "low"], ["hold", 2], ["diff", 1, 2], ["kill", 2]):
        run(*words)
    os.unlink(me.project / "stay")
    run("wait", 1, code=1)
    run("rerun", 1, code=2)
    run("rerun", 1, "--queue", "--", *FLAGS)
    run("wait", 3, code=1)
    path = run("sweep", "s.toml", "--archive", "--notify", url, "--", *FLAGS, code=1).split()[-1]
    run("sweep", "s.toml", "--name", "t", "--hold", "--set", f"hf_token={MARK}-grid")
    look("s", 6)
    run("kill", "6-7")
    passed = [word for name in VARIABLES for word in ("--env", name)]
    run("--host", "s1", "--queue", *passed, "train.py", *FLAGS)
    run("wait", "s1:1", code=1)
    look(1, 4, "s1:1")
    run("jobs", "--host", "all")
    for words in (["diff", 1], ["diff", 1, "s1:1"], ["results", "s"], ["results", "6-7", "--csv"]):
        run(*words)
    run("reserve", "--ngpus", "1", "--for", "1m")
    run("kill", "last")
    for words in (["attach", 1], ["release", 1], ["shell"], ["doctor"], ["topology"], ["clean"]):
        run(*words, code=None)
    assert set(VERBS) - used == {"logs"}
    assert all(ALL_ARRIVED in me.log(job) for job in (1, 3, 4, 5, "s1:1"))
    until(lambda: len(received) == 3)

    assert "refused (hidden) and (hidden)" in received[0]
    assert [output for output in shown + received if MARK in output] == []
    assert [n for n, (data, _) in archived(me, path).items() if MARK.encode() in data] == []
    logs = {me.state / f"jobs/{job}/log.txt" for job in (1, 3, 4, 5)}
    assert holders(me.home) | holders(lab.shared) == logs | {key}
    assert [path.name for path in holders(servers["s1"].home)] == ["log.txt"]


def test_what_only_sounds_secret_is_shown_and_rerun(me):
    words = ["--tokenizer", "gpt2", "--key_dim", "64", "--sort_key=val/loss", "--pad_token", "<p>"]
    me.run("probe.py", *words, env={"MAX_TOKENS": "512"})
    assert me.job(1)["command"] == ["probe.py", *words]
    again = me.probe("rerun", "1")
    assert (again["args"], again["env"]["MAX_TOKENS"]) == (words, "512")


def test_a_rerun_asks_for_the_flag_and_puts_it_in_its_place(me):
    me.run("probe.py", "--hf_token", "old", "train", "--api-key=old", env={"DB_PASS": "old"})
    message = me.refused("rerun", "1", "--", "--api-key", "new", code=2)
    assert "--hf_token" in message
    extra = ["--lr", "1", "--api-key", "b", "--hf_token=a"]
    again = me.probe("rerun", "1", "--", *extra, env={"DB_PASS": "new"})
    assert again["args"] == ["--hf_token", "a", "train", "--api-key=b", "--lr", "1"]
    assert again["env"]["DB_PASS"] == "new"
    assert "fill in" in me.spawn("bash", me.state / "jobs/1/run.sh").finish(125).stderr


def test_a_sweep_resumes_with_the_secret_in_its_file(me):
    me.write("fail.py", "import sys; sys.exit(sys.argv[2] != 'pl4' + 'nted-file' or 3)")
    file = me.write("s.toml", f"command = ['fail.py', '--hf_token', '{MARK}-file']\ngrid.x = [1]")
    me.run("sweep", "s.toml", "--wait", code=1)
    me.run("sweep", "--resume", "s", "--wait", code=1)
    assert [job["exit_code"] for job in me.jobs()] == [3, 3]
    assert holders(me.home) == {file}
    file.unlink()
    assert "secret" in me.refused("sweep", "--resume", "s", code=2)


def test_a_printed_line_takes_a_secret_variable_from_the_shell(me):
    me.write("../.bashrc", f"export HF_TOKEN={MARK}-rc")
    line = me.run("--shell", "bash", "--basic", "probe.py", "--api_key", "typed").stdout
    assert MARK not in line
    ran = json.loads(me.spawn("bash", "-c", line, env={"HF_TOKEN": "now"}).finish().stdout)
    assert (ran["env"]["HF_TOKEN"], ran["args"]) == ("now", ["--api_key", "typed"])


def test_what_an_earlier_release_kept_is_hidden_when_shown(me):
    me.run("exec", "false", code=1)
    record = me.record(1) | {"argv": ["false", *FLAGS], "cause": f"no {VARIABLES['HF_TOKEN']}"}
    record["request"]["args"] = FLAGS
    (me.state / "jobs/1/job.json").write_text(json.dumps(record))
    me.run("exec", "true")
    for words in (["jobs"], ["show", 1], ["show", 1, "--json"], ["diff", 1, 2]):
        output = me.run(*words, env=VARIABLES).stdout
        assert "(hidden)" in output
        assert MARK not in output


def test_the_next_command_clears_what_a_killed_submission_left(me):
    me.write("s.toml", "command = 'probe.py'\n[range]\nx = [0, 50000]")
    submission = me.start("sweep", "s.toml", "--", *FLAGS, env=VARIABLES)
    until((me.state / "jobs/5/job.json").exists)
    submission.signal(signal.SIGKILL)
    submission.finish(None)
    assert holders(me.state)
    assert me.jobs() == []
    assert holders(me.state) == set()


@pytest.fixture
def private_files(me):
    me.write(".gitignore", "env.sh")
    me.write("tracked.py").chmod(0o600)
    me.write("s.toml", "command = 'probe.py'\n[grid]\nlr = [1]")
    me.commit()
    for name in ("service-account.json", "env.sh", "mine.yaml"):
        me.write(name, MARK).chmod(0o600)
    me.write("tool.sh").chmod(0o750)


def modes(folder, *names):
    return [stat.S_IMODE((folder / name).stat().st_mode) for name in names]


def test_private_files_travel_only_when_named_and_keep_their_mode(me, servers, private_files):
    there = servers["s1"].home
    said = me.run("--host", "s1", "probe.py", "--config", "mine.yaml").stderr
    assert all(name in said for name in ("service-account.json", "env.sh", "mine.yaml"))
    me.run("probe.py")
    me.run("rerun", "1", "--host", "s1")
    assert holders(there) == set()
    assert modes(there / "project", "tracked.py", "tool.sh") == [0o600, 0o750]
    me.write(".tpython.toml", "workspace.copy = ['service-account.json']")
    me.run("--host", "s1", "probe.py")
    assert {stat.S_IMODE(path.stat().st_mode) for path in holders(there)} == {0o600}


def test_an_archive_follows_the_same_rule(me, private_files):
    result = me.run("sweep", "s.toml", "--archive", "--", "--hf_token", f"{MARK}-flag")
    files = archived(me, result.stdout.split()[-1])
    assert [name for name, (data, _) in files.items() if MARK.encode() in data] == []
    assert "mine.yaml" in result.stderr
    assert [files[f"code/{name}"][1] for name in ("tracked.py", "tool.sh")] == [0o600, 0o750]
    strict = me.run("sweep", "s.toml", "--archive", "--again", umask=0o077)
    assert "code/mine.yaml" in archived(me, strict.stdout.split()[-1])


def test_a_printed_line_says_which_secret_the_shell_lacks(me):
    typed = me.run("--basic", "--env", f"HF_TOKEN={MARK}", "probe.py")
    assert 'HF_TOKEN="$HF_TOKEN"' in typed.stdout
    assert "takes HF_TOKEN from your shell" in typed.stderr
    passed = me.run("--basic", "--env", "HF_TOKEN", "probe.py", env={"HF_TOKEN": MARK})
    assert "HF_TOKEN" not in passed.stderr


def test_an_archive_waits_for_a_name_that_is_not_taken(me):
    me.write("main.py")
    stamps = (time.strftime("%Y%m%d-%H%M%S", time.localtime(time.time() + at)) for at in range(3))
    taken = [me.write(f"main-{stamp}.tar.gz", "earlier") for stamp in stamps]
    me.run("sweep", "main.py", "--set", "x=1", "--archive")
    assert {path.read_text() for path in taken} == {"earlier"}


def test_the_archive_of_a_bare_script_leaves_its_expressions_alone(me):
    source = 'import os\npassword = os.environ.get("DB_PASS")\n'
    me.write("main.py", source)
    path = me.run("sweep", "main.py", "--set", "x=1", "--archive").stdout.split()[-1]
    assert archived(me, path)["code/main.py"][0] == source.encode()
