"""`--basic` and `--taskset_debug` for SLURM: an srun line, and an sbatch script."""

from __future__ import annotations

from tpython.backends.slurm import allocation, arrays, script
from tpython.command import shell
from tpython.command.script import finish_lines
from tpython.launch import probes
from tpython.launch.printed import finishing, freezing
from tpython.model import Code, JobSpec


def render(spec: JobSpec, here: str) -> str:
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
    before += finish_lines(finishing(request))
    lines = script.body(request, script.plan_for(spec, where), before, None)
    return "\n".join(script.header(options, request.sbatch) + lines)
