"""Submit a launch, or the points of a sweep, and print what would be submitted."""

from __future__ import annotations

import getpass
import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from tpython import paths, policy, store, text
from tpython.command import build, metadata, shell
from tpython.errors import TpythonError
from tpython.jobs import ending, records
from tpython.jobs.dependencies import has_succeeded
from tpython.jobs.records import Job
from tpython.jobs.submissions import Context
from tpython.launch import code, examine, prelude, scripts
from tpython.launch import submit as drafts
from tpython.launch.resolve import Launch
from tpython.launch.submit import Draft
from tpython.process import log
from tpython.request import Request
from tpython.slurm import allocation, client, disks, script
from tpython.userfile import Table
from tpython.workspace import configs, layout
from tpython.workspace.layout import Workspace


class _Batch(NamedTuple):
    """One call of sbatch."""

    jobs: list[Job]
    options: list[str]
    path: str
    number: str = ""
    answer: str = ""


def allocate(request: Request, context: Context, site: Sequence[Table]) -> Request:
    allocation.gpu_count(request)
    named = []
    if request.nodelist and not (request.cpus and request.mem):
        try:
            named = client.nodes(request.nodelist, context.env)
        except TpythonError:
            if not request.prints_only:
                raise
    rules = policy.read(site)
    if request.priority and request.priority not in rules.priority:
        text.say(
            f"the site's settings give --priority {request.priority} no partition, "
            "so it has no effect."
        )
    return allocation.apply(request, rules, named)


def printed(launch: Launch, after: Sequence[int], here: str) -> str:
    request, context = allocate(*launch), launch.context
    program = examine.examine(request, context)
    program = examine.ask_about_torch(request, program, context)(program)
    options = (
        allocation.options(request, request.label)
        + _dependencies(after, [])
        + ["--hold"] * request.hold
    )
    activated = scripts.activated(request, context)
    if request.basic:
        plan = script.plan_for(request, program, context, build.Code(context.cwd), logged=False)
        return (
            script.srun_line(
                plan._replace(env={**activated, **plan.env}),
                [*options, *free_options(request)],
                here,
            )
            + "\n"
        )
    program = code.probed(request, program, context, (), request.ngpus or 0)
    stand_in, before = scripts.freezing(request, program, context)
    plan = script.plan_for(
        request, program, context, code.locate(request, program, context, stand_in, late=False)[0]
    )
    default = (
        f"{_literal(program.experiment)}/log.txt"
        if program.experiment
        else f"{_literal(context.cwd)}/slurm-%j.out"
    )
    options += script.batch_options(request, request.log_file or default)
    finish = [f'{shell.join(paths.step("finish"))} "$workspace"'] if stand_in else []
    lines = script.body(request, plan._replace(env={**activated, **plan.env}), before, finish, None)
    return "\n".join(script.header(options, request.sbatch) + lines)


def launch_one(launch: Launch, after: Sequence[int], saved: Workspace | None = None) -> Job:
    request, context, site = launch
    count = allocation.gpu_count(request)
    client.find("sbatch", context.env)
    program = examine.examine(request, context, saved=bool(saved))
    program = examine.ask_about_torch(request, program, context)(program)
    program = code.probed(request, program, context, (), count)
    with drafts.drafting(context, paths.CLUSTER) as draft:
        draft.add(records.new_ids(1), [(request, program)], saved=saved, after=after)
        submit(draft, site, lambda: None)
    return draft.jobs[0]


def submit(draft: Draft, site: Sequence[Table], commit: Callable[[], None]) -> None:
    """Submit the jobs held, record them, call `commit`, and only then let them run."""
    context = draft.submission.context
    env = client.for_new_job(context.env)
    client.find("sbatch", env)
    cluster = client.cluster_name(env)
    draft.jobs = [job._replace(cluster=cluster) for job in draft.jobs]
    spaces = _complete(draft)
    drafts.store_for_later(draft)
    for warning in disks.warnings(draft.submission):
        text.say(warning)
    after = [records.read(job_id) for job_id in draft.jobs[0].after]
    if failed := next((job for job in after if job.finished and not has_succeeded(job)), None):
        _skip(draft, f"job {failed.id} did not succeed", commit)
        return
    batches = _batches(draft, site, spaces, env)
    sent: list[_Batch] = []
    try:
        for batch in batches:
            # One throttle for the whole sweep: each array waits for the one before it.
            earlier = [sent[-1].number] if sent and draft.submission.max_parallel else []
            options = [*batch.options, *_dependencies([job.id for job in after], earlier)]
            number, answer = client.submit_held(
                [*options, *free_options(batch.jobs[0].request)], batch.path, env, context.cwd
            )
            sent.append(batch._replace(options=options, number=number, answer=answer))
        with drafts.uninterrupted():
            draft.jobs = [
                job for batch in sent for job in _record(batch, bool(draft.submission.sweep))
            ]
            commit()
            for job in draft.jobs:
                records.activate(job)
    except BaseException:
        if sent:
            with suppress(TpythonError):
                client.call(["scancel", *(batch.number for batch in sent)], env)
        raise
    if not draft.jobs[0].request.hold:
        _release(sent, env)


def _release(sent: Sequence[_Batch], env: dict[str, str]) -> None:
    try:
        with drafts.uninterrupted():
            client.call(["scontrol", "release", ",".join(batch.number for batch in sent)], env)
    except TpythonError as error:
        text.say(
            f"{error.cause}\nIt was submitted, but may still be held: see `tpython jobs` and "
            "`tpython release`."
        )


def free_options(request: Request) -> list[str]:
    """`--sbatch='-J x'` is two words."""
    return [
        word for o in request.sbatch for word in ([o] if "=" in o.split()[0] else o.split(None, 1))
    ]


def _skip(draft: Draft, reason: str, commit: Callable[[], None]) -> None:
    commit()
    for job in draft.jobs:
        records.activate(job)
    draft.jobs = [
        ending.conclude(job._replace(state="skipped", reason=reason)) for job in draft.jobs
    ]


def _complete(draft: Draft) -> dict[int, Workspace | None]:
    """Ask a sweep's points for their metadata now, since their scripts are written now."""
    spaces = {}
    for at, job in enumerate(draft.jobs):
        spaces[job.id] = draft.submission.workspace
        if job.program.probes:
            count = allocation.gpu_count(job.request)
            draft.jobs[at], spaces[job.id], notes = prelude.with_metadata(
                job, draft.submission, (), count
            )
            draft.notes += notes
    return spaces


def _batches(
    draft: Draft, site: Sequence[Table], spaces: dict[int, Workspace | None], env: dict[str, str]
) -> list[_Batch]:
    submission = draft.submission
    allocated: dict[Request, Request] = {}
    groups: dict[tuple[str, ...], list[Job]] = {}
    for job in draft.jobs:
        own = {"args": job.request.args, "name": job.request.name, "log_file": job.request.log_file}
        key = job.request._replace(args=(), name="", log_file="")
        if key not in allocated:
            allocated[key] = allocate(key, submission.context, site)
        request = allocated[key]._replace(**own)  # type: ignore[arg-type]
        options = allocation.options(request, submission.sweep or job.name)
        output = job.log if request.log_file else _literal(job.log)
        argv = _write_script(
            draft,
            job._replace(request=request),
            spaces[job.id],
            options + script.batch_options(request, output),
        )
        groups.setdefault(tuple(options), []).append(job._replace(argv=argv))
        if not submission.sweep:
            os.makedirs(os.path.dirname(job.log), exist_ok=True)
            options += script.batch_options(request, output)
            return [_Batch([job._replace(argv=argv)], options, f"{job.folder}/run.sh")]
    limit = max(1, client.array_limit(env))
    chunks = [
        (key, jobs[at : at + limit])
        for key, jobs in groups.items()
        for at in range(0, len(jobs), limit)
    ]
    return [_array(draft, list(options), jobs) for options, jobs in chunks]


def _write_script(
    draft: Draft, job: Job, workspace: Workspace | None, options: list[str]
) -> tuple[str, ...]:
    request, program, context = job.request, job.program, draft.submission.context
    where = code.locate(request, program, context, workspace, late=False)[0]
    plan, drifted = script.plan_for(request, program, context, where), None
    if workspace and configs.present(request.args, context.cwd):
        frozen = configs.all_frozen(
            layout.read_manifest(workspace.folder), request.args, context.cwd
        )
        drifted = script.plan_for(request, program, context, where._replace(configs=frozen))
    completed: list[str] = []
    if flag := draft.submission.completed_flag:
        limit = ["timeout", f"{context.settings.probe_time:g}"]
        completed = limit + metadata.side_command(request, program, request.ngpus or 0, [flag])
    lines = script.body(request, plan, [], [], script.Tracked(job.id, drifted, completed))
    content = "\n".join(script.header(options, request.sbatch) + lines)
    store.write_bytes(f"{job.folder}/run.sh", os.fsencode(content), mode=0o700)
    if request.taskset_scripts_dir:
        scripts.save(job, content)
    return plan.argv


def _array(draft: Draft, options: list[str], jobs: list[Job]) -> _Batch:
    """Each task runs its job's own script, and logs through a link to its job's log."""
    folder = paths.private(f"{draft.submission.folder}/array-{jobs[0].id}")
    throttle = f"%{draft.submission.max_parallel}" if draft.submission.max_parallel else ""
    options += [
        f"--array=0-{len(jobs) - 1}{throttle}",
        *script.batch_options(jobs[0].request, f"{_literal(folder)}/%a"),
    ]
    ids = " ".join(str(job.id) for job in jobs)
    run = f'exec bash {shell.quote(paths.home())}/jobs/"${{ids[SLURM_ARRAY_TASK_ID]}}"/run.sh'
    lines = [*script.header(options, jobs[0].request.sbatch), f"ids=({ids})", run, ""]
    store.write_bytes(f"{folder}/array.sh", os.fsencode("\n".join(lines)), mode=0o700)
    return _Batch(jobs, options, f"{folder}/array.sh")


def _record(batch: _Batch, array: bool) -> list[Job]:
    jobs = []
    for task, job in enumerate(batch.jobs):
        slurm_id = f"{batch.number}_{task}" if array else batch.number
        job = job._replace(
            slurm_id=slurm_id, log=_expand(job, slurm_id) if job.request.log_file else job.log
        )
        sent = shell.join(["sbatch", *batch.options, *free_options(job.request), batch.path])
        words = (
            f"job {job.id} submitted {time.ctime()}: {sent}\n{shell.join(job.argv)}\n{batch.answer}"
        )
        with open(log.open_log(job.log), "wb") as file:
            file.write(text.message(words))
        if array:
            os.symlink(job.log, f"{os.path.dirname(batch.path)}/{task}")
        records.write(job)
        jobs.append(job)
    return jobs


def _expand(job: Job, slurm_id: str) -> str:
    known = {"%": "%", "j": slurm_id, "J": slurm_id, "A": slurm_id.partition("_")[0], "x": job.name}
    known |= {"a": slurm_id.partition("_")[2] or "4294967294", "u": getpass.getuser()}
    return re.sub("%(.)", lambda found: known.get(found[1], found[0]), job.log)


def _literal(path: str) -> str:
    return path.replace("%", "%%")


def _dependencies(after: Sequence[int], earlier: Sequence[str]) -> list[str]:
    waiting = [job.slurm_id for job in map(records.read, after) if not job.finished]
    kinds = [
        f"{kind}:{':'.join(ids)}"
        for kind, ids in (("afterok", waiting), ("afterany", earlier))
        if ids
    ]
    return [f"--dependency={','.join(kinds)}", "--kill-on-invalid-dep=yes"] if kinds else []
