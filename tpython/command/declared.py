"""Which of the flags that matter to tpython a script declares, read from its source."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import ast

_QUOTED = rb"""["']--(gpus|wandb|write_metas)["']"""
_LARGEST_SOURCE = 4 << 20


class Declared(NamedTuple):
    """How each is declared: `list`, `integer`, `switch`, `value`, `somehow`, or not at all."""

    gpus: str = ""
    wandb: str = ""
    write_metas: str = ""


def scan(files: Iterable[str]) -> Declared:
    """The first of `files` that says how a flag is declared decides."""
    found: dict[str, str] = {}
    for path in files:
        source = _source(path)
        unsettled = {name for name in Declared._fields if found.get(name, "somehow") == "somehow"}
        if quoted := unsettled.intersection(map(bytes.decode, re.findall(_QUOTED, source))):
            found |= _read(source, quoted)
            if len(found) == len(Declared._fields) and "somehow" not in found.values():
                break
    return Declared(**found)


def local_rank_flags(path: str) -> tuple[list[str], bool]:
    """The spellings of --local_rank that a script declares, and whether it reads LOCAL_RANK."""
    source = _source(path)
    names = set(map(bytes.decode, re.findall(rb"""["']--(local[-_]rank)["']""", source)))
    kinds = _read(source, names) if names else {}
    spellings = sorted(f"--{name}" for name, kind in kinds.items() if kind in ("integer", "value"))
    # To set the variable from the flag is no reading of it.
    reads = re.search(rb"""(?m)^[^#\n]*["']LOCAL_RANK["'](?!\]\s*=[^=]|\s+not\s)""", source)
    return spellings, bool(reads)


def _source(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(_LARGEST_SOURCE)
    except OSError:
        return b""


def _read(source: bytes, names: set[str]) -> dict[str, str]:
    import ast
    import warnings

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):
        # The job's Python may be newer than ours. Judge each quoted flag by the text after it.
        return {name: _kind_from_text(source, name) for name in names}
    spelled = {f"--{name}": name for name in names}

    def flag_in(node: ast.AST) -> str | None:
        text = node.value if isinstance(node, ast.Constant) else None
        return spelled.get(text) if isinstance(text, str) else None

    # A flag that is quoted only in a comment is no node, and so is not declared.
    found = {name: "somehow" for node in nodes if (name := flag_in(node))}
    for call in nodes:
        if isinstance(call, ast.Call) and re.search("arg|opt", _callee(call), re.IGNORECASE):
            keywords = {word.arg or "": ast.unparse(word.value) for word in call.keywords}
            found |= {name: _kind(keywords) for arg in call.args if (name := flag_in(arg))}
    return found


def _callee(call: ast.Call) -> str:
    """The name of what is called. A short alias such as `add` counts, given keywords."""
    name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
    return "argument" if call.keywords else str(name)


def _kind_from_text(source: bytes, name: str) -> str:
    tail = re.split(rb"""["']--%b["']""" % name.encode(), source, maxsplit=1)[1]
    call = re.split(rb"""\)\s*\n|["']--""", tail, maxsplit=1)[0].decode(errors="replace")
    return _kind(dict(re.findall(r"(\w+)\s*=\s*([^,)\s]+)", call)))


def _kind(keywords: dict[str, str]) -> str:
    action = keywords.get("action", "")
    if keywords.get("is_flag") == "True" or re.search("store_(t|f|c)|count|Boolean", action):
        return "switch"
    if keywords.get("nargs", "None").strip("'\"") not in ("None", "?"):
        return "list"
    kind = keywords.get("type") or ("int" if keywords.get("default", "").isdigit() else "")
    if re.fullmatch(r"(\w+[._])*(int|INT|IntRange\b.*)", kind):  # As in click.INT or positive_int.
        return "integer"
    return "value"
