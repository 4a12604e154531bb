"""Put a launch into words for another server: its flags, folders, Python and variables."""

from __future__ import annotations

import os
from typing import NamedTuple

from tpython.backends.ssh import places
from tpython.backends.ssh.parcel import Parcel
from tpython.base import paths
from tpython.base.errors import usage
from tpython.base.store import Json
from tpython.config import flags, settings
from tpython.config.flags import Options
from tpython.config.hosts import Host
from tpython.launch import check_program
from tpython.model import Context, Request

# Defaults that are about this machine. The server has its own.
_OF_THE_MACHINE = ("gpus", "strip_gpus", "cpu_range", "allow_on_slurm")
_USED_UP = ("host", "env", "workdir", "python", "origin")
WAITS_FOR = ("after", "after_any", "reservation")


class Errand(NamedTuple):
    """A launch as it was resolved here. `inherited` are the flags of a job that is run again."""

    request: Request
    context: Context
    typed: Options
    inherited: Options | None = None

    def fields(self, host: Host, code: Parcel | None) -> Json:
        """What control/guest.py needs. This machine needs no `code`, unless that is old."""
        request, cwd = self.request, self.context.cwd
        defaults = settings.load(cwd).launch
        defaults = {name: defaults[name] for name in defaults if name not in _OF_THE_MACHINE}
        fields = {
            "typed": self.flags_for(host, self.typed),
            "defaults": self.flags_for(host, flags.overlay(defaults, self.inherited or {})),
            "cwd": places.there(host, cwd),
            "pythons": places.pythons(host),
            "needs_python": bool(request.is_python or request.ddp),
            "activates": bool(request.conda_env or request.shell),
            "variables": variables(request.env),
            "origin": "" if host.is_local else cwd,
        }
        if code and not (host.is_local and code.is_todays):
            fields["root"] = places.there(host, code.root)
            if script := self._script_elsewhere(code):
                fields["script"] = places.there(host, script)
        return fields

    def flags_for(self, host: Host, options: Options) -> Options:
        sent = {name: value for name, value in options.items() if name not in _USED_UP}
        if not self.request.is_for_a_cluster:
            sent.pop("nodes", None)
        for name in ("log_file", "taskset_scripts_dir"):
            if sent.get(name, "").startswith("/"):
                sent[name] = places.there(host, sent[name])
        return without_server(sent)

    def _script_elsewhere(self, code: Parcel) -> str:
        """The script's real path, if what was typed might not lead to it there."""
        request, cwd = self.request, self.context.cwd
        if request.kind not in ("script", "exec") or not code.is_todays:
            return ""
        typed = os.path.normpath(os.path.join(cwd, request.target))
        real = os.path.realpath(typed)
        if not (check_program.script_of(request, cwd) and paths.inside(real, code.root)):
            return ""
        is_plain = real == typed and paths.inside(cwd, code.root) and request.target[0] != "/"
        return "" if is_plain else real


def variables(names: tuple[str, ...]) -> dict[str, str]:
    """The values for --env."""
    for name in names:
        if name not in os.environ:
            raise usage(f"--env names {name}, which is not set here.", f"Run: export {name}=...")
    return {name: os.environ[name] for name in names}


def without_server(options: Options) -> Options:
    """The flags with `s2:14` as s2 would write it."""
    own = {name: options[name] for name in WAITS_FOR if options.get(name)}
    for name, value in own.items():
        words = [word.partition(":")[2] or word for word in _words(value)]
        own[name] = words[0] if isinstance(value, str) else words
    return options | own


def _words(value: str | tuple[str, ...]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value


def beside_awaited(options: Options, hosts: list[Host]) -> list[Host]:
    """Only the server of the jobs that --after and --reservation name can wait for them."""
    for name in WAITS_FOR:
        for word in _words(options.get(name) or ()):
            server = word.partition(":")[0] if ":" in word else "local"
            if not (left := [host for host in hosts if host.name == server]):
                raise usage(
                    f"--{name} {word} is not on {hosts[0].name}, where the job would run.",
                    f"A job can only name jobs of its own server, as in {hosts[0].label(14)}.",
                )
            hosts = left
    return hosts
