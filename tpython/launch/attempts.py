"""Run a job's command, again if it fails and may be retried, and judge how it ended."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from tpython.command import ranks
from tpython.errors import CANNOT_START, NOT_EXECUTABLE, TpythonError
from tpython.jobs.records import Job
from tpython.launch import demand, hints, scripts
from tpython.launch.start import Ready, Start
from tpython.launch.watch import Watch
from tpython.process import signals
from tpython.process.supervisor import Supervisor
from tpython.sharing import meter
from tpython.workspace import configs
from tpython.workspace.layout import Workspace

if TYPE_CHECKING:
    from psutil import Process

_OUT_OF_MEMORY = (
    b"CUDA out of memory",
    b"CUDA error: out of memory",
    b"CUDA_ERROR_OUT_OF_MEMORY",
    b"CUBLAS_STATUS_ALLOC_FAILED",
    b"RESOURCE_EXHAUSTED",
)


def run(
    start: Start,
    ready: Ready,
    workspace: Workspace | None,
    supervisor: Supervisor,
    say: Callable[[str], None],
) -> tuple[Job, list[Process]]:
    """The job as it ended, and the processes that may outlive it."""
    job, request, watch = ready.job, ready.job.request, _watch(start, ready, workspace, say)
    files, damage = ready.begun.files, ""
    for attempt in range(1, request.retries + 2):
        _spawn(supervisor, ready)
        if attempt == 1:
            _save_script(start, ready, workspace, say)
        exit_code = supervisor.wait(request.kill_after, watch.start)
        if ready.plan.ranked:
            first = _first_failure(ready.env[ranks.RANK_EXITS])
            exit_code = (first or exit_code) if exit_code or supervisor.hushed else 0
        staying = supervisor.sweep(lambda pids: meter.holders(start.machine.gpus, pids))
        supervisor.streams.flush()
        if files and (damage := files.damage()):
            exit_code, stopped, crowded = CANNOT_START, "", False
            break
        stopped = supervisor.why_stopped or (
            "interrupted" if supervisor.interrupted and exit_code else ""
        )
        crowded = bool(
            exit_code and not stopped and _was_crowded_out(start, watch, supervisor.streams.tail)
        )
        if not exit_code or stopped or crowded or attempt > request.retries:
            break
        say(f"exit code {signals.shell_code(exit_code)}; retry {attempt} of {request.retries}.")
    watch.stop(succeeded=not exit_code and not stopped)
    if files:
        files.end(say)
    if damage:
        say(f"{damage}, so the job was stopped.")
    elif exit_code and (hint := hints.after_failure(request, exit_code, supervisor.streams.tail)):
        say(hint)
    job = job._replace(
        attempts=job.attempts + attempt, peak_gpu_mem=(watch.meter and watch.meter.peak) or None
    )
    if crowded:
        say("out of GPU memory beside other jobs, so it will run once more, alone.")
        return job._replace(state="queued", alone=True, pid=0, gpus=(), started=0), staying
    return job._replace(
        state="killed" if stopped else "failed" if exit_code else "succeeded",
        reason=f"{stopped}, and killed when the grace time ran out"
        if supervisor.forced and stopped
        else stopped or damage,
        exit_code=exit_code,
        ended=time.time(),
    ), staying


def _spawn(supervisor: Supervisor, ready: Ready) -> None:
    try:
        supervisor.spawn(ready.executable, ready.plan.argv, ready.env, ready.plan.ranked)
    except OSError as error:
        cause = f"cannot run {ready.plan.argv[0]}: {error.strerror}."
        raise TpythonError(cause, code=NOT_EXECUTABLE) from None


def _watch(
    start: Start, ready: Ready, workspace: Workspace | None, say: Callable[[str], None]
) -> Watch:
    request, context, watch = start.job.request, start.submission.context, Watch(say)
    if start.grant.posted:
        key = demand.peak_key(request, context, start.submission.sweep)
        watch.gpus(start.grant, start.grant.booking, key, context.settings.settle_time)
    watch.configs(configs.present(request.args, context.cwd), frozen=bool(ready.begun.files))
    if ready.begun.files:
        watch.frozen_files(ready.begun.files)
    elif workspace:
        watch.outputs(workspace)
    return watch


def _save_script(
    start: Start, ready: Ready, workspace: Workspace | None, say: Callable[[str], None]
) -> None:
    job, commit = ready.job, workspace.commit if workspace else ""
    try:
        scripts.save(
            job,
            scripts.render(
                job.request, job.program, start.submission.context, ready.placement, commit
            ),
        )
    except OSError as error:
        say(f"cannot save the run's script: {error.strerror}. The job goes on.")


def _was_crowded_out(start: Start, watch: Watch, last_output: bytes) -> bool:
    job = start.job
    if job.request.gpu_mem != "auto" or job.alone or job.foreground:
        return False
    company = start.grant.had_company or (watch.meter is not None and watch.meter.had_company)
    return company and any(sign in last_output for sign in _OUT_OF_MEMORY)


def _first_failure(path: str) -> int:
    """The exit code of the first rank that failed, which the agent does not pass on; or 0."""
    try:
        with open(path) as file:
            first = int(file.readline())
        os.unlink(path)
    except (OSError, ValueError):
        return 0
    # The shim's shell reports a signal as 128 and its number.
    return 128 - first if 128 < first < 128 + signal.SIGSTOP else first
