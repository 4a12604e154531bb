"""Put the hook in place in a Python that is starting."""

from __future__ import annotations

import atexit
import io
import os
import sys

from . import activity, imports, system
from .activity import Activity
from .children import Children
from .reading import Reading
from .view import View, view_of
from .wrapping import disguise, disguise_class, replace_everywhere, through
from .writing import Writing

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .reading import Arguments, Call, Options

_AGENTS = ("torch.distributed.run", "torch.distributed.launch")
_HELPERS = (b"from multiprocessing.", b"_inductor/compile_worker")


def install(workspace: str) -> View:
    view = view_of(workspace)
    view.journal.create()
    view.journal.mark("python")
    own = _register(view)
    reading, writing, children = Reading(view), Writing(view), Children(view, own)

    def leave() -> None:
        writing.at_exit()
        if own:
            own.enter(activity.ENDED)

    def exit_at_once(original: Call, args: Arguments, options: Options) -> Any:
        try:
            leave()
        finally:
            original(*args, **options)

    def os_open(original: Call, args: Arguments, options: Options) -> Any:
        return reading.os_open(original, args, options, writing.open)

    handlers = {
        "open": os_open,
        "listdir": reading.listdir,
        "scandir": reading.scandir,
        "chdir": reading.chdir,
        "unlink remove": writing.unlink,
        "rename replace": writing.rename,
        "link symlink": writing.link,
        "chmod chown utime": writing.adjust,
        "truncate": writing.truncate,
        "mkdir": writing.mkdir,
        "rmdir": writing.rmdir,
        "system": children.system,
        "posix_spawn posix_spawnp": children.posix_spawn,
        "execv execve": children.execv,
        "waitpid": children.waitpid,
        "_exit": exit_at_once,
    }
    fork_exec = __import__("_posixsubprocess").fork_exec
    calls = [(io.open, reading.wrap_open(io.open, writing.open))]
    calls.append((fork_exec, through(children.fork_exec, fork_exec)))
    calls += [(f, reading.wrap_stat(f)) for f in _in_os("stat lstat access listxattr getxattr")]
    calls += [(f, through(h, f)) for names, h in handlers.items() for f in _in_os(names)]
    wrappers = [(original, disguise(original, call)) for original, call in calls]
    raw_open = reading.wrap_open(io.FileIO, writing.open)
    replace_everywhere([*wrappers, (io.FileIO, disguise_class(io.FileIO, raw_open))])
    imports.install(view)
    atexit.register(leave)
    return view


def _in_os(names: str) -> list[Any]:
    return [getattr(os, name) for name in names.split() if hasattr(os, name)]


def _register(view: View) -> Activity | None:
    """Say that this Python runs, unless it is a helper that idles beside another."""
    for fd in (1, 2):  # As in `python make_config.py > config.yaml`.
        output = system.path_of_fd(fd)
        if output in view.files and not view.journal.owns(output):
            view.journal.own(output)
    words = system.read_if_there("/proc/self/cmdline").split(b"\0")[1:3]
    if any(helper in word for helper in _HELPERS for word in words):
        return None
    own = Activity(view, os.getpid())
    script = getattr(sys, "argv", [""])[0]
    is_agent = system.name_of(script) == "torchrun" or any(
        system.decode(word) in _AGENTS for word in words
    )
    own.enter(activity.WAITS_FOR_PYTHON if is_agent else activity.RUNS)
    return own
