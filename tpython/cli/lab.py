"""`status`, `jobs` and `doctor` for several servers, each as one table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from tpython.backends.ssh import places
from tpython.backends.ssh.shapes import NUMBER
from tpython.base import text
from tpython.base.errors import TpythonError
from tpython.base.store import Json
from tpython.cli import common
from tpython.config.flags import Options
from tpython.config.hosts import Host
from tpython.control import hosts
from tpython.control.hosts import Selection

if TYPE_CHECKING:
    from rich.console import RenderableType

_WATCH_EVERY = 5  # Each look is a login.
_GPU = {
    "index": int,
    "name": str,
    "state": str,
    "notes": [str],
    "kept_for": (str, None),
    **dict.fromkeys(("memory_used_mib", "memory_total_mib", "load"), (NUMBER, None)),
}
_WAITER = {"user": str, "job": int, "name": str, "ngpus": int, "since": NUMBER, "reason": str}
_STATUS = {"gpus": [_GPU], "waiting": [_WAITER], "cores": [str]}
_FINDINGS = {"findings": [{"level": str, "about": str, "words": str}]}


def _print_json(
    named: Sequence[Host],
    answers: Mapping[Host, Json],
    errors: Mapping[Host, TpythonError],
    keys: Sequence[str],
) -> None:
    def entry(host: Host) -> Json:
        error = text.printable(errors[host].cause) if host in errors else None
        own = {key: answers.get(host, {}).get(key, []) for key in keys}
        return {"host": host.name, "error": error, **own}

    common.print_json(hosts=list(map(entry, named)))


def status(options: Options) -> int:
    from tpython.cli import status as here

    named, watch = hosts.named(options["host"]), bool(options.get("watch"))
    code = 0

    def look() -> tuple[dict[Host, Json], dict[Host, TpythonError]]:
        nonlocal code
        answers, errors = hosts.ask(named, "status", _STATUS)
        code = 0 if answers else next(iter(errors.values())).code
        return answers, errors

    def screen() -> RenderableType:
        answers, errors = look()
        from rich.console import Group

        from tpython.cli import tables

        found = {
            host.name: here.Status(answer["gpus"], answer["waiting"], [""] * len(answer["gpus"]))
            for host, answer in answers.items()
        }
        parts = here.tables_of(found) if any(each.gpus for each in found.values()) else []
        if without := [name for name, each in found.items() if not each.gpus]:
            parts.append(tables.plain(f"No GPU: {', '.join(without)}.", "dim"))
        parts += [tables.plain(error.cause, "red") for error in errors.values()]
        parts += [tables.plain("`tpython doctor --host all` says more.", "dim")] * bool(errors)
        return Group(*parts)

    def print_json() -> None:
        _print_json(named, *look(), ("gpus", "waiting"))

    here.present(print_json if options.get("json") else None, screen, _WATCH_EVERY * watch)
    return code


def jobs(selections: Mapping[Host, Selection], options: Options) -> int:
    """With --host it succeeds if any server answers. With ids, all of theirs must."""
    from tpython.cli import jobs as here

    shape = {"id": int} if options.get("json") else dict.fromkeys(here.Row._fields, str)
    everything = not any(any(selection) for selection in selections.values())
    answers, errors = hosts.ask(
        selections,
        "jobs",
        {"jobs": [shape]},
        lambda host: selections[host].as_fields() | {"options": options},
        patient=bool(options.get("all")) or not everything,
    )
    if options.get("json") and "host" in options:
        _print_json(list(selections), answers, errors, ["jobs"])
        errors = {} if answers else errors
    elif options.get("json"):
        every = (job | {"host": h.name} for h, answer in answers.items() for job in answer["jobs"])
        common.print_json_list("jobs", every)
    else:
        rows = (
            here.Row(*map(row.get, here.Row._fields))._replace(id=host.label(row["id"]))
            for host, answer in answers.items()
            for row in answer["jobs"]
        )
        if not here.print_table(rows) and answers:
            text.say("no job has failed lately." if options.get("failed") else "no jobs yet.")
        print(end="", flush=True)
    code = hosts.complain(errors)
    return 0 if answers and everything else code


def doctor(options: Options) -> int:
    from tpython.backends.ssh.bootstrap import ServerError
    from tpython.cli import doctor as here

    named, probe = hosts.named(options["host"]), bool(options.get("probe"))
    answers, errors = hosts.ask(
        named,
        "doctor",
        _FINDINGS,
        lambda host: {"probe": probe, "pythons": places.pythons(host)},
        patient=probe,
    )
    width, faulty = max(len(host.name) for host in named) + 2, False
    for host in named:
        found = [
            (f["level"], f["about"], f["words"]) for f in answers.get(host, {}).get("findings", ())
        ]
        if isinstance(error := errors.get(host), ServerError):
            found = [("FAULT", error.about, str(error))]
            found += [("FAULT", about, words) for about, words in error.lacking.items()]
        elif error:
            found = [("FAULT", "tpython", str(error))]
        faulty |= here.print_findings(found, host.name.ljust(width))
    return int(faulty)
