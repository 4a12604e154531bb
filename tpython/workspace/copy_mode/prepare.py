"""Make the copy from a snapshot, and point a job's arguments at the configs in it."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from tpython.base import files as disk
from tpython.base import runtime, text
from tpython.model import Request, Workspace
from tpython.workspace import kinds
from tpython.workspace.configs import named
from tpython.workspace.copy_mode import links
from tpython.workspace.copy_mode.manifest import (
    Manifest,
    read_manifest,
    stamp,
    stamps,
    write_manifest,
)
from tpython.workspace.snapshot import Snapshot


def make(workspace: Workspace, snapshot: Snapshot, configs: tuple[str, ...]) -> None:
    """`configs` are those that the job's arguments name."""
    files = snapshot.under_root()
    snapshot.export(workspace.code)
    links.add(workspace, frozenset(files), with_code=not workspace.restored)
    frozen_configs = tuple(path for path in configs if path in snapshot.files)
    for path in frozen_configs:
        snapshot.export_file(path, workspace.named_copy_of(path))
    _write_hook(workspace)
    write_manifest(Manifest(workspace, stamps(workspace.code, files), frozen_configs))


def _write_hook(workspace: Workspace) -> None:
    source = disk.read(runtime.path_of("workspace/copy_mode/hook.py")).decode()
    os.mkdir(workspace.hook)
    with open(f"{workspace.hook}/sitecustomize.py", "w", encoding="utf-8") as file:
        file.write(f"{source}\n\ninstall({workspace.root!a}, {workspace.folder!a})\n")


def catch_up(
    workspace: Workspace, request: Request, cwd: str
) -> tuple[list[str], str, dict[int, str]]:
    """For a copy that was made earlier: link what has appeared since, and compare its configs.

    Returns the files that have changed, a note on them, and the arguments to point at the copy.
    """
    manifest = read_manifest(workspace.folder)
    links.add(workspace, manifest.files, with_code=False)
    frozen, changed = _frozen_arguments(
        manifest, () if request.kind == "each" else request.args, cwd
    )
    if request.kind == "each" and request.cwd != "copy":
        # Shell text is never rewritten, so the scripts that it names are today's.
        changed += _edited(
            manifest, re.findall(r"[\w./-]+\.(?:py|sh)\b", " ".join(request.args)), cwd
        )
    note = (
        f"changed since the code was frozen: {text.some(changed)}. The job reads the frozen "
        "form of a file that its arguments name or that it finds beside its code, and today's form "
        "of one that it opens or starts by a relative path."
    )
    return changed, note if changed else "", frozen


def _suspects(manifest: Manifest) -> dict[str, str]:
    """The frozen copy of each config that may not be what the project holds now, by real path."""
    workspace = manifest.workspace
    copies = {path: workspace.named_copy_of(path) for path in manifest.named}
    for name, known in manifest.files.items():
        path = workspace.path_of(name)
        if kinds.suffix(name) in kinds.CONFIG and stamp(path) != known:
            copies[path] = workspace.copy_of(path)
    return copies


def all_frozen(manifest: Manifest, args: Sequence[str], cwd: str) -> dict[int, str]:
    """Each argument that names a frozen config, pointed at the copy, by position."""
    copies = ((at, head, _copy(manifest, path)) for at, (head, path) in named(args, cwd).items())
    return {at: head + copy for at, head, copy in copies if copy}


def _frozen_arguments(
    manifest: Manifest, args: Sequence[str], cwd: str
) -> tuple[dict[int, str], list[str]]:
    """The arguments to point at the copy, by position, and the configs that differ."""
    files = {at: path for at, (_, path) in named(args, cwd).items()}
    copies = _suspects(manifest) | {path: _copy(manifest, path) for path in files.values()}
    changed = _differing(copies)
    # Alone in its folder, a named copy cannot find the files that it includes. So it is used only
    # if it has changed itself.
    frozen = {
        at: arg
        for at, arg in all_frozen(manifest, args, cwd).items()
        if files[at] in changed or (changed and files[at] not in manifest.named)
    }
    return frozen, changed


def _edited(manifest: Manifest, names: Sequence[str], cwd: str) -> list[str]:
    """The real paths of those of these files that differ from their frozen copies."""
    files = (os.path.realpath(os.path.join(cwd, name)) for name in names)
    return _differing({path: _copy(manifest, path) for path in files})


def _differing(copies: dict[str, str]) -> list[str]:
    return [path for path, copy in copies.items() if copy and _content(path) != _content(copy)]


def _copy(manifest: Manifest, path: str) -> str:
    workspace = manifest.workspace
    for form in (path, os.path.realpath(path)):
        if form in manifest.named:
            return workspace.named_copy_of(form)
        if os.path.relpath(form, workspace.root) in manifest.files:
            return workspace.copy_of(form)
    return ""


def _content(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return None
