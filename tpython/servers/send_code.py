"""Choose the code that travels to another server, and send it what it lacks."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from tpython.base import files as disk
from tpython.base import paths, text
from tpython.base.errors import TpythonError, usage
from tpython.jobs import private_files
from tpython.launch import check_program
from tpython.model import Context, Request
from tpython.servers import messages
from tpython.servers.ssh.wire import MOST_FILE_BYTES
from tpython.workspace import choose, configs, freeze, git, snapshot
from tpython.workspace.configs import named_inputs

if TYPE_CHECKING:
    from tpython.servers.ssh.connection import Connection


class ProjectCode(NamedTuple):
    """`files` goes by the path under the root. A config that the arguments name also goes by the
    path that was typed, which then starts with `/` or `./`.
    """

    root: str
    commit: str = ""
    dirty: bool = False
    is_todays: bool = True
    withheld: tuple[str, ...] = ()  # What stays here.
    modes: dict[str, int] = {}  # noqa: RUF012
    files: Mapping[str, bytes] = {}


def of_job(job_id: int) -> ProjectCode:
    """A job's saved code. The root is empty if it ran without frozen code."""
    from tpython.jobs import records, saved_code, submissions

    job = f"job {text.job_label(job_id)}"
    submission = submissions.of(records.read(job_id))
    if not submission.workspace:
        return ProjectCode("")
    saved = saved_code.to_restore(submission, job)
    if not saved.snapshot or (taken := snapshot.read(saved.snapshot)).missing():
        fix = "Add --fresh_code to run today's code."
        raise TpythonError(f"the code of {job} is no longer kept whole.", fix)
    sources = taken.copies()
    staying = private_files.held_back_of_saved(saved.root, sources, submission.context)
    code = ProjectCode(saved.root, saved.commit, saved.dirty, False, tuple(staying))
    return _with_files(code, sources)


def check_names(names: Iterable[str], server: str) -> None:
    """Only a named config may lie outside the root."""
    for name in names:
        if "\0" in name or (".." in name.split("/") and not name.startswith("./")):
            raise TpythonError(f"the code that {server} sent has a file outside the project.")


def of_project(requests: Iterable[Request], context: Context) -> ProjectCode:
    """Today's code for these jobs."""
    cwd, scripts, named = context.cwd, dict[str, None](), dict[str, str]()
    root, wide, seen = "", False, set()
    for request in requests:
        if request.target not in seen:
            seen.add(request.target)
            script = check_program.script_of(request, cwd)
            scripts |= {script: None} if script else {}
            if not root:
                root, wide = freeze.find_root(cwd, script if request.kind == "script" else "")
        named |= _named_configs(() if request.kind == "each" else request.args, cwd)
    listing, head, has_edits = git.tracked(root), git.head(root), git.has_edits(root)
    tracked = frozenset(os.fsdecode(listing().output).split("\0")[:-1])
    inside = tuple(script for script in scripts if paths.inside(script, root))
    rules = freeze.rules_for(freeze.Source(root, wide, inside), context.settings, tracked)
    choice = choose.choose(root, rules)
    names = [*choice.files, *choice.keys, *_in_linked_folders(root, choice, rules)]
    sources = {name: f"{root}/{name}" for name in names} | named
    held = private_files.held_back(root, sources, tracked, context)
    staying = [name for name in held if name not in rules.needed]
    untracked = [name for name in choice.files if name.endswith(".py") and name not in tracked]
    new_code = bool(set(untracked) - git.ignored(root, untracked))
    code = ProjectCode(root, head(), has_edits() or new_code, withheld=tuple(staying))
    return _with_files(code, sources)


def _named_configs(args: Collection[str], cwd: str) -> dict[str, str]:
    present = set(configs.present(list(args), cwd))
    typed = named_inputs(list(args), configs.ENDINGS) if present else {}
    return {
        os.path.join(".", typed[at][1]): path
        for at, (_, path) in (configs.named(list(args), cwd) if present else {}).items()
        if path in present
    }


def _in_linked_folders(root: str, choice: choose.Choice, rules: choose.Rules) -> list[str]:
    """The source behind links to folders, which arrives as plain files."""
    found = choose.outside_root(root, choice.other_links, {}, rules)
    names = []
    for link in choice.other_links[:200]:
        real = os.path.realpath(f"{root}/{link}")
        if real in found:
            names += [f"{link}/{name}" for name in found[real].files]
        elif real.startswith(f"{root}/") and os.path.isdir(real):
            prefix = f"{os.path.relpath(real, root)}/"
            own = (name for name in choice.files if name.startswith(prefix))
            names += [f"{link}/{n.removeprefix(prefix)}" for n in own if n.endswith(".py")]
    return names


def _with_files(code: ProjectCode, sources: dict[str, str]) -> ProjectCode:
    files, modes, total, withheld = {}, {}, 0, set(code.withheld)
    for name, path in sources.items():
        if name in withheld:
            continue
        with suppress(FileNotFoundError, PermissionError), open(path, "rb", buffering=0) as file:
            info = os.fstat(file.fileno())
            if (total := total + info.st_size) > MOST_FILE_BYTES:
                raise usage(
                    f"the code to send is over 1 GiB, at {name}.",
                    "Copy data with rsync, and leave it out of [workspace] copy.",
                )
            files[name], modes[name] = file.readall(), info.st_mode & 0o777
    return code._replace(files=files, modes=modes)


def digest(content: bytes, mode: int) -> str:
    return f"{hashlib.sha256(content).hexdigest()[:20]}{mode & 0o777:o}"


def offer(code: ProjectCode, root_there: str) -> messages.Offer:
    digests = {name: digest(content, code.modes[name]) for name, content in code.files.items()}
    inode = info.st_ino if (info := disk.look(code.root)) else 0
    return messages.Offer(
        root_there, digests, code.withheld, code.commit, code.dirty, code.is_todays, inode
    )


def send(line: Connection, call: partial[Any], code: ProjectCode | None) -> None:
    """Send a request, and if it offers `code`, then the files that the server says it lacks."""
    line.request(call)
    if code:
        files = {n: code.files[n] for n in line.expect(messages.Lacking).names if n in code.files}
        line.send(messages.Files({name: code.modes[name] for name in files}, files))
