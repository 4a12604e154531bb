"""The copy of tpython that jobs run from, so that an upgrade or a removal cannot reach them."""

from __future__ import annotations

import os
import re
import sys
import zlib
from functools import cache

import tpython
from topology.protocol import DRIVER_LIBRARIES
from tpython.base import files, locks, paths, text

# What a job's keeper may import. tpython's own two packages come first.
_OURS = ("tpython", "topology")
_LIBRARIES = ("psutil", "tomli", *DRIVER_LIBRARIES)

_STARTED_FROM = os.path.dirname(tpython.__path__[0])
# Whether a job or a dispatcher started this process. Otherwise it is the installed tpython.
STARTED_FROM_COPY = bool(re.search(r"/runtimes/[0-9a-f]{8}$", _STARTED_FROM))


def path_of(name: str) -> str:
    """The path of a file of the package, such as `command/rank.sh`. After `enter` it lasts."""
    return f"{tpython.__path__[0]}/{name}"


@cache
def digest() -> str:
    """The name of this build. For an installed package it costs one system call."""
    if STARTED_FROM_COPY:
        return os.path.basename(_STARTED_FROM)
    names = [f"{_STARTED_FROM}/tpython/__init__.py"]  # An installer writes every file anew.
    if not _STARTED_FROM.endswith(("/site-packages", "/dist-packages")):
        names = _files_of_checkout()
    stamps = [(info.st_ino, info.st_mtime_ns) for info in map(os.stat, names)]
    return f"{zlib.crc32(ascii((_STARTED_FROM, sys.version, stamps)).encode()):08x}"


def _files_of_checkout() -> list[str]:
    return [
        f"{folder}/{name}"
        for package in _OURS
        for folder, _, names in os.walk(f"{_STARTED_FROM}/{package}")
        if not folder.endswith("__pycache__")
        for name in names
    ]


def _folder() -> str:
    return f"{paths.home()}/runtimes"


def _open_lock() -> int:
    """Each process that runs from a copy shares the lock on the byte that its digest names."""
    return locks.open_file(f"{paths.private(_folder())}/lock")


@cache
def enter() -> None:
    """Take all further modules and files from this build's copy, which is made if need be."""
    try:
        locks.take(_open_lock(), wait=True, shared=True, byte=int(digest(), 16))
        if STARTED_FROM_COPY:
            return
        if not os.path.isdir(copy := f"{_folder()}/{digest()}"):
            _make(copy)
    except OSError as error:
        text.say(
            f"cannot keep a copy of tpython in {_folder()}: {error.strerror or 'the copy failed'}."
            "\nSo do not upgrade or remove tpython until your jobs have ended."
        )
        return
    sys.path.insert(0, copy)
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in _OURS + _LIBRARIES and hasattr(module, "__path__"):
            module.__path__ = [f"{copy}/{name.replace('.', '/')}"]


def _make(copy: str) -> None:
    import shutil
    from importlib.machinery import PathFinder

    def link_or_copy(source: str, target: str) -> None:
        try:
            os.link(source, target)
        except OSError:
            shutil.copy2(source, target)

    if os.statvfs(_folder()).f_flag & os.ST_NOEXEC:
        raise OSError(0, "no program may run from that disk")
    draft = paths.private(f"{copy}.{paths.token()}")
    try:
        for name in _OURS:
            shutil.copytree(f"{_STARTED_FROM}/{name}", f"{draft}/{name}")
        for spec in filter(None, map(PathFinder.find_spec, _LIBRARIES)):
            if spec.submodule_search_locations:
                source = next(iter(spec.submodule_search_locations))
                shutil.copytree(source, f"{draft}/{spec.name}", copy_function=link_or_copy)
            elif spec.origin:
                link_or_copy(spec.origin, f"{draft}/{os.path.basename(spec.origin)}")
                if spec.cached:  # Compiling pynvml would add 17 MiB to the first keeper.
                    compiled = paths.private(f"{draft}/__pycache__")
                    target = f"{compiled}/{os.path.basename(spec.cached)}"
                    files.attempt(link_or_copy, spec.cached, target)
        os.rename(draft, copy)
    except OSError:
        if not os.path.isdir(copy):  # Or another launch was quicker.
            raise
    finally:
        paths.remove_tree(draft)


@cache
def keep_for(folder: str) -> None:
    """Keep our copy for as long as `folder` exists: a submission's, or a printed script's."""
    files.attempt(os.symlink, folder, f"{_folder()}/{digest()}/for-{os.path.basename(folder)}")


def _is_kept(copy: str) -> bool:
    links = (name for name in paths.names_in(copy) if name.startswith("for-"))
    return any(os.path.exists(f"{copy}/{name}") for name in links)


def remove_unused() -> None:
    """Remove the copies of other builds that no process runs from and no run needs."""
    for name in paths.names_in(_folder()):
        found = re.fullmatch(r"([0-9a-f]{8})(\.\w+)?", name)
        if not found or name == digest():
            continue
        lock = _open_lock()
        try:
            if locks.take(lock, byte=int(found[1], 16)) and not _is_kept(f"{_folder()}/{name}"):
                # Under another name, a removal that is cut short does not pass for a whole copy.
                doomed = f"{_folder()}/{found[1]}.{paths.token()}"
                os.rename(f"{_folder()}/{name}", doomed)
                paths.remove_tree(doomed)
        finally:
            locks.release(lock)
