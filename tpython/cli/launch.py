"""`tpython SCRIPT`, and where every other kind of single launch ends up."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress

from tpython import __version__
from tpython.base import text
from tpython.base.errors import did_you_mean, usage
from tpython.command import shell
from tpython.command.split import split_launch
from tpython.config.flags import Options
from tpython.control import submit
from tpython.jobs.submissions import Submission
from tpython.launch import resolve
from tpython.model import Context, JobSpec, Request

# What people type who know other tools.
_MEANT = {
    **dict.fromkeys(("ps", "ls", "list", "queue", "squeue"), "tpython jobs"),
    **dict.fromkeys(("cancel", "stop", "scancel"), "tpython kill"),
    "torchrun": "tpython_ddpN, which starts torchrun with N ranks",
}


def run(words: Sequence[str], ddp: int) -> int:
    if list(words) == ["--version"]:
        print(f"tpython {__version__}")
        return 0
    options = split_launch(words, ddp)
    _refuse_stray_word(options)
    return start_typed(options)


def _refuse_stray_word(options: Options) -> None:
    from tpython.cli.router import VERBS

    word = options.get("target", "")
    if options.get("kind") != "script" or "workdir" in options or os.path.exists(word):
        return
    if word in VERBS:
        raise usage(f"{word} is a verb, and must be the first word.", f"Use: tpython {word} ...")
    if (setting := re.match(r"[A-Z]\w*=", word)) and not options.get("basic"):
        raise usage(
            f"{setting[0]}... is no script.", f"Set variables first: {setting[0]}... tpython ..."
        )
    if word.replace("-", "").isalnum():
        scripts = (name for name in os.listdir() if name.endswith(".py"))
        guess = did_you_mean(word, [*VERBS, *scripts])
        if word in _MEANT:
            guess = f"Did you mean {_MEANT[word]}? "
        raise usage(
            f"{word} is neither a verb nor a file.",
            f"{guess}To run a program, use: tpython exec {shell.join([word, *options['args']])}",
        )


def start_typed(typed: Options) -> int:
    here = ""
    with suppress(FileNotFoundError):
        here = os.getcwd()
    request, context = resolve.resolve(typed)
    if request.host:
        return start_elsewhere(request, context, typed)
    return start(submit.spec_of(request, context), here)


def start_elsewhere(request: Request, context: Context, typed: Options) -> int:
    from tpython.control import errand, remote_launch

    return remote_launch.start(errand.Errand(request, context, typed))


def start(spec: JobSpec, here: str, on_commit: Callable[[Submission], object] = bool) -> int:
    """Print, run or submit one job. The user typed the command in the directory `here`."""
    if spec.request.prints_only:
        print(submit.render(spec, here), end="")
        return 0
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
