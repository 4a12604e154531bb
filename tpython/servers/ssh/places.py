"""Where the caller's folders and Python are on another server. That server expands the `~`."""

from __future__ import annotations

import os

from tpython.base import environment, paths
from tpython.command import interpreter
from tpython.config.hosts import Host


def _moved(path: str, here: str, there: str) -> str:
    """`path` with the folder `here` replaced. Empty if it does not lie in it."""
    folder = os.path.expanduser(here)
    for form in (os.path.normpath(folder), os.path.realpath(folder)):
        if paths.inside(path, form):
            return f"{there.rstrip('/')}/{os.path.relpath(path, form)}".removesuffix("/.") or "/"
    return ""


def under_home(path: str) -> str:
    return _moved(path, "~", "~") or path


def there(host: Host, path: str) -> str:
    """The server's path for an absolute one."""
    if host.is_local:
        return path
    longest_first = sorted(host.roots, key=lambda pair: -len(os.path.expanduser(pair[0])))
    found = (_moved(path, *pair) for pair in longest_first)
    return next(filter(None, found), under_home(path))


def pythons(host: Host) -> list[str]:
    """Where the job's Python may be. This machine needs none, since its PATH applies."""
    if host.is_local:
        return []
    if host.python:
        return [host.python]
    env, cwd = environment.of_caller(), os.getcwd()
    if not (name := interpreter.find_python(env, cwd)):
        return []
    path = os.path.normpath(interpreter.locate(name, env, cwd))
    return list(dict.fromkeys([there(host, path), under_home(path)]))


def address(host: Host) -> str:
    """Where other nodes find it. Empty for this machine, which they know by its logins."""
    if host.address or host.is_local:
        return host.address
    from tpython.process import programs

    ssh = interpreter.locate("ssh", os.environ, "/")
    reply = programs.run([ssh, "-G", "--", host.name], env=os.environ, limit=60)
    named = (line.split()[1] for line in reply.out.splitlines() if line.startswith("hostname "))
    return next(named, host.name)
