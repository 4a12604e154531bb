"""`tpython diff`."""

from __future__ import annotations

import difflib
import sys

from tpython.base import text
from tpython.base.errors import TpythonError
from tpython.cli import common
from tpython.command.split import split_verb
from tpython.jobs import saved_code, submissions
from tpython.workspace import choose

FLAGS = common.table_of()


def run(words: list[str]) -> int:
    job = common.one_job("diff", split_verb(words, FLAGS)[1])
    submission = submissions.read(job.submission)
    fix = f"`tpython show {job.id}` has what is known."
    root = saved_code.to_restore(submission, f"job {job.id}", fix).root
    try:
        saved = saved_code.read(submission)
    except FileNotFoundError:
        raise TpythonError(f"the code of job {job.id} is no longer kept whole.", fix) from None
    changes: dict[str, tuple[bytes | None, bytes | None]] = dict(
        saved_code.differences(saved, root)
    )
    for name in set(choose.choose(root, choose.Rules()).files).difference(saved):
        if name.endswith(".py"):
            with open(f"{root}/{name}", "rb") as file:
                changes[name] = (None, file.read())
    for name, (then, now) in sorted(changes.items()):
        sys.stdout.buffer.writelines(_patch(text.printable(name).encode(), then, now))
    if not changes:
        text.say(f"the code of job {job.id} is the same as today's.")
    return 0


def _patch(name: bytes, then: bytes | None, now: bytes | None) -> list[bytes]:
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
