"""Settings files: the machine's, then the user's, then the project's."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from topology import cpulist
from tpython.base import paths, units
from tpython.base.errors import usage
from tpython.config import flags
from tpython.config.files import Table, parse_toml, read_text
from tpython.model import Policy, Settings

PROJECT_FILE = ".tpython.toml"
# A project's file may come from a stranger's repository.
_NOT_FOR_PROJECTS = ("force", "notify", "gpus", "strip_gpus", "sbatch", "host", "hosts", "env")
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
            _refuse_untrusted(path, list(table.data))
        fields |= _read(table)
        options = flags.from_table(table.table("launch"))
        if not trusted:
            _refuse_untrusted(path, [*options, *table.table("slurm").table("defaults").data])
        launch = flags.overlay(launch, options)
        if "slurm" in table.data:
            site.append(table.table("slurm"))
        if "hosts" in table.data:
            hosts.append(table.table("hosts"))
    if site:
        from tpython.config import slurm_policy

        return Config(Settings(**fields), launch, slurm_policy.read(site), tuple(hosts))
    return Config(Settings(**fields), launch, None, tuple(hosts))


def _refuse_untrusted(path: str, names: list[str]) -> None:
    for name in names:
        if name.replace("-", "_") in _NOT_FOR_PROJECTS:
            raise usage(
                f"{path}: a project's settings may not set {name}.",
                f"{'Move' if name == 'hosts' else 'Give it as a flag, or move'} it to "
                f"{paths.settings_files()[1]}.",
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
