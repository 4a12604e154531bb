"""The one rule for which of a project's files may leave the machine, to a server or an archive."""

from __future__ import annotations

import os
import stat
from collections.abc import Collection, Mapping

from tpython.base import files, secrets
from tpython.jobs import notify
from tpython.model import Context
from tpython.workspace import choose, git, kinds

_DATA_FOLDERS = frozenset(("data", "dataset", "datasets"))
_READ_BY_OTHERS = stat.S_IRGRP | stat.S_IROTH


def held_back(
    root: str, sources: Mapping[str, str], tracked: Collection[str], context: Context
) -> list[str]:
    """The files that stay here. `sources` has the path of each, by its name under the root,
    or by a name that starts with `/` or `./` if the arguments name it.

    Unless the patterns of `[workspace] copy` name it, a file stays if it is a key or is private,
    or if git does not track it and it is data or made for this machine.
    """
    asked = set(choose.globbed(root, context.settings.workspace_copy))
    untracked = {n for n in sources if n not in tracked and not n.startswith(("/", "./"))}
    ignored = git.ignored(root, list(untracked))

    def stays(name: str) -> bool:
        *folders, base = name.split("/")
        if secrets.is_key_file(base):
            return True
        if name in tracked and not os.path.islink(f"{root}/{name}"):
            return False  # git keeps no private mode, so a clone's says nothing.
        info = files.look(sources[name])
        if info and ~context.umask & _READ_BY_OTHERS and not info.st_mode & _READ_BY_OTHERS:
            return True
        is_local = name in ignored or not _DATA_FOLDERS.isdisjoint(folders)
        if name not in untracked:
            return False
        return kinds.stays_on_its_machine(base) or (
            is_local and kinds.suffix(base) not in kinds.CODE
        )

    return [name for name in sources if os.path.normpath(name) not in asked and stays(name)]


def held_back_of_saved(root: str, copies: Mapping[str, str], context: Context) -> list[str]:
    """The same for saved code. What another machine sent has passed the rule there."""
    if context.origin:
        return []
    return held_back(root, copies, frozenset(git.entries(git.tracked(root)().output)), context)


def without_secrets(name: str, content: bytes, known: Collection[str] = ()) -> bytes:
    """A file as others may read it."""
    if b"\0" in content:
        return content
    words = os.fsdecode(content)
    words = notify.without_urls(words) if name.endswith(".toml") else words
    return os.fsencode(secrets.hide(words, known, is_source=name.endswith(".py")))
