"""Make the workspace of jobs that run in their project: the hook's entry points and its index."""

from __future__ import annotations

import marshal
import os
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache

from tpython.base import environment, paths, store
from tpython.model import Workspace
from tpython.workspace import configs, kinds, snapshot
from tpython.workspace.choose import Choice
from tpython.workspace.in_job import system
from tpython.workspace.in_job.commands import RUNNER, SHIMMED, SHIMS_FOLDER
from tpython.workspace.snapshot import Snapshot

# Any Python may find this, also one that the hook does not support. `site` would pass over an
# exception, and the job would run today's code.
_SITECUSTOMIZE = """\
import os, sys
if sys.version_info < (3, 8):
    sys.stderr.write("tpython: Python before 3.8 gets today's code, not the frozen code.\\n")
else:
    sys.path.insert(0, {runtime!a})
    setting, sys.dont_write_bytecode = sys.dont_write_bytecode, False
    try:
        from _tpython import hook
        hook.serve({folder!a})
    except Exception as error:
        sys.stderr.write("tpython: the job's frozen code cannot be served: %s\\n" % error)
        sys.stderr.flush()
        os._exit(125)
    sys.dont_write_bytecode = setting
    sys.path.remove({runtime!a})
    hook.finish({hook!a})
"""
_RUNNER = """\
import sys
sys.path.append({runtime!a})
try:
    from _tpython.in_job import scripts, view
    frozen = view.view_of({folder!a})
except (ImportError, OSError) as error:
    print("tpython: the job's frozen code cannot be served:", error, file=sys.stderr)
    sys.exit(125)
scripts.run(frozen, sys.argv[1:])
"""


def make(
    workspace: Workspace,
    taken: Snapshot,
    choices: Mapping[str, Choice],
    moment: int,
    env: Mapping[str, str],
    after: Sequence[int],
) -> Workspace:
    """`choices` goes by the folder that was searched. At `moment` the project had this code."""
    runtime = _runtime()
    workspace = workspace._replace(shims=_shims(runtime, env.get("PATH", "")))
    folder = workspace.folder
    index = _index(taken, choices) | {
        "root": workspace.root,
        "taken": moment,
        "shims": workspace.shims,
        "parent": env.get(environment.JOB_ID, ""),
        "after": list(map(str, after)),
        "writers": paths.private(f"{paths.home()}/writes"),
    }
    # Every Python from 3.4 on reads this version, and no other format loads as fast.
    system.write_file(f"{folder}/index", marshal.dumps(index, 4))
    places = {"runtime": runtime, "folder": folder, "hook": workspace.hook}
    os.mkdir(workspace.hook)
    system.write_file(
        f"{workspace.hook}/sitecustomize.py", _SITECUSTOMIZE.format(**places).encode()
    )
    system.write_file(f"{folder}/{RUNNER}", _RUNNER.format(**places).encode())
    os.symlink(workspace.shims, f"{folder}/{SHIMS_FOLDER}")
    store.write(f"{folder}/workspace.json", store.pack(workspace), version=snapshot.VERSION)
    return workspace


def read(folder: str) -> Workspace | None:
    """The workspace in this folder, if it is one of this kind. Raises UnreadableError."""
    try:
        data = store.read(f"{folder}/workspace.json", newest=snapshot.VERSION)
    except (FileNotFoundError, NotADirectoryError):
        return None
    with store.understanding(f"{folder}/workspace.json"):
        return store.unpack(Workspace, data)


def export_code(workspace: Workspace) -> None:
    """Fill the workspace's folder for the whole code, which a job itself has no use for."""
    if not os.path.exists(workspace.code) and not workspace.kept_code:
        os.mkdir(draft := f"{workspace.code}.{paths.token()}")
        snapshot.read(workspace.snapshot).export(draft)
        os.rename(draft, workspace.code)


def snapshots_in_use() -> set[str]:
    """The snapshots that workspaces name. Raises UnreadableError."""
    found = (read(f"{paths.workspaces()}/{name}") for name in paths.names_in(paths.workspaces()))
    return {workspace.snapshot for workspace in found if workspace}


def _index(taken: Snapshot, choices: Mapping[str, Choice]) -> dict[str, object]:
    """What in_job/view.py needs to know of the files, by their absolute paths."""
    prefix = f"{taken.root.rstrip('/')}/"
    files = {
        name if name[0] == "/" else prefix + name: (*taken.files[name][:5], copy)
        for name, copy in taken.copies().items()
    }
    searched, left_out = set(), set()
    links = [name for name in taken.files if name[0] == "/" and not _was_searched(name, choices)]
    for top, choice in choices.items():
        searched |= {system.join(top, name) if name else top for name in choice.searched}
        left_out |= {system.join(top, name) for name in choice.left_out}
        links += [system.join(top, name) for name in choice.maybe_links]
    for path in links:
        if path in files:
            files.setdefault(os.path.realpath(path), files[path])
    folders: dict[str, list[str]] = {}
    for path in files:
        while path != "/":
            above, _, name = path.rpartition("/")
            path = above or "/"
            if path in folders:
                folders[path].append(name)
                break
            folders[path] = [name]
    return {
        "files": files,
        "folders": folders,
        "names": {"", ".", "..", *(name for names in folders.values() for name in names)},
        "searched": searched,
        "left_out": left_out,
        "libraries": [path for path in files if ".so" in path and kinds.suffix(path) == "so"],
        "code_endings": set(kinds.CODE),
        "named_endings": set(configs.ENDINGS),
    }


def _was_searched(path: str, choices: Mapping[str, Choice]) -> bool:
    return any(paths.inside(path, top) for top in choices)


@cache
def hook_sources() -> dict[str, bytes]:
    """The hook's files. A process that may outlast an upgrade reads them when it starts."""
    here = os.path.dirname(os.path.abspath(__file__))
    names = ["hook.py", *(f"in_job/{name}" for name in sorted(os.listdir(f"{here}/in_job")))]
    sources = {name: system.read_file(f"{here}/{name}") for name in names if "." in name}
    return sources | {"__init__.py": b""}


def _runtime() -> str:
    """A lasting copy of the hook's code, which neither an upgrade nor a job's end takes away."""
    sources = hook_sources()
    runtime = f"{os.path.realpath(paths.home())}/hooks/{zlib.crc32(b''.join(sources.values())):08x}"
    for name, content in sources.items():
        if not os.path.exists(target := f"{runtime}/_tpython/{name}"):
            paths.private(os.path.dirname(target))
            store.write_bytes(target, content, mode=0o700 if name.endswith(".sh") else 0o600)
    return runtime


def _shims(runtime: str, path: str) -> str:
    """A folder with a shim for each of those programs that PATH has. A script may ask for one."""
    folders = path.split(":")
    present = [name for name in SHIMMED if any(os.access(f"{f}/{name}", os.X_OK) for f in folders)]
    for names in (SHIMMED, present):
        folder = f"{runtime}/{SHIMS_FOLDER}/{'+'.join(names) or 'none'}"
        for name in names:
            if not os.path.lexists(f"{folder}/{name}"):
                with suppress(FileExistsError):
                    os.symlink("../../_tpython/in_job/shim.sh", f"{paths.private(folder)}/{name}")
    return folder
