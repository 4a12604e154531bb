"""Earlier releases in a lab: their code, and what they stored with the lab's paths filled in."""

import hashlib
import marshal
import os
import shutil
import subprocess
import tarfile

import pytest

from bed.lab import BIN, PACKAGES, REPOSITORY

V1 = REPOSITORY / "tests/fixtures/v1"
RELEASES = ["b522a2e", "3360599"]
JOB = """
    import os, sys
    if sys.argv[2:] == ["wait"]:
        sys.argv[1:2], name = ["go"], sys.argv[1]
        import hold
        sys.argv[1] = name
    import net
    print("version", net.VERSION)
    open(os.path.join(os.path.dirname(__file__), sys.argv[1] + ".out"), "w").write(net.VERSION)
"""


class Installation:
    """An environment of its own, which holds a release or else this tpython."""

    def __init__(self, me, commit=None):
        me.write("job.py", JOB)
        me.write("net.py", "VERSION = 'old'")
        me.commit()
        self.me, self.venv = me, (venv := me.home / "venv")
        me.spawn(BIN / "python", "-m", "venv", "--without-pip", venv).finish()
        (self.packages,) = venv.glob("lib/*/site-packages")
        if commit:
            self._unpack(commit)
        else:
            for name in ("tpython", "topology", "psutil"):
                shutil.copytree(PACKAGES / name, self.packages / name)
            shutil.copy(PACKAGES / "pynvml.py", self.packages)
            if (PACKAGES / "tomli").exists():
                shutil.copytree(PACKAGES / "tomli", self.packages / "tomli")
        self.program = venv / "bin/tpython"
        self.program.write_text(f"#!{venv}/bin/python\nfrom tpython.__main__ import main\nmain()\n")
        self.program.chmod(0o755)

    def _unpack(self, commit):
        git = ["git", "-c", "safe.directory=*", "archive", commit, "tpython", "topology"]
        source = subprocess.run(git, cwd=REPOSITORY, capture_output=True)
        if source.returncode:
            pytest.skip("needs the repository's history")
        (self.packages / "dependencies.pth").write_text(str(PACKAGES))
        subprocess.run(["tar", "-xC", self.packages], input=source.stdout, check=True)

    def start(self, *words):
        return self.me.spawn(self.program, *words)

    def run(self, *words):
        return self.start(*words).finish()

    def upgrade(self):
        for name in ("tpython", "topology"):
            shutil.rmtree(self.packages / name)
            shutil.copytree(PACKAGES / name, self.packages / name)

    def remove(self):
        shutil.rmtree(self.venv)

    def spoil(self):
        """Stands for a later release, in which no module or script is what it was."""
        for path in [*self.packages.rglob("*.py"), *self.packages.rglob("*.sh")]:
            path.unlink()
            path.write_text("exit(99)")
        for path in list(self.packages.rglob("*.so")):
            path.unlink()


def key(*words):
    return hashlib.sha256("\0".join(map(str, words)).encode()).hexdigest()[:16]


def rename_record(folder, *words):
    """A record's name follows from its project's path."""
    (record,) = folder.glob("*.json")
    record.rename(record.with_stem(key(*words)))


def store_v1(me):
    lab = me.lab
    host = os.uname().nodename
    places = {"@HOME@": me.home, "@LAB@": lab.root, "@BIN@": BIN, "@HOST@": host}
    shutil.copytree(V1, me.home, dirs_exist_ok=True)
    for path in me.state.rglob("*.json"):
        content = path.read_text()
        for placeholder, place in places.items():
            content = content.replace(placeholder, str(place))
        path.write_text(content)
    (me.state / "hosts/HOST").rename(me.state / "hosts" / host)
    for code in me.state.glob("workspaces/*/CODE"):
        os.renames(code, f"{code.parent}/fs{me.project}")
    (sweep,) = me.state.glob("sweeps/*.json")
    sweep.rename(sweep.with_stem(hashlib.sha256(f"{me.project}\0s".encode()).hexdigest()[:16]))
    me.env["SLURM_CONF"] = str(me.home / "missing.conf")


def unpack_v2(me, name, more_places=()):
    lab = me.lab
    places = {"@LAB@": lab.root, "@BIN@": BIN, "@HOST@": os.uname().nodename}
    places.update(more_places)

    def filled(value):
        if isinstance(value, str):
            for placeholder, place in places.items():
                value = value.replace(placeholder, str(place))
        elif isinstance(value, dict):
            return dict(map(filled, value.items()))
        elif isinstance(value, (list, tuple, set, frozenset)):
            return type(value)(map(filled, value))
        return value

    with tarfile.open(REPOSITORY / f"tests/fixtures/v2/{name}.tar.gz") as archive:
        for member in archive:
            path = lab.root / filled(member.name)
            path.parent.mkdir(parents=True, exist_ok=True)
            if member.isdir():
                path.mkdir(parents=True, exist_ok=True)
            elif member.issym():
                path.symlink_to(filled(member.linkname))
            else:
                content = archive.extractfile(member).read()
                if path.name == "index":
                    path.write_bytes(marshal.dumps(filled(marshal.loads(content)), 4))
                else:
                    path.write_text(filled(content.decode()))
                path.chmod(member.mode)


def store_v2(me):
    unpack_v2(me, "lab")
    rename_record(me.state / "sweeps", me.project, "s")
    rename_record(me.state / "spread", me.project, "wide")
    me.write("net.py", "WORD = 'today'")
    me.write("run.yaml", "a: 2")
