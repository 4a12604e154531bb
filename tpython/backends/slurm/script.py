"""Write the text of an sbatch script."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from tpython.base import paths
from tpython.base.errors import usage
from tpython.command import ranks, shell
from tpython.launch.plan import make_plan
from tpython.model import Code, JobSpec, Placement, Plan, Request
from tpython.workspace import library

WARNING = 120
# What the step `starting` exits with when no config has changed, and when an --after has failed.
NO_DRIFT, BLOCKED = 3, 4

# Node names need not resolve, so the address is asked of SLURM.
_FIND_FIRST_NODE = (
    'first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1); '
    'at=$(scontrol show node "$first" | sed -n "s/.*NodeAddr=\\([^ ]*\\).*/\\1/p"); '
    'export PET_MASTER_ADDR="${at:-$first}" PET_NODE_RANK="$SLURM_NODEID" '
    'PET_MASTER_PORT="$((20000 + SLURM_JOB_ID % 9000))"; '
)
# USR1 goes to every process of the step. Only those that handle it should notice.
_IGNORE_USR1 = 'trap "" USR1; '

_RUN = """\
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}
export TPYTHON_ATTEMPT=$((${SLURM_RESTART_COUNT:-0} + 1))
stopped= warned=
trap 'stopped=1' TERM
"""
_WAIT = """\
run &
step=$!
while wait "$step"; code=$?; kill -0 "$step" 2>/dev/null; do {meanwhile}; done
"""
_REQUEUE_TRAP = """\
# SLURM warns this script; it warns the job, and requeues it once that has saved and ended.
warn() {{
  warned=$SECONDS
  # Lightning requeues a job by itself, and knows of no limit.
  ((${{SLURM_RESTART_COUNT:-0}} < {most})) || scontrol update "JobId=$job" Requeue=0
  scancel --signal=USR1 "$job"
}}
trap warn USR1
"""
_PREEMPTED = """\
# In a preemption's grace time only the step is told to end, and it must not pass for finished.
if [[ ! $warned && $(scontrol show job "$job") =~ PreemptTime=[0-9] ]]; then
  note preempted
  {meanwhile}stopped=1
  ((code)) || code=143
fi"""
_UNTIL_THE_LIMIT = (
    "\n  if [[ $warned && ! $stopped ]] && ((${{SLURM_RESTART_COUNT:-0}} < {most})); then\n"
    '    while kill -0 "$step" 2>/dev/null && ((SECONDS - warned < {seconds})); do sleep 1; done\n'
    "    break\n  fi\n  :"
)
_REQUEUE = """\
if [[ $warned && ! $stopped ]]; then
  if ((${{SLURM_RESTART_COUNT:-0}} < {most})); then
    echo "tpython: near the time limit, so the job is requeued." >&2
    note requeued
    scontrol requeue "$job" && sleep 60
    [[ $stopped ]] && exit 0
  fi
  echo "tpython: near the time limit, and no requeue is left." >&2
  stopped=1
  ((code)) || code=138
fi
"""


class Tracked(NamedTuple):
    """What a submitted job's script has beyond a printed one."""

    job_id: int
    drifted: Plan | None = None  # The plan for when configs have changed since the submission.
    completed: Sequence[str] = ()
    workspace: str = ""


def plan_for(spec: JobSpec, code: Code) -> Plan:
    """The plan of what srun starts on each node."""
    request = spec.request
    placement = Placement(
        pinned=request.cpu_range != "none", granted=request.ngpus or 0, on_node=True
    )
    plan = make_plan(spec, placement, code)
    setup = _FIND_FIRST_NODE if request.nodes > 1 else ""
    if request.requeue and not request.basic:
        setup += _IGNORE_USR1
    if code.preload:
        setup += library.entry_on_node(code.preload, request.ngpus or 0)
    if not setup:
        return plan
    first = ("sh", "-c", f'{setup}exec "$@"', "node")
    return plan._replace(argv=first + plan.argv, resumed=plan.resumed and first + plan.resumed)


def may_return(request: Request) -> bool:
    return bool(request.requeue) or "--requeue" in request.sbatch


def batch_options(request: Request, log: str) -> list[str]:
    requeue = ["--requeue", f"--signal=B:USR1@{WARNING}"] if request.requeue else ["--no-requeue"]
    return [f"--output={log}", "--open-mode=append", *requeue]


def header(options: Sequence[str], free: Sequence[str]) -> list[str]:
    """The #SBATCH lines. `free` are the user's own options, which come last and so win."""
    return ["#!/bin/bash", *(f"#SBATCH {_directive(option)}" for option in (*options, *free))]


def _directive(option: str) -> str:
    if not option.isprintable():
        raise usage(
            f"SLURM cannot take the control characters in {option!r}.", "Use another name or path."
        )
    flag, equals, value = option.partition("=")
    if not re.fullmatch(r"[\w-]+", flag):
        return option if re.fullmatch(r"[\w ,.:-]+", option) else _quoted(option)
    return option if re.fullmatch(r"[\w@%+=:,./\[\]-]*", value) else flag + equals + _quoted(value)


def _quoted(value: str) -> str:
    return '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def body(request: Request, plan: Plan, before: Sequence[str], tracked: Tracked | None) -> list[str]:
    lines = ["", *before, _RUN.rstrip("\n")]
    if request.requeue:
        lines.append(_REQUEUE_TRAP.format(most=request.requeue).rstrip("\n"))
    if tracked:
        lines += _bookkeeping(tracked, plan)
    else:
        lines.append("note() { :; }")
    lines += [
        f"cd {shell.quote_with_paths(plan.cwd)} || {{ code=125; finish; }}"
        if tracked
        else f"cd {shell.quote_with_paths(plan.cwd)} || exit 125"
    ]
    if tracked and tracked.workspace:
        gone = shell.quote(f"tpython: this node cannot see the frozen code in {tracked.workspace}.")
        there = f"[[ -d {shell.quote(tracked.workspace)} ]]"
        lines.append(f"{there} || {{ echo {gone} >&2; code=125; finish; }}")
    if tracked and tracked.completed:
        asked = f"{shell.join(tracked.completed)} </dev/null >/dev/null 2>&1"
        lines.append(f"if {asked}; then note complete; code=0; finish; fi")
    lines += [
        "srun=(srun --export=ALL --kill-on-bad-exit=1)",
        # 22.05 does not hand this down, and later versions can hand down two values that clash.
        '[[ $SLURM_CPUS_PER_TASK ]] && srun+=("--cpus-per-task=$SLURM_CPUS_PER_TASK")',
    ]
    if request.nodes <= 1:
        lines += [
            "# Straight into the log, since srun would cut long lines.",
            'log=$(readlink "/proc/$$/fd/1")',
            '[[ -f $log && $log != *\\\\* ]] && srun+=(--open-mode=append "--output=${log//%/%%}")',
        ]
    lines += ["run() {", *_run_lines(plan, tracked), "}"]
    meanwhile = ":"
    if request.requeue:
        meanwhile = _UNTIL_THE_LIMIT.format(most=request.requeue, seconds=WARNING - 15)
    lines.append(_WAIT.format(meanwhile=meanwhile).rstrip("\n"))
    if tracked and plan.ranked:
        lines.append(
            f'((code)) && [[ -s ${ranks.RANK_EXITS} ]] && code=$(head -n 1 "${ranks.RANK_EXITS}")'
        )
    # SLURM requeues only a job whose script is still there when the grace time ends.
    stay = "until [[ $stopped ]]; do sleep 1; done; " if may_return(request) else ""
    lines.append(_PREEMPTED.format(meanwhile=stay))
    if request.requeue:
        lines.append(_REQUEUE.format(most=request.requeue).rstrip("\n"))
    return [*lines, "finish" if tracked else 'exit "$code"', ""]


def _run_lines(plan: Plan, tracked: Tracked | None) -> list[str]:
    def command(plan: Plan) -> str:
        settings = shell.command(plan._replace(argv=()))
        words = " ".join(map(shell.quote_with_paths, plan.argv))
        line = f'{settings} exec "${{srun[@]}}" {words}'.strip()
        if not plan.resumed:
            return line
        later = command(plan._replace(argv=plan.resumed, resumed=()))
        return f"if ((TPYTHON_ATTEMPT > 1)); then {later}; else {line}; fi"

    drifted = (
        [f"  ((drift == {NO_DRIFT})) || {command(tracked.drifted)}"]
        if tracked and tracked.drifted
        else []
    )
    return [*drifted, f"  {command(plan)}"]


def _bookkeeping(tracked: Tracked, plan: Plan) -> list[str]:
    folder, job_id = paths.job(tracked.job_id), str(tracked.job_id)
    status, exits = shell.quote(f"{folder}/status"), shell.quote(f"{folder}/rank_exits")
    # A node may lack tpython. The next verb on a login node then does its part.
    there = f"[[ -x {shell.quote(paths.step()[0])} && -f {shell.quote(paths.step()[1])} ]]"
    return [
        "# The outcome is written here, so that it outlives SLURM's memory of the job.",
        f'note() {{ echo "1 $(date +%s) $*" >>{status}; }}',
        "finish() {",
        '  note "${stopped:+stopped-}exit" "$code"',
        f"  {there} && {shell.join(paths.step('ended', job_id))}",
        '  exit "$code"',
        "}",
        f"export TPYTHON_HOME={shell.quote(paths.home())} TPYTHON_JOB_ID={job_id}",
        *([f"export {ranks.RANK_EXITS}={exits}; rm -f {exits}"] if plan.ranked else []),
        f"mkdir -p {shell.quote(plan.env['TPYTHON_NOTES'])}",
        'note running "$SLURM_JOB_NODELIST"',
        f"{there} && {shell.join(paths.step('starting', job_id))}",
        "drift=$?",
        f"((drift == {BLOCKED})) && exit 125",
    ]
