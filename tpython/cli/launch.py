"""`tpython SCRIPT`, and where every other kind of single launch ends up."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import suppress

from topology import driver
from tpython import __version__
from tpython.base.errors import did_you_mean, usage
from tpython.cli.verbs import VERBS
from tpython.command import shell
from tpython.command.split import split_launch
from tpython.config.flags import Options
from tpython.process import tree

# What people type who know other tools.
_MEANT = {
    **dict.fromkeys(("ps", "ls", "list", "queue", "squeue"), "tpython jobs"),
    **dict.fromkeys(("cancel", "stop", "scancel"), "tpython kill"),
}


def run(words: Sequence[str], ddp: int) -> int:
    if list(words) == ["--version"]:
        print(f"tpython {__version__}")
        return 0
    options = split_launch(words, ddp)
    _refuse_stray_word(options)
    return start_typed(options)


def _refuse_stray_word(options: Options) -> None:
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
    if not typed.get("host"):
        # Before the imports below, so that the child works beside them.
        driver.ask_in_child(lambda: tree.rename_self("tpython-driver"))
    from tpython.control import start, submit
    from tpython.launch import resolve

    here = ""
    with suppress(FileNotFoundError):
        here = os.getcwd()
    request, context = resolve.resolve(typed)
    if not request.host:
        return start.start(submit.spec_of(request, context), here)
    from tpython.servers import launch_client

    return launch_client.start(launch_client.RemoteLaunch(request, context, typed))
