"""`tpython _step serve`: answer one request of another machine's tpython.

The name of each function in `_REQUESTS` is a kind of request. Releases differ between servers, so
neither those names nor their fields may change.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING

from tpython import __version__
from tpython.backends.ssh import login, relay, wire
from tpython.backends.ssh.relay import Caller
from tpython.base import store, text
from tpython.base.errors import TpythonError, from_os
from tpython.base.store import Json

if TYPE_CHECKING:
    from tpython.jobs.records import Job

_VERBS = ("attach", "hold", "kill", "logs", "release", "update", "wait")


def run() -> int:
    return relay.serve(_handle)


def _handle(caller: Caller) -> int:
    kind, fields, _ = caller.request
    try:
        if fields["version"] > wire.VERSION or kind not in _REQUESTS:
            from tpython.control import guest

            raise guest.too_old(caller, f"version {fields['version']} of the request `{kind}`")
        if fields["server"] != "local":
            login.take_on_environment()
            text.speak_as(fields["server"])
        if fields.get("term"):
            os.environ["TERM"] = fields["term"]
        outcome = _REQUESTS[kind](caller, fields)
        sys.stdout.flush()
    except (TpythonError, OSError) as problem:
        error = from_os(problem) if isinstance(problem, OSError) else problem
        cause, fix = text.with_server(error.cause), text.with_server(error.fix)
        caller.send("error", cause=cause, fix=fix, code=error.code)
        return error.code
    if isinstance(outcome, int):
        return outcome
    caller.send("answer", **outcome)
    return 0


def _words(fields: Json) -> list[str]:
    """The ID words of a selection, with this server's part of each sweep as numbers."""
    words = list(fields["words"])
    for name, root in fields["sweeps"]:
        from tpython.control import guest
        from tpython.sweeps import part

        words += map(str, part.jobs_of(name, guest.folder(root)))
    return words


def _one_job(verb: str, fields: Json) -> Job:
    from tpython.cli import common

    return common.one_job(verb, _words(fields))


def _status(_: Caller, fields: Json) -> Json:
    from tpython.cli import status

    return status.look()._asdict()


def _doctor(_: Caller, fields: Json) -> Json:
    from tpython.cli import doctor

    found = [("ok", "tpython", __version__)]
    if fields["server"] != "local":
        try:
            found.append(("ok", "Python", login.find_python(fields["pythons"], fields["server"])))
        except TpythonError as error:
            found.append(("FAULT", "Python", str(error)))
    keys = ("level", "about", "words")
    every = [*found, *doctor.findings(fields["probe"])]
    return {"findings": [dict(zip(keys, finding, strict=True)) for finding in every]}


def _jobs(_: Caller, fields: Json) -> Json:
    from tpython.cli import jobs

    words, options, problems = _words(fields), fields["options"] | {"own": True}, list[str]()
    found: list[Json] = []
    if words or not fields["sweeps"]:
        rows = (row._asdict() for row in jobs.rows(words, options, problems))
        chosen = jobs.chosen(words, options, problems)
        found = list(map(jobs.as_json, chosen) if options.get("json") else rows)
    for problem in dict.fromkeys(problems):
        text.say(problem)
    return {"jobs": found}


def _show(_: Caller, fields: Json) -> Json:
    from tpython.cli import common, show
    from tpython.control import ids

    words = _words(fields)
    if fields["sweeps"] or (len(words) == 1 and ids.sweep_named(words[0])):
        return {"sweep": show.of_sweep("", common.ids_named("show", words) if words else [])}
    job = _one_job("show", fields)
    return {"job": show.details(job), "origin": job.request.origin}


def _results(_: Caller, fields: Json) -> Json:
    from tpython.cli import common, results
    from tpython.control import guest, ids
    from tpython.jobs import sweep_records

    if not (words := _words(fields)):
        return {"points": []}
    record = ids.sweep_named(words[0])
    for name, root in fields["sweeps"][:1]:
        record = sweep_records.read(name, guest.folder(root))
    rows = results.gather(common.ids_named("results", words), record, fields["options"])
    return {"points": [row.as_json() for row in rows]}


def _run(caller: Caller, fields: Json) -> int:
    """A job's request and surroundings, and if asked its code."""
    from tpython.backends.ssh import parcel
    from tpython.control import compare, rerun

    job, files = _one_job(fields["verb"], fields), {}
    about = compare.run_of(job, with_code=False)._asdict()
    about |= {"flags": rerun.flags_of(job, ()), "servers": job.request.host}
    if fields["with_code"]:
        try:
            code = rerun.code_of(job)
            about |= {"root": code.root, "commit": code.commit, "dirty": code.dirty}
            files = code.files
        except TpythonError as error:
            about["no_code"] = text.with_server(error.cause)
    listing, contents = parcel.pack(files)
    caller.send("answer", contents, **about, listing=listing)
    return 0


def _verb(caller: Caller, fields: Json) -> int:
    if fields["verb"] not in _VERBS:
        from tpython.control import guest

        raise guest.too_old(caller, fields["verb"])
    if not (words := _words(fields)):
        return 0
    return int(import_module(f"tpython.cli.{fields['verb']}").run([*fields["flags"], *words]))


def _room(caller: Caller, fields: Json) -> Json:
    from tpython.control import guest

    return guest.room(caller)


def _print(caller: Caller, fields: Json) -> Json:
    from tpython.control import guest, submit

    spec = guest.spec_of(caller, creates=False)
    context = spec.context._replace(cwd=guest.folder(fields["cwd"]))
    here = "" if fields["origin"] else context.cwd
    printed = submit.render(spec._replace(context=context), here)
    if python := spec.request.python:  # No environment is active in the shell that gets this text.
        from tpython.command import shell

        path = f'export PATH={shell.quote(os.path.dirname(python))}:"$PATH"'
        first, _, rest = printed.partition("\n")
        printed = f"{first}\n{path}\n{rest}" if first.startswith("#!") else f"{path}; {printed}"
    return {"text": printed}


def _launch(caller: Caller, fields: Json) -> int:
    from tpython.cli import launch, reserve
    from tpython.control import guest

    spec = guest.spec_of(caller, creates=not fields["typed"].get("reserves"))
    if spec.request.reserves:
        return reserve.hold(spec, guest.with_consent(caller, spec.request))
    return launch.start(spec, "", guest.with_consent(caller, spec.request))


def _rerun(caller: Caller, fields: Json) -> int:
    from tpython.cli import launch
    from tpython.control import guest, rerun

    os.environ.update(fields["variables"])
    typed = guest.options_of(caller, "typed") | {"host": ""}
    spec = rerun.spec_from(_one_job("rerun", fields), typed, fields["extra"])
    spec.context.env.update(fields["variables"])
    if spec.request.prints_only:
        raise TpythonError("--basic and --taskset_debug print a rerun only on its own server.")
    return launch.start(spec, "", guest.with_consent(caller, spec.request))


def _standing(caller: Caller, fields: Json) -> Json:
    from tpython.control import guest
    from tpython.sweeps import part

    points = part.standing(fields["sweep"], guest.folder(fields["project"]), fields["variant"])
    try:
        return {
            "points": points,
            "room": guest.room(caller) if fields["wanted"] else None,
            "why": "",
        }
    except TpythonError as error:
        return {"points": points, "room": None, "why": str(error)}


def _sweep(caller: Caller, fields: Json) -> int:
    from tpython.cli import sweep
    from tpython.control import guest
    from tpython.sweeps import part, submit

    root, given, names = guest.folder(fields["project"]), fields["given"], set(fields["points"])
    part.give_up(fields["sweep"], root, fields["variant"], fields["moved"])
    if not names:
        return 0
    typed, defaults, code = guest.arrive(caller)
    chosen = {name: store.frozen(value) for name, value in given["options"].items()}
    chosen |= {key: typed[key] for key in ("python", "origin") if key in typed}
    chosen["max_parallel"] = fields["max_parallel"]
    order = sweep.order_of(chosen, given["file"], given["text"], given["extra"])
    share = part.narrowed(order.sweep, names)._replace(launch=guest.options_of(caller, "launch"))
    if sum(1 for _ in share.points()) != len(names):
        raise guest.too_old(caller, "the points of this sweep file")
    order = order._replace(sweep=share, typed=typed, defaults=defaults, again=fields["again"])
    submit.run(order._replace(saved=code, root=root, on_commit=guest.with_consent(caller)))
    return 0


def _resume(caller: Caller, fields: Json) -> int:
    from tpython.cli import sweep
    from tpython.control import guest
    from tpython.jobs import sweep_records
    from tpython.sweeps import part, submit

    record = sweep_records.read(fields["sweep"], guest.folder(fields["project"]))
    options = {name: store.frozen(value) for name, value in fields["options"].items()}
    order = sweep.resumed(record, options | {"host": ""}, fields["extra"])
    share = part.narrowed(order.sweep, set(fields["points"]))
    if any(share.points()):
        submit.run(
            order._replace(sweep=share, root=record.root, on_commit=guest.with_consent(caller))
        )
    return 0


def _follow(caller: Caller, fields: Json) -> Json:
    """Wait for some points of a sweep, and say how they ended."""
    from tpython.cli import progress
    from tpython.control import guest
    from tpython.jobs import failures, sweep_records

    record = sweep_records.read(fields["sweep"], guest.folder(fields["project"]))
    latest, told = record.points.get(fields["variant"], {}), [-1]

    def tell(done: int) -> None:
        if done != told[0]:
            told[0] = done
            caller.send("progress", done=done)

    jobs = progress.wait(list(filter(None, map(latest.get, fields["points"]))), tell)
    return {
        "points": [row.as_json() for row in progress.closing_rows(jobs, record, fields["total"])],
        "causes": [{"cause": why, "jobs": ids} for why, ids in failures.grouped(jobs)],
        "states": [job.state for job in jobs],
        "succeeded": all(job.succeeded for job in jobs),
    }


_REQUESTS: dict[str, Callable[[Caller, Json], Json | int]] = {
    request.__name__[1:]: request
    for request in (
        *(_status, _doctor, _jobs, _show, _results, _run, _verb),
        *(_room, _print, _launch, _rerun),
        *(_standing, _sweep, _resume, _follow),
    )
}
