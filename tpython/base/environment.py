"""The caller's environment: which variables a job around us has set."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress

JOB_ID = "TPYTHON_JOB_ID"
# Unique to one run, so that its processes can be told from all others after a crash.
RUN_TAG = "TPYTHON_RUN"
# The names of the variables that tpython set for the job and the user did not.
SET_FOR_JOB = "TPYTHON_SET"
# What the job's caller could use: the variables that choose GPUs, as JSON, and its CPUs.
CALLERS_GPUS, CALLERS_CPUS = "TPYTHON_HIDDEN", "TPYTHON_CALLERS_CPUS"
# What tpython set those variables to. It is empty for a job without GPUs.
GIVEN_GPUS = "TPYTHON_GIVEN"
HOOK_FOLDER = "tpython-hook"


def slurm_conf(env: Mapping[str, str]) -> str:
    """The path of the cluster's configuration, if there is one here."""
    usual = ("/etc/slurm", "/etc/slurm-llnl", "/run/slurm/conf", "/usr/local/etc")
    files = [env.get("SLURM_CONF", ""), *(f"{folder}/slurm.conf" for folder in usual)]
    return next(filter(os.path.isfile, files), "")


def of_caller() -> dict[str, str]:
    """Our environment, less what tpython added for a job that is now calling it."""
    env = dict(os.environ)
    for name in env.pop(SET_FOR_JOB, "").split():
        env.pop(name, None)
    if not env.get(GIVEN_GPUS):
        env = outside_job(env)
    if HOOK_FOLDER in env.get("PYTHONPATH", ""):
        entries = env.pop("PYTHONPATH").split(":")
        if kept := [entry for entry in entries if os.path.basename(entry) != HOOK_FOLDER]:
            env["PYTHONPATH"] = ":".join(kept)
    return env


def outside_job(inside: Mapping[str, str]) -> dict[str, str]:
    """A job's environment, with its caller's choice of GPUs again, unless it has made its own."""
    env = dict(inside)
    given = env.pop(GIVEN_GPUS, "")
    with suppress(ValueError, AttributeError):
        for name, before in json.loads(env.pop(CALLERS_GPUS, "{}")).items():
            if env.get(name) == given:
                del env[name]
                env |= {} if before is None else {name: before}
    return env


def leave_job() -> None:
    """If a job has started this tpython, switch off the job's library here and in children."""
    if not os.environ.pop("TPYTHON_NOTES", ""):
        return
    import ctypes

    with suppress(AttributeError):
        ctypes.CDLL(None).tpython_switch_off()
    for name in ("FROZEN", "STATE", "FENCE", "GPUS", "GPU_UUIDS", "SLURM_STEP"):
        os.environ.pop(f"TPYTHON_{name}", None)
    entries = re.split("[: ]", os.environ.pop("LD_PRELOAD", ""))
    if theirs := [entry for entry in entries if entry and not entry.endswith("libtpython.so")]:
        os.environ["LD_PRELOAD"] = ":".join(theirs)
