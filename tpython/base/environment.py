"""The caller's environment: which variables are secret, and which a job around us has set."""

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
# For a job without GPUs: what the variables that hide them were before, as JSON.
HIDDEN_FOR_JOB = "TPYTHON_HIDDEN"
HOOK_FOLDER = "tpython-hook"
_INNOCENT_WORDS = "TOKENI[SZ]|KEY_?(POINT|FRAME|WORD|BOARD|MAP)|(MON|DON|TUR|HOC|HOT)KEY"


def is_secret(name: str, value: str) -> bool:
    """Judge a variable by its name, and by a password in a URL. In doubt it is secret."""
    upper = re.sub(_INNOCENT_WORDS, "", name.upper())
    if re.fullmatch(r"-?[\d.]{1,10}|true|false", value, re.IGNORECASE):
        upper = re.sub(r"(KEY|TOKEN)(S|_)", "", upper)  # A count or a switch, as MAX_TOKENS is.
    if re.search("KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIAL|JWT", upper):
        return True
    return "://" in value and bool(re.search(r"://[^/\s@]*:[^/\s@]*@", value))


def split_secrets(env: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """The variables that may be kept, and those that may not."""
    secret = {name: value for name, value in env.items() if is_secret(name, value)}
    return {name: value for name, value in env.items() if name not in secret}, secret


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
    with suppress(ValueError, AttributeError):
        for name, before in json.loads(env.pop(HIDDEN_FOR_JOB, "{}")).items():
            if env.get(name) == "":
                del env[name]
                env |= {} if before is None else {name: before}
    if HOOK_FOLDER in env.get("PYTHONPATH", ""):
        entries = env.pop("PYTHONPATH").split(":")
        if kept := [entry for entry in entries if os.path.basename(entry) != HOOK_FOLDER]:
            env["PYTHONPATH"] = ":".join(kept)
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
