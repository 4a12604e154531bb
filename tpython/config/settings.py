"""Settings files: the machine's, then the user's, then the project's."""

from __future__ import annotations

import os
import re
from typing import Any, NamedTuple

from topology import cpulist
from tpython.base import paths, units
from tpython.base.errors import TpythonError, usage
from tpython.config import flags
from tpython.config.files import Table, parse_toml, read_text
from tpython.model import Policy, Settings

PROJECT_FILE = ".tpython.toml"
# A project's file may come from a stranger's repository. It may set only what is listed here: what
# concerns that project alone, and makes no program run for --basic, --list or status.
_PROJECT_SETTINGS = (
    "gpu_order health_window settle_time probe_time meta_scripts workspace launch slurm"
).split()
_PROJECT_FLAGS = (
    "ngpus gpu_type forward_gpus launcher cpus new_dir remove_temp_dir cwd fresh_code workdir "
    "query_metas try_add_wandb name quiet log_file taskset_scripts_dir wait queue gpu_mem per_gpu "
    "retries kill_after grace time nodes mem partition constraint requeue "
    "preemptible kill_silent"
).split()
_NAME_LISTS = ("meta_scripts", "desktop_programs")
_OTHERS = ("gpu_order", "launch", "workspace", "cpu_map", "slurm", "hosts")
_QUANTITIES = {
    "idle_gpu_mem": units.parse_size,
    "usable_gpu_mem": units.parse_size,
    "saved_code_cap": units.parse_size,
    "settle_time": units.parse_time,
    "probe_time": flags.limit,
    "health_window": flags.limit,
    "host_timeout": flags.limit,
}


class Config(NamedTuple):
    """Everything that the files say. Only `settings` is stored with a job."""

    settings: Settings
    launch: flags.Options
    policy: Policy | None
    hosts: tuple[Table, ...] = ()  # For config/hosts.py, which only --host needs.


def project_root(folder: str) -> str:
    """The git top level, else `folder`."""
    above = folder
    while not os.path.isfile(f"{above}/.git/HEAD") and not os.path.isfile(f"{above}/.git"):
        if above == "/":
            return folder
        above = os.path.dirname(above)
    return above


def load(cwd: str) -> Config:
    files = [(path, True) for path in paths.settings_files()]
    project_files = dict.fromkeys(f"{folder}/{PROJECT_FILE}" for folder in (project_root(cwd), cwd))
    files += [(path, False) for path in project_files]
    fields: dict[str, Any] = {}
    launch: flags.Options = {}
    site, hosts = [], []
    for path, trusted in files:
        if not os.path.exists(path):
            continue
        table = Table(path, parse_toml(read_text(path, 1 << 20), path))
        if not trusted:
            _refuse_unlisted(table)
            _refuse_outside(table, cwd)
        fields |= _read(table)
        options = flags.from_table(table.table("launch"))
        launch = flags.overlay(launch, options)
        if "slurm" in table.data:
            site.append(table.table("slurm"))
        if "hosts" in table.data:
            hosts.append(table.table("hosts"))
    if site:
        from tpython.config import slurm_policy

        return Config(Settings(**fields), launch, slurm_policy.read(site), tuple(hosts))
    return Config(Settings(**fields), launch, None, tuple(hosts))


def _refuse_unlisted(table: Table) -> None:
    """A name that no file may have is left for the message about misspellings."""
    slurm, known = table.table("slurm"), (*_QUANTITIES, *_NAME_LISTS, *_OTHERS)
    unlisted = [name for name in table.data if name in known and name not in _PROJECT_SETTINGS]
    unlisted += [f"slurm.{name}" for name in slurm.data if name != "defaults"]
    for key in (*table.table("launch").data, *slurm.table("defaults").data):
        if (name := key.replace("-", "_")) in flags.FLAGS and name not in _PROJECT_FLAGS:
            unlisted.append(name)
    if unlisted:
        raise _not_for_projects(table, unlisted[0])


def _refuse_outside(table: Table, cwd: str) -> None:
    """Refuse any path that leads out of the project."""
    workspace, launch = table.table("workspace"), flags.from_table(table.table("launch"))
    defaults = flags.from_table(table.table("slurm").table("defaults"))
    root = project_root(cwd)
    places = [("workspace.copy", root, f"{pattern}/**") for pattern in workspace.items("copy", str)]
    places += [("workspace.copy", root, pattern) for pattern in workspace.items("copy", str)]
    if folder := workspace.get("dir", str, ""):
        places.append(("workspace.dir", os.path.dirname(table.path), folder))
    for options in (launch, defaults):
        for name in options.keys() & {"workdir", "log_file", "taskset_scripts_dir"}:
            pattern = re.sub(r"\{name\}|%\d*[A-Za-z]", "*", options[name])
            if re.search(r"%\d*x", options[name]):
                raise _not_for_projects(table, name, " with %x, which may stand for any path")
            places.append((name, cwd, pattern))
            if name != "workdir" and "workdir" in launch:
                places.append((name, os.path.join(cwd, launch["workdir"]), pattern))
    for name, start, pattern in places:
        is_written = name != "workspace.copy"
        if way := _way_out(root, start, os.path.expanduser(pattern), is_written=is_written):
            how = f" to a place outside the project or in .git, as {way} is"
            raise _not_for_projects(table, name, how)


def _way_out(root: str, start: str, pattern: str, *, is_written: bool) -> str:
    """The path, or one that it matches, if that really lies outside the root or in git's folder.

    A file that `is_written` need not be there yet, so each folder that it could be in counts.
    """
    from glob import iglob
    from itertools import chain

    above = os.path.dirname(pattern)
    folders = iglob(above, root_dir=start, recursive=True) if is_written else ()
    for name in chain([pattern], folders, iglob(pattern, root_dir=start, recursive=True)):
        real = os.path.realpath(os.path.join(start, name))
        if not paths.inside(real, root) or ".git" in real.removeprefix(root).split("/"):
            return name
    return ""


def _not_for_projects(table: Table, name: str, how: str = "") -> TpythonError:
    action = "Give it as a flag, or move" if name in flags.FLAGS else "Move"
    return usage(
        f"{table.path}: a project's settings may not set {name}{how}.",
        f"{action} it to your own settings, {paths.settings_files()[1]}.",
    )


def _read(table: Table) -> dict[str, Any]:
    table.allow([*_QUANTITIES, *_NAME_LISTS, *_OTHERS])
    fields: dict[str, Any] = {
        key: table.convert(key, parse) for key, parse in _QUANTITIES.items() if key in table.data
    }
    fields |= {key: table.items(key, str) for key in _NAME_LISTS if key in table.data}
    if "gpu_order" in table.data:
        order = fields["gpu_order"] = table.items("gpu_order", int)
        if not order or len(set(order)) < len(order) or min(order) < 0:
            raise table.wrong("gpu_order", "a list of different GPU indices")
    workspace = table.table("workspace")
    workspace.allow(("copy", "link", "dir"))
    fields |= {
        f"workspace_{k}": workspace.items(k, str) for k in ("copy", "link") if k in workspace.data
    }
    if folder := workspace.get("dir", str, ""):
        beside = os.path.dirname(table.path)
        fields["workspace_dir"] = os.path.abspath(os.path.join(beside, os.path.expanduser(folder)))
    for entry in reversed(table.tables("cpu_map")):
        fields |= _cpu_map(entry)
    return fields


def _cpu_map(entry: Table) -> dict[str, Any]:
    from fnmatch import fnmatchcase

    entry.allow(("hosts", "cpus"))
    lists = entry.items("cpus", str)
    try:
        if not lists or not all(map(cpulist.parse, lists)):
            raise ValueError
    except ValueError:
        raise entry.wrong(
            "cpus", 'one CPU list for each GPU, as in ["0-5,64-69", "6-11"]'
        ) from None
    host = paths.hostname().lower()
    patterns = entry.items("hosts", str) if "hosts" in entry.data else ("*",)
    if any(fnmatchcase(name, p.lower()) for p in patterns for name in (host, host.split(".")[0])):
        return {"cpu_map": lists, "cpu_map_file": entry.path}
    return {}
