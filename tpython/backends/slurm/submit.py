"""Submit a launch, or the points of a sweep, to SLURM, or print what would be submitted."""

from __future__ import annotations

import getpass
import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from tpython.backends.protocol import Receipt
from tpython.backends.slurm import allocation, arrays, client, script
from tpython.backends.slurm.arrays import Batch
from tpython.base import paths, text
from tpython.base.errors import TpythonError
from tpython.command import shell
from tpython.jobs import lifecycle, records
from tpython.jobs.records import Job
from tpython.jobs.submissions import Submission
from tpython.launch import probes
from tpython.launch.draft import Draft
from tpython.launch.printed import finishing, freezing
from tpython.model import Code, Env, JobSpec
from tpython.process import log, signals

_SHARED_DISKS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "panfs", "wekafs", "cifs", "fuse")
_USUALLY_LOCAL = ("/tmp", "/var/tmp", "/dev/shm", "/run")


class SlurmSubmitter:
    host = paths.CLUSTER

    def admit(self, spec: JobSpec, job_id: Callable[[], int]) -> tuple[tuple[int, ...], int]:
        count = allocation.gpu_count(spec.request)
        client.find("sbatch", spec.context.env)
        arrays.dependencies(spec, [])
        return (), count

    def abandon(self) -> None:
        """`submit` cancels whatever it has sent."""

    def render(self, spec: JobSpec, here: str) -> str:
        """An srun line for --basic, or an sbatch script."""
        request, cwd = arrays.allocate(spec.request, spec.context), spec.context.cwd
        spec = spec._replace(request=request)
        options = allocation.options(request, request.label) + arrays.dependencies(spec, [])
        if request.hold:
            options.append("--hold")
        if request.basic:
            plan = script.plan_for(spec, Code(cwd))
            argv = ("srun", *options, *arrays.free_options(request), *plan.argv)
            return shell.one_line(plan._replace(argv=argv), here) + "\n"
        spec = probes.with_metadata(spec, (), request.ngpus or 0)
        where, before = freezing(spec)
        folder = arrays.literal(spec.program.experiment or cwd)
        default = f"{folder}/log.txt" if spec.program.experiment else f"{folder}/slurm-%j.out"
        options += script.batch_options(request, request.log_file or default)
        # On every way out, since a requeued script freezes the code anew.
        before += shell.finish_lines(finishing(request))
        lines = script.body(request, script.plan_for(spec, where), before, None)
        return "\n".join(script.header(options, request.sbatch) + lines)

    def shell_command(self, spec: JobSpec) -> tuple[list[str], Env]:
        request = arrays.allocate(spec.request, spec.context)
        env = client.for_new_job(spec.context.env)
        asked = [
            *allocation.options(request, request.name or "shell"),
            *arrays.free_options(request),
        ]
        if spec.context.cwd != os.getcwd():
            asked.append(f"--chdir={spec.context.cwd}")
        program = "srun" if request.prints_only else client.find("srun", env)
        return [program, *asked, "--pty", request.shell or env.get("SHELL") or "bash"], env

    def submit(self, draft: Draft) -> Receipt:
        """Submit the jobs held, record them, and only then let them run."""
        env = client.for_new_job(draft.spec.context.env)
        _warn_of_local_disks(draft.submission)
        after = (records.read(i) for i in draft.spec.after if i not in draft.spec.after_any)
        if failed := next((job for job in after if job.finished and not job.succeeded), None):
            reason = f"job {failed.id} did not succeed"
            draft.commit()
            for job_id in draft.submission.ids:
                with lifecycle.own(job_id, self.host) as owned:
                    if owned:
                        owned.move("skipped", reason)
            return Receipt(draft.first, f"job {draft.first.id} is skipped: {reason}")
        numbers = _send(draft, arrays.prepare(draft, env), env)
        if not draft.spec.request.hold:
            _release(numbers, env)
        job = draft.first
        return Receipt(
            job, f"job {text.job_label(job.id)} is SLURM's job {job.slurm_id}, log {job.log}"
        )


def _warn_of_local_disks(submission: Submission) -> None:
    """A local disk may be exported to the nodes, so it is suspect only beside a network disk."""
    network = paths.disk_kind(submission.context.cwd).startswith(_SHARED_DISKS)
    places = [("tpython's records", os.path.realpath(paths.home()), "TPYTHON_HOME")]
    if workspace := submission.workspace:
        setting = "TPYTHON_HOME" if workspace.in_place else "TPYTHON_HOME or [workspace] dir"
        places.insert(0, ("the workspace", workspace.folder, setting))
    for what, folder, setting in places:
        kind = paths.disk_kind(folder)
        temporary = kind == "tmpfs" or any(paths.inside(folder, top) for top in _USUALLY_LOCAL)
        if not kind.startswith(_SHARED_DISKS) and (temporary or network):
            fix = f"Point {setting} at a shared disk."
            text.say(f"the nodes are unlikely to see {what} in {folder}. {fix}")
            return


def _send(draft: Draft, batches: Sequence[Batch], env: Env) -> list[str]:
    """Call sbatch for each batch, and commit. Returns SLURM's numbers."""
    numbers: list[str] = []
    cluster = client.cluster_name(env)
    try:
        for batch in batches:
            # One throttle for the whole sweep: each array waits for the one before it.
            earlier = numbers[-1:] if draft.submission.max_parallel else []
            spec = draft.submission_of(batch.jobs[0]).spec_of(batch.jobs[0])
            options = [*batch.options, *arrays.dependencies(spec, earlier)]
            options += arrays.free_options(batch.jobs[0].request)
            own_env = client.for_new_job(spec.context.env)
            number, answer = client.submit_held(options, batch.path, own_env, spec.context.cwd)
            numbers.append(number)
            for task, job in enumerate(batch.jobs):
                slurm_id = f"{number}_{task}" if job.point else number
                path = _expand(job, slurm_id) if job.request.log_file else job.log
                command = shell.join(["sbatch", *options, batch.path])
                sent = f"job {job.id} submitted {time.ctime()}: {command}"
                with open(log.open_log(path), "wb") as file:
                    file.write(text.message(f"{sent}\n{shell.join(job.argv)}\n{answer}"))
                job = job._replace(log_start=os.path.getsize(path))
                if job.point:
                    os.symlink(path, f"{os.path.dirname(batch.path)}/{task}")
                draft.write(job._replace(slurm_id=slurm_id, log=path, cluster=cluster))
        draft.commit()
    except BaseException:
        if numbers:
            with suppress(TpythonError):
                client.call(["scancel", *numbers], env)
        raise
    return numbers


def _release(numbers: Sequence[str], env: Env) -> None:
    try:
        with signals.uninterrupted():
            client.call(["scontrol", "release", ",".join(numbers)], env)
    except TpythonError as error:
        fix = "It was submitted, but may still be held: see `tpython jobs` and `tpython release`."
        text.say(f"{error.cause}\n{fix}")


def _expand(job: Job, slurm_id: str) -> str:
    """The log's path, with the % patterns filled in as SLURM fills them."""
    known = {"%": "%", "j": slurm_id, "J": slurm_id, "A": slurm_id.partition("_")[0], "x": job.name}
    known |= {"a": slurm_id.partition("_")[2] or "4294967294", "u": getpass.getuser()}

    def filled(found: re.Match[str]) -> str:
        value = known.get(found[2], found[0])
        return value.zfill(min(10, int(found[1] or 0))) if value.isdigit() else value

    return re.sub(r"%(\d*)(.)", filled, job.log)
