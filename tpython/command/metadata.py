"""Ask a script that declares --write_metas about the run it is going to make."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from typing import Any

from tpython.base import units
from tpython.base.errors import TpythonError
from tpython.command import arguments
from tpython.command.build import plain_command
from tpython.model import Context, Env, JobSpec, Program, Request
from tpython.process import programs

_START, _END = "__WRITE_META_SEP____START_META__", "__END_META__"
_LARGEST_BLOCK = 1 << 20
_WAY_OUT = "Mend the script, or skip the question with --query_metas 0."


def side_command(request: Request, program: Program, gpu_count: int, flag: list[str]) -> list[str]:
    """The job's command as a single process, with `flag` added."""
    args, _ = arguments.rewrite(request, program, gpu_count, {})
    at = args.index("--") if "--" in args else len(args)
    alone = request._replace(ddp=0)
    return plain_command(alone, program, "", [*args[:at], *flag, *args[at:]])


def run_briefly(argv: Sequence[str], context: Context, env: Env) -> tuple[int | None, str, str]:
    """Run a command, and end all that it starts. Returns its code (None if too slow) and output."""
    try:
        limit = context.settings.probe_time
        return programs.run(argv, env=env, limit=limit, cwd=context.cwd, end_leftovers=True)
    except TimeoutError:
        return None, "", ""


def probe(spec: JobSpec, gpu_count: int, env: Env) -> Program:
    """Ask the script, and return its program with the answer."""
    request, program, context = spec[:3]
    argv = side_command(request, program, gpu_count, ["--write_metas", "1"])
    code, out, err = run_briefly(argv, context, env)
    asked = f"{request.target} --write_metas 1"
    if code is None:
        raise TpythonError(
            f"{asked} did not finish in {units.show_time(context.settings.probe_time)}.",
            f"{_WAY_OUT} The setting probe_time gives it longer.",
        )
    if code:
        # Its last line names the cause. Anything above would read as a traceback of ours.
        last = (err.strip() or out.strip() or "it printed nothing").splitlines()[-1][:500]
        gpus = " If it takes no --gpus, add --forward_gpus 0." if "--gpus" in last else ""
        raise TpythonError(f"{asked} failed with exit code {code}: {last}", _WAY_OUT + gpus)
    try:
        experiment, included = parse(f"{out}\n{err}")
    except (ValueError, RecursionError) as error:
        why = error if isinstance(error, ValueError) else "it is nested too deeply"
        raise TpythonError(f"{asked} gave no usable metadata: {why}.", _WAY_OUT) from None
    folder = experiment and os.path.abspath(
        os.path.join(context.cwd, os.path.expanduser(experiment))
    )
    return program._replace(probes=False, experiment=folder, included=included)


def parse(output: str) -> tuple[str, tuple[tuple[str, tuple[str, ...]], ...]]:
    """The experiment's folder and the arguments to include. Raises ValueError or RecursionError."""
    blocks = [part.partition(_END)[0] for part in output.split(_START)[1:] if _END in part]
    if not blocks:
        raise ValueError("it printed no __WRITE_META_SEP____START_META__{...}__END_META__")
    experiment = ""
    included: dict[str, Any] = {}
    for block in blocks:
        if len(block) > _LARGEST_BLOCK:
            raise ValueError("a block is larger than 1 MiB")
        data = json.loads(block)
        if not isinstance(data, dict):
            raise ValueError("a block is not a JSON object")
        experiment, more = data.get("exp_name") or experiment, data.get("include_in_args") or {}
        if not isinstance(experiment, str) or not isinstance(more, dict) or "\\u0000" in block:
            raise ValueError("exp_name must be a path, and include_in_args an object")
        included |= more
    included.pop("__meta_key__", None)
    pairs = ((name, _words(value)) for name, value in included.items() if value is not None)
    return experiment, tuple(pairs)


def _words(value: Any) -> tuple[str, ...]:
    values = value if isinstance(value, list) else [value]
    return tuple(
        json.dumps(item) if isinstance(item, (dict, list)) else str(item) for item in values
    )
