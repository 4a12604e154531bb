"""Split jobs into calls of sbatch, and write their scripts. A sweep's become arrays."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import NamedTuple

from tpython.backends.slurm import allocation, client, script
from tpython.base import paths, runtime, store, text
from tpython.base.errors import TpythonError, usage
from tpython.command import metadata, shell
from tpython.jobs import leftovers, records
from tpython.jobs.records import Job
from tpython.jobs.submissions import Submission
from tpython.launch import code, probes
from tpython.launch.draft import Draft
from tpython.launch.printed import save_script, write_script
from tpython.model import Context, Env, JobSpec, Policy, Request, Workspace
from tpython.workspace import configs
from tpython.workspace.copy_mode.manifest import read_manifest
from tpython.workspace.copy_mode.prepare import all_frozen


class Batch(NamedTuple):
    """One call of sbatch."""

    jobs: list[Job]
    options: list[str]
    path: str


def allocate(request: Request, context: Context) -> Request:
    """Apply the site's policy to a request, and warn of what will not work as the user expects."""
    allocation.gpu_count(request)
    named = []
    if request.nodelist and not (request.cpus and request.mem):
        try:
            named = client.nodes(request.nodelist, context.env)
        except TpythonError:
            if not request.prints_only:
                raise
    rules = context.policy or Policy({}, "", {}, {}, {})
    if request.priority and request.priority not in rules.priority:
        text.say(
            f"the site's settings give --priority {request.priority} no partition, "
            "so it has no effect."
        )
    if request.requeue and 0 < request.time <= script.WARNING:
        text.say(
            f"--requeue warns {script.WARNING} s before the limit, "
            "which is at once with this --time."
        )
    elsewhere = any(re.match(r"--(output|error)\b|-[oe]", option) for option in request.sbatch)
    if elsewhere or re.search(r"\\|%\d*[Nnst]", request.log_file.replace("%%", "")):
        text.say(
            "`tpython logs` will not find all of this job's output. It follows --log_file, "
            "with %j, %A, %a, %x and %u."
        )

    def site_sets_cpus(partition: str, gpus: int) -> bool:
        for option in request.sbatch:
            if chosen := re.fullmatch(r"(?:--partition[= ]|-p ?)(.+)", option):
                partition = chosen[1]
        with suppress(TpythonError):
            return client.sets_cpus(partition, gpus, context.env)
        return False

    return allocation.apply(request, rules, named, site_sets_cpus)


def free_options(request: Request) -> list[str]:
    """The user's own options, as words. `--sbatch='-J x'` is two."""
    return [
        word for o in request.sbatch for word in ([o] if "=" in o.split()[0] else o.split(None, 1))
    ]


def prepare(draft: Draft, env: Env) -> list[Batch]:
    """Write each job's script. Points share an array if sbatch would be called alike for them."""
    allocated: dict[tuple[Request, int], Request] = {}
    groups: dict[tuple[tuple[str, ...], Hashable], list[Job]] = {}
    for job in draft.jobs():
        submission = draft.submission_of(job)
        workspace = submission.workspace
        if job.program.probes:  # A sweep's point is asked now, since its script is written now.
            count = allocation.gpu_count(job.request)
            job, workspace, notes = probes.prepare_point(job, submission, (), count)
            draft.notes += notes
        own = {"args": job.request.args, "name": job.request.name, "log_file": job.request.log_file}
        key = (job.request.shape, job.context)
        if key not in allocated:
            allocated[key] = allocate(job.request.shape, submission.context)
        request = allocated[key]._replace(**own)  # type: ignore[arg-type]
        options = allocation.options(request, submission.sweep or job.name)
        output = job.log if request.log_file else literal(job.log)
        alone = options + script.batch_options(request, output)
        argv = _write_script(submission, job._replace(request=request), workspace, alone)
        job = job._replace(argv=argv)
        if not submission.sweep:
            os.makedirs(os.path.dirname(job.log), exist_ok=True)
            return [Batch([job], alone, f"{job.folder}/run.sh")]
        alike = (job.context, job.after, job.after_any, request.sbatch, request.requeue)
        groups.setdefault((tuple(options), alike), []).append(job)
    limit = max(1, client.array_limit(env))
    return [
        _array(draft, list(options), jobs[at : at + limit])
        for (options, _), jobs in groups.items()
        for at in range(0, len(jobs), limit)
    ]


def _write_script(
    submission: Submission, job: Job, workspace: Workspace | None, options: list[str]
) -> tuple[str, ...]:
    request, program, context = job.request, job.program, submission.context
    spec = submission.spec_of(job)
    where = code.locate(spec, workspace, leftovers.run_of(job, workspace).preload)
    if request.ddp:  # The node may lack tpython.
        where = where._replace(
            rank_script=shutil.copy(runtime.path_of("command/rank.sh"), job.folder)
        )
    plan, drifted = script.plan_for(spec, where), None
    if workspace and not workspace.in_place and configs.present(request.args, context.cwd):
        frozen = all_frozen(read_manifest(workspace.folder), request.args, context.cwd)
        drifted = script.plan_for(spec, where._replace(configs=frozen))
    completed: list[str] = []
    if (flag := submission.completed_flag) and not job.replaces:
        frozen_env = probes.frozen_variables(workspace, context, job.id)
        limit = [
            "env",
            *map("=".join, frozen_env.items()),
            "timeout",
            f"{context.settings.probe_time:g}",
        ]
        completed = limit + metadata.side_command(request, program, request.ngpus or 0, [flag])
    tracked = script.Tracked(job.id, drifted, completed, workspace.folder if workspace else "")
    lines = script.body(request, plan, [], tracked)
    content = "\n".join(script.header(options, request.sbatch) + lines)
    write_script(f"{job.folder}/run.sh", job, content, to_run=True)
    if request.taskset_scripts_dir:
        save_script(job, content)
    return plan.argv


def _array(draft: Draft, options: list[str], jobs: list[Job]) -> Batch:
    """Each task runs its job's own script, and logs through a link to its job's log."""
    folder = paths.private(f"{draft.submission.folder}/array-{jobs[0].id}")
    throttle = f"%{draft.submission.max_parallel}" if draft.submission.max_parallel else ""
    options += [
        f"--array=0-{len(jobs) - 1}{throttle}",
        *script.batch_options(jobs[0].request, f"{literal(folder)}/%a"),
    ]
    ids = " ".join(str(job.id) for job in jobs)
    run = f'exec bash {shell.quote(paths.home())}/jobs/"${{ids[SLURM_ARRAY_TASK_ID]}}"/run.sh'
    lines = [*script.header(options, jobs[0].request.sbatch), f"ids=({ids})", run, ""]
    store.write_bytes(f"{folder}/array.sh", os.fsencode("\n".join(lines)), mode=0o700)
    return Batch(jobs, options, f"{folder}/array.sh")


def literal(path: str) -> str:
    return path.replace("%", "%%")


def dependencies(spec: JobSpec, earlier: Sequence[str]) -> list[str]:
    """The options that make SLURM wait for the jobs of --after, and for `earlier` arrays."""
    unfinished = [job for job in map(records.read, spec.after) if not job.finished]
    for job in unfinished:
        if job.host != paths.CLUSTER:
            cause = f"SLURM cannot wait for job {job.id}, which is not one of its own."
            raise usage(cause, f"Use: tpython wait {job.id} && tpython --slurm ...")
    waiting = [job.slurm_id for job in unfinished if job.id not in spec.after_any]
    earlier = [*earlier, *(job.slurm_id for job in unfinished if job.id in spec.after_any)]
    kinds = [
        f"{kind}:{':'.join(ids)}"
        for kind, ids in (("afterok", waiting), ("afterany", earlier))
        if ids
    ]
    return [f"--dependency={','.join(kinds)}", "--kill-on-invalid-dep=yes"] if kinds else []
