"""Where tpython keeps things. docs/formats.md describes what is in them."""

from __future__ import annotations

import os
import sys

import tpython

# Stands in for the host's name in SLURM jobs, which every login node looks after.
CLUSTER = "@slurm"


def _xdg(variable: str, default: str) -> str:
    folder = os.environ.get(variable, "")
    return folder if os.path.isabs(folder) else os.path.expanduser(default)


def home() -> str:
    return os.environ.get("TPYTHON_HOME") or f"{_xdg('XDG_STATE_HOME', '~/.local/state')}/tpython"


def shared() -> str:
    return os.environ.get("TPYTHON_SHARED_DIR") or "/var/tmp"


def anchor() -> None:
    """Make the folders named in the environment absolute, before anyone changes directory."""
    for variable in ("TPYTHON_HOME", "TPYTHON_SHARED_DIR", "TPYTHON_SYSFS"):
        if value := os.environ.get(variable):
            os.environ[variable] = os.path.abspath(os.path.expanduser(value))


def settings_files() -> tuple[str, str]:
    return "/etc/tpython.toml", f"{_xdg('XDG_CONFIG_HOME', '~/.config')}/tpython/config.toml"


def hostname() -> str:
    return os.uname().nodename.replace("/", "_")


def host(name: str = "") -> str:
    return f"{home()}/hosts/{name or hostname()}"


def job(job_id: int) -> str:
    return f"{home()}/jobs/{job_id}"


def submission(token: str) -> str:
    return f"{home()}/submissions/{token}"


def migrated_mark() -> str:
    """This file exists once all that is stored has been brought to today's version."""
    return f"{home()}/migrated-to-{tpython.STORED_VERSION}"


def workspaces() -> str:
    return f"{home()}/workspaces"


def private(folder: str) -> str:
    """Create `folder` and whatever is missing above it, for the owner only."""
    try:
        os.mkdir(folder, 0o700)
    except FileExistsError:
        pass
    except FileNotFoundError:
        private(os.path.dirname(folder))
        os.makedirs(folder, 0o700, exist_ok=True)
    return folder


def names_in(folder: str) -> list[str]:
    """What a folder of tpython's holds; nothing if it was never made."""
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []


def remove_tree(folder: str) -> None:
    import shutil

    shutil.rmtree(folder, ignore_errors=True)


def inside(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies under it. Both must be absolute and normalised."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def disk_kind(path: str) -> str:
    """The type of the file system that holds `path`, such as ext4 or nfs."""
    import psutil

    real = os.path.realpath(path)
    mounts = [disk for disk in psutil.disk_partitions(all=True) if inside(real, disk.mountpoint)]
    return max(reversed(mounts), key=lambda disk: len(disk.mountpoint)).fstype if mounts else ""


def token() -> str:
    return os.urandom(6).hex()


def python() -> str:
    """The Python that runs tpython. Its virtual environment may have been removed under a job."""
    if os.path.exists(sys.executable):
        return sys.executable
    return f"{sys.base_prefix}/bin/python3.{sys.version_info.minor}"


def step(*words: str) -> list[str]:
    """The command for one of tpython's own steps. See cli/step.py and base/runtime.py."""
    return [python(), f"{tpython.__path__[0]}/__main__.py", "_step", *words]
