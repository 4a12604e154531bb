"""Choose the code that travels to another server, and send it what it lacks."""

from __future__ import annotations

import hashlib
import json
import os
import zlib
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

from tpython.backends.ssh.connection import Connection
from tpython.base import paths
from tpython.base.errors import usage
from tpython.launch import check_program
from tpython.model import Context, Request
from tpython.workspace import choose, configs, freeze, git, kinds, outside
from tpython.workspace.configs import named_inputs

_MOST_BYTES = 1 << 30
_DATA_FOLDERS = frozenset(("data", "dataset", "datasets"))
File = tuple[bytes, bool]  # The content, and whether it is executable.


class Parcel(NamedTuple):
    """`files` goes by the path under the root. A config that the arguments name also goes by the
    path that was typed, which then starts with `/` or `./`.
    """

    root: str
    files: dict[str, File]
    withheld: tuple[str, ...] = ()  # What a job here would have frozen, and stays here.
    commit: str = ""
    dirty: bool = False
    is_todays: bool = True


def of_project(requests: Iterable[Request], context: Context) -> Parcel:
    """Today's code for these jobs."""
    cwd, scripts, named = context.cwd, dict[str, None](), dict[str, str]()
    root, wide, seen = "", False, set()
    for request in requests:
        if request.target not in seen:
            seen.add(request.target)
            script = check_program.script_of(request, cwd)
            scripts |= {script: None} if script else {}
            if not root:
                root, wide = freeze.find_root(cwd, script if request.kind == "script" else "")
        named |= _named_configs(() if request.kind == "each" else request.args, cwd)
    listing, head, has_edits = git.tracked(root), git.head(root), git.has_edits(root)
    tracked = frozenset(os.fsdecode(listing().output).split("\0")[:-1])
    inside = tuple(script for script in scripts if paths.inside(script, root))
    rules = freeze.rules_for(freeze.Source(root, wide, inside), context.settings, tracked)
    choice = choose.choose(root, rules)
    asked = {*rules.needed, *choose.globbed(root, rules.copy_globs)}
    untracked = [name for name in choice.files if name not in tracked]
    ignored = git.ignored(root, untracked)
    staying = [n for n in untracked if n not in asked and _stays(n, ignored)]
    names = [*choice.files, *_in_linked_folders(root, choice, rules)]
    sources = {name: f"{root}/{name}" for name in names} | named
    for name in staying:
        del sources[name]
    new_code = any(name.endswith(".py") and name not in ignored for name in untracked)
    return Parcel(root, read_files(sources), tuple(staying), head(), has_edits() or new_code)


def _named_configs(args: Collection[str], cwd: str) -> dict[str, str]:
    present = set(configs.present(list(args), cwd))
    typed = named_inputs(list(args), configs.ENDINGS) if present else {}
    return {
        os.path.join(".", typed[at][1]): path
        for at, (_, path) in (configs.named(list(args), cwd) if present else {}).items()
        if path in present
    }


def _stays(name: str, ignored: Collection[str]) -> bool:
    """Whether a file that git does not track is a secret, data, or made for this machine."""
    *folders, base = name.split("/")
    is_local = name in ignored or not _DATA_FOLDERS.isdisjoint(folders)
    return kinds.stays_on_its_machine(name) or (is_local and kinds.suffix(base) not in kinds.CODE)


def _in_linked_folders(root: str, choice: choose.Choice, rules: choose.Rules) -> list[str]:
    """The source behind links to folders, which arrives as plain files."""
    found = outside.search(root, choice.other_links, {}, rules)
    names = []
    for link in choice.other_links[:200]:
        real = os.path.realpath(f"{root}/{link}")
        if real in found:
            names += [f"{link}/{name}" for name in found[real].files if not _stays(name, ())]
        elif real.startswith(f"{root}/") and os.path.isdir(real):
            prefix = f"{os.path.relpath(real, root)}/"
            own = (name for name in choice.files if name.startswith(prefix))
            names += [f"{link}/{n.removeprefix(prefix)}" for n in own if n.endswith(".py")]
    return names


def read_files(sources: dict[str, str]) -> dict[str, File]:
    files, total = {}, 0
    for name, path in sources.items():
        with suppress(FileNotFoundError, PermissionError), open(path, "rb", buffering=0) as file:
            info = os.fstat(file.fileno())
            if (total := total + info.st_size) > _MOST_BYTES:
                raise usage(
                    f"the code to send is over 1 GiB, at {name}.",
                    "Copy data with rsync, and leave it out of [workspace] copy.",
                )
            files[name] = (file.readall(), bool(info.st_mode & 0o100))
    return files


def pack(files: dict[str, File]) -> tuple[list[tuple[str, int, bool]], bytes]:
    listing = [(name, len(content), runs) for name, (content, runs) in files.items()]
    return listing, b"".join(content for content, _ in files.values())


def unpack(listing: Iterable[tuple[str, int, bool]], contents: bytes) -> dict[str, File]:
    files, at = {}, 0
    for name, size, runs in listing:
        files[name] = (contents[at : (at := at + size)], runs)
    return files


def send(connection: Connection, parcel: Parcel) -> None:
    """Offer a digest of each file. delivery.py is the other side."""
    digests = {
        name: hashlib.sha256(content).hexdigest()[:20] + "x" * runs
        for name, (content, runs) in parcel.files.items()
    }
    connection.expect("waiting")
    offer = zlib.compress(os.fsencode(json.dumps(digests, ensure_ascii=False)), 1)
    about = {"withheld": parcel.withheld, "commit": parcel.commit, "dirty": parcel.dirty}
    connection.send("offer", offer, **about)
    wanted = connection.expect("lacking", {"names": [str]}).fields["names"]
    listing, contents = pack({name: parcel.files[name] for name in wanted if name in digests})
    connection.send("files", zlib.compress(contents, 1), listing=listing)
