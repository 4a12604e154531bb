"""Make a tree in which frozen files have their usual neighbours, for readers outside Python."""

from __future__ import annotations

from posix import getpid, listdir, rename, symlink

from . import system
from .view import View

_MOST_ABOVE_THE_ROOT = 1000


def build(view: View, name: str, frozen: list[str], *, copies: bool = False) -> str:
    """The folder under which each of the `frozen` files stands at its absolute path.

    Beside them are links to all else, so `$ORIGIN/../lib` and a config's includes still work. A
    program that may write gets `copies`, and not links into the snapshot.
    """
    top = f"{view.journal.folder}/{name}"
    if system.look(top):
        return top
    draft, folders = f"{top}.{getpid()}.{system.time_ns()}", set()
    for path in frozen:
        system.make_folders(draft + system.parent_of(path))
        if copies:
            copy = view.copy_of(path)
            system.write_file(draft + path, system.read_file(copy), mode=system.stat(copy).st_mode)
        else:
            symlink(view.files[path][5], draft + path)
        while path != "/":
            path = system.parent_of(path)
            folders.add(path)
    for folder in folders:
        try:
            names = listdir(folder)
        except OSError:
            continue
        inside = f"{folder}/".startswith(f"{view.root}/")
        for other in names[: None if inside else _MOST_ABOVE_THE_ROOT]:
            path = system.join(folder, other)
            system.attempt(symlink, path, draft + path)
    system.attempt(rename, draft, top)  # If another rank was first, its tree serves.
    return top
