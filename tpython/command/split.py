"""Split a command line into tpython's flags and the job's own words."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from tpython.base.errors import did_you_mean, usage
from tpython.command import shell, torchrun
from tpython.config.flags import (
    FLAGS,
    GPU_CHOICES,
    Flag,
    Options,
    looks_like_gpus,
    name_of,
    switch,
)

# The only words that are tpython's after the script. This list never grows: each addition would
# take an argument away from somebody's script.
AFTER_SCRIPT = frozenset(
    {
        "--gpus",
        "--strip_gpus",
        "--basic",
        "--taskset_debug",
        "--cpu_range",
        "--new_dir",
        "--remove_temp_dir",
        "--query_metas",
        "--allow_on_slurm",
        "--try_add_wandb",
        "--taskset_scripts_dir",
    }
)
EACH = switch("each", "each word is a shell command; they run side by side")
_KEEP_FOR_SCRIPT = "To give it to the script, put -- before the script's name."


class HelpWantedError(Exception):
    """-h, --help or --help=all stood among tpython's own flags. That word is the argument."""


def split_launch(words: Sequence[str], ddp: int = 0) -> Options:
    """The fields of a Request that `tpython WORDS` sets. `ddp` is the N of tpython_ddpN."""
    rest = list(words)
    options: Options = {"ddp": ddp} if ddp else {}
    python_flags: list[str] = []
    for_torchrun: dict[str, str] = {}
    sealed = False
    while rest and "kind" not in options:
        word = rest.pop(0)
        if word == "--" and not sealed:
            sealed = True
        elif re.fullmatch(r"-[uOB]+|-[WX].+", word):
            python_flags.append(word)
        elif joined := re.fullmatch(r"(-[uOB]+)([mWX].*)", word):  # As in `python -um train`.
            python_flags.append(joined[1])
            rest.insert(0, f"-{joined[2]}")
        elif word in ("-W", "-X"):
            python_flags += [word, _value(word, rest, "a value")]
        elif word.startswith("-m"):
            options |= {"kind": "module", "target": word[2:] or _value(word, rest, "a module")}
        elif word.startswith("-") and word != "-" and not sealed:
            _take_launch_flag(word, rest, options, for_torchrun, FLAGS)
        elif alias := re.fullmatch(r"python3?|python_ddp([1-9]\d{0,2})", word):
            if alias[1]:
                _set(options, "ddp", int(alias[1]))
        else:
            options |= {"kind": "script", "target": word}
    target, launcher = options.get("target", ""), ""
    if options.get("kind") == "module" and target in torchrun.MODULES:
        launcher, python_flags = target, []  # Under python they would not reach the ranks either.
    elif options.get("kind") == "script" and os.path.basename(target) == "torchrun":
        launcher = torchrun.MODULES[0]
        options |= {"launched_by": target} if "/" in target else {}
    if python_flags:
        options["python_flags"] = tuple(python_flags)
    if launcher:
        sealed |= _take_launcher_line(rest, options, for_torchrun)
    options["args"] = tuple(rest) if sealed else _after_script(rest, options)
    if options.get("kind") == "module" and not launcher and not options.get("ddp"):
        options |= torchrun.ranks_of_other_launcher(["-m", target, *options["args"]])
    return torchrun.apply(options, for_torchrun, launcher)


def split_exec(words: Sequence[str], ddp: int = 0) -> Options:
    """The same for `tpython exec WORDS`."""
    rest = list(words)
    options: Options = {"ddp": ddp} if ddp else {}
    for_torchrun: dict[str, str] = {}
    while rest and rest[0].startswith("-") and rest[0] != "-" and (word := rest.pop(0)) != "--":
        _take_launch_flag(word, rest, options, for_torchrun, FLAGS | {"each": EACH})
    if not rest:
        raise usage("exec needs a program.", "Write it as: tpython exec [flags] -- PROGRAM ...")
    if options.pop("each", False):
        return torchrun.apply(options | {"kind": "each", "args": tuple(rest)}, for_torchrun)
    if setting := re.match(r"[A-Z_][A-Z\d_]*=", rest[0]):
        fix = f"Set variables first: {setting[0]}... tpython exec ..."
        raise usage(f"{setting[0]}... is no program.", fix)
    as_typed = options | {"kind": "exec", "target": rest[0], "args": tuple(rest[1:])}
    launcher, args = torchrun.launcher_in(rest)
    if not launcher or args[:1] in (["-h"], ["--help"]):
        return torchrun.apply(as_typed | torchrun.ranks_of_other_launcher(rest), for_torchrun)
    _take_launcher_line(args, options, for_torchrun)
    if torchrun.has_several_nodes(for_torchrun) and "ddp" not in options:
        return as_typed | torchrun.own_ranks(for_torchrun.get("nproc_per_node", ""))
    options |= {"launched_by": rest[0]} if rest[0] != "torchrun" else {}
    return torchrun.apply(options | {"args": tuple(args)}, for_torchrun, launcher)


def _take_launcher_line(rest: list[str], options: Options, for_torchrun: dict[str, str]) -> bool:
    """Take the flags and the script that follow torchrun. Returns whether `--` stood between."""
    sealed = False
    while rest and rest[0].startswith("-") and not sealed:
        word = rest.pop(0)
        sealed = word == "--"
        if not sealed:
            _take_launch_flag(word, rest, options, for_torchrun, FLAGS, abbreviated=True)
    if not rest:
        raise usage("torchrun needs a script.", "Name it after torchrun's flags.")
    options |= {"kind": "script", "target": rest.pop(0)}
    return sealed


def _take_launch_flag(
    word: str,
    rest: list[str],
    options: Options,
    for_torchrun: dict[str, str],
    known: Mapping[str, Flag],
    *,
    abbreviated: bool = False,
) -> None:
    """One of tpython's flags, or else one of torchrun's."""
    if re.match(r"-[rt]\d", word):
        word = f"{word[:2]}={word[2:]}"
    spelled, equals, attached = word.partition("=")
    if not (name := torchrun.name_of(spelled, abbreviated=abbreviated)):
        _take_flag(word, rest, options, known)
    elif torchrun.OPTIONS[name].takes_value:
        for_torchrun[name] = attached if equals else _value(spelled, rest, "VALUE")
    elif equals:
        raise usage(f"{spelled} takes no value.", f"Write only {spelled}.")
    else:
        for_torchrun[name] = ""


def split_verb(
    words: Sequence[str], known: Mapping[str, Flag]
) -> tuple[Options, list[str], list[str]]:
    """A verb's flags, its bare words, and what follows `--`."""
    rest, bare = list(words), []
    options: Options = {}
    while rest and (word := rest.pop(0)) != "--":
        if word.startswith("-") and word != "-":
            _take_flag(word, rest, options, known)
        else:
            bare.append(word)
    return options, bare, rest


def _after_script(rest: list[str], options: Options) -> tuple[str, ...]:
    args: list[str] = []
    while rest and rest[0] != "--":
        word = rest.pop(0)
        chosen = any(name in options for name in GPU_CHOICES)
        if word not in AFTER_SCRIPT or (word == "--gpus" and chosen):
            args.append(word)
            continue
        if word == "--gpus":
            options["gpus_at"] = len(args)
        elif word == "--strip_gpus" and "gpus_at" in options:
            # `train.py --gpus 0 --strip_gpus 6`: the first was the script's own after all.
            at = options.pop("gpus_at")
            args[at:at] = ["--gpus", *options.pop("gpus")]
        _take_flag(word, rest, options, FLAGS, _KEEP_FOR_SCRIPT)
    return (*args, *rest)


def _take_flag(
    word: str, rest: list[str], options: Options, known: Mapping[str, Flag], hint: str = ""
) -> None:
    if word in ("-h", "--help", "--help=all"):
        raise HelpWantedError(word)
    spelled, equals, attached = word.partition("=")
    name = name_of(spelled, known)
    if not (flag := known.get(name)):
        longer = [f"--{other}" for other in known if name and other.startswith(name)]
        guess = did_you_mean(
            spelled, longer or (f"--{other}" for other in known), 0 if longer else 0.6
        )
        own = "The script's own flags go after its name. " if known is FLAGS else ""
        if name == "host":
            guess = "Write a job of another server as s2:14. "
        raise usage(f"unknown flag {spelled}.", f"{guess}{own}See --help.")
    if equals:
        values = [attached]
    elif flag.takes == "nothing":
        values = ["1"]
    else:
        values = [_value(spelled, rest, flag.value, dashes=name in ("sbatch", "resume_with"))]
    while flag.takes == "gpus" and rest and looks_like_gpus(rest[0]):
        values.append(rest.pop(0))
    parsed = []
    for value in values:
        try:
            parsed.append(flag.parse(value))
        except ValueError as error:
            if spelled == "-c":
                cause = f"tpython's -c is short for --cpu_range, which takes {error}."
                fix = f"For Python's own -c, use: tpython exec python -c {shell.quote(value)}"
                raise usage(cause, fix) from None
            shown = "that" if name in ("notify", "env") else repr(value)
            raise usage(f"{spelled} takes {error}, not {shown}.", hint) from None
    if flag.takes == "repeated":
        options[name] = (*options.get(name, ()), *parsed)
    else:
        _set(options, name, tuple(parsed) if flag.takes == "gpus" else parsed[0])


def _value(flag: str, rest: list[str], what: str, *, dashes: bool = False) -> str:
    if not rest or (rest[0].startswith("--") and not dashes):
        raise usage(f"{flag} needs a value.", f"Write it as {flag} {what}.")
    return rest.pop(0)


def _set(options: Options, name: str, value: object) -> None:
    if name in GPU_CHOICES and (earlier := [other for other in GPU_CHOICES if other in options]):
        raise usage(
            f"--{earlier[0]} and --{name} both choose the GPUs.",
            "Give only one of --gpus, --strip_gpus and --ngpus, once.",
        )
    if name == "ddp" and options.get(name, value) != value:
        raise usage(
            f"the number of ranks is given twice, as {options[name]} and as {value}.",
            "Use one of tpython_ddpN, python_ddpN and --ddp N.",
        )
    options[name] = value
