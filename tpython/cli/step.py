"""`tpython _step NAME ...`: what tpython's own scripts and processes call. Not for users."""

from __future__ import annotations

from importlib import import_module

from tpython.base.errors import usage

# Each step's module and function, which takes the step's words and may return an exit code.
STEPS = {
    "freeze": ("control.script_steps", "freeze_code"),
    "finish": ("control.script_steps", "finish"),
    "finish_unfrozen": ("control.script_steps", "finish_unfrozen"),
    "complete": ("cli.completion", "print_candidates"),
    "serve": ("servers.serve", "run"),
    "dispatch": ("backends.local.dispatcher", "serve"),
    "starting": ("backends.slurm.node", "starting"),
    "ended": ("backends.slurm.node", "ended"),
    "share": ("backends.slurm.node", "print_share"),
    "reap": ("jobs.crashes", "end_job_of_dead_keeper"),
    "reserved": ("jobs.reservations", "hold"),
    "metrics": ("sweeps.metric_files", "store_for"),
    "notify": ("jobs.notify", "deliver"),
}


def run(words: list[str]) -> int:
    if not words or words[0] not in STEPS:
        raise usage("_step is for tpython's own scripts.", "See `tpython --help`.")
    module, function = STEPS[words[0]]
    return getattr(import_module(f"tpython.{module}"), function)(*words[1:]) or 0
