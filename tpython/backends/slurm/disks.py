"""Guess whether a cluster's nodes can see a folder."""

from __future__ import annotations

import os

from tpython.base import paths
from tpython.jobs.submissions import Submission

_SHARED = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "panfs", "wekafs", "cifs", "fuse")
_USUALLY_LOCAL = ("/tmp", "/var/tmp", "/dev/shm", "/run")


def warnings(submission: Submission) -> list[str]:
    """A local disk may be exported to the nodes, so it is suspect only beside a network disk."""
    network = paths.disk_kind(submission.context.cwd).startswith(_SHARED)
    places = [("tpython's records", os.path.realpath(paths.home()), "TPYTHON_HOME")]
    if submission.workspace:
        setting = "TPYTHON_HOME" + " or [workspace] dir" * (not submission.workspace.in_place)
        places.insert(0, ("the workspace", submission.workspace.folder, setting))
    for what, folder, setting in places:
        kind = paths.disk_kind(folder)
        temporary = kind == "tmpfs" or any(paths.inside(folder, top) for top in _USUALLY_LOCAL)
        if not kind.startswith(_SHARED) and (temporary or network):
            return [
                f"the nodes are unlikely to see {what} in {folder}. "
                f"Point {setting} at a shared disk."
            ]
    return []
