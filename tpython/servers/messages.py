"""Every request that one tpython makes of another, or of itself.

serve.py has the function for each. Its parameters are the request's fields, and its answer, which
a docstring here names, is declared beside it. A change to any of them raises wire.VERSION.
"""

from collections.abc import Mapping
from typing import NamedTuple

from tpython.config.flags import FlagValues
from tpython.control.ids import JobSelection


class Identity(NamedTuple):
    """What a server says of itself after the login. Two names may share a machine, or a store."""

    hostname: str
    boot: str
    store: str


class End(NamedTuple):
    """Follows the last answer of a request that has many."""


# About a machine.


class GetStatus(NamedTuple):
    """Answer: status.MachineStatus."""


class CheckMachine(NamedTuple):
    """Answers: probe.Finding."""

    with_probe: bool


class CheckPython(NamedTuple):
    """Answer: probe.Finding."""

    candidates: list[str]
    server: str


# About records, which any machine of the store can read.


class ListJobs(NamedTuple):
    """Answers: listing.JobSummary if `as_json`, or else listing.JobRow."""

    selection: JobSelection
    every: bool
    only_failed: bool
    only_own: bool
    as_json: bool


class Show(NamedTuple):
    """Answer: listing.Shown."""

    selection: JobSelection


class GetResults(NamedTuple):
    """Answers: results.PointResult."""

    selection: JobSelection
    metric_names: tuple[str, ...]
    sort: str


class GetRun(NamedTuple):
    """Answer: compare.ComparedRun."""

    selection: JobSelection


class GetLaunch(NamedTuple):
    """Answer: rerun.EarlierLaunch."""

    verb: str
    selection: JobSelection


class GetSavedCode(NamedTuple):
    """Answer: send_code.ProjectCode."""

    job_id: int


class PrintLogs(NamedTuple):
    """The logs come on stdout, and then the exit code."""

    selection: JobSelection
    lines: int | None
    follow: bool
    only_failed: bool


class Wait(NamedTuple):
    """Answer: steer.Waited. Without a selection, it waits for all jobs."""

    selection: JobSelection | None


class Locate(NamedTuple):
    """Answer: steer.Located."""

    verb: str
    selection: JobSelection


class GiveUp(NamedTuple):
    """Answer: steer.Changed."""

    job_ids: list[int]


# About processes and queues, which only a job's own machine can reach.


class Kill(NamedTuple):
    """Answer: steer.Changed."""

    job_ids: list[int]
    grace: float | None


class SetHeld(NamedTuple):
    """Answer: steer.Changed."""

    job_ids: list[int]
    held: bool


class Update(NamedTuple):
    """Answer: steer.Changed."""

    job_ids: list[int]
    changes: FlagValues


class Attach(NamedTuple):
    """The job has the caller's terminal, and then comes the exit code."""

    job_id: int


# Launches. After Go, a job has the caller's terminal, and then comes the exit code.


class Setup(NamedTuple):
    """A launch in the server's terms. Its paths may start with `~`."""

    server: str
    typed: FlagValues
    defaults: FlagValues
    cwd: str
    origin: str  # The caller's own directory. Empty if the caller is this machine.
    pythons: list[str]  # Where the job's Python may be.
    needs_python: bool
    activates: bool  # Its flags choose the environment.
    variables: dict[str, str]
    root: str = ""  # The project's folder, if code is sent.
    script: str = ""  # The script's path, if what was typed might not lead to it.


class GetRoom(NamedTuple):
    """Answer: Room."""

    setup: Setup


class Room(NamedTuple):
    refusal: str  # Why the job could not start now.
    gpus: int
    free: int
    waiting: int


class Render(NamedTuple):
    """Answer: Rendered."""

    setup: Setup


class Rendered(NamedTuple):
    text: str


class Team(NamedTuple):
    """The servers of one job, this one's place among them, and what they prove themselves with."""

    names: list[str]
    rank: int
    key: str


class Launch(NamedTuple):
    setup: Setup
    team: Team | None = None


class Rerun(NamedTuple):
    job_id: int
    typed: FlagValues
    extra: list[str]
    variables: dict[str, str]


class Offer(NamedTuple):
    """The caller's code, by digest. `inode` is that of the caller's project folder."""

    digests: dict[str, str]
    withheld: tuple[str, ...]
    commit: str
    dirty: bool
    is_todays: bool
    inode: int


class AwaitingOffer(NamedTuple):
    """The server has accepted the request, and wants an Offer."""


class Lacking(NamedTuple):
    names: list[str]


class Files(NamedTuple):
    executable: list[str]
    files: Mapping[str, bytes] = {}


class Listening(NamedTuple):
    """The first node's ports, for the other keepers and for torchrun. The caller adds `address`."""

    port: int
    master_port: int
    address: str = ""


class ReadyToStart(NamedTuple):
    """The job has this id, and counts once the caller has said Go."""

    id: int
    foreground: bool


class Go(NamedTuple):
    pass


class CallOff(NamedTuple):
    pass


# Sweeps. A `variant` stands for a set of extra arguments.


class GetPoints(NamedTuple):
    """Answer: points.Points."""

    name: str
    root: str
    variant: str


class ForgetPoints(NamedTuple):
    """Answer: steer.Changed."""

    name: str
    root: str
    variant: str
    names: list[str]


class Share(NamedTuple):
    """One machine's part of a sweep."""

    name: str
    root: str
    names: list[str]
    max_parallel: int


class SubmitPoints(NamedTuple):
    """Answer: submit.Submitted."""

    share: Share
    setup: Setup
    path: str
    content: str
    file_is_secret: bool  # The file holds a notification URL, which `content` lacks.
    options: FlagValues
    file_flags: FlagValues  # Those of the file's [launch], in the server's terms.
    extra: tuple[str, ...]


class ResumePoints(NamedTuple):
    """Answer: submit.Submitted."""

    share: Share
    options: FlagValues
    extra: tuple[str, ...]


class FollowPoints(NamedTuple):
    """Answers: points.Progress. Without `names`, those of the latest run."""

    name: str
    root: str
    variant: str
    names: list[str] | None
    total: int
