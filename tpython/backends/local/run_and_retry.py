"""Run a job's command, again if it fails and may be retried, and judge how it ended."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from topology import driver
from tpython.backends.local.interruptions import Interruptions
from tpython.backends.local.monitor import Monitor
from tpython.backends.local.start import Ready, Start
from tpython.base import units
from tpython.base.errors import CANNOT_START, NOT_EXECUTABLE, TpythonError
from tpython.command import interpreter, ranks
from tpython.gpus import meter, packing
from tpython.gpus.claiming import GpuReserver
from tpython.jobs import cause, records, saved_code
from tpython.jobs.lifecycle import OwnedJob
from tpython.jobs.records import Job
from tpython.jobs.submissions import Submission
from tpython.launch import gpu_needs, printed
from tpython.model import Workspace
from tpython.process import signals, streams
from tpython.process.supervisor import Supervisor
from tpython.workspace import configs
from tpython.workspace.running import Run

if TYPE_CHECKING:
    from psutil import Process


class Ending(NamedTuple):
    """The state that a job goes to, the other fields that change, and the processes that stay."""

    state: str
    reason: str = ""
    fields: Mapping[str, Any] = {}
    staying: Sequence[Process] = ()


def run(
    start: Start,
    ready: Ready,
    code: Run,
    supervisor: Supervisor,
    owned: OwnedJob,
    if_it_lasts: Callable[[], None],
) -> Ending:
    job, request, say = ready.job, ready.job.request, owned.say
    monitor = _monitor(start, code, say)
    if not request.reserves:
        monitor.health(job, ready.placement, supervisor, start.grant.published)
    oom = cause.OomWatch()
    supervisor.on_tick.append(oom.tick)
    nodes = None
    if start.links:
        from tpython.backends.local.several_nodes import Nodes

        nodes = Nodes(start.links, supervisor, ready.plan.env[ranks.RANK_EXITS], say)
    interruptions = Interruptions(start, supervisor, owned)
    attempt, retried = job.attempts + 1, job.retried
    while True:
        supervisor.streams.forget_tail()
        interruptions.reset()
        goes_on = attempt > 1 and (
            request.resume_with or (retried == job.retried and not job.alone)
        )
        if start.submission.metrics_from and not goes_on:
            from tpython.jobs import written_files

            written_files.note_start(job, start.submission)
        _spawn(supervisor, ready, attempt, say)
        if attempt == 1:
            _save_script(start, ready, code.workspace, say)
            _record_aside(ready.job, start.submission, supervisor)
        exit_code = supervisor.wait(request.kill_after, monitor.start, if_it_lasts)
        if nodes:
            exit_code = nodes.finish(exit_code)
        elif ready.plan.ranked:
            first = _first_failure(ready.plan.env[ranks.RANK_EXITS])
            exit_code = (first or exit_code) if exit_code or supervisor.agent_bypassed else 0
        staying = supervisor.end_leftovers(lambda pids: meter.holders(start.machine.gpus, pids))
        supervisor.streams.flush()
        output, damage = supervisor.streams.tail, code.damage()
        stopped = supervisor.why_stopped
        if not stopped and supervisor.interrupted and exit_code:
            stopped = "interrupted"
        stopped = "" if nodes and nodes.has_failed else stopped
        if interruptions.silence:  # It has failed, even if it ends well on TERM.
            exit_code = exit_code or -signal.SIGTERM
        gave_way = bool(owned.job.gives_way_by) and not stopped
        crowded = exit_code and not stopped and _was_crowded_out(start, monitor, output)
        if not exit_code or stopped or gave_way or crowded or damage or retried >= request.retries:
            break
        attempt, retried = attempt + 1, retried + 1
        say(f"exit code {signals.shell_code(exit_code)}; retry {retried} of {request.retries}.")
        with suppress(OSError):
            owned.update(attempts=attempt, retried=retried)
    monitor.stop(succeeded=not (exit_code or stopped or gave_way))
    if staying:  # The keeper stays too, and would no longer notice a GPU that needs a reset.
        driver.current().let_go()
    code.end(say)
    peak = (monitor.meter and monitor.meter.peak) or None
    fields: dict[str, Any] = {"attempts": attempt, "retried": retried, "peak_gpu_mem": peak}
    fields["usage"] = tuple(monitor.usage())
    if interruptions.silence and not stopped:
        fields["cause"] = interruptions.silence
    elif exit_code and not (stopped or gave_way or crowded or damage):
        short = oom.has_struck()
        failure = cause.find(output.decode(errors="replace"), exit_code, short_of_memory=short)
        fields["cause"] = (nodes and nodes.lost) or failure.cause
        fields["cause"] += cause.too_few_gpus(request, ready.placement.gpu_count, output)
        if monitor.meter and driver.says_out_of_memory(output):
            fields["cause"] += "".join(_greedy_neighbours(start))
        if hint := cause.hint(request, exit_code, output, failure):
            say(hint)
        elif request.is_python and "ModuleNotFoundError" in failure.cause:
            cwd, env = start.submission.context.cwd, start.submission.context.env
            if hint := interpreter.inactive_environment(job.program.python, env, cwd):
                say(hint)
    if damage:
        return Ending("failed", damage, fields | {"exit_code": CANNOT_START}, staying)
    if gave_way or crowded:
        fields |= {"pid": 0, "gpus": (), "started": 0}
    if gave_way:
        fields["ran_before"] = owned.job.seconds
        late = ", and was killed when the grace time ran out" if supervisor.forced else ""
        say(f"the job has given way{late}. It waits again.")
        return Ending("queued", "", fields, staying)
    if crowded:
        say("out of GPU memory beside other jobs, so it will run once more, alone.")
        return Ending("queued", "", fields | {"alone": True}, staying)
    state = "killed" if stopped else "failed" if exit_code else "succeeded"
    if stopped and supervisor.forced:
        stopped += ", and killed when the grace time ran out"
    return Ending(state, stopped, fields | {"exit_code": exit_code}, staying)


def _spawn(supervisor: Supervisor, ready: Ready, attempt: int, say: Callable[[str], None]) -> None:
    argv, env = ready.plan.argv, ready.plan.env | {"TPYTHON_ATTEMPT": str(attempt)}
    if attempt > 1 and ready.plan.resumed:
        argv = ready.plan.resumed
        say(f"attempt {attempt}, with the arguments of --resume_with.")
    try:
        supervisor.spawn(ready.executable, argv, env, ready.plan.ranked)
    except OSError as error:
        why = f"cannot run {ready.plan.argv[0]}: {error.strerror}."
        raise TpythonError(why, code=NOT_EXECUTABLE) from None


def _monitor(start: Start, code: Run, say: Callable[[str], None]) -> Monitor:
    request, context = start.job.request, start.submission.context
    monitor = Monitor(say, context.settings.health_window)
    if request.reservation:
        monitor.reservation(int(request.reservation))
    if start.machine.gpus and start.grant.gpus:
        key = gpu_needs.peak_key(request, context, start.submission.sweep)
        monitor.gpus(start.grant, start.grant.booking, key, context.settings.settle_time)
    monitor.library(code)
    if not code.preload.frozen:
        monitor.configs(configs.present(request.args, context.cwd))
        if code.workspace:
            monitor.outputs(code.workspace)
    return monitor


def _save_script(
    start: Start, ready: Ready, workspace: Workspace | None, say: Callable[[str], None]
) -> None:
    spec = start.submission.spec_of(ready.job)
    if workspace and (saved := saved_code.path_of(start.submission._replace(workspace=workspace))):
        spec = spec._replace(saved=workspace._replace(restored=saved))
    try:
        content = printed.whole_script(spec, ready.placement, workspace.commit if workspace else "")
        printed.save_script(ready.job, content)
    except OSError as error:
        say(f"cannot save the run's script: {error.strerror}. The job goes on.")


def _record_aside(job: Job, submission: Submission, supervisor: Supervisor) -> None:
    """Record the job's surroundings and edits in another process, which keeps nobody waiting."""
    if job.request.reserves:
        return
    if submission.size > 1:
        from tpython.jobs import surroundings

        if not surroundings.link(job, submission):
            return
    if pid := os.fork():
        supervisor.helpers.add(pid)
        return
    try:
        streams.silence()
        os.closerange(3, 1024)
        os.nice(5)
        time.sleep(0.02)  # Let the job start first.
        from tpython.jobs import surroundings

        surroundings.record(job, submission)
        if job.foreground:  # For any other, its launcher has.
            saved_code.record_edits(submission)
    finally:
        os._exit(0)


def _was_crowded_out(start: Start, monitor: Monitor, last_output: bytes) -> bool:
    job = start.job
    if job.request.gpu_mem != "auto" or job.alone or job.foreground:
        return False
    company = start.grant.had_company or (monitor.meter is not None and monitor.meter.had_company)
    return company and driver.says_out_of_memory(last_output)


def _greedy_neighbours(start: Start) -> Iterator[str]:
    """Words for a cause: each other job on its GPUs that uses more than its --gpu_mem."""
    views = GpuReserver(start.machine.gpus).look(start.submission.context.settings).views
    used: dict[int, int] = {}
    for view in (views[gpu] for gpu in start.grant.gpus):
        for claim in view.claims:
            if claim.uid == os.getuid() and claim.job != start.job.id:
                most = max(claim.booking.memory, packing.using(view, claim))
                used[claim.job] = max(most, used.get(claim.job, 0))
    for job_id, mib in used.items():
        with suppress(OSError, TpythonError):
            declared = records.read(job_id).request.gpu_mem
            if isinstance(declared, int) and mib > declared > 0:
                sizes = f"{units.show_size(mib)}, and declared {units.show_size(declared)}"
                yield f" (job {job_id} beside it uses {sizes})"


def _first_failure(path: str) -> int:
    """The exit code of the first rank that failed, which the agent does not pass on; or 0."""
    try:
        with open(path) as file:
            first = int(file.readline())
        os.unlink(path)
    except (OSError, ValueError):
        return 0
    return ranks.exit_code(first)
