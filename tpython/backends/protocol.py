"""What every backend does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from tpython.base import paths
from tpython.config.flags import Options
from tpython.jobs.records import Job
from tpython.model import Env, JobSpec

if TYPE_CHECKING:
    from tpython.launch.draft import Draft


class Receipt(NamedTuple):
    """How a submission went. A foreground job starts only when `attend` or `detach` is called."""

    job: Job
    words: str = ""
    attend: Callable[[], int] | None = None
    detach: Callable[[], Job] | None = None


class Whereabouts(NamedTuple):
    """Why a job waits or ended, its host if it has one, and where it is if that is not here."""

    reason: str
    host: str | None
    place: str = ""


class Submitter(Protocol):
    """The part of a backend that takes new jobs. One object serves one submission."""

    host: str  # Under which its jobs are recorded.

    def admit(self, spec: JobSpec, job_id: Callable[[], int]) -> tuple[tuple[int, ...], int]:
        """Refuse a job that cannot run. Returns the GPUs that it holds, and how many it gets."""

    def submit(self, draft: Draft) -> Receipt: ...

    def abandon(self) -> None:
        """Give back what `admit` has taken."""

    def render(self, spec: JobSpec, here: str) -> str:
        """The text of --basic or --taskset_debug, for use in the directory `here`."""

    def shell_command(self, spec: JobSpec) -> tuple[list[str], Env]:
        """The command and environment of an interactive shell with the job's resources."""


class Backend(Protocol):
    """The part that looks after submitted jobs. Each call takes many, so that a sweep costs one."""

    look_every: float  # Seconds between calls of `refresh` while someone waits.
    keeps_tally: bool  # Whether a submission's tally is true without a `refresh` of every job.

    def refresh(self, jobs: Sequence[Job]) -> list[Job]: ...

    def kill(self, jobs: Sequence[Job], grace: float | None, reason: str) -> None: ...

    def set_held(self, jobs: Sequence[Job], held: bool) -> int:
        """Returns how many have changed."""

    def check_update(self, job: Job, asked: Options) -> None:
        """Refuse changes that this waiting job cannot take."""

    def update(self, jobs: Sequence[Job], asked: Options) -> int:
        """Returns how many have changed. One may have started meanwhile."""

    def locate(self, job: Job) -> Whereabouts: ...


def reachable_hosts() -> tuple[str, ...]:
    """The hosts whose jobs can be looked after from here."""
    return paths.hostname(), paths.CLUSTER
