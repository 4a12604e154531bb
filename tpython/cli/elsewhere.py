"""The verbs that take IDs, when an ID is another server's job or a sweep on several."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib import import_module

from tpython.backends.ssh import connection
from tpython.backends.ssh.connection import Connection, LostError
from tpython.backends.ssh.shapes import EVERY_KEY, NUMBER
from tpython.base import text
from tpython.base.errors import TpythonError, usage
from tpython.base.store import Json
from tpython.command import shell, split
from tpython.config.flags import Options
from tpython.config.hosts import Host
from tpython.control import hosts
from tpython.control.hosts import Selection
from tpython.jobs import cause, spread_records
from tpython.sweeps.results import Row

Selections = Mapping[Host, Selection]
CAUSES = [{"cause": str, "jobs": lambda ids: ids and isinstance(ids, list)}]
POINTS = [
    {
        "id": int,
        "name": str,
        "state": str,
        "seconds": (NUMBER, None),
        "values": {EVERY_KEY: str},
        "metrics": {EVERY_KEY: (None, lambda value: type(value) is float and math.isfinite(value))},
    }
]
_JOB = {
    "id": int,
    "cwd": str,
    "experiment": (str, None),
    "peak_gpu_mem_mib": (int, None),
    **dict.fromkeys(("submitted", "started", "ended"), (NUMBER, None)),
    "health": [{"kind": str, "text": str}],
    "usage": dict.fromkeys(("cpu_cores", "peak_ram_mib", "gpu_load"), (NUMBER, None)),
}


def run(verb: str, words: list[str]) -> int | None:
    """Returns the exit code, or None if all of the IDs are this machine's."""
    known = import_module(f"tpython.cli.{verb}").FLAGS
    options, bare, extra = split.split_verb(words, known)
    if (verb == "jobs" and "host" in options) or not (selections := hosts.select(bare)):
        return None
    if verb == "jobs":
        from tpython.cli import lab

        return lab.jobs(selections, options)
    if verb == "show":
        return _show(bare, selections, options)
    if verb == "results":
        return _results(bare, selections, options)
    if verb in ("diff", "rerun"):
        from tpython.cli import old_runs

        return old_runs.diff(bare) if verb == "diff" else old_runs.rerun(bare, options, extra)
    flags = split.without_bare_words(words, known)
    if verb in ("attach", "logs"):
        return _stream(verb, flags, selections)
    if most := options.get("max_parallel"):
        flags.append(f"--max_parallel={max(1, most // len(selections))}")
    return _on_each(verb, flags, selections)


def _on_each(verb: str, flags: list[str], selections: Selections) -> int:
    def work(line: Connection) -> int:
        line.request("verb", verb=verb, flags=flags, **selections[line.host].as_fields())
        line.greet()
        line.patience *= 3 if verb == "wait" else 1
        return int(line.expect("exit").fields["code"])

    with connection.to_all(selections) as lines:
        codes, errors = connection.side_by_side(lines, work)
    if codes and verb in ("hold", "release", "update"):  # A server's part of a sweep may be over.
        errors = {
            host: error
            for host, error in errors.items()
            if type(error) is not TpythonError or selections[host].words
        }
    hosts.complain(errors)
    outcomes = (errors[host].code if host in errors else codes.get(host) for host in selections)
    return next(filter(None, outcomes), 0)


def _stream(verb: str, flags: list[str], selections: Selections) -> int:
    """A job's output, as it is."""
    from tpython.backends.ssh.session import Session
    from tpython.control import remote_launch
    from tpython.process import terminal

    if verb == "attach" and len(selections) > 1:
        raise usage("attach takes one job.", "Give an id from `tpython jobs --host all`.")
    screen, code = terminal.describe() if verb == "attach" else None, 0
    for host, selection in selections.items():
        if len(selections) > 1:
            print(f"==> on {host.name} <==", flush=True)
        with Connection(host) as line:
            fields = selection.as_fields() | remote_launch.streams_like(screen)
            line.request("verb", verb=verb, flags=flags, **fields)
            try:
                line.greet()
                own = Session(line, screen, of_job=verb == "attach").run()
            except TpythonError as error:
                runs_on = isinstance(error, LostError) and "Its jobs run on. Try again."
                text.say(f"{error.cause}\n{runs_on}" if runs_on else str(error))
                own = error.code
        if own < 0:
            return own
        code = code or own
    return code


def _show(bare: Sequence[str], selections: Selections, options: Options) -> int:
    from tpython.cli import show

    if len(bare) != 1:
        raise usage("show takes one job or one sweep.", "Give one id.")
    shape = (
        {"job": _JOB, "origin": str},
        {"sweep": {"counts": {EVERY_KEY: int}, "causes": CAUSES}},
    )
    answers, errors = hosts.ask(
        selections, "show", shape, lambda host: selections[host].as_fields(), patient=True
    )
    for host, answer in answers.items():
        if "origin" in answer and "job" in answer and "sweep" not in answer:
            details = answer["job"] | {"fetch": _fetch_command(host, answer)}
            show.present(
                details if options.get("json") else details | {"id": host.label(details["id"])},
                options,
            )
            return 0
    if sweeps := {host: answer["sweep"] for host, answer in answers.items()}:
        counts = sum((Counter(sweep["counts"]) for sweep in sweeps.values()), Counter[str]())
        causes = [{"cause": why, "jobs": jobs} for why, jobs in merged_causes(sweeps)]
        show.present_sweep({"name": bare[0], "counts": dict(counts), "causes": causes}, options)
        print(end="", flush=True)
    return hosts.complain(errors)


def _fetch_command(host: Host, answer: Json) -> str | None:
    """It overwrites no file here: one that is there already stays as it is."""
    if host.is_local:
        return None
    job, here = answer["job"], answer["origin"] or "."
    there = job["experiment"] or job["cwd"]
    if job["experiment"]:
        inside = there.startswith(f"{job['cwd']}/")
        here += there.removeprefix(job["cwd"]) if inside else f"/{there.rpartition('/')[2]}"
    options = ["-as", *["--mkpath"] * bool(job["experiment"])]
    skipping = ["--ignore-existing", "--exclude=.git", "--exclude=__pycache__"]
    target = here if here.startswith((".", "/")) else f"./{here}"
    return shell.join(["rsync", *options, *skipping, f"{host.name}:{there}/", f"{target}/"])


def merged_causes(answers: Mapping[Host, Json]) -> list[tuple[str, list[object]]]:
    groups: dict[str, tuple[str, list[object]]] = {}
    for host, answer in answers.items():
        for group in answer["causes"]:
            ids = group["jobs"] if host.is_local else map(host.label, group["jobs"])
            groups.setdefault(cause.pattern_of(group["cause"]), (group["cause"], []))[1].extend(ids)
    return sorted(groups.values(), key=lambda group: -len(group[1]))


def merged_rows(answers: Mapping[Host, Json], order: Sequence[str]) -> list[Row]:
    """The points of all servers, in the order of the names in `order`."""
    keys, position = Row._fields[:-1], {name: at for at, name in enumerate(order)}
    rows = [
        Row._make([*map(point.get, keys), host.name])
        for host, answer in answers.items()
        for point in answer["points"]
    ]
    return sorted(rows, key=lambda row: position.get(row.name, len(position)))


def _results(bare: Sequence[str], selections: Selections, options: Options) -> int:
    from tpython.cli import results

    answers, errors = hosts.ask(
        selections,
        "results",
        {"points": POINTS},
        lambda host: selections[host].as_fields() | {"options": options},
        patient=True,
    )
    spread = spread_records.find(bare[0])
    order = [name for points in spread.points.values() for name in points] if spread else []
    if answers:
        results.present(merged_rows(answers, order), options)
        print(end="", flush=True)
    return hosts.complain(errors)
