"""What several verbs share."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tpython.base import text
from tpython.base.errors import TpythonError, usage
from tpython.command.split import split_verb
from tpython.config.flags import Flag, Options, at_least, line, switch

if TYPE_CHECKING:
    from tpython.config.hosts import Host
    from tpython.control.listing import SweepSummary
    from tpython.servers.ask import Server

JSON = switch("json", "print JSON")
HOSTS = Flag("host", "all|NAME,...", line, "for these servers, in one table")
MAX_PARALLEL = Flag("max_parallel", "N", at_least(1), "at most N points at once")


def table_of(*flags: Flag) -> dict[str, Flag]:
    return {flag.name: flag for flag in flags}


def only_flags(verb: str, words: Sequence[str], known: Mapping[str, Flag]) -> Options:
    options, bare, rest = split_verb(words, known)
    if bare or rest:
        raise usage(f"{verb} does not take {[*bare, *rest][0]!r}.", f"See `tpython {verb} --help`.")
    return options


def as_json(value: Any) -> Any:
    """Each NamedTuple as a table of all of its fields."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    return list(map(as_json, value)) if isinstance(value, (list, tuple)) else value


def print_json(**fields: object) -> None:
    print(json.dumps({"version": 1, **as_json(fields)}), flush=True)


def print_json_list(name: str, items: Iterable[object]) -> None:
    """Print what `print_json` would, without holding the list in memory."""
    print(f'{{"version": 1, "{name}": [', end="")
    for at, item in enumerate(items):
        print(", " if at else "", json.dumps(as_json(item)), sep="", end="")
    print("]}")


def print_json_by_host(
    hosts: Sequence[Host],
    fields: Mapping[str, Mapping[str, object]],
    errors: Mapping[str, TpythonError],
    keys: Sequence[str],
) -> None:
    """`fields` and `errors` go by the server's name. A second name of one machine is in neither."""
    entries: list[dict[str, object]] = []
    for name in (host.name for host in hosts):
        if name in errors:
            cause = text.printable(errors[name].cause)
            entries.append({"host": name, "error": cause, **{key: [] for key in keys}})
        elif name in fields:
            entries.append({"host": name, "error": None, **fields[name]})
    print_json(hosts=entries)


def merge_summaries(
    parts: Mapping[Server, SweepSummary],
) -> tuple[dict[str, int], list[tuple[str, list[object]]]]:
    """The counts and the causes of a whole sweep. The most frequent cause comes first."""
    from tpython.jobs import cause

    counts: Counter[str] = Counter()
    groups: dict[str, tuple[str, list[object]]] = {}
    for server, summary in parts.items():
        counts.update(summary.counts)
        for why, job_ids in summary.causes:
            for job_id in job_ids:
                group = groups.setdefault(cause.pattern_of(why), (why, []))
                group[1].append(server.host.label(job_id) if server.line else job_id)
    return dict(counts), sorted(groups.values(), key=lambda group: -len(group[1]))
