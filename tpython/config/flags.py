"""The launch flags: one table for the command line, the settings, the help and completion."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple

from topology import cpulist
from tpython.base import units
from tpython.config.files import Table
from tpython.model import PRIORITIES, Request

GPU_CHOICES = ("gpus", "strip_gpus", "ngpus")
_PYTHONS = ("python", "conda_env")
Options = dict[str, Any]
# What parsed flags may hold when they come from a file or from another server.
FlagValues = dict[
    str, str | bool | int | float | tuple[str, ...] | tuple[tuple[str, str], ...] | None
]


class Flag(NamedTuple):
    """`parse` turns one word into a value. Its ValueError says what it expects."""

    name: str
    value: str
    parse: Callable[[str], Any]
    help: str
    takes: Literal["nothing", "one", "repeated", "gpus"] = "one"


def looks_like_gpus(word: str) -> bool:
    entry = r"(?:\d{1,6}(?:-\d{1,4})?|GPU-[0-9a-fA-F-]+)"
    return bool(re.fullmatch(rf"all|none|{entry}(?:,{entry})*,?", word, re.ASCII))


def _gpu_word(word: str) -> str:
    if not looks_like_gpus(word):
        raise ValueError("GPUs, such as 0 1 2, 0,1, 0-3, a GPU- UUID, all or none")
    return word


def _truth(word: str) -> bool:
    if word.lower() not in ("0", "1", "true", "false"):
        raise ValueError("0 or 1")
    return word.lower() in ("1", "true")


def at_least(least: int, most: int = 1_000_000) -> Callable[[str], int]:
    def parse(word: str) -> int:
        if not (
            word.isascii() and word.isdigit() and len(word) < 20 and least <= int(word) <= most
        ):
            raise ValueError(f"a whole number from {least} to {most:,}")
        return int(word)

    return parse


def line(word: str) -> str:
    """Text that may end up in a header or a table."""
    if not word or any(char < " " or "\x7f" <= char <= "\x9f" for char in word):
        raise ValueError("one line of text, without control characters")
    return word


def _path(word: str) -> str:
    if not word or "\0" in word:
        raise ValueError("a path")
    return word


def _cpu_range(word: str) -> str:
    try:
        if word in ("parse_gpus", "none") or cpulist.parse(word):
            return word
    except ValueError:
        pass
    raise ValueError("parse_gpus, none, or a CPU list such as 0-5,64-69")


def _gpu_mem(word: str) -> int | str:
    try:
        if size := word if word == "auto" else units.parse_size(word):
            return size
    except ValueError:
        pass
    raise ValueError("auto, or a size with a unit, such as 6G or 500M")


def limit(word: str) -> float:
    if not (seconds := units.parse_time(word)):
        raise ValueError("a time above zero, such as 45m")
    return seconds


def _variable(word: str) -> str:
    name = word.partition("=")[0]
    if not (name.isascii() and name.isidentifier()) or "\0" in word:
        raise ValueError("NAME or NAME=VALUE")
    return word


def _words(word: str) -> str:
    import shlex

    try:
        if shlex.split(line(word)):
            return word
    except ValueError:
        pass
    raise ValueError("one line of arguments, quoted as for a shell, such as '--resume last.pt'")


def _sbatch(word: str) -> str:
    if not line(word).startswith("-"):
        raise ValueError("an option of sbatch, as in --sbatch=--mail-type=END")
    return word


def switch(name: str, text: str) -> Flag:
    return Flag(name, "", _truth, text, "nothing")


def _toggle(name: str, text: str) -> Flag:
    return Flag(name, "0|1", _truth, text)


def _choice(name: str, choices: tuple[str, ...], text: str) -> Flag:
    def parse(word: str) -> str:
        if word not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return word

    return Flag(name, "|".join(choices), parse, text)


GROUPS: dict[str, tuple[Flag, ...]] = {
    "GPUs and CPUs": (
        Flag("gpus", "G...", _gpu_word, "these GPUs: 0 1, 0-3, a UUID, all, none", "gpus"),
        Flag("ngpus", "N", at_least(0, 1024), "any N free GPUs (default: one a rank)"),
        Flag("gpu_type", "TEXT", line, "only GPUs whose name holds TEXT"),
        _toggle("forward_gpus", "whether the script is given --gpus"),
        switch("force", "run although a GPU is busy or unchecked"),
        Flag("ddp", "N", at_least(1, 1024), "N ranks; what tpython_ddpN means"),
        _choice("launcher", ("torchrun", "direct"), "direct starts the ranks without torchrun"),
        Flag("cpus", "N", at_least(1), "only N CPUs; with --slurm, on each node"),
    ),
    "Code and environment": (
        _choice("cwd", ("project", "copy"), "run in the project (the default) or in a copy of it"),
        switch("fresh_code", "use today's code although saved code exists"),
        Flag("code", "ID", line, "run on that job's saved code"),
        Flag("python", "PATH", _path, "this interpreter, or that of this environment"),
        Flag("env", "NAME[=VALUE]", _variable, "set or pass on this variable", "repeated"),
        Flag("workdir", "DIR", _path, "as if started from DIR"),
        Flag("conda_env", "NAME", line, "as if that environment were active"),
    ),
    "Output": (
        switch("basic", "print the equivalent command line, and stop"),
        Flag("name", "NAME", line, "a label, which other users see"),
        switch("quiet", "no start and end lines"),
        Flag("log_file", "FILE", _path, "append the log here"),
        Flag("notify", "URL", line, "an Apprise URL to tell of the outcome", "repeated"),
    ),
    "Waiting, packing and stopping": (
        switch("wait", "wait here until the GPUs are free"),
        switch("queue", "print an id; run later in the background"),
        _choice("priority", PRIORITIES, "order among your own jobs"),
        switch("hold", "queue it, but not until released"),
        Flag("after", "ID", line, "only after that job or sweep has succeeded", "repeated"),
        Flag("after_any", "ID", line, "only after it has ended, however", "repeated"),
        Flag("reservation", "ID", line, "on the GPUs of that reservation of yours"),
        Flag("gpu_mem", "SIZE|auto", _gpu_mem, "share a GPU by declared or measured memory"),
        Flag("per_gpu", "N", at_least(1), "share a GPU among N jobs"),
        switch("preemptible", "queue it; use any idle GPU, and give way to other jobs"),
        Flag("retries", "N", at_least(0), "run again after a failure"),
        Flag("resume_with", "'WORDS'", _words, "more arguments at every start but the first"),
        Flag("kill_after", "T", limit, "stop the job after T"),
        Flag("kill_silent", "T", limit, "fail the job once it has printed nothing for T"),
        Flag("grace", "T", units.parse_time, "time between TERM and KILL (default 30s)"),
    ),
    "Other servers": (
        Flag("host", "NAME|any", line, "on that server, or on one of several that has room"),
    ),
    "SLURM": (
        switch("slurm", "submit to SLURM, and print the job's id"),
        Flag("time", "T", limit, "the time limit"),
        Flag("nodes", "N", at_least(1), "nodes; --ddp and --ngpus count per node"),
        Flag("mem", "SIZE", units.parse_size, "memory on each node"),
        Flag("partition", "NAME", line, "as for sbatch"),
        Flag("account", "NAME", line, "as for sbatch"),
        Flag("qos", "NAME", line, "as for sbatch"),
        Flag("constraint", "TEXT", line, "as for sbatch, or one of the site's names"),
        Flag("nodelist", "NODES", line, "as for sbatch"),
        Flag("exclude", "NODES", line, "as for sbatch"),
        Flag("comment", "TEXT", line, "as for sbatch"),
        Flag("requeue", "N", at_least(0), "warn before the limit; requeue up to N times"),
        Flag("sbatch", "ARG", _sbatch, "any other sbatch option: --sbatch=--nice", "repeated"),
    ),
    "From TaskSet.py": (
        Flag("strip_gpus", "G...", _gpu_word, "as --gpus, never handed to the script", "gpus"),
        Flag(
            "cpu_range",
            "parse_gpus|none|LIST",
            _cpu_range,
            "the GPUs' cores, no pinning, or these CPUs",
        ),
        _toggle("new_dir", "freeze the code (default 1)"),
        _toggle("remove_temp_dir", "0 leaves a folder with the job's code (default 1)"),
        _choice("shell", ("bash", "zsh"), "take the environment from its rc file"),
        _toggle("query_metas", "ask for --write_metas metadata (default 1)"),
        _toggle("try_add_wandb", "add --wandb online to meta_scripts (default 1)"),
        switch("taskset_debug", "print the whole script, and stop"),
        Flag("taskset_scripts_dir", "DIR", _path, "save the run's script here"),
        _toggle("allow_on_slurm", "run here, on a SLURM node (default 0)"),
    ),
}
FLAGS = {flag.name: flag for group in GROUPS.values() for flag in group}
SHORT = {"cpu_range": "-c", "new_dir": "-n", "follow": "-f", "lines": "-n"}


def name_of(word: str, known: Collection[str]) -> str:
    """The name of the flag that `--a-b`, `--a_b` or `-n` spells."""
    if word.startswith("--"):
        return word[2:].replace("-", "_")
    return next((name for name in known if SHORT.get(name) == word), "")


def from_table(table: Table) -> Options:
    """The flags of a `[launch]` table."""
    table = Table(table.path, {k.replace("-", "_"): v for k, v in table.data.items()}, table.prefix)
    table.allow(FLAGS)
    options: Options = {}
    for name, given in table.data.items():
        flag = FLAGS[name]
        several = flag.takes in ("repeated", "gpus")
        values = given if several and isinstance(given, list) else [given]
        if flag.takes == "gpus" and isinstance(given, str):
            values = given.split()
        try:
            if not values or any(isinstance(value, (list, dict)) for value in values):
                raise ValueError("one value or more" if several else "a single value")
            parsed = tuple(flag.parse(str(value)) for value in values)
            if isinstance(parsed[0], str) and isinstance(values[0], bool):
                raise ValueError("a string")
        except ValueError as error:
            raise table.wrong(name, str(error)) from None
        options[name] = parsed if several else parsed[0]
    if len(chosen := [name for name in GPU_CHOICES if name in options]) > 1:
        raise table.wrong(chosen[1], f"left out when {chosen[0]} is set")
    return options


def overlay(*layers: Options) -> Options:
    """Later layers win. One way to choose GPUs, a Python or how to wait replaces the others."""
    merged: Options = {}
    for layer in layers:
        for rivals in (GPU_CHOICES, ("queue", "wait"), ("basic", "taskset_debug"), _PYTHONS):
            if any(name in layer for name in rivals):
                merged = {name: value for name, value in merged.items() if name not in rivals}
        merged |= layer
    return merged


def changed(request: Request, asked: Options) -> Request:
    """The request with these flags. One way of choosing GPUs replaces the others."""
    fields = {name: value for name, value in asked.items() if name in Request._fields}
    if request.strip_gpus is not None and "gpus" in fields:
        fields["strip_gpus"] = fields.pop("gpus")
    if not fields.keys().isdisjoint(GPU_CHOICES):
        fields = dict.fromkeys(GPU_CHOICES) | fields
    return request._replace(**fields)
