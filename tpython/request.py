"""What the user asked for. Each launch flag is a field of the same name."""

# Annotations are not postponed here: NamedTuple would compile each one, on every launch.
from typing import Literal, NamedTuple

Kind = Literal["script", "module", "prompt", "exec", "each"]
PRIORITIES = ("low", "standard", "high", "urgent")


class Request(NamedTuple):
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

    new_dir: bool = True
    remove_temp_dir: bool = True
    cwd: str = "project"
    fresh_code: bool = False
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
    gpu_mem: int | Literal["auto"] | None = None
    per_gpu: int = 0
    retries: int = 0
    kill_after: float = 0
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

    @property
    def gpu_words(self) -> tuple[str, ...] | None:
        """The GPUs as they were typed, if any were."""
        return self.gpus if self.strip_gpus is None else self.strip_gpus

    @property
    def is_python(self) -> bool:
        return self.kind in ("script", "module", "prompt")

    @property
    def prints_only(self) -> bool:
        return self.basic or self.taskset_debug

    @property
    def shape(self) -> "Request":
        """Without what tells a sweep's points apart. Requests of one shape need the same."""
        return self._replace(args=(), name="", log_file="")

    @property
    def label(self) -> str:
        """The job's name. Other users see it, so by default it holds no argument."""
        return (
            self.name
            or self.target.rstrip("/").rpartition("/")[2]
            or ("shell" if self.kind == "each" else "python")
        )
