"""Record and compare what a job depends on and freezing leaves out: packages, data and secrets."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from tpython.base import files, paths, secrets, store, typed_json
from tpython.base.errors import TpythonError
from tpython.command import interpreter
from tpython.jobs.records import Job
from tpython.jobs.submissions import Submission
from tpython.model import Context, Workspace
from tpython.workspace import configs, git, snapshot

_MOST_FILES = 2000
_known_folders: dict[tuple[str, int, str], list[str]] = {}  # A keeper goes on to the next point.


class Surroundings(NamedTuple):
    packages: Mapping[str, str] = {}  # Their versions.
    data: Mapping[str, str] = {}  # git's id for each tracked file that is not frozen.
    secrets: Mapping[str, str] = {}  # 16 bits of a digest, which cannot tell what the value is.


def now(python: str, context: Context, workspace: Workspace | None) -> Surroundings:
    from tpython.jobs import sweep_records

    packages: dict[str, str] = {}
    for folder in _site_folders(python, context):
        for entry in sorted(paths.names_in(folder)):
            stem, ending = os.path.splitext(entry)
            if ending in (".dist-info", ".egg-info") and "-" in stem:
                name, version = stem.split("-")[:2]
                packages.setdefault(name.lower(), version)
    hidden = secrets.split(context.env)[1]
    sums = {name: sweep_records.digest(name, value)[:4] for name, value in hidden.items()}
    return Surroundings(packages, _tracked_data(workspace) if workspace else {}, sums)


def _site_folders(python: str, context: Context) -> list[str]:
    """In the order in which Python searches them."""
    try:
        program = interpreter.locate(python, context.env, context.cwd)
    except TpythonError:
        return []
    prefix = os.path.dirname(os.path.dirname(program))
    tops = [f"{context.env.get('HOME')}/.local", f"{prefix}/local", prefix]
    if os.path.exists(f"{prefix}/pyvenv.cfg"):
        tops = [prefix]
    version = os.path.basename(os.path.realpath(program))  # As in python3.11.
    names = (version if "." in version else "python3.*", "python3")
    patterns = (f"{glob.escape(top)}/lib/{name}/*-packages" for top in tops for name in names)
    given = filter(None, context.env.get("PYTHONPATH", "").split(":"))
    own = [
        path
        for path in (os.path.join(context.cwd, p) for p in given)
        if os.access(f"{path}/", os.R_OK)
    ]
    return own + [folder for pattern in patterns for folder in glob.glob(pattern)]


def _tracked_data(workspace: Workspace) -> dict[str, str]:
    root, found = workspace.root, dict[str, str]()
    with suppress(OSError, store.UnreadableError):
        frozen = snapshot.read(workspace.snapshot).files
        for line in git.entries(git.run(root, "ls-files", "-s", "-z")):
            about, _, name = line.partition("\t")
            if name not in frozen and len(found) < _MOST_FILES:
                found[name] = about.split()[1]
        edited = git.entries(git.run(root, "ls-files", "-m", "-z")) if found else ()
        found |= {name: "edited" for name in edited if name in found}
        if small := [n for n in edited if n in found and configs.is_usable(f"{root}/{n}")]:
            ids = git.run(root, "hash-object", "--no-filters", "--", *small).decode().split()
            found.update(zip(small, ids, strict=True))
    return found


def link(job: Job, submission: Submission) -> str:
    """Give the job its record. Returns the record's path if it has yet to be written.

    The jobs of a submission share one for as long as no package is installed or removed.
    """
    if (key := (job.submission, job.context, job.program.python)) not in _known_folders:
        _known_folders[key] = _site_folders(job.program.python, submission.context)
    times = sum(about.st_mtime_ns for about in map(files.look, _known_folders[key]) if about)
    name = f"surroundings-{job.context}-{job.workspace}-{times:x}.json"
    target = f"../../submissions/{submission.token}/{name}"
    files.attempt(os.symlink, target, f"{job.folder}/surroundings.json")
    return "" if os.path.exists(path := f"{submission.folder}/{name}") else path


def record(job: Job, submission: Submission) -> None:
    with suppress(OSError):
        if path := link(job, submission):
            found = now(job.program.python, submission.context, submission.workspace)
            store.write(path, typed_json.encode(found))


def of(job: Job) -> Surroundings | None:
    with suppress(FileNotFoundError, store.UnreadableError):
        return store.load(Surroundings, f"{job.folder}/surroundings.json")
    return None


def changes(one: Surroundings | None, other: Surroundings | None) -> Iterator[str]:
    if not (one and other):
        return
    for name, value in one.secrets.items():
        if other.secrets.get(name, value) != value:
            yield f"the value of {name}"
    yield from (name for name, blob in one.data.items() if other.data.get(name, blob) != blob)
    for name in sorted({*one.packages, *other.packages}):
        then, today = (side.packages.get(name, "none") for side in (one, other))
        if then != today:
            yield f"{name} from {then} to {today}"
