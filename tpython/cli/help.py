"""`--help`, from the same tables that parse the command line."""

from __future__ import annotations

from collections.abc import Iterable
from importlib import import_module

from tpython.cli.verbs import VERBS
from tpython.config.flags import FLAGS, GROUPS, SHORT, Flag

_OPENING = """\
Run Python on a shared GPU server: free GPUs, their own cores, frozen code, a log.

usage: tpython      [flags] SCRIPT [script arguments]    on one GPU
       tpython_ddpN [flags] SCRIPT [script arguments]    N ranks under torchrun
       tpython VERB ...

  tpython_ddp4 --gpus 0 1 2 3 train.py --lr 1e-3
  tpython sweep train.py --set seed=1 --set seed=2 --wait
  tpython results train --metric loss --mean_over seed"""
_COMMON_VERBS = "status jobs logs show kill rerun sweep results wait exec".split()
_COMMON_FLAGS = "gpus ngpus wait queue gpu_mem kill_after retries name host slurm basic".split()
_ID = "ID is a job's number or name, a range such as 4-7, `last`, or a sweep's name"
_RESULTS = """\
A metric is the last number after its name in the log, as in `loss=0.31` or `loss: 0.31`.
min:loss and max:acc take the best one. With --mean_over, ± is the sample standard deviation.
CODE appears if the points ran different code, and a mean over different code is marked `mixed`.
To run them all on today's code, give the sweep again with --again."""
_SWEEP_FILE = """\
A sweep without a file is named after its script. This file, lr.toml, is the sweep `lr`:

  command = "train.py --out runs/{name}"    # each point adds --lr and --seed
  metrics = ["loss"]                        # numbers to read from each log
  [grid]
  lr = [1e-3, 1e-2]
  [repeat]
  seed = [1, 2, 3]"""
_COLUMN = 34


def _row(left: str, right: str) -> str:
    gap = " " * (_COLUMN - len(left)) if len(left) < _COLUMN - 1 else "\n" + " " * (_COLUMN + 2)
    return f"  {left}{gap}{right}"


def _flag_rows(flags: Iterable[Flag]) -> str:
    short = {name: f"{letter}, " for name, letter in SHORT.items()}
    return "\n".join(_row(f"{short.get(f.name, '')}--{f.name} {f.value}", f.help) for f in flags)


def _verb_rows(verbs: Iterable[str]) -> str:
    rows = (_row(f"{verb} {VERBS[verb][0]}", VERBS[verb][1]) for verb in verbs)
    return "\n".join([f"Verbs ({_ID}):", *rows])


def overview() -> str:
    flags = _flag_rows(FLAGS[name] for name in _COMMON_FLAGS)
    more = "`tpython help VERB` explains a verb. `tpython --help=all` lists every verb and flag."
    return "\n\n".join(
        [_OPENING, f"Flags, before the script:\n{flags}", _verb_rows(_COMMON_VERBS), more]
    )


def everything() -> str:
    groups = (f"{title}:\n{_flag_rows(flags)}" for title, flags in GROUPS.items())
    more = "SCRIPT may be -m MODULE. torchrun's own flags count before the script too."
    return "\n\n".join([_OPENING, _verb_rows(VERBS), *groups, more])


def flags_of(verb: str) -> dict[str, Flag]:
    return dict(import_module(f"tpython.cli.{verb}").FLAGS)


def of_verb(verb: str) -> str:
    words, does = VERBS[verb]
    known = flags_of(verb)
    launches = known.keys() >= FLAGS.keys()
    parts = [f"usage: tpython {verb} {words}".rstrip(), f"{does[0].upper()}{does[1:]}."]
    if "ID" in words:
        parts[-1] += f"\n{_ID}."
    if own := [flag for name, flag in known.items() if not (launches and name in FLAGS)]:
        parts.append(_flag_rows(own))
    if launches:
        parts.append("It also takes the launch flags: see `tpython --help`.")
    if more := {"sweep": _SWEEP_FILE, "results": _RESULTS}.get(verb):
        parts.append(more)
    return "\n\n".join(parts)
