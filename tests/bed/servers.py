"""A lab's other servers: a real sshd each, on loopback, with its own name, files, pids and GPUs.

The `ssh` that the user gets knows these servers, and refuses to connect to any other.
"""

import os
import shlex
import shutil
import signal
import socket
import uuid
from contextlib import suppress

import psutil
import pytest

from bed import machines, simgpu
from bed.lab import BIN, HOLD, PROBE, User, until

SEPARATE = ["separate homes, from a laptop", "separate homes, from s1"]
SHARED = ["shared home, from a laptop", "shared home, from s1"]
in_every_layout = pytest.mark.parametrize("layout", [*SEPARATE, *SHARED])

# Process 1 of a server. Its arguments are its name, its folder, and the folders to hide.
_BOOT = """
set -e
hostname "$1"; folder=$2; shift 2
for file in passwd shadow hosts; do mount -n --bind "$folder/$file" "/etc/$file"; done
mount -n -t tmpfs -o mode=755 none /run
mount -n --bind "$folder/boot_id" /proc/sys/kernel/random/boot_id
mkdir /run/sshd
cd /
for hidden; do mount -n -t tmpfs none "$hidden"; done
exec /usr/sbin/sshd -D -e -f "$folder/sshd_config"
"""


class Server:
    """Its `home` and `project` are paths that the tests can also use from outside."""

    def __init__(self, servers, name, address, gpus):
        self.servers, self.name, self.address = servers, name, address
        self.folder = servers.folder / name
        self.home = (servers.folder if servers.share_home else self.folder) / "home"
        self.shared = self.folder / "shared"
        self.project, self.commands = self.home / "project", self.home / ".local/bin"
        self.commands.mkdir(parents=True, exist_ok=True)
        self.shared.mkdir(parents=True)
        self.shared.chmod(0o1777)
        with suppress(FileExistsError):
            (self.commands / "tpython").symlink_to(BIN / "tpython")
        sim = self.folder / "sim"
        simgpu.up(machines.runnable(gpus) | {"name": name}, sim, servers.user.lab.driver)
        env = {"SIMGPU_DIR": sim, "LD_LIBRARY_PATH": sim / "lib", "PYTHONPATH": sim / "lib"}
        env |= {"TPYTHON_SYSFS": sim / "sys", "TPYTHON_SHARED_DIR": self.shared}
        self.env = {name: str(value) for name, value in env.items()}
        files = {
            "boot_id": f"{uuid.uuid4()}\n",
            "passwd": f"root:x:0:0::{self.home}:/bin/bash\nsshd:x:99:99::/run/sshd:/bin/false\n",
            "shadow": "root:*:::::::\n",
            "hosts": f"127.0.0.1 localhost\n{address} {name}\n",
            "sshd_config": (
                f"ListenAddress {address}:{servers.port}\nHostKey {servers.folder}/host_key\n"
                f"AuthorizedKeysFile {servers.folder}/key.pub\nAuthenticationMethods publickey\n"
                f"StrictModes no\nPidFile none\nKexAlgorithms curve25519-sha256\n"
                f"SetEnv {' '.join(f'{key}={value}' for key, value in env.items())}\n"
            ),
        }
        for file, content in files.items():
            (self.folder / file).write_text(content)

    def boot(self):
        user = self.servers.user
        spaces = ("--uts", "--mount", "--pid", "--mount-proc", "--kill-child")
        words = (self.name, self.folder, user.home, user.lab.shared)
        self.machine = user.spawn("unshare", *spaces, "sh", "-c", _BOOT, "sh", *words)
        self.machine.wait_for("Server listening")

    def processes(self):
        return psutil.Process(self.machine.pid).children(recursive=True)

    def programs(self):
        """The command lines of what runs there."""
        found = []
        for process in self.processes():
            with suppress(psutil.Error):
                found.append(" ".join(process.cmdline()))
        return found

    def _signal_sshd(self, number):
        for process in self.processes():
            with suppress(psutil.Error):
                if process.name().startswith("sshd"):
                    process.send_signal(number)

    def freeze(self):
        """It accepts connections and answers on none. Jobs run on."""
        self._signal_sshd(signal.SIGSTOP)

    def thaw(self):
        self._signal_sshd(signal.SIGCONT)

    def power_off(self):
        if self.machine.code is None:
            self.processes()[0].kill()
            self.machine.finish(None)

    def write(self, name, content=""):
        path = self.project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
        return path

    def read(self, name):
        return (self.project / name).read_text()

    def claims(self):
        return list(self.shared.glob("*/*.claim"))

    def start(self, *argv):
        return self.servers.user.spawn("ssh", self.name, shlex.join(map(str, argv)))

    def occupy(self, *gpus):
        """A process that tpython did not start, on these GPUs."""
        code = f"import simgpu, time; [simgpu.claim(5000, 50, gpu) for gpu in {gpus}]; "
        code += "print('on', flush=True); time.sleep(600)"
        return self.start(BIN / "python", "-c", code).wait_for("on")

    def replace_tpython(self, script):
        (self.commands / "tpython").unlink()
        (self.commands / "tpython").write_text(script)
        (self.commands / "tpython").chmod(0o755)


class LoggedIn(User):
    """The same person, at a shell on one of the servers."""

    def __init__(self, server):
        laptop = server.servers.user
        self.server, self.lab, self.account, self.name = server, laptop.lab, None, laptop.name
        self.home, self.project, self.commands = server.home, server.project, laptop.commands
        self.state = self.home / ".local/state/tpython"
        self.env = laptop.env | server.env | {"HOME": str(self.home), "TPYTHON_HOME": None}
        self.write("probe.py", PROBE)
        self.write("hold.py", HOLD)
        server.servers.settings(user=self)

    def environment(self, changes=None):
        return super().environment(self.server.env | (changes or {}))

    def popen(self, argv, *, cwd=None, **options):
        enter = ["nsenter", "-t", self.server.processes()[0].pid, "--uts", "--mount", "--pid"]
        return super().popen([*enter, "env", "-C", self.project / (cwd or ""), *argv], **options)


class Servers:
    """s1, s2 and so on, known to this user's ssh and settings. The last one's .bashrc prints."""

    def __init__(self, user: User, count=3, gpus=2, share_home=False):
        self.share_home = share_home
        self.user, self.folder = user, user.lab.root / "servers"
        (self.folder / "bin").mkdir(parents=True)
        for key in ("key", "host_key"):
            user.spawn("ssh-keygen", "-qt", "ed25519", "-N", "", "-f", self.folder / key).finish()
        net = "127.{}.{}".format(*(1 + byte % 250 for byte in os.urandom(2)))
        with socket.create_server((f"{net}.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.all = [Server(self, f"s{n}", f"{net}.{n}", gpus) for n in range(1, count + 1)]
        (self.all[-1].home / ".bashrc").write_text('echo Welcome; echo "91%" >&2; printf "{mod"')
        self._write_client()
        self.settings()
        for server in self.all:
            server.boot()

    def __iter__(self):
        return iter(self.all)

    def __getitem__(self, name):
        return next(server for server in self.all if server.name == name)

    def _write_client(self):
        folder = self.folder
        known = (f"Host {s.name}\nHostName {s.address}\nProxyCommand none\n" for s in self.all)
        (folder / "ssh_config").write_text(
            f"{''.join(known)}Host *\nProxyCommand false\nPort {self.port}\nUser root\n"
            f"IdentityFile {folder}/key\nIdentitiesOnly yes\nIdentityAgent none\n"
            f"UserKnownHostsFile {folder}/known\nGlobalKnownHostsFile none\nUpdateHostKeys no\n"
        )
        (folder / "known").write_text(f"* {(folder / 'host_key.pub').read_text()}")
        self.before_each_login("")
        self.user.env["PATH"] = f"{folder}/bin:{self.user.env['PATH']}"

    def before_each_login(self, commands, *options):
        ssh = shlex.join([shutil.which("ssh"), "-F", f"{self.folder}/ssh_config", *options])
        (self.folder / "bin/ssh").write_text(f'#!/bin/bash\n{commands}\nexec {ssh} "$@"\n')
        (self.folder / "bin/ssh").chmod(0o755)

    def settings(self, top='host_timeout = "30s"', user=None, **tables):
        hosts = (f"[hosts.{server.name}]\n{tables.get(server.name, '')}\n" for server in self.all)
        (user or self.user).settings(f"{top}\n{''.join(hosts)}")

    def close(self):
        for server in self.all:
            server.power_off()


def logins_of(running):
    """The ssh processes that a command has started."""
    found = []
    with suppress(psutil.Error):
        started = psutil.Process(running.pid).children(recursive=True)
        found = [process for process in started if process.name() == "ssh"]
    return found


def cut(running):
    """End a command's connections, as a network would."""
    for login in until(lambda: logins_of(running)):
        with suppress(psutil.Error):
            login.kill()
