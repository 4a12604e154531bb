"""Make a JobSpec from an earlier job: its flags, its environment and its code."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from tpython.base import environment, secrets, text
from tpython.base.errors import usage
from tpython.command import arguments, shell
from tpython.config import flags
from tpython.config.flags import Options
from tpython.control.ids import JobSelection
from tpython.control.submit import spec_of
from tpython.jobs import saved_code, submissions, surroundings
from tpython.jobs.records import Job
from tpython.jobs.submissions import Submission
from tpython.launch import resolve
from tpython.model import Env, JobSpec, Request
from tpython.workspace.running import remake_folder

# How one submission was timed, and what it overrode, do not carry over to the next.
_ONCE = (
    "hold",
    "after",
    "after_any",
    "reservation",
    "force",
    "fresh_code",
    "code",
    "python",
    "env",
    "shell",
    "conda_env",
    "notify",
    "host",
)


def flags_of(job: Job) -> Options:
    """Every field is given, so that today's settings cannot change what the job was."""
    request, cwd = job.request, submissions.of(job).context.cwd
    before = request._asdict() | {name: Request._field_defaults[name] for name in _ONCE}
    del before["notify"]
    if job.point:  # Other users see the name, and a point's holds its values.
        before["name"] = request.name.removesuffix(f"/{job.point}")
        before["resume_with"] = shlex.join(arguments.to_resume(request, job.point, job.values))
    if request.kind == "each":
        before["shell"] = request.shell
    return before | {"workdir": cwd}


def with_extra(before: Options, extra: Sequence[str]) -> Options:
    args, extra = _with_secrets(before["args"], extra)
    if before["kind"] != "each":
        return before | {"args": (*args, *extra)}
    return before | {"args": tuple(f"{line} {shell.join(extra)}".rstrip() for line in args)}


def _with_secrets(args: Sequence[str], extra: Sequence[str]) -> tuple[list[str], list[str]]:
    """Move the words of `extra` that give a hidden secret again to its place among `args`."""
    whole, used, missing = list(args), set(), []
    given = list(secrets.named(extra))
    for at, (name, old) in enumerate(secrets.named(args)):
        if secrets.HIDDEN not in old:
            continue
        found = [
            place
            for place, (its_name, value) in enumerate(given)
            if its_name == name and (name or secrets.hide(value) == old)
        ]
        if not found:
            missing += [name, old] if name and args[at] == old else [args[at]]
            continue
        place = next((place for place in found if place not in used), found[0])
        new = given[place][1]
        whole[at] = args[at].removesuffix(old) + new
        used |= {place - 1, place} if name and extra[place] == new else {place}
    if missing:
        raise usage(
            "that job's arguments had secrets, which are not kept.",
            f"Add them, with each {secrets.HIDDEN} filled in: -- {shell.join(missing)}",
        )
    return whole, [word for place, word in enumerate(extra) if place not in used]


class EarlierLaunch(NamedTuple):
    """What it takes to run a job again on another machine. `servers` are those of its nodes."""

    id: int
    request: Request
    servers: str
    origin: str  # The directory on the machine that sent it, if one did.


def earlier_launch(verb: str, selection: JobSelection) -> EarlierLaunch:
    job = selection.one_job(verb)
    origin = submissions.of(job).context.origin
    # Its variables do not travel, so the flags that chose its environment must apply again.
    chosen = job.request
    request = Request(**flags_of(job))._replace(conda_env=chosen.conda_env, shell=chosen.shell)
    return EarlierLaunch(job.id, request, job.request.host, origin)


def spec_from(job: Job, typed: Options, extra: Sequence[str]) -> JobSpec:
    submission, request = submissions.of(job), job.request
    sender = {name: getattr(submission.context, name) for name in resolve.OF_SENDER}
    before = with_extra(flags_of(job), extra) | sender
    if any(name in typed for name in flags.GPU_CHOICES) and "gpus" not in typed:
        before["gpus_at"] = None
    other_code = typed.get("fresh_code") or typed.get("code")
    reuses = not other_code and typed.get("new_dir", request.new_dir)
    saved = saved_code.to_restore(submission, f"job {text.job_label(job.id)}") if reuses else None
    remake_folder(submission.context.cwd, saved)
    env = None if "shell" in typed or "conda_env" in typed else environment_of(submission)
    spec = spec_of(*resolve.resolve(typed, inherited=before, env=env), saved)
    python = spec.context.python or job.program.python
    today = surroundings.now(python, spec.context, submission.workspace)
    if changed := text.some(surroundings.changes(surroundings.of(job), today), 10):
        text.say(f"changed since job {text.job_label(job.id)} ran: {changed}.")
    return spec


def environment_of(submission: Submission) -> Env:
    """Its environment, with the caller's secrets in place of those that were not kept."""
    _, todays = secrets.split(environment.of_caller())
    stored = submission.context.env
    kept = {name: stored[name] for name in stored if name not in submission.secret_names}
    if missing := [name for name in submission.secret_names if name not in os.environ]:
        text.say(f"secrets are not kept, and this shell does not set {text.some(missing)}.")
    # A name that held a secret then may hold a plain value now.
    unkept = {name: os.environ[name] for name in submission.secret_names if name in os.environ}
    return unkept | kept | todays
