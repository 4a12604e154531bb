"""The script's arguments: as typed, but for the few changes that the start line shows."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from tpython.command import shell
from tpython.model import Program, Request

PLACEHOLDER = r"(?<!\$)\{([^{}\s]+)\}"


def has_flag(args: Sequence[str], flag: str) -> bool:
    return any(arg == flag or arg.startswith(f"{flag}=") for arg in args)


def rewrite(
    request: Request, program: Program, gpu_count: int, configs: Mapping[int, str]
) -> tuple[list[str], list[str]]:
    """The arguments, and a phrase for each change. `configs` replaces some, by position."""
    args = [configs.get(at, arg) for at, arg in enumerate(request.args)]
    changes = [f"{request.args[at]} -> {frozen}" for at, frozen in configs.items()]

    if request.gpus_at is not None:
        typed = ["--gpus", *(request.gpus or ())]
        given = ["--gpus", *renumber(typed[1:], gpu_count)]
        if not (program.forwards_gpus and gpu_count):
            changes.append(f"left out {' '.join(typed)}")
        else:
            args[request.gpus_at : request.gpus_at] = given
            if given != typed:
                changes.append(f"{' '.join(typed)} -> {' '.join(given)}")
    elif program.forwards_gpus and gpu_count and not has_flag(args, "--gpus"):
        changes.append(_add(args, ["--gpus", *renumber([], gpu_count)]))

    if program.adds_wandb and not has_flag(args, "--wandb"):
        changes.append(_add(args, ["--wandb", "online"]))
    for name, values in program.included:
        before = list(args)
        change = _include(args, f"--{name}", values)
        if args != before:
            changes.append(change)
    return args, changes


def to_resume(request: Request, point: str, values: Iterable[tuple[str, str]]) -> list[str]:
    """The words of --resume_with. In a sweep's point, its `{keys}` and `{name}` are filled in."""
    import shlex

    known = dict(values, name=point) if point else {}
    words = shlex.split(request.resume_with)
    return [re.sub(PLACEHOLDER, lambda key: known.get(key[1], key[0]), word) for word in words]


def extended(request: Request, args: list[str], words: Sequence[str]) -> list[str]:
    """The arguments with more words, which a Python script gets before any `--`."""
    if words and request.kind == "each":
        return [f"{command} {shell.join(words)}" for command in args]
    at = _end_of_flags(args) if request.is_python else len(args)
    return [*args[:at], *words, *args[at:]]


def renumber(typed: Sequence[str], count: int) -> list[str]:
    """0 to count-1, in the style of what was typed."""
    numbers = [str(number) for number in range(count)]
    if len(typed) != 1:
        return numbers
    if typed[0] == "all":
        return ["all"]
    if "," in typed[0]:
        return [",".join(numbers) + ("," if typed[0].endswith(",") else "")]
    return [f"0-{count - 1}"] if "-" in typed[0] and not typed[0].startswith("GPU-") else numbers


def _end_of_flags(args: Sequence[str]) -> int:
    return args.index("--") if "--" in args else len(args)


def _add(args: list[str], words: list[str]) -> str:
    at = _end_of_flags(args)
    args[at:at] = words
    return f"added {' '.join(words)}"


def _include(args: list[str], flag: str, values: Sequence[str]) -> str:
    """Give `flag` these values wherever it stands, or add it."""
    places = [at for at in range(_end_of_flags(args)) if has_flag([args[at]], flag)]
    if not places:
        return _add(args, [flag, *values])
    for at in reversed(places):
        end = at + 1
        if args[at] == flag:
            # One value replaces one word, so that a positional argument after it survives.
            stop = min(len(args), at + 2) if len(values) == 1 else len(args)
            while end < stop and not _is_flag(args[end]):
                end += 1
        joined = args[at] != flag and len(values) == 1
        args[at:end] = [f"{flag}={values[0]}"] if joined else [flag, *values]
    return f"set {' '.join([flag, *values])}"


def _is_flag(word: str) -> bool:
    return word.startswith("-") and len(word) > 1 and word[1] not in "0123456789."
