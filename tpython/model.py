"""The values that pass between the layers. The stored names are these fields, so they stay."""

# Annotations are not postponed here: NamedTuple would compile each one, on every launch.
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

Env = dict[str, str]
Kind = Literal["script", "module", "prompt", "exec", "each"]
PRIORITIES = ("low", "standard", "high", "urgent")
_DESKTOP_PROGRAMS = tuple(
    (
        "X Xorg Xwayland Xvnc Xtigervnc gnome-shell gnome-remote-desktop-daemon mutter "
        "mutter-x11-frames gnome-control-center gnome-initial-setup gjs nautilus "
        "xdg-desktop-portal-gnome snapd-desktop-integration kwin kwin_x11 kwin_wayland plasmashell "
        "ksmserver kded5 kded6 sddm-greeter lightdm cinnamon compiz marco xfwm4 picom sway weston "
        "Hyprland cosmic-comp nvidia-settings"
    ).split()
)


class Request(NamedTuple):
    """What the user asked for. Each launch flag is a field of the same name."""

    kind: Kind = "prompt"
    target: str = ""  # The script, module or program. With `each`, the commands are `args`.
    args: tuple[str, ...] = ()
    python_flags: tuple[str, ...] = ()
    # Where tpython's own --gpus stood among the script's arguments, if it did.
    gpus_at: int | None = None

    gpus: tuple[str, ...] | None = None
    strip_gpus: tuple[str, ...] | None = None
    ngpus: int | None = None
    gpu_type: str = ""
    forward_gpus: bool | None = None
    force: bool = False
    ddp: int = 0
    launcher: str = "torchrun"
    cpu_range: str = "parse_gpus"

    # What a launcher's own line has said.
    torchrun: tuple[str, ...] = ()  # The flags that reach torchrun as they are.
    ranks_from: str = ""  # Until `ddp` is known: the job's `gpus`, or torchrun's `default`.
    local_rank: bool | None = None  # Whether to pass --local_rank. None: if the script needs it.
    launched_by: str = ""  # The torchrun or Python that was named, whose environment is meant.
    own_ranks: int = 0  # How many ranks a launcher starts that runs as it was typed.

    new_dir: bool = True
    remove_temp_dir: bool = True
    cwd: str = "project"
    fresh_code: bool = False
    code: str = ""  # The job whose saved code it runs.
    python: str = ""
    workdir: str = ""
    conda_env: str = ""
    shell: str = ""
    query_metas: bool = True
    try_add_wandb: bool = True

    name: str = ""
    quiet: bool = False
    log_file: str = ""
    taskset_scripts_dir: str = ""
    basic: bool = False
    taskset_debug: bool = False
    notify: tuple[str, ...] = ()

    wait: bool = False
    queue: bool = False
    priority: str = ""
    hold: bool = False
    after: tuple[str, ...] = ()
    after_any: tuple[str, ...] = ()
    reservation: str = ""
    reserves: float = 0  # It is a reservation, for this long.
    gpu_mem: int | Literal["auto"] | None = None
    per_gpu: int = 0
    preemptible: bool = False
    retries: int = 0
    resume_with: str = ""
    kill_after: float = 0
    kill_silent: float = 0
    grace: float = 30

    allow_on_slurm: bool = False
    slurm: bool = False
    time: float = 0
    nodes: int = 0
    partition: str = ""
    account: str = ""
    qos: str = ""
    constraint: str = ""
    nodelist: str = ""
    exclude: str = ""
    comment: str = ""
    cpus: int = 0
    mem: int | None = None
    requeue: int = 0
    sbatch: tuple[str, ...] = ()

    host: str = ""  # A stored job has it only if it runs on several servers.
    env: tuple[str, ...] = ()  # A stored job has only the names.

    @property
    def server_count(self) -> int:
        """How many servers of --host the job spans. With --slurm, --nodes counts the cluster's."""
        return 0 if self.slurm else self.nodes

    @property
    def gpu_words(self) -> tuple[str, ...] | None:
        """The GPUs as they were typed, if any were."""
        return self.gpus if self.strip_gpus is None else self.strip_gpus

    @property
    def ranks(self) -> int:
        """How many processes want a GPU on each node. Unless it says more, a job gets that many."""
        return self.ddp or self.own_ranks or 1

    @property
    def is_python(self) -> bool:
        return self.kind in ("script", "module", "prompt")

    @property
    def prints_only(self) -> bool:
        return self.basic or self.taskset_debug

    @property
    def command(self) -> list[str]:
        """What was typed after tpython's flags."""
        if self.kind == "module":
            return ["-m", self.target, *self.args]
        return [self.target, *self.args] if self.target else list(self.args)

    @property
    def shape(self) -> "Request":
        """The request, less what differs between a sweep's points."""
        return self._replace(args=(), name="", log_file="")

    @property
    def label(self) -> str:
        """The job's name. Other users see it, so by default it holds no argument."""
        return (
            self.name
            or self.target.rstrip("/").rpartition("/")[2]
            or ("shell" if self.kind == "each" else "python")
        )


class Program(NamedTuple):
    python: str = "python"
    script: str = ""  # The script's real path, if there is a script.
    old_torch: bool = False  # Before 1.9, which has no torchrun.
    early_torchrun: bool = False  # Before 2.4, whose defaults differ.
    forwards_gpus: bool = False
    adds_wandb: bool = False
    local_rank_flag: str = ""  # The flag that tells each rank its number, if the script gets one.
    static_rendezvous: bool = False  # The usual one crashes in this Python and torch.
    # Whether it is yet to be asked for its metadata, and what it answered.
    probes: bool = False
    experiment: str = ""
    included: tuple[tuple[str, tuple[str, ...]], ...] = ()


class Settings(NamedTuple):
    """Sizes are in MiB and times in seconds."""

    meta_scripts: tuple[str, ...] = (
        "TrainSSL2.py",
        "TrainNorMAE.py",
        "EvalLinear.py",
        "EvalFinetune.py",
    )
    gpu_order: tuple[int, ...] | None = None
    idle_gpu_mem: int = 256
    desktop_programs: tuple[str, ...] = _DESKTOP_PROGRAMS
    usable_gpu_mem: int | None = None
    settle_time: float = 60
    probe_time: float = 60
    health_window: float = 300
    host_timeout: float = 5
    saved_code_cap: int = 1024
    workspace_copy: tuple[str, ...] = ()
    workspace_link: tuple[str, ...] = ()
    workspace_dir: str = ""
    cpu_map: tuple[str, ...] | None = None  # This host's table: CPUs for each GPU.
    cpu_map_file: str = ""


class Partition(NamedTuple):
    """A partition's rules. Memory is in MiB."""

    min_gpus: int = 0
    cpus: int = 0
    cpus_per_gpu: int = 0
    mem: int = 0
    mem_per_gpu: int = 0
    allow_nodelist: bool = True


class Policy(NamedTuple):
    """A site's rules for SLURM jobs."""

    defaults: dict[str, Any]
    cpu_partition: str
    priority: dict[str, str]
    constraints: dict[str, str]
    partitions: dict[str, Partition]


class Context(NamedTuple):
    """The submitter's surroundings. `env` and `notify` hold secrets, which are stored apart."""

    cwd: str
    env: Env
    settings: Settings
    umask: int = 0o022
    allowed_cpus: str = ""
    open_files: int = 0
    notify: tuple[str, ...] = ()
    policy: Policy | None = None  # Never stored.
    origin: str = ""  # For a job that another machine sent, the directory there.
    python: str = ""  # The interpreter that --python or that machine asked for.


class Workspace(NamedTuple):
    """If `in_place`, the jobs run in the project, and `folder` holds what the library needs.

    Otherwise it holds a whole copy, in which `/a/b` is `FOLDER/fs/a/b`. So paths that climb out of
    the root still work.
    """

    folder: str
    root: str
    commit: str = ""
    dirty: bool = False
    restored: str = ""  # Where the code came from, if it is not today's.
    keep: bool = False  # The copy stays when its jobs are over.
    snapshot: str = ""  # Its name.
    in_place: bool = False
    kept_code: str = ""  # The folder that --remove_temp_dir 0 leaves of a job that ran in place.

    @property
    def is_sent_code(self) -> bool:
        """Whether this is code from another machine, which has no workspace folder yet."""
        return not self.folder

    @property
    def hook(self) -> str:
        """The folder with a copy's `sitecustomize`."""
        return f"{self.folder}/tpython-hook"

    @property
    def notes(self) -> str:
        """The library's folder for a printed script, and for questions to a script."""
        return f"{self.folder}/notes"

    @property
    def code(self) -> str:
        """The folder for the whole code. For a job in place it exists only if it is asked for."""
        if self.in_place:
            return self.kept_code or f"{self.folder}/code"
        return self.copy_of(self.root)

    def copy_of(self, path: str) -> str:
        return f"{self.folder}/fs{path}".rstrip("/")

    def path_of(self, name: str) -> str:
        """The real path of a name under the root, which may be `/`."""
        return f"{self.root.rstrip('/')}/{name}" if name else self.root

    def named_copy_of(self, path: str) -> str:
        """Where a copy has a config that the arguments name, if it is not part of the code."""
        return f"{self.folder}/named{path}"


class NodeLink(NamedTuple):
    """The sockets between the first node of a job on several servers and one of the others."""

    name: str  # The server at the other end.
    orders: int
    out: int
    err: int
    to_first: bool


class JobSpec(NamedTuple):
    """A job to submit. A launch, a rerun, a reservation and a sweep's point all become this."""

    request: Request
    program: Program
    context: Context
    after: tuple[int, ...] = ()
    saved: Workspace | None = None  # An earlier run's, whose code replaces today's.
    point: str = ""
    after_any: tuple[int, ...] = ()  # Those of `after` that need not succeed.
    values: tuple[tuple[str, str], ...] = ()  # A point's keys, with their values.
    links: tuple[NodeLink, ...] = ()
    of_point: Mapping[str, Any] = {}  # More fields for a point's record.


class Preload(NamedTuple):
    """The library that a job's processes load, and the folder in which it leaves notes."""

    library: str
    notes: str
    frozen: str = ""  # The workspace whose code it serves, if any.


class Code(NamedTuple):
    """Where the job finds its code. By default it is the project's own, as it was typed."""

    cwd: str
    script: str = ""
    hook: str = ""
    commit: str = ""
    configs: Mapping[int, str] = {}
    preload: Preload | None = None
    rank_script: str = ""  # A copy of rank.sh, for a node that may lack tpython.


class CpuShare(NamedTuple):
    """Some CPUs, and the number of physical cores that they stand for."""

    cpus: frozenset[int]
    cores: int
    most: int = 0  # How many of them a container's quota lets it keep busy.


class Placement(NamedTuple):
    """GPUs in the order of the ranks, and the CPUs of the job and of each rank."""

    gpus: tuple[int, ...] = ()
    share: CpuShare | None = None
    rank_shares: tuple[CpuShare, ...] = ()
    pinned: bool = True
    # How many GPUs someone else (SLURM) chose. The variables that name them then stay.
    granted: int | None = None
    devices: Mapping[str, str] = {}  # The variables that show the job its GPUs.
    uuids: tuple[str, ...] = ()
    on_node: bool = False  # Each rank learns its CPUs only when SLURM has started it.

    @property
    def gpu_count(self) -> int:
        return len(self.gpus) if self.granted is None else self.granted


class Plan(NamedTuple):
    argv: tuple[str, ...]
    env: dict[str, str]  # Changes to the caller's environment. For a real run, all of it.
    cwd: str
    # Whether `argv` starts an agent, whose children each wrap one rank.
    ranked: bool = False
    # Each way in which the script's arguments differ from what was typed.
    changes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # What the user should know of the environment.
    resumed: tuple[str, ...] = ()  # With --resume_with, the `argv` of every start but the first.
