"""What a sweep's point does once it has its GPUs: ask if it is complete, and for its metadata."""

from __future__ import annotations

from tpython.command import metadata
from tpython.jobs.records import Job
from tpython.jobs.submissions import Context, Submission
from tpython.launch import code, submit
from tpython.workspace import experiment
from tpython.workspace.layout import Workspace


def _with_hook(job: Job, submission: Submission) -> Context:
    context = submission.context
    hook = code.hook_variables(submission.workspace, context, job.id)
    return context._replace(env=context.env | hook)


def is_complete(job: Job, submission: Submission, gpus: tuple[int, ...], count: int) -> bool:
    if not submission.completed_flag:
        return False
    context = _with_hook(job, submission)
    argv = metadata.side_command(job.request, job.program, count, [submission.completed_flag])
    env = code.side_environment(context, gpus)
    return metadata.run_briefly(argv, context.cwd, env, context.settings.probe_time)[0] == 0


def with_metadata(
    job: Job, submission: Submission, gpus: tuple[int, ...], count: int
) -> tuple[Job, Workspace | None, list[str]]:
    """The job, its workspace, and notes.

    A point that resumes saved code gets a workspace of its own.
    """
    context, workspace = submission.context, submission.workspace
    program = code.probed(job.request, job.program, _with_hook(job, submission), gpus, count)
    job = job._replace(program=program)
    job = job._replace(log=submit.log_of(job))
    if program.experiment:
        experiment.create(program.experiment)
        source = code.source_of([(job.request, program)], context)
        if workspace and source.saved:
            workspace = code.freeze_for(
                job.request, source, context, f"{submission.token}-{job.id}", job.after
            )
    return job, workspace, code.notes_on(workspace, program)
