"""Bring what earlier releases stored to today's format. No other code knows an older one.

Version 1 is release 0.1's, and version 2 is release 0.2's. To change a format, add a step to one
of the three lists at the end. A step finds out from the data whether it has anything to do, since
the migration may be killed at any point and is then run again.
"""

from __future__ import annotations

import copy
import glob
import marshal
import os
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache

from tpython.base import files, locks, paths, store, text, typed_json
from tpython.base.errors import TpythonError
from tpython.base.store import Json
from tpython.config import flags
from tpython.jobs import cause, changes, lifecycle, records, submissions, sweep_records
from tpython.jobs.records import Job
from tpython.model import Program, Request
from tpython.workspace import configs, in_place, kinds, shared_files, snapshot
from tpython.workspace.in_place import Frozen, Listing


def run() -> None:
    """Raises OSError. The store is marked as done once no job of an earlier release runs."""
    # This file is there already, so the lock needs no room on a full disk.
    lock = locks.open_file(f"{paths.home()}/last_id")
    try:
        locks.take(lock, wait=True, byte=1)
        if not os.path.exists(paths.migrated_mark()) and _migrate():
            files.attempt(files.write, paths.migrated_mark())
    finally:
        locks.release(lock)


def _migrate() -> bool:
    """Returns False if some jobs must be left for later."""
    done = True
    if old := list(_old_submissions()):
        changes.replace_other_build()  # An old dispatcher would pass over the new records.
        changes.revive()  # Ours waits for us.
    for token in old:
        try:
            done &= _migrate_submission(token)
        except store.UnreadableError as error:
            text.say(str(error))
    for step in _STORE_STEPS:
        step()
    return done


def _submission_path(token: str) -> str:
    return f"{paths.submission(token)}/submission.json"


def _old_submissions() -> Iterator[str]:
    for token in paths.names_in(f"{paths.home()}/submissions"):
        with suppress(FileNotFoundError, NotADirectoryError, store.UnreadableError):
            if store.version_of(_submission_path(token)) < store.VERSION:
                yield token


def _migrate_submission(token: str) -> bool:
    """Its new version is written last, and only if all of its jobs have been done."""
    path = _submission_path(token)
    submission = store.read(path)
    with store.understanding(path):
        for step in _SUBMISSION_STEPS:
            step(submission)
        jobs_done = [_migrate_job(job_id, submission) for job_id in _ids(submission)]
    version = store.VERSION if all(jobs_done) else store.version_of(path)
    store.write(path, submission | {"version": version})
    return all(jobs_done)


def _ids(submission: Json) -> range:
    return range(first := submission.get("first_id", 0), first + submission.get("size", 1))


def _migrate_job(job_id: int, submission: Json) -> bool:
    """Returns False if an old keeper owns the job, and will write its record once more."""
    path, host = f"{paths.job(job_id)}/job.json", submission.get("host", "")
    lock = lifecycle.lock(job_id, host)
    if lock is None and os.path.exists(records.marker(job_id, host)):
        return False
    try:
        # A record that is missing or damaged is reported by the verb that needs it.
        with suppress(FileNotFoundError, store.UnreadableError), store.understanding(path):
            job = copy.deepcopy(before := store.read(path))
            for step in _JOB_STEPS:
                step(job, submission)
            if job != before:
                store.write(path, job)
    finally:
        if lock is not None:
            locks.release(lock)
    return True


def _archive_to_snapshot(submission: Json) -> None:
    """Version 1 saved each run's code as `code/DIGEST.tar`."""
    digest = files.read_if_there(f"{paths.submission(submission['token'])}/code").decode().strip()
    archive, workspace = f"{paths.home()}/code/{digest}.tar", submission.get("workspace")
    if workspace and not workspace.get("snapshot") and os.path.exists(archive):
        workspace["snapshot"] = _snapshot_of(archive, workspace["root"])


@cache
def _snapshot_of(archive: str, root: str) -> str:
    import tarfile

    with snapshot.locked(), snapshot.scratch_folder() as scratch:
        staged: dict[str, str] = {}
        try:
            with tarfile.open(archive) as members:
                for member in members:
                    if content := members.extractfile(member):
                        # A config from outside the root has its absolute path after `named`.
                        name = re.sub("^(code/|named)", "", member.name)
                        staged[name] = f"{scratch}/{len(staged)}"
                        files.write(staged[name], content.read(), mode=member.mode | 0o600)
        except tarfile.TarError:
            raise store.damaged(archive) from None
        made = snapshot.assemble(snapshot.Snapshot("", root, {}), {}, {}, staged)
    os.utime(made.folder, (os.path.getmtime(archive),) * 2)  # The oldest code is pruned first.
    return made.name


def _index_for_library(submission: Json) -> None:
    """Version 2's workspaces had an index for a hook in the job's Python."""
    for path in glob.glob(f"{glob.escape(paths.workspaces())}/{submission['token']}*/index"):
        if os.path.exists(f"{os.path.dirname(path)}/{in_place.INDEX}"):
            continue
        try:
            old = marshal.loads(files.read(path))
        except (EOFError, ValueError):
            continue  # The job will stop, and name its damaged workspace.
        frozen = {
            name: Frozen(snapshot.Entry._make([*entry[:5], ""]), entry[5], old["taken"])
            for name, entry in old["files"].items()
        }
        named: set[str] = set()
        for job_id in _ids(submission):
            with suppress(FileNotFoundError, store.UnreadableError):
                args = store.read(f"{paths.job(job_id)}/job.json")["request"].get("args", ())
                named.update(
                    p for _, p in configs.named(args, submission["context"]["cwd"]).values()
                )
        shared_files.follow([name for name in frozen if kinds.suffix(name) not in kinds.CODE])
        known = (old["searched"], old["left_out"], named, old["after"], old["parent"])
        listing = Listing(old["root"], old["taken"], frozen, *known)
        in_place.write_index(os.path.dirname(path), listing)


def _mark_writers() -> None:
    """Version 2 kept a record under `writes/` for each file that jobs had written."""
    for name in paths.names_in(folder := f"{paths.home()}/writes"):
        with suppress(EOFError, ValueError, KeyError, TypeError):
            record = marshal.loads(files.read(f"{folder}/{name}"))
            for job, moment in record["jobs"].items():
                shared_files.mark(record["path"], job, moment)
    paths.remove_tree(folder)


def _move_sender_to_context(submission: Json) -> None:
    """Version 2 kept a sent job's directory and Python among the flags of each job."""
    with suppress(FileNotFoundError, store.UnreadableError):
        request = store.read(f"{paths.job(submission['first_id'])}/job.json")["request"]
        submission["context"] |= {
            key: request[key] for key in ("origin", "python") if key in request
        }


def _add_cause(job: Json, _submission: Json) -> None:
    """Version 1 recorded no cause of a failure."""
    if job.get("state") == "failed" and job.get("exit_code") and not job.get("reason"):
        job["cause"] = job.get("cause") or cause.from_log(
            typed_json.decode(Job, job), job["exit_code"]
        )


def _add_values(job: Json, submission: Json) -> None:
    """Version 1 kept a point's values only in the sweep's stored file."""
    if job.get("point") and not job.get("values"):
        values = _values_of_points(submission["sweep"]).get(job["point"])
        if values:
            job["values"] = values


@cache
def _values_of_points(sweep: str) -> dict[str, object]:
    from tpython.sweeps import file, grid

    found: dict[str, object] = {}
    for path in _json_files("sweeps"):
        with suppress(TpythonError, KeyError):
            record = store.read(path)
            for run in record["runs"].values() if record["name"] == sweep else ():
                choice = grid.overrides_of(run["options"], ())
                for point in file.read(run["text"], run["file"], choice).points():
                    found[point.name] = point.values
    return found


def _add_inputs(job: Json, submission: Json) -> None:
    """Versions 1 and 2 counted a point's success whatever had changed since."""
    if not job.get("point") or "inputs" in job:
        return
    from tpython.sweeps import grid, inputs

    old = typed_json.decode(Job, job)
    own = submissions.as_seen_by(old, typed_json.decode(submissions.Submission, submission))
    root, variant = _places_of_points().get(old.id, (own.context.cwd, ""))
    words = shlex.split(old.request.args[-1]) if variant and old.request.kind == "each" else None
    words = words or list(old.request.args)
    endings = (words[at:] for at in range(len(words)))
    extra = next((end for end in endings if sweep_records.variant(end) == variant), [])
    workspace = own.workspace and own.workspace._replace(restored=own.workspace.snapshot)
    reader = inputs.InputReader(root, [workspace] if workspace and workspace.restored else [], ())
    found = reader.of(_as_read_today(old.request), own.context.cwd, dict(old.values), extra)
    for name in found:  # Without the saved code, only its time says that a config is the same.
        about = files.look(os.path.join(root, name))
        if about and not reader.copies and about.st_mtime > (old.ended or old.submitted):
            found[name] = "unknown"
    starts = (old.point[:at] for at, char in enumerate(old.point) if char == "_")
    named = (start for start in starts if grid.name_of(dict(old.values), start) == old.point)
    job |= {"inputs": list(found.items()), "extra_args": extra, "collection": next(named, "")}


def _as_read_today(request: Request) -> Request:
    """Versions 1 and 2 took a line of torchrun for that of any program or module."""
    from tpython.command import split, torchrun

    with suppress(TpythonError):
        if request.kind == "exec":
            return flags.changed(request, split.split_exec(["--", *request.command], request.ddp))
        if request.target in torchrun.MODULES:
            return flags.changed(request, split.split_launch(request.command))
    return request


@cache
def _places_of_points() -> dict[int, tuple[str, str]]:
    """For each point's latest job, its sweep's root and its set of extra arguments."""
    return {
        job_id: (record.root, variant)
        for record in sweep_records.every()
        for variant, jobs in record.points.items()
        for job_id in jobs.values()
    }


def _complete_sweeps() -> None:
    """Versions 1 and 2 had no `source`, and the id 0 for a success that `clean` had removed."""
    for found in sweep_records.every():
        with sweep_records.editing(found.name, found.root) as record:
            if not record.source.file and (run := next(iter(record.runs.values()), None)):
                _complete_sweep(record, run)


def _complete_sweep(record: sweep_records.SweepRecord, run: Json) -> None:
    from tpython.sweeps import file, grid, inputs, review

    known, reader, rows = {}, inputs.InputReader(record.root, (), ()), []
    with suppress(TpythonError, KeyError):
        sweep = file.read(run["text"], run["file"], grid.overrides_of(run["options"], ()))
        record = record._replace(source=review.source_of(sweep))
        known = {point.name: point for form in sweep.forms() or [sweep] for point in form.points()}
    removed = [(jobs, name) for jobs in record.points.values() for name in jobs if not jobs[name]]
    # Their ids are lost, so they get negative ones. Plain runs count as the oldest.
    removed.sort(key=lambda pair: pair[0] is not record.points.get(""))
    for (jobs, name), job_id in zip(removed, range(-len(removed), 0), strict=True):
        job = Job(job_id, "", "", Request(), Program(), "succeeded", point=name)
        with suppress(TpythonError, KeyError):
            request, values = flags.changed(Request(), known[name].options()), known[name].values
            command = reader.of(request, record.root, dict(values), ())[inputs.COMMAND]
            job = job._replace(request=request, values=values, inputs=((inputs.COMMAND, command),))
        jobs[name] = job_id
        rows.append(sweep_records.KeptRow(job, "", {}))
    sweep_records.keep_rows(record, rows)
    sweep_records.write(record)


def _json_files(folder: str) -> list[str]:
    top = f"{paths.home()}/{folder}"
    return [f"{top}/{name}" for name in paths.names_in(top) if name.endswith(".json")]


def _tally_held_job(job: Json, submission: Json) -> None:
    """Version 1's tally had one letter for queued and held jobs."""
    if job.get("state") == "held":
        submissions.mark(typed_json.decode(submissions.Submission, submission), job["id"], "h")


def _remove_archives() -> None:
    if os.path.isdir(folder := f"{paths.home()}/code"):
        tokens = paths.names_in(f"{paths.home()}/submissions")
        naming = (token for token in tokens if os.path.exists(f"{paths.submission(token)}/code"))
        with suppress(FileNotFoundError, store.UnreadableError):
            if all(store.version_of(_submission_path(token)) == store.VERSION for token in naming):
                os.sync()  # The snapshots are about to be the only copies.
                paths.remove_tree(folder)


def _merge_divided_sweeps() -> None:
    """Version 2 had the server of each point in `spread/`, and called this machine `local`."""
    for path in _json_files("spread"):
        with suppress(store.UnreadableError), store.understanding(path):
            old = store.read(path)
            with sweep_records.editing(old["name"], old["root"]) as record:
                for variant, where in old["points"].items():
                    own = {point: "" for point in where if where[point] == "local"}
                    record.servers.setdefault(variant, where | own)
                sweep_records.write(record)
            os.unlink(path)


def _remove_half_removed_workspaces() -> None:
    """Version 1 gave a workspace that it was removing the ending `.done`."""
    for name in paths.names_in(paths.workspaces()):
        if re.fullmatch(r"[0-9a-f]{12}(-[0-9a-f]+)?\.done", name):
            paths.remove_tree(f"{paths.workspaces()}/{name}")


# Each changes the JSON of a submission, of a job, or else any file. They run in this order.
_SUBMISSION_STEPS: list[Callable[[Json], None]] = [
    _archive_to_snapshot,
    _move_sender_to_context,
    _index_for_library,
]
_JOB_STEPS: list[Callable[[Json, Json], None]] = [
    _add_cause,
    _add_values,
    _add_inputs,
    _tally_held_job,
]
_STORE_STEPS: list[Callable[[], None]] = [
    _merge_divided_sweeps,
    _complete_sweeps,
    _mark_writers,
    _remove_archives,
    _remove_half_removed_workspaces,
]
