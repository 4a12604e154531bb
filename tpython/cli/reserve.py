"""`tpython reserve`."""

from __future__ import annotations

from tpython.base.errors import usage
from tpython.cli import common, launch
from tpython.config import flags
from tpython.config.flags import Flag

FLAGS = common.table_of(
    Flag("for", "T", flags.limit, "how long to hold them"),
    *(
        flags.FLAGS[name]
        for name in ("gpus", "ngpus", "gpu_type", "name", "wait", "force", "allow_on_slurm", "host")
    ),
)
_FIXED = {
    "kind": "exec",
    "new_dir": False,
    "cwd": "project",
    "queue": False,
    "slurm": False,
}
_NO_DEFAULTS = {
    "gpu_mem": None,
    "per_gpu": 0,
    "kill_after": 0,
    "kill_silent": 0,
    "preemptible": False,
    "ddp": 0,
    "hold": False,
    "after": (),
    "after_any": (),
    "reservation": "",
    "log_file": "",
}


def run(words: list[str]) -> int:
    options = common.only_flags("reserve", words, FLAGS)
    if (
        "for" not in options
        or not ("gpus" in options or options.get("ngpus"))
        or options.get("gpus") == ("none",)
    ):
        raise usage(
            "reserve needs GPUs and a time.", "For example: tpython reserve --ngpus 1 --for 2h"
        )
    seconds = options.pop("for")
    typed = {"name": "reservation", **options, **_FIXED, **_NO_DEFAULTS, "reserves": seconds}
    return launch.start_typed(typed)
