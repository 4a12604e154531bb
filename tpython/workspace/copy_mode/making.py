"""Make a private copy of the project from a snapshot."""

from __future__ import annotations

import os

from tpython.base import files as disk
from tpython.base import runtime
from tpython.model import Workspace
from tpython.workspace.copy_mode import links
from tpython.workspace.copy_mode.manifest import Manifest, stamps, write_manifest
from tpython.workspace.snapshot import Snapshot


def make(workspace: Workspace, snapshot: Snapshot, configs: tuple[str, ...]) -> None:
    """`configs` are those that the job's arguments name."""
    files = snapshot.under_root()
    snapshot.export(workspace.code)
    links.add(workspace, frozenset(files), with_code=not workspace.restored)
    named = [path for path in configs if path in snapshot.files]
    for path in named:
        snapshot.export_file(path, workspace.named_copy_of(path))
    _write_hook(workspace)
    write_manifest(Manifest(workspace, stamps(workspace.code, files), tuple(named)))


def _write_hook(workspace: Workspace) -> None:
    source = disk.read(runtime.path_of("workspace/copy_mode/hook.py")).decode()
    os.mkdir(workspace.hook)
    with open(f"{workspace.hook}/sitecustomize.py", "w", encoding="utf-8") as file:
        file.write(f"{source}\n\ninstall({workspace.root!a}, {workspace.folder!a})\n")
