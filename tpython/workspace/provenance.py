"""What git knows of frozen code. Off the path to the script's first line, so GitPython serves."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

from tpython.model import Workspace
from tpython.workspace import kinds
from tpython.workspace import snapshot as snapshots
from tpython.workspace.git import REDIRECTS
from tpython.workspace.snapshot import Snapshot

if TYPE_CHECKING:
    from git import Git

_SUBMODULE, _LINK = "160000", "120000"


@contextmanager
def _git_in(root: str) -> Iterator[Git]:
    """Git's errors end the body quietly: provenance is never a reason to fail a run."""
    before = dict(os.environ)
    for name in before:
        if name in REDIRECTS or (name.startswith("GIT_") and name.endswith("_PATHSPECS")):
            del os.environ[name]
    os.environ["GIT_PYTHON_REFRESH"] = "quiet"  # Or the import fails where git is missing.
    try:
        import git

        with suppress(git.GitError, OSError, ValueError):
            yield git.Git(Path(root))  # In a string, it would expand $ and ~.
    finally:
        del os.environ["GIT_PYTHON_REFRESH"]
        os.environ.update(before)


@contextmanager
def _listing(names: Iterable[str]) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as file:
        file.write(os.fsencode("".join(f"{name}\0" for name in names)))
        file.seek(0)
        yield file


def edits(workspace: Workspace, snapshot: Snapshot) -> bytes:
    """The frozen code's diff against its commit, as a patch. Submodules are left out."""
    with _git_in(workspace.root) as git, snapshots.scratch_folder() as scratch:
        snapshot.export(tree := f"{scratch}/tree", linked=True)
        own, common = git.rev_parse("--git-dir", "--git-common-dir").split("\n")
        # An index and an object store of its own keep the repository as it is.
        os.symlink(os.path.join(workspace.root, common, "objects"), f"{scratch}/theirs")
        frozen = type(git)(Path(tree))
        frozen.set_persistent_git_options(c=["core.splitIndex=false", "core.sparseCheckout=false"])
        frozen.update_environment(
            GIT_DIR=os.path.join(workspace.root, own),
            GIT_WORK_TREE=tree,
            GIT_INDEX_FILE=f"{scratch}/index",
            GIT_OBJECT_DIRECTORY=scratch,
            GIT_ALTERNATE_OBJECT_DIRECTORIES=f"{scratch}/theirs",  # A colon would split it.
        )
        frozen.read_tree(workspace.commit)
        with _listing(_to_compare(git, workspace, snapshot)) as names:
            frozen.update_index("--add", "--remove", "--replace", "-z", "--stdin", istream=names)
        patch: bytes = frozen.diff_index(
            "--cached",
            "--binary",
            workspace.commit,
            stdout_as_string=False,
            strip_newline_in_stdout=False,
        )
        return patch
    return b""


def _to_compare(git: Git, workspace: Workspace, snapshot: Snapshot) -> list[str]:
    listed = git.ls_tree("-r", "-z", workspace.commit).split("\0")[:-1]
    modes = {line.partition("\t")[2]: line.split()[0] for line in listed}
    elsewhere = tuple(f"{name}/" for name, mode in modes.items() if mode in (_SUBMODULE, _LINK))
    files = [
        name
        for name in snapshot.under_root()
        if not f"{name}/".startswith(elsewhere) and (name in modes or kinds.suffix(name) != "so")
    ]
    hidden = _ignored(git, workspace.root, files)
    sparse = {line[2:] for line in git.ls_files("-t", "-z").split("\0") if line.startswith("S")}
    absent = (name for name in modes if name not in snapshot.files)
    gone = (name for name in absent if not os.path.lexists(workspace.path_of(name)))
    return [*(n for n in gone if n not in sparse), *(n for n in files if n not in hidden)]


def ignored(root: str, files: Collection[str]) -> set[str]:
    """Where git cannot be asked about a repository, that is all of them."""
    if not os.path.lexists(f"{root}/.git"):
        return set()
    with _git_in(root) as git:
        return _ignored(git, root, files)
    return set(files)


def _ignored(git: Git, root: str, files: Collection[str]) -> set[str]:
    """git gives up at a path beyond a link, and at one in a submodule unless it has no index."""
    tracked = set(git.ls_files("-z").split("\0"))
    asked = {name: _up_to_link(root, name) for name in files if name not in tracked}
    with _listing(f"./{name}" for name in set(asked.values())) as names:
        code, reply, complaint = git.check_ignore(
            "--no-index",
            "-z",
            "--stdin",
            istream=names,
            with_exceptions=False,
            with_extended_output=True,
        )
    if code not in (0, 1):  # 1 means that none is ignored.
        raise ValueError(complaint)
    found = set(reply.split("\0"))
    return {name for name, word in asked.items() if f"./{word}" in found}


def _up_to_link(root: str, name: str) -> str:
    parts = name.split("/")
    folders = ("/".join(parts[:depth]) for depth in range(1, len(parts)))
    return next((folder for folder in folders if os.path.islink(f"{root}/{folder}")), name)
