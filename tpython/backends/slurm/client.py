"""The only caller of SLURM's programs."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from topology.driver import DEVICE_VARIABLES
from tpython.base.environment import JOB_ID, RUN_TAG, slurm_conf
from tpython.base.errors import TpythonError
from tpython.command.interpreter import locate
from tpython.model import Env
from tpython.process import programs

_LIMIT = 30
_CLUSTER_NAME = r"(?mi)^\s*ClusterName\s*=\s*([\w.-]+)"
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")
_OF_AN_OUTER_JOB = ("SLURM", "SRUN_", "PMI_", "PMIX_", "PET_", "TORCHELASTIC_")
# Defaults in the user's shell that would repeat the job, empty its environment, or clash with
# what it asks for.
_UNWANTED_DEFAULTS = (
    *("SBATCH_ARRAY_INX", "SBATCH_WAIT", "SBATCH_EXPORT", "SBATCH_GRES", "SBATCH_GPUS"),
    *("SBATCH_GPUS_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU", "SLURM_MEM_PER_NODE"),
)


class NoAnswerError(TpythonError):
    """What was asked for may or may not have been done."""


class QueueEntry(NamedTuple):
    state: str
    reason: str


class Node(NamedTuple):
    cpus: int
    memory_mib: int
    gpus: int


def for_new_job(env: Mapping[str, str]) -> Env:
    """The caller's environment, less its GPUs and whatever belongs to a job around it."""
    if (clusters := env.get("SBATCH_CLUSTERS")) and clusters != cluster_name(env):
        raise TpythonError(
            f"SBATCH_CLUSTERS sends jobs to {clusters}, where tpython could not follow them.",
            "Unset it. SLURM_CLUSTERS may name one other cluster.",
        )
    outer = _OF_AN_OUTER_JOB if "SLURM_JOB_ID" in env else ()
    dropped = (*DEVICE_VARIABLES, *_UNWANTED_DEFAULTS, JOB_ID, RUN_TAG)
    return {
        name: value
        for name, value in env.items()
        if name in _KEPT or not (name.startswith(outer) or name in dropped)
    }


def find(program: str, env: Mapping[str, str]) -> str:
    conf = env.get("SLURM_CONF")
    if conf and not os.path.isfile(conf):  # SLURM's programs would wait a minute for it.
        raise TpythonError(
            f"SLURM_CONF names {conf}, which does not exist.", "Correct it, or unset it."
        )
    try:
        return locate(program, env, "/")
    except TpythonError:
        raise TpythonError(
            f"{program} was not found.", "SLURM jobs need one of the cluster's login nodes."
        ) from None


def cluster_name(env: Mapping[str, str]) -> str:
    """One home folder may serve several clusters, whose job numbers overlap. Empty if unknown."""
    if chosen := env.get("SLURM_CLUSTERS"):
        return chosen
    with suppress(OSError), open(slurm_conf(env), errors="replace") as file:
        if found := re.search(_CLUSTER_NAME, file.read()):
            return found[1]
    with suppress(TpythonError):  # The file may come from the controller, or include another.
        if found := re.search(_CLUSTER_NAME, call(["scontrol", "show", "config"], env).out):
            return found[1]
    return ""


def call(words: Sequence[str], env: Mapping[str, str], cwd: str = "/") -> programs.Reply:
    argv = [find(words[0], env), *words[1:]]
    # These would change which jobs are listed or cancelled, and how they are named.
    ours = {
        n: v
        for n, v in env.items()
        if words[0] == "sbatch" or not n.startswith(("SQUEUE_", "SCANCEL_"))
    }
    try:
        reply = programs.run(argv, env=ours, cwd=cwd, limit=_LIMIT)
    except TimeoutError:
        raise NoAnswerError(
            f"{words[0]} got no answer from SLURM in {_LIMIT} s.", "Try again later."
        ) from None
    if reply.code:
        said = reply.err.strip() or reply.out.strip() or f"{words[0]} exited with code {reply.code}"
        if re.search("Unable to contact|timed out|Zero Bytes|Connection refused", said):
            raise NoAnswerError(f"SLURM does not answer: {said}", "Try again later.")
        raise TpythonError(f"SLURM refused: {said}")
    return reply


def submit_held(
    options: Sequence[str], script: str, env: Mapping[str, str], cwd: str
) -> tuple[str, str]:
    """The job's number, and SLURM's own words. Held, a job whose answer was lost never runs."""
    try:
        reply = call(["sbatch", *options, "--hold", script], env, cwd)
    except NoAnswerError as error:
        fix = "Nothing will run. If squeue later shows the job as held, cancel it with scancel."
        raise NoAnswerError(error.cause, fix) from None
    # A site's wrapper may print lines of its own. The second form is that of --parsable.
    forms = (r"(?m)^Submitted batch job (\d+)", r"(?m)^(\d+)(?:;\S+)?$")
    if not (found := next(filter(None, (re.findall(form, reply.out) for form in forms)), None)):
        raise TpythonError(
            f"sbatch gave no job number: {(reply.out + reply.err).strip()}", "Check --sbatch."
        )
    return found[-1], (reply.err + reply.out).strip()


def queue(env: Mapping[str, str], only: str = "") -> dict[str, QueueEntry]:
    """All of the user's jobs that SLURM still knows, in one query."""
    which = f"--jobs={only}" if only else f"--user={os.getuid()}"
    words = ["squeue", "--noheader", "--all", "--array", "--states=all", which, "--format=%i|%T|%r"]
    rows = (line.strip().split("|", 2) for line in call(words, env).out.splitlines())
    return {row[0]: QueueEntry(row[1], row[2]) for row in rows if len(row) == 3}


def nodes(names: str, env: Mapping[str, str]) -> list[Node]:
    found = []
    for line in call(["scontrol", "--oneliner", "show", "node", names], env).out.splitlines():
        fields = dict(re.findall(r"(?:^| )(\w+)=(\S*)", line))
        if "CPUTot" in fields:
            gres = re.sub(r"\([^)]*\)", "", fields.get("Gres", ""))
            gpus = sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:,]+)*:(\d+)(?=,|$)", gres)))
            memory = int(fields.get("RealMemory", 0)) - int(fields.get("MemSpecLimit", 0))
            found.append(Node(int(fields.get("CPUEfctv", fields["CPUTot"])), memory, gpus))
    return found


def array_limit(env: Mapping[str, str]) -> int:
    config = call(["scontrol", "show", "config"], env).out
    limits = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", config)
    return min(map(int, limits), default=1001)


def sets_cpus(partitions: str, gpus: int, env: Mapping[str, str]) -> bool:
    """Whether a job that names no CPUs gets some for each GPU, or whole nodes."""
    config = call(["scontrol", "show", "config"], env).out
    names = (partitions or env.get("SBATCH_PARTITION", "")).split(",")
    listed = call(["scontrol", "--oneliner", "--all", "show", "partition"], env).out.splitlines()
    signs = [f"PartitionName={name} " if name else " Default=YES" for name in names]
    chosen = [line for line in listed if any(sign in line for sign in signs)]
    decides = "select/linear|OverSubscribe=EXCLUSIVE"
    if gpus:
        decides += "|DefCpuPerGPU=[1-9]"
    return bool(chosen) and all(re.search(decides, config + line) for line in chosen)
