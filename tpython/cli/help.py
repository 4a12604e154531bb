"""`--help`, from the same tables that parse the command line."""

from __future__ import annotations

from collections.abc import Iterable
from importlib import import_module

from tpython.cli.verbs import VERBS
from tpython.config.flags import FLAGS, GROUPS, SHORT, Flag

_EXAMPLES = """\
Run Python on a shared GPU server: free GPUs, their own cores, frozen code, a log.

  tpython train.py --lr 1e-3                  on a free GPU
  tpython_ddp4 --gpus 0 1 2 3 train.py        four ranks under torchrun
  tpython --queue --gpu_mem 6G train.py       later, sharing a GPU
  tpython sweep lr.toml --wait                a grid of runs
  tpython_ddp8 --slurm --nodes 2 train.py     on a cluster
  tpython --basic train.py                    only print the command

usage: tpython      [flags] [--] (SCRIPT | -m MODULE) [script arguments]
       tpython_ddpN [flags] [--] (SCRIPT | -m MODULE) [script arguments]
       tpython VERB ..."""
_COLUMN = 31


def _row(left: str, right: str) -> str:
    gap = " " * (_COLUMN - len(left)) if len(left) < _COLUMN - 1 else "\n" + " " * (_COLUMN + 2)
    return f"  {left}{gap}{right}"


def _rows(flags: Iterable[Flag]) -> list[str]:
    short = {name: f"{letter}, " for name, letter in SHORT.items()}
    return [_row(f"{short.get(f.name, '')}--{f.name} {f.value}", f.help) for f in flags]


def overview() -> str:
    lines = [
        _EXAMPLES,
        "",
        "Verbs (ID is a job's number, a range such as 4-7, `last`, or a sweep's name):",
    ]
    lines += [_row(f"{verb} {words}", does) for verb, (words, does) in VERBS.items()]
    for title, flags in GROUPS.items():
        lines += ["", f"{title}:", *_rows(flags)]
    return "\n".join(lines)


def flags_of(verb: str) -> dict[str, Flag]:
    return dict(import_module(f"tpython.cli.{verb}").FLAGS)


def of_verb(verb: str) -> str:
    words, does = VERBS[verb]
    known = flags_of(verb)
    launches = known.keys() >= FLAGS.keys()
    own = [flag for name, flag in known.items() if not (launches and name in FLAGS)]
    lines = [f"usage: tpython {verb} {words}".rstrip(), "", f"{does[0].upper()}{does[1:]}."]
    lines += ["", *_rows(own)] if own else []
    lines += ["", "It also takes the launch flags: see `tpython --help`."] if launches else []
    return "\n".join(lines)
