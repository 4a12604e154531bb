"""Find the verb, import only its file, and turn every error into one message."""

from __future__ import annotations

import io
import os
import signal
import sys
from importlib import import_module
from typing import NoReturn

from tpython.base import paths, text
from tpython.base.errors import USAGE, TpythonError, from_os, usage
from tpython.command.split import HelpWantedError
from tpython.process import signals

# Each verb's usage, and what it does.
VERBS = {
    "status": ("[--watch] [--host all]", "every GPU, who holds it, who waits and why"),
    "topology": ("[--json]", "sockets, nodes, GPUs, links and each GPU's cores"),
    "exec": ("[flags] -- PROGRAM ...", "run any program instead of Python"),
    "sweep": ("FILE [flags] [-- ARGS]", "queue a grid of runs, or a list of commands"),
    "reserve": ("--ngpus N --for T", "hold GPUs for a notebook"),
    "shell": ("--slurm [flags]", "an interactive shell in an allocation"),
    "jobs": ("[ID...] [--all] [--failed]", "your jobs"),
    "show": ("ID [--json]", "all that is known of a job; a sweep's failures"),
    "logs": ("ID [-f] [-n N] [--failed]", "a job's output"),
    "results": ("SWEEP [--metric NAME]", "each point's values, and numbers from its log"),
    "diff": ("ID [ID]", "a job's code against today's, or two runs"),
    "attach": ("ID", "join a running job's terminal again"),
    "update": ("ID... [flags]", "change waiting work, or a reservation's end"),
    "wait": ("ID... | --all", "wait for jobs, and exit as they did"),
    "kill": ("ID... [--grace T]", "stop jobs"),
    "hold": ("ID...", "keep queued jobs from starting"),
    "release": ("ID...", "let held jobs start"),
    "rerun": ("ID [flags] [-- ARGS]", "the same code, environment and arguments again"),
    "clean": ("[--older_than T]", "recover stranded outputs, and prune"),
    "doctor": ("[--probe] [--host all]", "check this machine, or the lab's"),
}
_FEWEST_OPEN_FILES = 32
# Verbs that came after the first release, in which these words ran a script of that name.
_YIELDING = ("results", "attach", "update")
_TAKE_RANKS = ("exec", "sweep", "rerun")
_TAKE_IDS = (
    "jobs",
    *(verb for verb, (words, _) in VERBS.items() if words.startswith(("ID", "SW"))),
)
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
    ranks = program.removeprefix("tpython_ddp")
    ddp = int(ranks) if ranks.isdigit() else 0
    verb = words[0] if words and words[0] in (*VERBS, "_step") else ""
    if verb in _YIELDING and (os.path.isfile(verb) or os.path.isfile(f"{verb}/__main__.py")):
        verb = ""
    try:
        if not verb:
            if not words or words == ["help"]:
                raise HelpWantedError
            return int(import_module("tpython.cli.launch").run(words, ddp))
        if ddp and verb not in _TAKE_RANKS:
            raise usage(f"{verb} takes no ranks.", f"Use: tpython {verb}")
        if verb not in _NEED_THE_DIRECTORY:
            try:
                os.getcwd()
            except FileNotFoundError:
                os.chdir("/")
        return _run_verb(verb, [*(["--ddp", ranks] if ddp else []), *words[1:]])
    except HelpWantedError:
        from tpython.cli import help

        print(help.of_verb(verb) if verb else help.overview())
        return 0


def _run_verb(verb: str, words: list[str]) -> int:
    if verb in _TAKE_IDS and any(map(_may_be_elsewhere, words)):
        code = import_module("tpython.cli.elsewhere").run(verb, words)
        if code is not None:
            return int(code)
    return int(import_module(f"tpython.cli.{verb.lstrip('_')}").run(words))


def _may_be_elsewhere(word: str) -> bool:
    """Whether it may be an id such as s2:14, or the name of a sweep on several servers."""
    is_plain = word.isdigit() or word == "last" or word.startswith("-")
    return not is_plain and (":" in word or os.path.isdir(paths.spread()))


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
