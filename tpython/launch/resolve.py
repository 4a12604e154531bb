"""Turn flags and settings into a checked request, and take note of the caller's surroundings."""

from __future__ import annotations

import os
import resource
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tpython.base import environment, text
from tpython.base.errors import NOT_FOUND, TpythonError, usage
from tpython.command.interpreter import is_interactive
from tpython.config import flags, settings
from tpython.config.flags import Options
from tpython.gpus.claims import LONGEST_GRACE
from tpython.gpus.machine import allowed_cpus
from tpython.launch import gpu_needs
from tpython.model import Context, Env, Request

_ONLY_FOR_SLURM = (
    "nodes partition account qos constraint nodelist exclude comment mem requeue sbatch"
).split()
_NOT_FOR_SLURM = "gpu_mem per_gpu retries kill_after kill_silent reservation preemptible".split()
# What a server lays over the flags of a job that was sent to it. The Context has them.
OF_SENDER = ("origin", "python")


class EnvKey(NamedTuple):
    """What decides a job's environment, apart from the caller's own."""

    cwd: str
    shell: str
    conda_env: str


def resolve(
    typed: Options,
    here: str = "",
    *,
    beneath: Options | None = None,
    inherited: Options | None = None,
    env: Env | None = None,
    envs: dict[EnvKey, Env] | None = None,
) -> tuple[Request, Context]:
    """Lay the flags over the settings, as if they were typed in `here` or the current directory.

    A sweep file's flags lie `beneath` what was `typed`. So do those `inherited` from an earlier
    job, but these are dropped quietly where they no longer apply. The job gets `env` if that is
    given. `envs` has the environments that are known already, and gains those that are loaded.
    """
    given, beneath = (beneath or {}) | typed, (inherited or {}) | (beneath or {})
    workdir = typed.get("workdir") or beneath.get("workdir")
    cwd, config = directory_and_settings(workdir or "", here)
    workdir = workdir or config.launch.get("workdir")
    options = flags.overlay(config.launch, beneath, typed)
    if options.get("slurm") and config.policy:
        # The partition is chosen later, since the site's rules come before its default.
        options = flags.overlay(config.policy.defaults | {"partition": ""}, options)
    if not (
        options.get("slurm") or "cpus" in given or (inherited and inherited.get("slurm") is False)
    ):
        options.pop("cpus", None)  # A default is meant for SLURM.
    if options.get("host") == "local":
        options["host"] = ""
    origin = options.pop("origin", "")
    request = Request(**options)
    if request.ranks_from:
        request = request._replace(ddp=request.ddp or 1)  # Until _with_ranks has counted.
    request = _check(request, given)
    wants_frozen = request.cwd == "copy" or request.code or "new_dir" in beneath | typed
    if is_interactive(request) and not wants_frozen:
        request = request._replace(new_dir=False)  # Its user expects to see each edit.
    if env is None:
        env = _environment(request, cwd, {} if envs is None else envs)
    if not request.host:
        if request.python:
            request = request._replace(python=_interpreter(request.python, cwd))
            env = _with_python(request.python, env, cwd)
        # Beneath what was typed, a name without a value is meant for another server.
        words = [word for word in (config.launch | beneath).get("env", ()) if "=" in word]
        chosen = variables([*words, *typed.get("env", ())])
        env, request = env | chosen, request._replace(env=tuple(chosen))
    cpus = allowed_cpus()
    if request.queue or request.wait or request.slurm:
        env = environment.outside_job(env)  # A calling job's own GPUs would never come free.
        cpus = env.pop(environment.CALLERS_CPUS, cpus)
    if workdir or here:
        env = env | {"PWD": cwd}
    if request.notify and not request.prints_only:
        from tpython.jobs import notify

        notify.check(request.notify)
    os.umask(umask := os.umask(0o077))
    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    context = Context(
        cwd,
        env,
        config.settings,
        umask,
        cpus,
        open_files,
        request.notify,
        config.policy,
        origin,
        request.python,
    )
    if request.ranks_from and "ddp" not in typed:
        request = _with_ranks(request, context, options)
    places: Options = {
        name: os.path.normpath(os.path.join(cwd, os.path.expanduser(path)))
        for name in ("log_file", "taskset_scripts_dir")
        if (path := getattr(request, name))
    }
    return request._replace(notify=(), workdir="", ranks_from="", **places), context


def directory_and_settings(workdir: str, here: str) -> tuple[str, settings.Config]:
    """Without `workdir`, the settings may name the directory."""
    cwd = _working_directory(workdir or ".", here)
    config = settings.load(cwd)
    if not workdir and (default := config.launch.get("workdir")):
        cwd = _working_directory(default, here)
    return cwd, config


def _with_ranks(request: Request, context: Context, options: Options) -> Request:
    """Count the ranks of a torchrun line that gives no number."""
    asked = "gpu"
    if request.ranks_from == "default":
        asked = str(options.get("ddp") or context.env.get("PET_NPROC_PER_NODE", 1))
    if asked in ("gpu", "auto"):
        return request._replace(ddp=gpu_needs.count_for_ranks(request._replace(ddp=0), context))
    try:
        return request._replace(ddp=flags.FLAGS["ddp"].parse(asked))
    except ValueError:
        cause = f"PET_NPROC_PER_NODE is {asked!r}, which is no number of ranks."
        raise usage(cause, "Unset it, or give --nproc_per_node.") from None


def current_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise TpythonError(
            "the current directory has been deleted.", "Change to another."
        ) from None


def _working_directory(workdir: str, here: str) -> str:
    """The real path of --workdir, as seen from `here`."""
    if workdir == "." and not here:
        return current_directory()
    path = os.path.expanduser(workdir)
    if not os.path.isabs(path):
        path = os.path.join(here or current_directory(), path)
    try:
        os.stat(f"{path}/.")  # This fails wherever changing to it would.
    except OSError as error:
        raise usage(f"cannot work in {workdir}: {error.strerror}.", "Check --workdir.") from None
    return os.path.realpath(path)


def _environment(request: Request, cwd: str, known: dict[EnvKey, Env]) -> Env:
    if (key := EnvKey(cwd, request.shell, request.conda_env)) in known:
        return known[key]
    env = environment.of_caller()
    if (request.shell or request.conda_env) and not request.host:
        from tpython.command import activate

        if request.shell:
            env = activate.after_rc_file(request.shell, env, cwd)
        if request.conda_env:
            env = activate.in_conda_env(request.conda_env, env, cwd)
        known[key] = env
    return env


def _interpreter(path: str, cwd: str) -> str:
    """Links are kept, since a venv's Python is one."""
    found = os.path.normpath(os.path.join(cwd, os.path.expanduser(path)))
    candidates = [found, f"{found}/bin/python", f"{found}/bin/python3"]
    for candidate in candidates:
        if os.path.isfile(candidate) and os.access(candidate, os.X_OK):
            return candidate
    fix = "Give the path of an interpreter, or of an environment's folder such as .venv."
    raise TpythonError(f"there is no Python at {found}.", fix, NOT_FOUND)


def _with_python(python: str, env: Env, cwd: str) -> Env:
    if env.get("PATH", "").partition(":")[0] == os.path.dirname(python):
        return env  # It is active already.
    from tpython.command import activate

    return activate.with_python(python, env, cwd)


def variables(words: Iterable[str]) -> Env:
    """What --env stands for."""
    found = {}
    for name, equals, value in (word.partition("=") for word in words):
        if not (equals or name in os.environ):
            raise usage(f"--env names {name}, which is not set here.", f"Use: --env {name}=VALUE")
        found[name] = value if equals else os.environ[name]
    return found


def _check(request: Request, given: Options) -> Request:
    """Refuse flags that clash.

    One that does not apply is dropped if it is a default, and refused if it was `given`.
    """
    misplaced = _NOT_FOR_SLURM if request.slurm else _ONLY_FOR_SLURM
    misplaced = [name for name in misplaced if not (name == "nodes" and request.host)]
    for name in misplaced:
        if given.get(name) and request.slurm:
            fix = "Leave it out. SLURM has --time, --requeue and --ngpus for such things."
            raise usage(f"--{name} does not work with --slurm.", fix)
        if given.get(name):
            other = " or --host" if name == "nodes" else ""
            raise usage(
                f"--{name} is only for SLURM{other}.", f"Add --slurm{other}, or leave it out."
            )
    request = request._replace(**{name: Request._field_defaults[name] for name in misplaced})
    request = _with_preemptible(request, given)
    for one, other in (("queue", "wait"), ("basic", "taskset_debug"), ("code", "fresh_code")):
        if getattr(request, one) and getattr(request, other):
            raise usage(f"--{one} and --{other} exclude each other.", "Give one of them.")
    if request.hold and request.wait and not request.slurm:
        raise usage("--hold and --wait exclude each other.", "Leave out --wait.")
    if (request.hold or request.after or request.after_any) and not request.wait:
        request = request._replace(queue=True)
    if given.get("cpus") and request.cpu_range != "parse_gpus" and not request.slurm:
        raise usage("--cpus and --cpu_range both choose the CPUs.", "Give one of them.")
    if request.code and not request.new_dir:
        raise usage("--code needs frozen code, which --new_dir 0 turns off.", "Leave one out.")
    if request.cwd == "copy" and not request.new_dir:
        raise usage(
            "--cwd copy needs a copy, which --new_dir 0 turns off.", "Leave out one of them."
        )
    if request.kind == "prompt" or request.target == "-":
        if not request.prints_only and (request.ddp or request.queue or request.slurm):
            raise usage("there is no script to run.", "Name a script, or a module with -m.")
        request = request._replace(new_dir=False, cwd="project")
    if request.torchrun and request.launcher == "direct":
        if "launcher" in given:
            flag = request.torchrun[0].partition("=")[0]
            raise usage(f"{flag} is torchrun's, and --launcher direct has none.", "Leave one out.")
        request = request._replace(launcher="torchrun")
    if request.nodes > 1 and request.launcher == "direct":
        raise usage("--launcher direct works on one node.", "Leave it out to use torchrun.")
    if request.nodes > 1 and not request.ddp:
        raise usage(
            "--nodes needs a number of ranks for each node.", "Use tpython_ddpN or --ddp N."
        )
    if given.get("time") and not (request.slurm or request.host):
        text.say("--time is only for --slurm, and has no effect here. --kill_after stops a job.")
    return request


def _with_preemptible(request: Request, given: Options) -> Request:
    if not request.preemptible:
        return request
    for name in ("wait", "force", "reservation"):
        if given.get(name) and given.get("preemptible"):
            raise usage(f"--preemptible and --{name} exclude each other.", "Give one of them.")
        if given.get(name):
            return request._replace(preemptible=False)
    if request.grace > LONGEST_GRACE:
        text.say("when a preemptible job gives way, its grace time is two minutes at most.")
    return request._replace(queue=True, wait=False, force=False, reservation="")


def refuse_on_slurm(request: Request, env: Mapping[str, str]) -> None:
    """Refuse a local launch on a cluster's node, which would take what SLURM gave to others."""
    if request.allow_on_slurm or request.slurm:
        return
    if "SLURM_JOB_ID" in env:
        where = "inside a SLURM job"
    elif _has_cluster(env):
        where = "on a SLURM login node"
    else:
        return
    raise TpythonError(
        f"this shell is {where}, where SLURM hands out the GPUs.",
        "Add --slurm to submit the job, or --allow_on_slurm 1 to run it here "
        "(allow_on_slurm = true under [launch] in the settings does so for good).",
    )


def _has_cluster(env: Mapping[str, str]) -> bool:
    if not (env.get("SLURM_CONF_SERVER") or environment.slurm_conf(env)):
        return False
    return any(os.access(f"{folder}/sbatch", os.X_OK) for folder in env.get("PATH", "").split(":"))
