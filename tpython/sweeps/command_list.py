"""Read a text file of shell commands, and refuse a file that is something else."""

from __future__ import annotations

import io
import re
import shutil
import subprocess
from collections.abc import Sequence
from itertools import islice

from tpython.base.errors import TpythonError, usage
from tpython.sweeps import grid
from tpython.workspace import kinds

_QUOTED = r"""\\.|\$'(?:\\.|[^'])*'|'[^']*'|"(?:\\.|[^"\\])*"|(?<=\s)(#).*"""
_OTHER_LANGUAGE = (
    r"import [\w., ]+$|from [\w.]+ import |[\w.\[\]]+ [-+*]?= "  # Python
    r"|[\w.-]+:(\s|$)|- |---$|[\[{]_|\[\S+\]$"  # YAML, JSON and INI
)
# Each line gets a shell of its own, in which these would do nothing for the others.
_SETS_UP_THE_SHELL = (
    r"((cd|export|source|\.|module (load|add)|\w*(conda|mamba) activate) [^;&|]*|\w+=[^\s;&|]*)$"
)
_SHELL_WORDS = ("cd", "exec", "exit", "export", "source", "time", "for", "if", "while", "set", ":")


def read(content: str, path: str, shell: str, *, with_extra: bool) -> list[str]:
    """The commands. If `with_extra`, arguments are going to be added to each."""
    found = re.finditer(r"(?m)^[^\S\n]*[^\s#]", content)
    grid.refuse_huge(sum(1 for _ in islice(found, grid.MOST_POINTS + 1)), path)
    numbered = enumerate(map(str.strip, io.StringIO(content, "\n")), 1)
    lines = {at: line for at, line in numbered if line and not line.startswith("#")}
    ending = kinds.suffix(path)
    doubtful = ending in kinds.CONFIG or ending in ("py", "ipynb", "md", "csv")
    for at, line in lines.items():
        # What is left without the quoted parts shows an open quote, a comment or a continuation.
        bare = re.sub(_QUOTED, r"_\1", line)
        if re.match(_OTHER_LANGUAGE, bare) or (doubtful and not _names_a_program(bare)):
            raise _not_commands(path, at, "is no shell command")
        if re.search(r"""['"\\]""", bare):
            raise _not_commands(path, at, "leaves a quote or a backslash open")
        if re.search(r"(?<!<)<<-?\s*[A-Za-z_]", bare) and "((" not in bare:
            raise _not_commands(path, at, "is not a whole shell command")
        if len(lines) > 1 and re.match(_SETS_UP_THE_SHELL, bare.removesuffix(" _#")):
            raise usage(
                f"{path}, line {at}: each line runs in its own shell, so this has no effect.",
                "Join it to each command with &&, or do it before `tpython sweep`.",
            )
        if re.search(r"(?<![&>])&( _#)?$", bare):
            raise usage(
                f"{path}, line {at}: with its closing &, it would count as done at once.",
                "Remove the &. The lines run side by side anyway.",
            )
        if with_extra and bare.endswith(" _#"):
            raise usage(
                f"{path}, line {at}: its comment would hide the extra arguments.",
                "Move it to a line of its own.",
            )
    if (broken := _first_broken(list(lines.values()), shell)) is not None:
        raise _not_commands(path, list(lines)[broken], "is not a whole shell command")
    return list(lines.values())


def _names_a_program(bare: str) -> bool:
    word = bare.split()[0]
    return word in _SHELL_WORDS or bool(re.search(r"^\w+=|[/$]", word) or shutil.which(word))


def _first_broken(lines: Sequence[str], shell: str) -> int | None:
    """Have the shell parse each line, without running it. `;;` ends no block that a line opens."""
    if not (program := shutil.which(shell)):  # The launch says so.
        return None
    script = "".join(f"case x in x)\n{line}\n;; esac\n" for line in lines)
    parsed = subprocess.run(
        [program, "-n", "/dev/stdin"],
        input=script.encode(errors="surrogateescape"),
        capture_output=True,
        env={},
        check=False,
    )
    at = re.search(rb"(?:line |:)(\d+):", parsed.stderr)
    return min(len(lines), (int(at[1]) + 2) // 3) - 1 if parsed.returncode and at else None


def _not_commands(path: str, at: int, fault: str) -> TpythonError:
    fix = "A sweep file is TOML, with `command` and a [grid], or has a whole command on each line."
    if path.endswith(".py"):
        fix = "To run a script with several values, add them: --set lr=0.1 --set lr=0.01"
    return usage(f"{path}, line {at}: this {fault}, so nothing was run.", fix)
