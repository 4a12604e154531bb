"""What two machines say to each other in the course of a launch, in the order that they say it."""

from collections.abc import Mapping
from typing import NamedTuple

from tpython.config.flags import FlagValues


class Offer(NamedTuple):
    """The caller's code, by digest. `inode` is that of the caller's own project folder."""

    root: str  # The project's folder on the server.
    digests: dict[str, str]
    withheld: tuple[str, ...]
    commit: str
    dirty: bool
    is_todays: bool
    inode: int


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
    offer: Offer | None = None
    script: str = ""  # The script's path, if what was typed might not lead to it.


class Team(NamedTuple):
    """The servers of one job, this one's place among them, and what they prove themselves with."""

    names: list[str]
    rank: int
    key: str


class Lacking(NamedTuple):
    """The server's answer to an Offer."""

    names: list[str]


class Files(NamedTuple):
    modes: dict[str, int]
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
    """From now on the job has the caller's terminal, and then comes its exit code."""


class CallOff(NamedTuple):
    """In place of Go, if another node has refused."""
