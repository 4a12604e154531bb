"""`tpython reserve`: a job that only sleeps, so that every verb works on it."""

from __future__ import annotations

import os
from collections.abc import Callable

from topology import driver
from tpython.base import paths, text, units
from tpython.base.errors import usage
from tpython.cli import common, launch
from tpython.command import shell
from tpython.config import flags
from tpython.config.flags import Flag
from tpython.control import submit
from tpython.jobs.submissions import Submission
from tpython.launch import resolve
from tpython.model import JobSpec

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
    request, context = resolve.resolve(typed)
    if request.host:
        return launch.start_elsewhere(request, context, typed)
    return hold(submit.spec_of(request, context))


def hold(spec: JobSpec, on_commit: Callable[[Submission], object] = bool) -> int:
    (python, *args), seconds = paths.step("reserved"), spec.request.reserves
    spec = spec._replace(request=spec.request._replace(target=python, args=tuple(args)))
    receipt = submit.submit([spec], submit.SweepOptions(on_commit=on_commit))
    assert receipt.detach
    job = receipt.detach()
    gpus, variables = (
        ",".join(map(str, job.gpus)),
        driver.current().environment(job.gpus, os.environ),
    )
    server, _, _ = (label := text.job_label(job.id)).rpartition(":")
    host = f"--host {server} " if server else ""
    text.say(
        f"{text.name_gpus(job.gpus)} reserved for {units.show_time(seconds)}, "
        f"or until `tpython kill {job.id}`.\n"
        f"Use them with `tpython {host}--reservation {label} ...`, or "
        f"{' '.join(sorted(shell.assignments(variables)))}"
    )
    print(label, gpus)
    return 0
