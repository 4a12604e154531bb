"""Print, run or submit one job, on this process's standard streams."""

from __future__ import annotations

import os
from collections.abc import Callable

from topology import driver
from tpython.base import paths, runtime, text, units
from tpython.command import shell
from tpython.control import submit
from tpython.jobs.submissions import Submission
from tpython.model import JobSpec

OnCommit = Callable[[Submission], object] | None


def start(spec: JobSpec, here: str, on_commit: OnCommit = None) -> int:
    """Returns the exit code. The user typed the command in the directory `here`."""
    if spec.request.prints_only:
        print(submit.render(spec, here), end="")
        return 0
    if spec.request.reserves:
        return _reserve(spec, on_commit)
    receipt = submit.submit([spec], submit.SweepOptions(on_commit=on_commit))
    if receipt.attend:
        return receipt.attend()
    if not spec.request.quiet:
        text.say(receipt.words)
    print(text.job_label(receipt.job.id), flush=True)
    if not spec.request.wait:
        return 0
    from tpython.control import actions

    actions.wait([receipt.job.id])
    return actions.exit_code(next(actions.current([receipt.job.id])))


def _reserve(spec: JobSpec, on_commit: OnCommit) -> int:
    """A reservation is a job that only sleeps, so that every verb works on it."""
    runtime.enter()
    python, *args = paths.step("reserved")
    spec = spec._replace(request=spec.request._replace(target=python, args=tuple(args)))
    receipt = submit.submit([spec], submit.SweepOptions(on_commit=on_commit))
    assert receipt.detach
    job = receipt.detach()
    variables = driver.current().environment(job.gpus, os.environ)
    server, _, _ = (label := text.job_label(job.id)).rpartition(":")
    host = f"--host {server} " if server else ""
    text.say(
        f"{text.name_gpus(job.gpus)} reserved for {units.show_time(spec.request.reserves)}, "
        f"or until `tpython kill {label}`.\n"
        f"Use them with `tpython {host}--reservation {label} ...`, or "
        f"{' '.join(sorted(shell.assignments(variables)))}"
    )
    print(label, ",".join(map(str, job.gpus)))
    return 0
