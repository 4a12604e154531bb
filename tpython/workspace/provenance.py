"""What git knows of frozen code. Off the path to the script's first line, so GitPython serves."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from tpython.workspace.layout import Manifest

if TYPE_CHECKING:
    from git import Repo


@contextmanager
def _repository(root: str) -> Iterator[Repo | None]:
    """Git's errors in the body are passed over: provenance is never a reason to fail a run."""
    os.environ["GIT_PYTHON_REFRESH"] = "quiet"  # Or the import fails where git is missing.
    try:
        import git
    finally:
        del os.environ["GIT_PYTHON_REFRESH"]
    try:
        repo = git.Repo(root)
    except (git.GitError, OSError):
        yield None
        return
    with repo, suppress(git.GitError, OSError, ValueError):
        yield repo


def edits(manifest: Manifest) -> bytes:
    """The frozen code's diff against its commit, as a patch. The repository is not touched."""
    workspace, patch = manifest.workspace, b""
    if not (workspace.commit and workspace.dirty):
        return patch
    with _repository(workspace.root) as repo, tempfile.TemporaryDirectory() as scratch:
        if repo:
            env = {
                "GIT_DIR": str(repo.git_dir),
                "GIT_INDEX_FILE": f"{scratch}/index",
                "GIT_OBJECT_DIRECTORY": scratch,
                "GIT_ALTERNATE_OBJECT_DIRECTORIES": f"{repo.common_dir}/objects",
                "GIT_LITERAL_PATHSPECS": "1",
            }
            listed = repo.git.ls_tree("-r", "-z", workspace.commit).split("\0")[:-1]
            tree = {line.partition("\t")[2]: line.split()[1] for line in listed}
            modules = tuple(f"{name}/" for name, kind in tree.items() if kind == "commit")
            files = [name for name in manifest.files if not name.startswith(modules)]
            hidden = _ignored(repo, [name for name in files if name not in tree])
            gone = [name for name in tree if not os.path.lexists(f"{workspace.code}/{name}")]
            names = [*(name for name in files if name not in hidden), *gone]
            with open(f"{scratch}/names", "w+b") as listing:
                listing.write(os.fsencode("".join(f"{name}\0" for name in names)))
                listing.seek(0)
                frozen = type(repo.git)(workspace.code)
                frozen.update_environment(GIT_WORK_TREE=workspace.code, **env)
                frozen.read_tree(workspace.commit)
                frozen.update_index("--add", "--remove", "-z", "--stdin", istream=listing)
            patch = frozen.diff_index(
                "--cached",
                "-p",
                workspace.commit,
                stdout_as_string=False,
                strip_newline_in_stdout=False,
            )
    return patch


def ignored(root: str, files: Collection[str]) -> set[str]:
    """Where git cannot be asked about a repository, that is all of them."""
    found = set(files) if os.path.lexists(f"{root}/.git") else set()
    with _repository(root) as repo:
        if repo:
            found &= _ignored(repo, files)
    return found


def _ignored(repo: Repo, files: Collection[str]) -> set[str]:
    with tempfile.TemporaryFile() as listing:
        listing.write(os.fsencode("".join(f"./{name}\0" for name in files)))
        listing.seek(0)
        reply = repo.git.check_ignore("-z", "--stdin", istream=listing, with_exceptions=False)
    return {name.removeprefix("./") for name in reply.split("\0")[:-1]}
