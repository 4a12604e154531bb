"""Find the verb, import only its file, and turn every error into one message."""

from __future__ import annotations

import io
import os
import signal
import sys
from importlib import import_module
from typing import NoReturn

from tpython.base import paths, text
from tpython.base.errors import USAGE, TpythonError, did_you_mean, from_os, usage
from tpython.cli.verbs import VERBS
from tpython.command.split import HelpWantedError
from tpython.process import signals

_FEWEST_OPEN_FILES = 32
_TAKE_RANKS = ("exec", "sweep", "rerun")
_NEED_THE_DIRECTORY = ("exec", "sweep", "shell")  # The others work from one that was deleted.


def route(program: str, words: list[str]) -> NoReturn:
    _open_standard_streams()
    signals.raise_on_ending()
    try:
        code = _run(program, words)
        sys.stdout.flush()
    except TpythonError as error:
        text.say(str(error))
        code = error.code
    except signals.Stopped as stop:
        code = -stop.number
    except UnicodeEncodeError as error:
        text.say(f"this locale cannot spell {error.object[:80]!a}.\nSet LC_ALL=C.UTF-8.")
        code = USAGE
    except BrokenPipeError:
        code = -signal.SIGPIPE
    except OSError as error:
        text.say(str(problem := from_os(error)))
        code = problem.code
    signals.exit_like(code)


def _run(program: str, words: list[str]) -> int:
    if (most := os.sysconf("SC_OPEN_MAX")) < _FEWEST_OPEN_FILES:
        cause = f"the limit of open files is {most}, and tpython needs {_FEWEST_OPEN_FILES}."
        raise TpythonError(cause, "Raise it with `ulimit -n`.")
    paths.anchor()
    if not os.path.exists(paths.migrated_mark()) and os.access(paths.home(), os.W_OK):
        import_module("tpython.migration").run()
    ranks = program.removeprefix("tpython_ddp")
    ddp = int(ranks) if ranks.isdigit() else 0
    if not words or words[0] == "help":
        words = _asking_for_help(words[1] if words[1:] else "")
    verb = words[0] if words[0] in (*VERBS, "_step") else ""
    try:
        if not verb:
            return int(import_module("tpython.cli.launch").run(words, ddp))
        if ddp and verb not in _TAKE_RANKS:
            raise usage(f"{verb} takes no ranks.", f"Use: tpython {verb}")
        if verb not in _NEED_THE_DIRECTORY:
            try:
                os.getcwd()
            except FileNotFoundError:
                os.chdir("/")
        rest = ["--ddp", ranks, *words[1:]] if ddp else words[1:]
        return int(import_module(f"tpython.cli.{verb.lstrip('_')}").run(rest))
    except HelpWantedError as wanted:
        from tpython.cli import help

        if wanted.args == ("--help=all",):
            print(help.everything())
        else:
            print(help.of_verb(verb) if verb else help.overview())
        return 0


def _asking_for_help(topic: str) -> list[str]:
    """The words that `tpython help TOPIC` stands for."""
    if topic in VERBS:
        return [topic, "--help"]
    if topic in ("all", "--help=all"):
        return ["--help=all"]
    if topic in ("", "help") or topic.startswith("-"):
        return ["--help"]
    raise usage(f"{topic} is no verb.", f"{did_you_mean(topic, VERBS)}See `tpython --help=all`.")


def _open_standard_streams() -> None:
    """A closed one would otherwise be taken by the first file that is opened."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
    # As bytes came in on the command line, so they go out.
    raw = io.BufferedWriter(io.FileIO(1, "w", closefd=False))
    sys.stdout = io.TextIOWrapper(
        raw, sys.getfilesystemencoding(), "surrogateescape", line_buffering=os.isatty(1)
    )
