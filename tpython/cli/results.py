"""`tpython results`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tpython.base import text, units
from tpython.base.errors import usage
from tpython.cli import common
from tpython.command.split import split_verb
from tpython.config import flags
from tpython.config.flags import Flag, Options, switch
from tpython.control import ids
from tpython.jobs.sweep_records import SweepRecord
from tpython.servers.ask import Server, Servers
from tpython.sweeps import results
from tpython.sweeps.results import PointResult

FLAGS = common.table_of(
    Flag("metric", "NAME", flags.line, "a column: the last number after NAME in a log", "repeated"),
    Flag("sort", "NAME", flags.line, "by a metric, a key or seconds; the lowest first"),
    switch("descending", "the highest first"),
    common.JSON,
    switch("csv", "print CSV"),
)


def run(words: list[str]) -> int:
    options, bare, _ = split_verb(words, FLAGS)
    if options.get("json") and options.get("csv"):
        raise usage("--json and --csv exclude each other.", "Give one of them.")
    wanted = (options.get("metric", ()), options.get("sort", ""))
    with Servers() as servers:
        chosen = servers.select(bare)
        parts = servers.each(chosen, lambda s: list(s.ask(results.gather, chosen[s], *wanted)))
    if parts:
        _present(merge(parts, ids.sweep_named(bare[0])), options)
    return servers.complain()


def merge(
    parts: Mapping[Server, list[PointResult]], record: SweepRecord | None
) -> list[PointResult]:
    """The rows of all stores. A sweep that was divided gets its own order back."""
    table = [row for rows in parts.values() for row in rows]
    if any(server.line for server in parts):
        table = [row._replace(host=server.name) for server, rows in parts.items() for row in rows]
    if record and record.servers:
        names = dict.fromkeys(name for where in record.servers.values() for name in where)
        position = {name: at for at, name in enumerate(names)}
        table.sort(key=lambda row: position.get(row.name, len(position)))
    return table


def _as_json(row: PointResult) -> dict[str, object]:
    return {name: value for name, value in row._asdict().items() if name != "host" or value}


def _present(table: list[PointResult], options: Options) -> None:
    names = list(table[0].metrics) if table else []
    by = options.get("sort") or (options.get("descending") and next(iter(names), "seconds"))
    if by:
        table = results.in_order(table, by, descending=bool(options.get("descending")))
    keys = results.keys_of(table)
    if options.get("json"):
        common.print_json_list("points", map(_as_json, table))
    elif options.get("csv"):
        header = ["id", "name", *keys, "state", "seconds", *names]
        cells = (
            [row.label, row.name, *map(row.values.get, keys), row.state, row.seconds]
            + [row.metrics.get(name) for name in names]
            for row in table
        )
        print(results.as_csv([header, *cells]), end="")
    else:
        print_table(table)
    if not names:
        text.say("add --metric NAME for a column with the last number after NAME in each log.")
    for name in names:
        if all(row.metrics.get(name) is None for row in table):
            text.say(f"no log has a number after {name}.")


def print_table(table: Sequence[PointResult]) -> None:
    """On a narrow terminal, the keys that are the same in every row go first."""
    from tpython.cli import tables
    from tpython.cli.tables import Column

    keys, names = results.keys_of(table), list(table[0].metrics) if table else []
    same = {key for key in keys if len({row.values.get(key) for row in table}) == 1}
    unnamed = not all(row.values for row in table)
    columns = [
        Column("ID", right=True),
        *([Column("POINT", least=20)] if unnamed else []),
        *(Column(key, least=10, wraps=True, spare=3 if key in same else 0) for key in keys),
        Column("STATE"),
        Column("TIME", right=True, spare=2),
        *(Column(name, right=True, spare=int(at > 1)) for at, name in enumerate(names)),
    ]
    rows = (
        (
            row.label,
            *([row.name] if unnamed else []),
            *(row.values.get(key, "") for key in keys),
            tables.State(row.state),
            "" if row.seconds is None else units.show_time(row.seconds),
            *(results.show_number(row.metrics.get(name)) for name in names),
        )
        for row in table
    )
    tables.print_rows(columns, rows)
