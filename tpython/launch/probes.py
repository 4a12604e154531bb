"""Put questions to a job's script: for its metadata, and whether a sweep's point is complete."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from topology import driver
from tpython.base import environment, paths
from tpython.jobs import leftovers, saved_code
from tpython.jobs.records import Job
from tpython.jobs.submissions import Submission
from tpython.launch import code
from tpython.model import Context, Env, JobSpec, Workspace
from tpython.workspace import experiment, library
from tpython.workspace.running import Run


def with_metadata(spec: JobSpec, gpus: Sequence[int], count: int) -> JobSpec:
    """Ask the script, on the first of the `gpus` that it holds. It is going to have `count`."""
    if not spec.program.probes:
        return spec
    from tpython.command import metadata

    with _serving_saved_code(spec) as variables:
        env = _environment(spec, gpus) | variables
        return spec._replace(program=metadata.probe(spec, count, env))


@contextmanager
def _serving_saved_code(spec: JobSpec) -> Iterator[Env]:
    """The variables that bring a question to the code that will run, if that is not today's."""
    if not spec.saved:
        yield {}
        return
    from tpython.workspace import closing

    plain = spec._replace(request=spec.request._replace(cwd="project", remove_temp_dir=True))
    workspace = code.freeze_for(plain, code.source_of(plain), paths.token())
    try:
        yield frozen_variables(workspace, spec.context, 0)
    finally:
        closing.discard(workspace)


def is_complete(job: Job, submission: Submission, gpus: Sequence[int]) -> bool:
    if job.replaces or not submission.completed_flag:
        return False
    from tpython.command import metadata

    spec = _frozen(job, submission)
    argv = metadata.side_command(job.request, job.program, len(gpus), [submission.completed_flag])
    return metadata.run_briefly(argv, spec.context, _environment(spec, gpus))[0] == 0


def prepare_point(
    job: Job, submission: Submission, gpus: Sequence[int], count: int
) -> tuple[Job, Workspace | None, list[str]]:
    """Ask a sweep's point for its metadata. Returns the job, its workspace, and notes.

    A point that resumes saved code gets a workspace of its own.
    """
    job = job._replace(program=with_metadata(_frozen(job, submission), gpus, count).program)
    spec, workspace = submission.spec_of(job), leftovers.workspace_of(job, submission)
    if job.program.experiment:
        experiment.create(job.program.experiment)
        if (
            workspace
            and workspace == submission.workspace
            and (source := code.source_of(spec)).saved
        ):
            workspace = code.freeze_for(spec, source, f"{submission.token}-{job.id}")
            saved_code.note_own(job, workspace)
    return job._replace(log=job.default_log), workspace, code.notes_on(workspace, job.program)


def frozen_variables(workspace: Workspace | None, context: Context, job_id: int) -> Env:
    """What makes a question reach the script's frozen form."""
    if not (workspace and workspace.in_place):
        return {}
    library.loads("", context.env, needed=True)
    preload = Run(workspace, paths.private(workspace.notes)).preload
    return library.variables(preload, context.env) | {environment.JOB_ID: str(job_id)}


def _frozen(job: Job, submission: Submission) -> JobSpec:
    context = submission.context
    env = context.env | frozen_variables(submission.workspace, context, job.id)
    return JobSpec(job.request, job.program, context._replace(env=env))


def _environment(spec: JobSpec, gpus: Sequence[int]) -> Env:
    return spec.context.env | driver.current().environment(gpus[:1], spec.context.env)
