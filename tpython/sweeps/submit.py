"""Submit the points of a sweep that have not succeeded yet."""

from __future__ import annotations

import glob
import os
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from itertools import chain
from typing import NamedTuple

from tpython.base import paths, secrets, store, text
from tpython.base.errors import usage
from tpython.config import flags
from tpython.config.flags import Options
from tpython.config.settings import project_root
from tpython.control.submit import SweepOptions, code_of, spec_of, submit
from tpython.jobs import notify, saved_code, submissions, sweep_records
from tpython.jobs.submissions import Submission
from tpython.jobs.sweep_records import SweepRecord
from tpython.launch import check_program, resolve
from tpython.launch.resolve import EnvKey
from tpython.model import Context, Env, JobSpec, Request, Workspace
from tpython.sweeps import changed_flags, file, grid, hydra, inputs, points, review
from tpython.sweeps.file import Point, Sweep
from tpython.sweeps.inputs import Inputs
from tpython.sweeps.review import PointState, Review

_PER_POINT = ("args", "name", "log_file", "gpus_at")
# Flags of one run, which `--resume` does not repeat.
_NOT_STORED = (
    "list",
    "again",
    "archive",
    "resume",
    "wait",
    "hold",
    "after",
    "after_any",
    "reservation",
    "notify",
    "workdir",
    "fresh_code",
    "code",
    "host",
    "env",
)


class Order(NamedTuple):
    """One run of a sweep. `given` is what `--resume` needs to repeat it."""

    sweep: Sweep
    typed: Options
    extra: tuple[str, ...]
    given: store.Json
    again: bool = False
    max_parallel: int = 0
    file_is_secret: bool = False  # It holds a secret, so it is neither frozen nor sent.
    here: str = ""  # Where it counts as typed, if not in the current directory.
    # The code to run instead of today's, and that of the points in other projects.
    saved: Workspace | None = None
    other_saved: tuple[Workspace, ...] = ()
    env: Env | None = None
    envs: dict[EnvKey, Env] | None = None  # Those of the run that is resumed.
    # For one machine's share of a sweep: its points and project, the caller's defaults and consent.
    only: frozenset[str] | None = None
    defaults: Options | None = None
    root: str = ""
    on_commit: Callable[[Submission], object] | None = None


class Submitted(NamedTuple):
    """The new jobs, the sweep's project, and how many points had no need of a job."""

    root: str
    first_id: int
    jobs: int
    succeeded: int
    active: int


def order_of(options: Options, path: str, content: str, extra: Sequence[str]) -> Order:
    """`options` are all flags of `tpython sweep`, and `content` is that of the file at `path`."""
    stored = {name: value for name, value in options.items() if name not in _NOT_STORED}
    kept, of_launch = notify.without_urls(content), (*Request._fields, *resolve.OF_SENDER)
    set_here = (word.split("=", 1) for word in options.get("env", ()) if "=" in word)
    variables = {
        f"--env {name}": sweep_records.digest(secrets.hide_value(name, value))
        for name, value in set_here
    }
    return Order(
        file.read(content, path, grid.overrides_of(options, extra)),
        {name: value for name, value in options.items() if name in of_launch},
        tuple(extra),
        {"file": os.path.abspath(path), "text": kept, "options": stored, "variables": variables},
        again=options.get("again", False),
        max_parallel=options.get("max_parallel", 0),
        file_is_secret=secrets.hide(kept) != content,
    )


def specs(order: Order, wanted: Callable[[str], bool] | None = None) -> Iterator[JobSpec]:
    """One for each point. Points that differ only in their arguments are resolved once."""
    typed, envs = order.typed | {"queue": True, "wait": False}, dict(order.envs or {})

    @lru_cache(maxsize=1024)
    def resolved(shared: tuple[tuple[str, object], ...]) -> JobSpec:
        # Without any arguments, `exec bash` would be taken for an interactive shell.
        beneath = flags.overlay(order.sweep.launch, dict(shared), {"args": ("ARGS",)})
        request, context = resolve.resolve(
            typed, order.here, beneath=beneath, inherited=order.defaults, env=order.env, envs=envs
        )
        context = _without_secret_file(order, context)
        return spec_of(request, context, _saved_code_for(order, request, context.cwd))

    for point in order.sweep.points():
        if wanted is None or wanted(point.name):
            shared = point.options()
            own = {name: shared.pop(name) for name in _PER_POINT if name in shared}
            spec = resolved(tuple(shared.items()))
            request = _request_of(point, spec, own, order)
            if words := request.resume_with:
                file.check_placeholders("--resume_with", [words], set(dict(point.values)))
            yield spec._replace(request=request, point=point.name, values=point.values)


def _saved_code_for(order: Order, request: Request, cwd: str) -> Workspace | None:
    """That of the point's own project. A project that the last run lacked has none."""
    if not (order.saved and order.envs):
        return order.saved
    deepest_first = sorted((order.saved, *order.other_saved), key=lambda code: -len(code.root))
    script = os.path.realpath(os.path.join(cwd, request.target))
    places = (script, cwd) if request.kind == "script" else (cwd,)
    holders = (code for place in places for code in deepest_first if paths.inside(place, code.root))
    return next(holders, None)


def _without_secrets(given: store.Json) -> store.Json:
    options = dict(given["options"])
    for name, value in options.items():
        if name in ("set", "only"):
            options[name] = [(key, secrets.hide_value(key, text)) for key, text in value]
        elif name == "sbatch":
            options[name] = secrets.hide_words(value)
        elif name == "resume_with":
            options[name] = secrets.hide(value)
    return given | {"text": secrets.hide(given["text"]), "options": options}


def _without_secret_file(order: Order, context: Context) -> Context:
    if not order.file_is_secret:
        return context
    linked = (*context.settings.workspace_link, glob.escape(os.path.basename(order.given["file"])))
    return context._replace(settings=context.settings._replace(workspace_link=linked))


def _request_of(point: Point, spec: JobSpec, own: Options, order: Order) -> Request:
    shared = spec.request
    request = shared._replace(**own)
    if "gpus_at" in own and any(name in order.typed for name in flags.GPU_CHOICES):
        request = request._replace(gpus_at=request.gpus_at if request.gpus else None)
    if order.sweep.leaves_folder_to_hydra:
        script = check_program.script_of(request._replace(basic=True), spec.context.cwd)
        if hydra.has_default_folder(script, spec.context.cwd):
            own_args = request.args[: len(request.args) - len(order.extra)]
            request = request._replace(
                args=(*own_args, hydra.OWN_FOLDER + point.name, *order.extra)
            )
    if log_file := request.log_file:
        log_file = os.path.normpath(os.path.join(spec.context.cwd, log_file))
        log_file = log_file.replace("{name}", point.name)
    name = own.get("name") or f"{shared.name or order.sweep.name}/{point.name}"
    return request._replace(name=name, log_file=log_file)


def review_of(order: Order, record: SweepRecord, earlier: Mapping[str, PointState]) -> Review:
    reader = _reader(order, record)
    return review.of(order.sweep, record, earlier, reader, _inputs_function(order, reader))


def _reader(order: Order, record: SweepRecord) -> inputs.InputReader:
    saved = [order.saved, *order.other_saved] if order.saved else []
    word = flags.overlay(order.sweep.launch, order.typed).get("code")
    if word and ":" not in word:
        saved = [code_of(word, record.root)]
    return inputs.InputReader(record.root, saved, record.job_ids)


def _inputs_function(order: Order, reader: inputs.InputReader) -> Callable[[Point], Inputs]:
    """Unlike `specs`, it loads no environment, and also serves a point for another server."""
    place_of = cache(lambda workdir: resolve.directory_and_settings(workdir, order.here))

    def inputs_of(point: Point) -> Inputs:
        own = point.options()
        given = flags.overlay(order.defaults or {}, order.sweep.launch, own, order.typed)
        cwd, config = place_of(given.get("workdir", ""))
        request = flags.changed(Request(), config.launch | given)
        found = reader.of(request, cwd, dict(point.values), order.extra)
        in_file = secrets.hide_words((*order.sweep.variables, *own.get("env", ())))
        return {**found, "--env": sweep_records.digest(*in_file), **order.given["variables"]}

    return inputs_of


def run(order: Order) -> Submitted:
    """Submit the points that are still to run."""
    sweep, kind = order.sweep, sweep_records.variant(order.extra)
    all_names = [point.name for point in sweep.points()]
    names = [name for name in all_names if order.only is None or name in order.only]
    if not names:
        return Submitted(order.root, 0, 0, 0, 0)
    todo = set(names[:1])
    every = specs(order, lambda name: name in todo)
    first = next(every)  # The sweep belongs to its first point's project.
    root = order.root or project_root(first.context.cwd)
    given = _without_secrets(order.given) | {
        "here": order.here or resolve.current_directory(),
        "workdir": order.typed.get("workdir", ""),
    }
    # Not so for a server's share, which the sender has reviewed, or for a resumed sweep.
    is_todays_file = order.only is None and order.envs is None
    with sweep_records.editing(sweep.name, root) as record:
        if is_todays_file:
            review.refuse_other_file(sweep, record)
        jobs, earlier = record.points.setdefault(kind, {}), points.states_of(record, kind)
        found = review_of(order, record, earlier)
        now = {name: earlier.get(name, PointState("missing")) for name in names}
        succeeded = (name for name in names if now[name].state == "succeeded")
        undone = review.no_longer_done(succeeded, found, aloud=order.only is None)
        now |= dict.fromkeys(undone, PointState("missing"))
        counts = Counter(point.state for point in now.values())
        todo = {name for name in names if is_to_run(now[name].state, again=order.again)}
        stale = [jobs[name] for name in names if now[name].state == "braked"]
        if active := [jobs[n] for n in names if now[n].state == "active" and not now[n].hostname]:
            launch = flags.overlay(sweep.launch, order.typed)
            changed_flags.apply(sweep.name, active, first, launch, order.max_parallel)
        if not order.saved and counts["succeeded"] and not order.again:
            _mention_changes(record, kind, sweep.file)
        latest = points.reviewed(record, kind, found) if is_todays_file else record

        def write(submission: Submission | None = None) -> None:
            if submission:
                if order.on_commit:
                    order.on_commit(submission)
                jobs.update(zip((n for n in names if n in todo), submission.ids, strict=True))
                record.runs[kind] = given | {"submission": submission.token}
            elif kind in record.runs and is_todays_file:
                record.runs[kind] |= given
            current = tuple(filter(None, map(jobs.get, all_names)))
            sweep_records.write(latest._replace(current=current))

        first_id = 0
        if todo:
            fresh = chain([first], every) if first.point in todo else every
            replacing = undone | {name for name in todo if now[name].replaces}
            described = _described(order, record, fresh, replacing)
            first_id = _submit(order, first, described, len(todo), write)
            points.withdraw(stale, "replaced by a later run of the sweep")
        else:
            write()
    return Submitted(root, first_id, len(todo), counts["succeeded"], counts["active"])


def _described(
    order: Order, record: SweepRecord, todo: Iterable[JobSpec], replacing: Container[str]
) -> Iterator[JobSpec]:
    """Add the fields that only a point's record has."""
    inputs_of, rest = _inputs_function(order, _reader(order, record)), order.sweep.points()
    for spec in todo:
        point = next(point for point in rest if point.name == spec.point)
        fields = {
            "collection": order.sweep.collection,
            "extra_args": order.extra,
            "inputs": tuple(inputs_of(point).items()),
            "replaces": point.name in replacing,
        }
        yield spec._replace(of_point=fields)


def is_to_run(state: str, *, again: bool) -> bool:
    return state in ("missing", "braked") or (again and state == "succeeded")


def _mention_changes(record: SweepRecord, kind: str, own_file: str) -> None:
    with suppress(KeyError, store.UnreadableError):
        edited = saved_code.changed_since(submissions.read(record.runs[kind]["submission"]))
        if changed := [name for name in edited if not own_file.endswith(f"/{name}")]:
            text.say(
                f"the code has changed since this sweep last ran ({text.some(changed, 3)}). "
                "Points that succeeded then are not run again; --again runs them."
            )


def _submit(
    order: Order,
    first: JobSpec,
    todo: Iterable[JobSpec],
    count: int,
    on_commit: Callable[[Submission], None],
) -> int:
    """Returns the first job's id."""
    name, context = order.sweep.name, first.context
    completed_flag = "" if order.extra or order.again else order.sweep.completed_flag
    if completed_flag and first.request.kind == "each":
        raise usage("completed_flag does not work with exec --each.", "Remove one of them.")
    options = SweepOptions(name, count, order.max_parallel, completed_flag, on_commit)
    job = submit(todo, options._replace(metrics_from=order.sweep.metrics_from)).job
    body = f"{text.count(count, 'point')} from {paths.hostname()}."
    notify.send(context.notify, context.env, f"tpython: sweep {name} submitted", body, job.log)
    return job.id
