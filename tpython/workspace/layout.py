"""A workspace: the folder through which the jobs of one submission get their frozen code."""

from __future__ import annotations

from typing import NamedTuple

from tpython import paths
from tpython.environment import HOOK_FOLDER
from tpython.settings import Settings


class Workspace(NamedTuple):
    """If `in_place`, the jobs run in the project, and `folder` holds only the hook and its index.

    Otherwise it holds a whole copy, in which `/a/b` is `FOLDER/fs/a/b`. So paths that climb out of
    the root still work.
    """

    folder: str
    root: str
    commit: str = ""
    dirty: bool = False
    restored: str = ""  # Where the code came from, if it is not today's.
    keep: bool = False
    snapshot: str = ""  # Its name. Version 1 had an archive instead.
    in_place: bool = False
    kept_code: str = ""  # The folder that --remove_temp_dir 0 leaves of a job that ran in place.
    shims: str = ""  # The folder with the `python` that puts the hook back.

    @property
    def hook(self) -> str:
        return f"{self.folder}/{HOOK_FOLDER}"

    @property
    def code(self) -> str:
        """The folder for the whole code. For a job in place it exists only if it is asked for."""
        if self.in_place:
            return self.kept_code or f"{self.folder}/code"
        return self.copy_of(self.root)

    def copy_of(self, path: str) -> str:
        return f"{self.folder}/fs{path}".rstrip("/")

    def path_of(self, name: str) -> str:
        """The real path of a name under the root, which may be `/`."""
        return f"{self.root.rstrip('/')}/{name}" if name else self.root

    def named_copy_of(self, path: str) -> str:
        """Where a copy has a config that the arguments name, if it is not part of the code."""
        return f"{self.folder}/named{path}"


def own_folder() -> str:
    return f"{paths.home()}/workspaces"


def folder_for_copies(settings: Settings) -> str:
    return settings.workspace_dir or own_folder()
