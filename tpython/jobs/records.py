"""Read and write job.json, the record of one job. jobs/lifecycle.py says who may write it."""

from __future__ import annotations

import errno
import os
import re
import signal
import time
from contextlib import suppress
from typing import Any, NamedTuple

from tpython.base import files, locks, paths, secrets, store, text, typed_json, units
from tpython.model import Program, Request

UNFINISHED = ("queued", "held", "running")


class Usage(NamedTuple):
    """None stands for what was not measured. `gpu_load` is a percentage."""

    cpu_cores: float | None = None
    peak_ram_mib: int | None = None
    gpu_load: int | None = None


class Job(NamedTuple):
    id: int
    host: str
    submission: str
    request: Request
    program: Program
    state: str = "queued"
    reason: str = ""
    log: str = ""
    submitted: float = 0
    started: float = 0
    ended: float = 0
    exit_code: int | None = None  # Negative for a signal.
    gpus: tuple[int, ...] = ()
    cpus: str = ""
    argv: tuple[str, ...] = ()
    changed_configs: tuple[str, ...] = ()
    peak_gpu_mem: int | None = None
    attempts: int = 0
    retried: int = 0  # How many of its --retries it has used.
    gives_way_by: float = 0  # Set from when it is asked to give way until it starts again.
    ran_before: float = 0  # The seconds that it ran before it gave way, all times together.
    after: tuple[int, ...] = ()
    after_any: tuple[int, ...] = ()  # Those of `after` that need not succeed.
    point: str = ""
    # Which of its submission's contexts and workspaces are its own.
    context: int = 0
    workspace: int = 0
    values: tuple[tuple[str, str], ...] = ()
    collection: str = ""
    extra_args: tuple[str, ...] = ()  # What followed `--` when its sweep was run.
    inputs: tuple[tuple[str, str], ...] = ()  # What a point's success depends on.
    replaces: bool = False  # Its point had succeeded with other inputs.
    cause: str = ""
    usage: tuple[Any, ...] = ()  # The fields of a Usage.
    # Its part of a log that other runs may append to. An end of 0 is the file's.
    log_start: int = 0
    log_end: int = 0
    foreground: bool = False
    alone: bool = False  # It ran out of memory beside others, and is retried by itself.
    # The process to signal, and the tag of the job's processes.
    pid: int = 0
    born: str = ""
    tag: str = ""
    slurm_id: str = ""
    cluster: str = ""
    has_secrets: bool = False  # Its stored form hides some, which `secrets_file` has.

    @property
    def name(self) -> str:
        return self.request.label

    @property
    def has_run(self) -> bool:
        """Also while it waits again, after giving way."""
        return bool(self.started or self.ran_before)

    @property
    def seconds(self) -> float:
        """How long it has run."""
        return self.ran_before + ((self.ended or time.time()) - self.started if self.started else 0)

    @property
    def finished(self) -> bool:
        return self.state not in UNFINISHED

    @property
    def succeeded(self) -> bool:
        """A point whose script said that it was complete counts."""
        return self.state == "succeeded" or (self.state == "skipped" and self.exit_code == 0)

    @property
    def outcome(self) -> str:
        """As in `job 17 failed (exit code 3) after 2h5m`."""
        details = [self.reason] if self.reason else []
        if self.exit_code and self.exit_code < 0:
            details.append(signal.strsignal(-self.exit_code) or f"signal {-self.exit_code}")
        elif self.exit_code:
            details.append(f"exit code {self.exit_code}")
        state = f"was {self.state}" if self.state in ("killed", "lost", "skipped") else self.state
        why = f" ({'; '.join(details)})" if details else ""
        took = f" after {units.show_time(self.seconds)}" if self.has_run else ""
        return f"job {text.job_label(self.id)} {state}{why}{took}"

    @property
    def closing_line(self) -> str:
        """The outcome, with the cause if that says more."""
        has_advice = self.cause.endswith(")")
        is_news = has_advice or (self.cause and not re.match(r"exit code \d+", self.cause))
        said = self.exit_code and self.exit_code < 0 and self.cause.startswith("SIG")
        return f"{self.outcome}: {self.cause}" if is_news and not said else f"{self.outcome}."

    @property
    def default_log(self) -> str:
        return self.request.log_file or f"{self.program.experiment or self.folder}/log.txt"

    @property
    def folder(self) -> str:
        return paths.job(self.id)

    @property
    def stop_file(self) -> str:
        """`kill` writes this, with any grace time, before it signals the keeper."""
        return f"{self.folder}/stop"

    @property
    def secrets_file(self) -> str:
        """The whole record. It goes with the submission's other secrets."""
        return f"{paths.submission(self.submission)}/secrets/job-{self.id}.json"

    @property
    def secret_values(self) -> set[str]:
        return secrets.values_in(dict(self.values), [*self.request.args, self.request.resume_with])

    def without_secrets(self) -> Job:
        """The job as it is stored and shown."""
        request, known = self.request, secrets.values_in(dict(self.values))
        included = tuple(
            (name, tuple(secrets.hide_value(name, word) for word in words))
            for name, words in self.program.included
        )
        return self._replace(
            request=request._replace(
                args=secrets.hide_words(request.args),
                sbatch=secrets.hide_words(request.sbatch),
                resume_with=secrets.hide(request.resume_with),
                name=secrets.hide(request.name, known),
            ),
            program=self.program._replace(included=included),
            point=secrets.hide(self.point, known),  # An earlier release named it by all its values.
            values=tuple((key, secrets.hide_value(key, value)) for key, value in self.values),
            argv=secrets.hide_words(self.argv),
            extra_args=secrets.hide_words(self.extra_args),
        )


def new_ids(count: int) -> range:
    """Numbers that no job of this user has had, on any host."""
    fd = locks.open_file(f"{paths.private(paths.home())}/last_id")
    try:
        locks.take(fd, wait=True)
        stored = os.pread(fd, 32, 0).strip()
        last = int(stored) if stored.isdigit() else 0
        if not stored.isdigit() or os.path.exists(paths.job(last + 1)):
            last = max([last, *all_ids()])
        os.pwrite(fd, b"%-20d\n" % (last + count), 0)
    finally:
        locks.release(fd)
    return range(last + 1, last + count + 1)


def last_id() -> int:
    with suppress(OSError, ValueError), open(f"{paths.home()}/last_id") as file:
        return int(file.read())
    return max(all_ids(), default=0)


def write(job: Job, *, durable: bool = False) -> None:
    if (shown := job.without_secrets()) != job:
        shown = shown._replace(has_secrets=True)
        if not job.finished:
            paths.private(os.path.dirname(job.secrets_file))
            store.write(job.secrets_file, typed_json.encode(job), durable=durable)
    path, data = f"{job.folder}/job.json", typed_json.encode(shown)
    try:
        store.write(path, data, durable=durable)
    except OSError as error:
        if not (job.finished and error.errno in (errno.ENOSPC, errno.EDQUOT)):
            raise
        store.overwrite(path, data)  # A job must be able to end on a full disk.


def read(job_id: int) -> Job:
    """Raises FileNotFoundError or UnreadableError. Only an unfinished job has its secrets."""
    job = store.load(Job, f"{paths.job(job_id)}/job.json")
    if job.point and not job.finished and (about := files.look(killed_path(job_id))):
        reason = files.read(killed_path(job_id)).decode()
        return job._replace(state="killed", reason=reason, ended=about.st_mtime)
    if job.has_secrets and not job.finished:
        with suppress(FileNotFoundError):  # It has just ended, or was never submitted.
            whole = store.load(Job, job.secrets_file)
            hidden = ("request", "program", "point", "values", "extra_args")
            return job._replace(**{name: getattr(whole, name) for name in hidden})
    return job


def killed_path(job_id: int) -> str:
    """A point that was killed while it waited has this file, and its record is left as it was."""
    return f"{paths.job(job_id)}/killed"


def _numbers(folder: str) -> list[int]:
    return sorted(int(name) for name in paths.names_in(folder) if name.isascii() and name.isdigit())


def all_ids() -> list[int]:
    return _numbers(f"{paths.home()}/jobs")


def hosts() -> list[str]:
    return paths.names_in(f"{paths.home()}/hosts")


def active_ids(host: str = "") -> list[int]:
    return _numbers(f"{paths.host(host)}/active")


def all_active() -> list[int]:
    return sorted(job_id for host in hosts() for job_id in active_ids(host))


def marker(job_id: int, host: str = "") -> str:
    return f"{paths.host(host)}/active/{job_id}"


def activate_locked(job: Job) -> int:
    """Make a written record count, with its lock held from the start. Returns the descriptor."""
    path = marker(job.id, job.host)
    locks.take(fd := locks.open_file(f"{path}.new"))
    os.rename(f"{path}.new", path)
    return fd


def list_as_finished(job_ids: list[int]) -> None:
    lines = b"".join(b"%d\n" % job_id for job_id in job_ids)
    files.attempt(files.write, f"{paths.home()}/finished", lines, os.O_APPEND)


def retire(job: Job) -> None:
    """List the job as finished and remove its marker, after which `wait` returns."""
    list_as_finished([job.id])
    with suppress(FileNotFoundError):
        os.unlink(marker(job.id, job.host))


def is_active(job: Job) -> bool:
    return os.path.exists(marker(job.id, job.host))


def recently_finished(count: int) -> list[int]:
    """Read from the end of a list, so that the cost does not grow with the history."""
    try:
        with open(f"{paths.home()}/finished", "rb") as file:
            start = file.seek(max(0, os.fstat(file.fileno()).st_size - 32 * count))
            words = file.read().split()[1 if start else 0 :]
    except FileNotFoundError:
        return []
    return list(dict.fromkeys(int(word) for word in reversed(words) if word.isdigit()))[:count]
