"""Say how two runs differ, or one run's code from today's. Between runs, secrets are hidden."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tpython.base import environment, text
from tpython.base.errors import TpythonError
from tpython.command import shell
from tpython.config import flags
from tpython.control.ids import JobSelection
from tpython.jobs import notify, saved_code, submissions, sweep_records
from tpython.jobs.records import Job
from tpython.jobs.submissions import Submission
from tpython.model import Request
from tpython.workspace import choose, kinds

_HIDDEN = "(hidden)"
_OF_THE_SHELL = ("_", "SHLVL", "OLDPWD", "PWD")
_ASSIGNMENT = r"""([\w.-]+)(["']?(?:: ?str)?\]?[ \t]*[:=][ \t]*)("[^"\n]*"|'[^'\n]*'%s)"""


class ComparedRun(NamedTuple):
    """What is compared of a job. `no_code` says why it has no `files`, if it has none."""

    id: int
    arguments: dict[str, str]
    variables: dict[str, str]
    files: Mapping[str, bytes] = {}
    root: str = ""
    no_code: str = ""
    command_digest: str = ""  # It differs also where `arguments` hides a value.


def run_of(selection: JobSelection) -> ComparedRun:
    job = selection.one_job("diff")
    submission, label = submissions.of(job), text.job_label(job.id)
    run = ComparedRun(job.id, _arguments(job, submission), _variables(submission), {})
    run = run._replace(command_digest=sweep_records.digest(*job.request.command))
    try:
        root = saved_code.to_restore(submission, f"job {label}").root
        return run._replace(files=saved_code.read(submission), root=root)
    except FileNotFoundError:
        return run._replace(no_code=f"the code of job {label} is no longer kept whole.")
    except TpythonError as error:
        return run._replace(no_code=error.cause)


def with_today(run: ComparedRun) -> Iterator[bytes]:
    saved, root = dict(run.files), run.root
    changes: dict[str, tuple[bytes | None, bytes | None]] = dict(
        saved_code.differences(saved, root)
    )
    for name in set(choose.choose(root, choose.Rules()).files).difference(saved):
        if name.endswith(".py"):
            with open(f"{root}/{name}", "rb") as file:
                changes[name] = (None, file.read())
    for name, (then, now) in sorted(changes.items()):
        yield from _patch(name, then, now)


def two_runs(one: ComparedRun, other: ComparedRun) -> Iterator[bytes]:
    yield from _section("arguments", one.arguments, other.arguments)
    look_alike = one.arguments["command"] == other.arguments["command"]
    if look_alike and one.command_digest != other.command_digest:
        yield b"the commands differ in a value that is hidden as a secret\n"
    yield from _section("environment", one.variables, other.variables)
    if why := one.no_code or other.no_code:
        text.say(f"{why} So the code is not compared.")
        return
    then, now = one.files, other.files
    for name in sorted(name for name in {*then, *now} if then.get(name) != now.get(name)):
        sides = [_without_secrets(name, files.get(name)) for files in (then, now)]
        if sides[0] == sides[1] or kinds.is_secret(os.path.basename(name)):
            yield f"{text.printable(name)} differs in a secret\n".encode()
        else:
            yield from _patch(name, *sides)


def _section(title: str, one: Mapping[str, str], other: Mapping[str, str]) -> Iterator[bytes]:
    if differing := [name for name in {**one, **other} if one.get(name) != other.get(name)]:
        yield f"{title}:\n".encode()
    for name in differing:
        for sign, side in (("-", one), ("+", other)):
            if name in side:
                yield os.fsencode(f"{sign} {text.printable(side[name])}\n")


def _arguments(job: Job, submission: Submission) -> dict[str, str]:
    request = job.request
    lines = {
        "command": " ".join(masked([*request.python_flags, *request.command])),
        "cwd": f"in {submission.context.cwd}",
    }
    for name in flags.FLAGS:
        value = getattr(request, name)
        if value != Request._field_defaults[name] and not (job.point and name == "name"):
            words = value if isinstance(value, tuple) else [value]
            lines[name] = " ".join([f"--{name}", *masked(list(map(str, words)))])
    return lines


def masked(words: Sequence[str]) -> list[str]:
    """The words, quoted, with `--api_key X`, `token=X` and passwords in URLs hidden."""
    shown = []
    for before, word in zip(["", *words], words, strict=False):
        follows = before.startswith("-") and "=" not in before and not word.startswith("--")
        secret = follows and environment.is_secret(before.replace("-", "_"), word)
        shown.append(_HIDDEN if secret else shell.quote(_mask_text(word, unquoted=True)))
    return shown


def _mask_text(content: str, *, unquoted: bool) -> str:
    """A value without quotes counts only if `unquoted`: in source it is an expression."""

    def hide(found: re.Match[str]) -> str:
        secret = environment.is_secret(found[1].replace("-", "_"), found[3].strip("\"'"))
        return found[1] + found[2] + _HIDDEN if secret else found[0]

    content = re.sub(r"(://[^/\s@:]*:)[^/\s@]*@", rf"\1{_HIDDEN}@", content)
    pattern = _ASSIGNMENT % (r"|[^\s,{\[\"']+" if unquoted else "")
    if unquoted:  # A shell line's flags too.
        content = re.sub(r"(--[\w-]+)( +)([^\s-]\S*)", hide, content)
    return re.sub(rf"(?<![\w.-]){pattern}", hide, content)


def _without_secrets(name: str, content: bytes | None) -> bytes | None:
    if content is None or b"\0" in content:
        return content
    words = os.fsdecode(content)
    words = notify.without_urls(words) if name.endswith(".toml") else words
    return os.fsencode(_mask_text(words, unquoted=not name.endswith(".py")))


def _variables(submission: Submission) -> dict[str, str]:
    plain, secret = environment.split_secrets(submission.context.env)
    shown = {name: _mask_text(value, unquoted=True) for name, value in plain.items()}
    shown |= dict.fromkeys([*secret, *submission.secret_names], _HIDDEN)
    return {name: f"{name}={shown[name]}" for name in sorted(shown) if name not in _OF_THE_SHELL}


def _patch(path: str, then: bytes | None, now: bytes | None) -> list[bytes]:
    name = text.printable(path).encode()
    if b"\0" in (then or b"") + (now or b""):
        return [b"Binary file %b differs\n" % name]
    sides = [(content or b"").splitlines(keepends=True) for content in (then, now)]
    labels = [
        b"/dev/null" if content is None else side + name
        for content, side in ((then, b"a/"), (now, b"b/"))
    ]
    lines = difflib.diff_bytes(difflib.unified_diff, sides[0], sides[1], labels[0], labels[1])
    return [
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"
        for line in lines
    ]
