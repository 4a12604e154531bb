"""Put what earlier releases stored into a lab, with its paths in place of the placeholders."""

import hashlib
import marshal
import os
import shutil
import tarfile

from bed.lab import BIN, REPOSITORY

V1 = REPOSITORY / "tests/fixtures/v1"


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
