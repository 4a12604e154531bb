"""A simulated server in a temporary folder, and the users who work on it."""

import json
import os
import pwd
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import psutil

from bed import machines, simgpu

BIN = Path(sys.executable).parent
PACKAGES = Path(sysconfig.get_path("purelib"))
REPOSITORY = Path(__file__).resolve().parents[2]
PATIENCE = 60

# Prints where it runs and what it was given, in one write.
PROBE = """
    import json, os, sys
    sys.stdout.write(json.dumps({
        "args": sys.argv[1:], "cpus": sorted(os.sched_getaffinity(0)), "cwd": os.getcwd(),
        "gpus": os.environ.get("CUDA_VISIBLE_DEVICES"), "env": dict(os.environ),
        "file": os.path.abspath(__file__), "python": sys.executable, "umask": os.umask(0),
    }) + "\\n")
"""
# Runs until the file that its argument names exists.
HOLD = """
    import os, sys, time
    print(f"started {os.getpid()} {os.environ.get('CUDA_VISIBLE_DEVICES')}")
    while not os.path.exists((sys.argv[1:] or ["go"])[0]):
        time.sleep(0.02)
"""
AWKWARD = [
    *("a b", "it's", "$HOME", "*.py", "a;b", "", "=x", '{"a": [1, "b"]}', "two\nlines", "-1e-3"),
    *(os.fsdecode(b"\xff"), "${local_rank}", "$$", "back\\slash", "!x", "%j", "~"),
]


def until(condition, what="", patience=PATIENCE):
    """Wait for a true value, and return it."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting: {what() if callable(what) else what}"
        time.sleep(0.02)
    return value


def alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def probes(output):
    found = [json.loads(line) for line in output.splitlines() if line.startswith('{"args"')]
    return sorted(found, key=lambda probe: int(probe["env"].get("RANK", 0)))


class Running:
    """A command in the background, whose output goes to files."""

    def __init__(self, user, argv, **options):
        self.files = [user.lab.root / f"output-{os.urandom(4).hex()}" for _ in range(2)]
        with self.files[0].open("wb") as out, self.files[1].open("wb") as err:
            self.process = user.popen(argv, **{"stdout": out, "stderr": err, **options})
        self.pid = self.process.pid

    @property
    def stdout(self):
        return os.fsdecode(self.files[0].read_bytes())

    @property
    def stderr(self):
        return os.fsdecode(self.files[1].read_bytes())

    @property
    def code(self):
        return self.process.poll()

    def wait_for(self, words, times=1):
        def seen():
            ended = self.code is not None
            found = (self.stdout + self.stderr).count(words) >= times
            assert found or not ended, f"ended without {words!r}: {self.stdout}{self.stderr}"
            return found

        until(seen, lambda: f"{words!r} in {self.stdout}{self.stderr}")
        return self

    def finish(self, code=0, patience=PATIENCE):
        """Wait for the end. With `code` None, any exit code will do."""
        try:
            self.process.wait(patience)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running: {self.stdout}{self.stderr}") from None
        assert code in (None, self.code), f"exit code {self.code}: {self.stdout}{self.stderr}"
        return self

    def signal(self, number):
        self.process.send_signal(number)


class User:
    """Someone with a home folder and a project. `account` names another Unix user."""

    def __init__(self, lab, account=None):
        self.lab, self.account = lab, account and pwd.getpwnam(account)
        self.name = account or pwd.getpwuid(os.getuid()).pw_name
        self.home = lab.root / f"home-{account or 'own'}"
        self.project, self.state = self.home / "project", self.home / "state"
        self.project.mkdir(parents=True)
        self.commands = BIN
        self.env = {
            "PATH": f"{BIN}:/usr/local/bin:/usr/bin:/bin",
            "HOME": str(self.home),
            "LANG": "C.UTF-8",
            "TERM": "xterm",
            "TPYTHON_HOME": str(self.state),
            "TPYTHON_SHARED_DIR": str(lab.shared),
            "GIT_CONFIG_NOSYSTEM": "1",
        }
        self.write("probe.py", PROBE)
        self.write("hold.py", HOLD)
        if self.account:
            for folder in (self.home, self.project):
                os.chown(folder, self.account.pw_uid, self.account.pw_gid)

    def write(self, name, content=""):
        path = self.project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(content))
        return path

    def read(self, name):
        return (self.project / name).read_text()

    def settings(self, content):
        self.write("../.config/tpython/config.toml", content)

    def environment(self, changes=None):
        merged = self.env | self.lab.env | (changes or {})
        return {name: value for name, value in merged.items() if value is not None}

    def popen(self, argv, *, env=None, cwd=None, **options):
        if self.account:
            options |= {
                "user": self.account.pw_uid,
                "group": self.account.pw_gid,
                "extra_groups": [],
            }
        options = {"stdin": subprocess.DEVNULL, "start_new_session": True, **options}
        argv = list(map(str, argv))
        return subprocess.Popen(
            argv, env=self.environment(env), cwd=self.project / (cwd or ""), **options
        )

    def spawn(self, *argv, **options):
        return Running(self, argv, **options)

    def start(self, *words, ddp=0, **options):
        command = self.commands / (f"tpython_ddp{ddp}" if ddp else "tpython")
        return self.spawn(command, *words, **options)

    def run(self, *words, code=0, **options):
        return self.start(*words, **options).finish(code)

    def refused(self, *words, code, **options):
        """The message of a command that must fail cleanly."""
        result = self.run(*words, code=code, **options)
        assert "Traceback" not in result.stderr
        assert result.stderr.startswith("tpython: "), result.stderr
        assert result.stdout == ""
        return result.stderr

    def probe(self, *words, **options):
        (found,) = probes(self.run(*words, **options).stdout)
        return found

    def queue(self, *words, **options):
        return int(self.run("--queue", *words, **options).stdout)

    def json(self, *words, **options):
        return json.loads(self.run(*words, "--json", **options).stdout)

    def job(self, job_id="last"):
        return self.json("show", job_id)["job"]

    def jobs(self):
        return self.json("jobs", "--all")["jobs"]

    def record(self, job_id):
        return json.loads((self.state / f"jobs/{job_id}/job.json").read_text())

    def log(self, job_id="last"):
        return self.run("logs", job_id).stdout

    def reaches(self, job_id, state):
        until(lambda: self.job(job_id)["state"] == state, lambda: self.job(job_id) | {"env": None})

    def gpu_states(self):
        return [gpu["state"] for gpu in self.json("status")["gpus"]]

    def git(self, *words, cwd=None):
        who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return self.spawn("git", *who, *words, cwd=cwd).finish().stdout.strip()

    def commit(self, cwd=None):
        for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "work"]):
            self.git(*words, cwd=cwd)
        return self.git("rev-parse", "HEAD", cwd=cwd)

    def dispatcher(self):
        """The pid of this user's dispatcher, if it is there."""
        for lock in self.state.glob("hosts/*/dispatcher.lock"):
            pid = int(lock.read_text() or 0)
            if pid in (process.pid for process in self.lab.processes()):
                return pid
        return None

    def workspaces(self):
        return list(self.state.glob("workspaces/*"))


class Lab:
    def __init__(self, driver):
        self.root = Path(tempfile.mkdtemp(prefix="lab-")).resolve()
        self.root.chmod(0o755)
        self.driver, self.shared, self.sim = driver, self.root / "shared", self.root / "sim"
        self.shared.mkdir()
        self.shared.chmod(0o1777)
        self.env = {}
        self.install(machines.runnable())

    def install(self, machine):
        simgpu.up(machine, self.sim, self.driver)
        for gpu in self.sim.glob("gpu/*"):  # Any user's job may use a GPU.
            (gpu / "procs").mkdir()
            (gpu / "procs").chmod(0o777)
            (gpu / "lock").touch()
            (gpu / "lock").chmod(0o666)
        lib = str(self.sim / "lib")
        self.env = {"SIMGPU_DIR": str(self.sim), "LD_LIBRARY_PATH": lib, "PYTHONPATH": lib}
        self.env["TPYTHON_SYSFS"] = str(self.sim / "sys")

    def remove_gpus(self):
        """Leave a driver that finds no GPU, which also hides any real one."""
        self.set("count", 0)
        del self.env["TPYTHON_SYSFS"]

    def set(self, name, value):
        simgpu.write(self.sim, {name: value})

    def occupy(self, user, gpu, mib, kind="C", program="python", load=0):
        """A process on a GPU that tpython did not start."""
        claim = f"open('/proc/self/comm', 'w').write({program!r}); "
        claim += f"simgpu.claim({mib}, {load}, {gpu}, {kind!r})"
        code = f"import simgpu, time; {claim}; print('on', flush=True); time.sleep(600)"
        return user.spawn(BIN / "python", "-c", code).wait_for("on")

    def claims(self):
        return list(self.shared.glob("*/*.claim"))

    def processes(self):
        """Every process that this lab's users started, directly or not."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TPYTHON_SHARED_DIR", "").startswith(f"{self.root}/"):
                    found.append(process)
        return found

    def close(self):
        while left := self.processes():
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for process in left:
                    with suppress(psutil.Error):
                        process.send_signal(number)
            time.sleep(0.02)
        shutil.rmtree(self.root, ignore_errors=True)
