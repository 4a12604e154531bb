"""A real two-node SLURM on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager

from bed import needs
from bed.lab import REPOSITORY

ARRAY_LIMIT = 8


def three_free_ports():
    """Below the range that the kernel hands out, and apart from other test processes."""
    for first in range(12000 + os.getpid() % 2000 * 3, 20000, 3):
        try:
            for port in range(first, first + 3):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return first
    raise AssertionError("no free ports")


@contextmanager
def running():
    """Yields the path of its slurm.conf."""
    needs.root("to start SLURM")
    needs.programs("slurmctld", "slurmd", "munged", "sbatch")
    rig, folder = REPOSITORY / "tests/bed/local-slurm", tempfile.mkdtemp(prefix="slurm-")
    env = os.environ | {
        "LOCAL_SLURM_PORT": str(three_free_ports()),
        "LOCAL_SLURM_ARRAY": str(ARRAY_LIMIT),
    }
    subprocess.run(["bash", rig, "up", folder], env=env, check=True, stdout=subprocess.DEVNULL)
    yield f"{folder}/slurm.conf"
    subprocess.run(["bash", rig, "down", folder], check=True)
    shutil.rmtree(folder)
