"""The keeper: the detached process that owns one job, its log and its claim, from start to end."""

from __future__ import annotations

import os
import resource
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from topology import cpulist
from topology.machine import Machine
from tpython import environment, locks, paths, text
from tpython.command import build, interpreter, ranks
from tpython.errors import NOT_EXECUTABLE, TpythonError, from_os
from tpython.jobs import ending, queue, records, submissions
from tpython.jobs.records import Job
from tpython.jobs.submissions import Submission
from tpython.launch import code, demand, placement, scripts
from tpython.launch.watch import Watch
from tpython.plan import Placement, Plan
from tpython.process import guard, log, signals, streams, tree
from tpython.process.streams import Pty, Streams
from tpython.process.supervisor import Supervisor
from tpython.sharing import meter
from tpython.sharing.broker import Grant
from tpython.workspace import configs, experiment, layout, links, outputs

if TYPE_CHECKING:
    from psutil import Process

_OUT_OF_MEMORY = (
    b"CUDA out of memory",
    b"CUDA error: out of memory",
    b"CUDA_ERROR_OUT_OF_MEMORY",
    b"CUBLAS_STATUS_ALLOC_FAILED",
    b"RESOURCE_EXHAUSTED",
)


class Start(NamedTuple):
    """A job that may start now. `owner` holds its lock, and `held` its experiment's."""

    job: Job
    submission: Submission
    machine: Machine
    grant: Grant
    owner: int
    notes: tuple[str, ...] = ()
    held: tuple[int, ...] = ()
    late: bool = False


class Attendance(NamedTuple):
    """The link to a front."""

    pty: Pty | None
    from_front: int
    to_front: int


def begin(start: Start, attendance: Attendance | None, not_its: Iterable[int]) -> int:
    """Hand the job and its locks to a keeper. Returns the pid of its guard."""
    shared = [start.owner, *start.held, *(start.grant.posted.fds if start.grant.posted else ())]

    def keep(to_guard: int) -> None:
        for fd in not_its:
            os.close(fd)
        Keeper(start, attendance, to_guard).run()

    pid = guard.start(keep, paths.step("reap", str(start.job.id), start.job.tag), shared)
    for fd in shared:
        os.close(fd)
    return pid


class Keeper:
    def __init__(self, start: Start, attendance: Attendance | None, to_guard: int) -> None:
        self.start, self.attendance, self.to_guard = start, attendance, to_guard
        self.job, self.request, self.context = (
            start.job,
            start.job.request,
            start.submission.context,
        )
        self.workspace, self.grant = start.submission.workspace, start.grant
        self.notes = [*start.notes, *filter(None, [start.grant.notice])]
        self.held = list(start.held)
        self.streams: Streams | None = None
        self.supervisor: Supervisor | None = None
        self.staying: list[Process] = []
        self.saver = 0

    def run(self) -> None:
        token = self.job.submission
        in_use = submissions.enter(token, submissions.IN_USE)
        self.held.append(submissions.enter(token, submissions.RUNNING))
        try:
            self._run()
        except signals.Stopped:
            signals.hold_back()
            self.job = self.job._replace(state="killed", reason="stopped by request")
        except Exception as error:
            self._fail(error)
        if self.job.finished:
            submissions.mark(
                self.start.submission, self.job.id, submissions.letter_of(self.job.state).lower()
            )
        if self.grant.posted:
            self.grant.posted.withdraw()
        while self.saver and self.supervisor and self.saver in self.supervisor.helpers:
            self.supervisor.step(None)
        for fd in self.held if self.staying else [*self.held, in_use]:
            locks.release(fd)
        self._finish()
        if self.staying and self.supervisor:
            while tree.family():
                self.supervisor.step(5)
            self._flush()
            locks.release(in_use)
            if submissions.is_over(token):
                ending.close(self.start.submission, self._say)

    def _run(self) -> None:
        self._become_caller()
        gpus = self.grant.gpus
        self.job = self.job._replace(
            state="running",
            reason="",
            started=time.time(),
            gpus=gpus,
            pid=os.getpid(),
            born=tree.birth(os.getpid()),
        )
        if self.job.point:
            records.write(self.job)
            if not self._prepare_point():
                return
        program = self.job.program
        if program.experiment and not self.start.held:
            self.held.append(experiment.lock(program.experiment, program.script))
        placed, plan = self._plan()
        env = self._environment(plan)
        os.makedirs(plan.cwd, exist_ok=True)
        os.chdir(plan.cwd)
        executable = interpreter.locate(plan.argv[0], env, plan.cwd)
        log_fd = log.open_log(self.job.log)
        # Durable, or after a power cut a queued job could run a second time.
        records.write(self.job, durable=not self.job.foreground)
        if self.job.foreground and self.workspace:
            self.saver = _save_code_aside(self.start.submission)
        self._attach(log_fd)
        self._announce(plan)
        self._supervise(executable, plan, env, placed)

    def _become_caller(self) -> None:
        if self.attendance:
            return
        streams.silence()
        os.umask(self.context.umask)
        with suppress(OSError, ValueError):
            hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (self.context.open_files or 1024, hard))
        with suppress(OSError):
            os.sched_setaffinity(0, cpulist.parse(self.context.allowed_cpus))
        if not os.path.isdir(self.context.cwd):
            raise TpythonError(f"the directory {self.context.cwd} is gone.")

    def _prepare_point(self) -> bool:
        submission, gpus = self.start.submission, self.grant.gpus
        if not (submission.completed_flag or self.job.program.probes):
            return True
        from tpython.launch import prelude

        signals.raise_on_ending()
        if prelude.is_complete(self.job, submission, gpus, len(gpus)):
            signals.hold_back()
            self.job = self.job._replace(
                state="skipped", reason="already complete", exit_code=0, started=0
            )
            return False
        self.job, self.workspace, notes = prelude.with_metadata(
            self.job, submission, gpus, len(gpus)
        )
        self.notes += notes
        signals.hold_back()
        return True

    def _plan(self) -> tuple[Placement, Plan]:
        request, program, late = self.request, self.job.program, self.start.late
        granted = demand.granted_elsewhere(request, self.context)
        among = min(self.start.submission.max_parallel or 1, self.start.submission.size)
        placed = placement.place(
            request, self.start.machine, self.grant, granted=granted, among=among
        )
        if late and self.workspace:
            links.add(
                self.workspace, layout.read_manifest(self.workspace.folder).files, with_code=False
            )
        where, changed = code.locate(request, program, self.context, self.workspace, late=late)
        if changed:
            self.notes.append(code.changed_note(changed))
        plan = build.build(
            request, program, placed, where, self.context.env, port=scripts.free_port(program)
        )
        cpus = cpulist.render(placed.share.cpus) if placed.share and placed.pinned else ""
        self.job = self.job._replace(cpus=cpus, argv=plan.argv, changed_configs=tuple(changed))
        return placed, plan

    def _environment(self, plan: Plan) -> environment.Env:
        ours = {environment.JOB_ID: str(self.job.id), environment.RUN_TAG: self.job.tag}
        added = [name for name in plan.env if name not in self.context.env]
        if plan.ranked:
            ours[ranks.RANK_EXITS] = f"{self.job.folder}/rank_exits"
        # A launch from within the job must see the job's GPUs, but none of our other additions.
        inner = [name for name in added if name not in ("CUDA_VISIBLE_DEVICES", "PYTHONPATH")]
        ours[environment.SET_FOR_JOB] = " ".join([*inner, ranks.RANK_EXITS])
        moved = {"PWD": plan.cwd} if plan.cwd != self.context.cwd else {}
        return self.context.env | plan.env | ours | moved

    def _attach(self, log_fd: int) -> None:
        link = self.attendance
        self.streams = Streams(
            log_fd, self.job.folder, attended=bool(link), pty=link.pty if link else None
        )
        self.supervisor = Supervisor(
            self.streams, self.to_guard, link.from_front if link else None, self._grace
        )
        self.supervisor.helpers.add(self.saver)

    def _grace(self) -> float:
        with suppress(OSError, ValueError), open(self.job.grace_file) as file:
            return float(file.read())
        return self.request.grace

    def _say(self, words: str, *, routine: bool = False) -> None:
        if self.streams:
            self.streams.say(words, shown=not (routine and self.request.quiet))
            return
        ending.to_log(self.job)(words)
        text.say(words)

    def _announce(self, plan: Plan) -> None:
        for note in self.notes:
            self._say(note)
        job = self.job
        where = [text.name_gpus(job.gpus)] if job.gpus else []
        crowded = self.start.machine.crowded and job.gpus and job.request.cpu_range == "parse_gpus"
        shared = " (shared: fewer cores than GPUs)" if crowded else ""
        where += [f"CPUs {job.cpus}{shared}" if job.cpus else "any CPU"]
        shown = (
            os.path.relpath(job.log, self.context.cwd)
            if paths.inside(job.log, self.context.cwd)
            else job.log
        )
        changes = f"; arguments: {', '.join(plan.changes)}" if plan.changes else ""
        line = f"job {job.id} on {', '.join(where)}, {code.describe(self.workspace)}, log {shown}{changes}"
        self._say(line, routine=True)

    def _supervise(
        self, executable: str, plan: Plan, env: environment.Env, placed: Placement
    ) -> None:
        assert self.supervisor and self.streams
        supervisor, watch = self.supervisor, Watch(self._say)
        attempts = 0
        while True:
            try:
                supervisor.spawn(executable, plan.argv, env, plan.ranked)
            except OSError as error:
                raise TpythonError(
                    f"cannot run {plan.argv[0]}: {error.strerror}.", code=NOT_EXECUTABLE
                ) from None
            if not attempts:
                self._after_start(watch, placed)
            attempts += 1
            exit_code = _ranks_code(
                env.get(ranks.RANK_EXITS, "") if plan.ranked else "",
                supervisor.wait(self.request.kill_after),
            )
            self.staying = supervisor.sweep(
                lambda pids: meter.holders(self.start.machine.gpus, pids)
            )
            self._flush()
            stopped = supervisor.why_stopped or (
                supervisor.interrupted and exit_code and "interrupted"
            )
            crowded = exit_code and not stopped and self._ran_out_of_memory_in_company(watch)
            if not exit_code or stopped or crowded or attempts > self.request.retries:
                break
            self._say(
                f"exit code {signals.shell_code(exit_code)}; retry {attempts} of {self.request.retries}."
            )
        watch.stop(succeeded=not exit_code and not stopped)
        if supervisor.forced:
            stopped = f"{stopped}, and killed when the grace time ran out"
        self.job = self.job._replace(
            attempts=self.job.attempts + attempts,
            peak_gpu_mem=(watch.meter.peak or None) if watch.meter else None,
            state="killed" if stopped else "failed" if exit_code else "succeeded",
            reason=stopped or "",
            exit_code=exit_code,
            ended=time.time(),
        )
        if crowded:
            self._say("out of GPU memory beside other jobs, so it will run once more, alone.")
            self.job = self.job._replace(
                state="queued", alone=True, exit_code=None, ended=0, pid=0, gpus=()
            )

    def _after_start(self, watch: Watch, placed: Placement) -> None:
        """Whatever the script's first line need not wait for."""
        if self.grant.posted:
            key = demand.peak_key(self.request, self.context, self.start.submission.sweep)
            watch.gpus(self.grant, self.grant.booking, key, self.context.settings.settle_time)
        watch.configs(configs.present(self.request.args, self.context.cwd))
        if self.workspace:
            watch.outputs(self.workspace)
        watch.start()
        try:
            commit = self.workspace.commit if self.workspace else ""
            scripts.save(
                self.job,
                scripts.render(self.request, self.job.program, self.context, placed, commit),
            )
        except OSError as error:
            self._say(f"cannot save the run's script: {error.strerror}. The job goes on.")

    def _ran_out_of_memory_in_company(self, watch: Watch) -> bool:
        if self.request.gpu_mem != "auto" or self.job.alone or self.job.foreground:
            return False
        company = self.grant.had_company or (watch.meter is not None and watch.meter.had_company)
        tail = self.streams.tail if self.streams else b""
        return company and any(sign in tail for sign in _OUT_OF_MEMORY)

    def _fail(self, error: Exception) -> None:
        if isinstance(error, OSError):
            error = from_os(error)
        if not isinstance(error, TpythonError):
            error = TpythonError(f"internal error: {error!r}.", "Please report it.")
        tree.end_family(self.request.grace)
        self.saver = 0
        self._say(str(error))
        self.job = self.job._replace(
            state="failed", reason=error.cause.rstrip("."), exit_code=error.code, started=0
        )

    def _flush(self) -> None:
        if self.streams:
            self.streams.flush()

    def _finish(self) -> None:
        submission = self.start.submission
        if self.workspace and self.workspace != submission.workspace and not self.staying:
            for note in outputs.close(
                self.workspace.folder, str(self.job.id), keep=self.workspace.keep
            ).notes:
                self._say(note)
        if self.staying:
            names = text.some(_name(process) for process in self.staying)
            self._say(f"left running, since they detached themselves and hold no GPU: {names}.")
        if self.job.finished:
            if self.job.started:
                kept = (
                    f"; its copy is kept in {self.workspace.code}"
                    if self.workspace and self.workspace.keep
                    else ""
                )
                self._say(
                    f"{ending.outcome(self.job._replace(ended=time.time()))}{kept}.", routine=True
                )
            ending.conclude(self.job, self._say, submission)
            locks.release(self.start.owner)
        else:
            records.write(self.job)
            locks.release(self.start.owner)
            queue.announce([self.job.id])
        if self.attendance:
            self._dismiss(self.attendance)

    def _dismiss(self, attendance: Attendance) -> None:
        """Let the front return, once its reader has had all the output or it is told to stop."""
        supervisor = self.supervisor
        if self.streams and supervisor:
            supervisor.interrupted = False
            while (
                not self.streams.delivered(0.1)
                and not supervisor.why_stopped
                and not supervisor.interrupted
            ):
                supervisor.step(0)
            self.streams.delivered(0.5)
            self.streams.detach()
        with suppress(OSError):
            os.write(attendance.to_front, b"%d" % (self.job.exit_code or 0))


def _ranks_code(path: str, agents: int) -> int:
    """The first failing rank's exit code, where the agent has turned it into its own."""
    try:
        with open(path) as file:
            first = int(file.readline())
        os.unlink(path)
    except (OSError, ValueError):
        return agents
    if not agents:
        return 0
    return 128 - first if first - 128 in signal.valid_signals() and first < 160 else first


def _name(process: Process) -> str:
    with suppress(OSError), open(f"/proc/{process.pid}/comm") as file:
        return f"{file.read().strip()} (pid {process.pid})"
    return f"pid {process.pid}"


def _save_code_aside(submission: Submission) -> int:
    """Archive the code in a process of its own, whose imports the keeper then never carries."""
    if pid := os.fork():
        return pid
    try:
        streams.silence()
        os.closerange(3, 1024)
        os.nice(19)
        time.sleep(0.02)
        from tpython.jobs import code as saved_code

        saved_code.record(submission)
    finally:
        os._exit(0)
