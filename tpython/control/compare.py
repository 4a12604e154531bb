"""Say how two runs differ, or one run's code from today's. Secrets are hidden."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tpython.base import secrets, text
from tpython.base.errors import TpythonError
from tpython.command import shell
from tpython.config import flags
from tpython.control.ids import JobSelection
from tpython.jobs import private_files, saved_code, submissions, surroundings
from tpython.jobs.records import Job
from tpython.jobs.submissions import Submission
from tpython.jobs.surroundings import Surroundings
from tpython.model import Request
from tpython.workspace import choose

_OF_THE_SHELL = ("_", "SHLVL", "OLDPWD", "PWD")


class ComparedRun(NamedTuple):
    """What is compared of a job. `no_code` says why it has no `files`, if it has none."""

    id: int
    arguments: dict[str, str]
    variables: dict[str, str]
    files: Mapping[str, bytes] = {}
    root: str = ""
    no_code: str = ""
    # Its surroundings, and what they would be today.
    then: Surroundings | None = None
    today: Surroundings | None = None


def run_of(selection: JobSelection) -> ComparedRun:
    job = selection.one_job("diff")
    submission, label = submissions.of(job), text.job_label(job.id)
    run = ComparedRun(job.id, _arguments(job, submission), _variables(submission), {})
    context = submission.context._replace(env=submission.context.env | secrets.split(os.environ)[1])
    today = surroundings.now(job.program.python, context, submission.workspace)
    run = run._replace(then=surroundings.of(job), today=today)
    try:
        root = saved_code.to_restore(submission, f"job {label}").root
        return run._replace(files=saved_code.read(submission), root=root)
    except FileNotFoundError:
        return run._replace(no_code=f"the code of job {label} is no longer kept whole.")
    except TpythonError as error:
        return run._replace(no_code=error.cause)


def with_today(run: ComparedRun) -> Iterator[bytes]:
    yield from _not_frozen(run.then, run.today)
    saved, root = dict(run.files), run.root
    changes: dict[str, tuple[bytes | None, bytes | None]] = dict(
        saved_code.differences(saved, root)
    )
    for name in set(choose.choose(root, choose.Rules()).files).difference(saved):
        if name.endswith(".py"):
            with open(f"{root}/{name}", "rb") as file:
                changes[name] = (None, file.read())
    for name, (then, now) in sorted(changes.items()):
        yield from _change(name, then, now)


def two_runs(one: ComparedRun, other: ComparedRun) -> Iterator[bytes]:
    yield from _section("arguments", one.arguments, other.arguments)
    if secrets.HIDDEN in one.arguments["command"]:
        text.say("the secret values in the commands are not compared.")
    yield from _section("environment", one.variables, other.variables)
    yield from _not_frozen(one.then, other.then)
    if why := one.no_code or other.no_code:
        text.say(f"{why} So the code is not compared.")
        return
    then, now = one.files, other.files
    for name in sorted(name for name in {*then, *now} if then.get(name) != now.get(name)):
        yield from _change(name, then.get(name), now.get(name))


def _not_frozen(one: Surroundings | None, other: Surroundings | None) -> Iterator[bytes]:
    for change in surroundings.changes(one, other):
        yield os.fsencode(f"changed: {text.printable(change)}\n")


def _section(title: str, one: Mapping[str, str], other: Mapping[str, str]) -> Iterator[bytes]:
    if differing := [name for name in {**one, **other} if one.get(name) != other.get(name)]:
        yield f"{title}:\n".encode()
    for name in differing:
        for sign, side in (("-", one), ("+", other)):
            if name in side:
                yield os.fsencode(f"{sign} {text.printable(side[name])}\n")


def _arguments(job: Job, submission: Submission) -> dict[str, str]:
    request = job.without_secrets().request
    lines = {
        "command": shell.join([*request.python_flags, *request.command]),
        "cwd": f"in {submission.context.cwd}",
    }
    for name in flags.FLAGS:
        value = getattr(request, name)
        if value != Request._field_defaults[name] and not (job.point and name == "name"):
            words = value if isinstance(value, tuple) else [value]
            lines[name] = shell.join([f"--{name}", *map(str, words)])
    return lines


def _change(name: str, then: bytes | None, now: bytes | None) -> list[bytes]:
    sides = [content and private_files.without_secrets(name, content) for content in (then, now)]
    if sides[0] == sides[1] or secrets.is_key_file(os.path.basename(name)):
        return [f"{text.printable(name)} differs in a secret\n".encode()]
    return _patch(name, *sides)


def _variables(submission: Submission) -> dict[str, str]:
    shown, secret = secrets.split(submission.context.env)
    shown |= dict.fromkeys([*secret, *submission.secret_names], secrets.HIDDEN)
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
