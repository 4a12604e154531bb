"""`tpython results`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from tpython.base import text, units
from tpython.base.errors import usage
from tpython.cli import common
from tpython.command.split import split_verb
from tpython.config import flags
from tpython.config.flags import Flag, Options, switch
from tpython.control import actions, ids
from tpython.jobs.records import Job
from tpython.jobs.sweep_records import SweepRecord
from tpython.sweeps import results
from tpython.sweeps.results import Row

FLAGS = common.table_of(
    Flag("metric", "NAME", flags.line, "a column: the last number after NAME in a log", "repeated"),
    Flag("sort", "NAME", flags.line, "by a metric, a key or seconds; the lowest first"),
    switch("descending", "the highest first"),
    common.JSON,
    switch("csv", "print CSV"),
)


def run(words: list[str]) -> int:
    options, bare, _ = split_verb(words, FLAGS)
    job_ids = common.ids_named("results", bare)
    present(gather(job_ids, ids.sweep_named(bare[0]), options), options)
    return 0


def gather(job_ids: list[int], record: SweepRecord | None, options: Options) -> list[Row]:
    names = [*(record.metrics if record else ()), *options.get("metric", ())]
    if job_ids and (by := options.get("sort", "seconds")) != "seconds":
        some = results.rows(actions.current(job_ids[:: 1 + len(job_ids) // 100]), (), record)
        names += [by] * (by not in results.keys_of(some))
    logs: Counter[str] = Counter()

    def jobs() -> Iterator[Job]:
        for job in actions.current(job_ids):
            logs[job.log] += bool(job.started and job.request.log_file)
            yield job

    table = list(results.rows(jobs(), list(dict.fromkeys(names)), record))
    if names and (shared := next((log for log, users in logs.items() if users > 1), "")):
        text.say(f"several points write to {shared}, so those that ran together may be mixed up.")
    return table


def present(table: list[Row], options: Options) -> None:
    if options.get("json") and options.get("csv"):
        raise usage("--json and --csv exclude each other.", "Give one of them.")
    names = list(table[0].metrics) if table else []
    by = options.get("sort") or (options.get("descending") and next(iter(names), "seconds"))
    if by:
        table = results.in_order(table, by, descending=bool(options.get("descending")))
    keys = results.keys_of(table)
    if options.get("json"):
        common.print_json_list("points", (row.as_json() for row in table))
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


def print_table(table: Sequence[Row]) -> None:
    """On a narrow terminal, the keys that are the same in every row go first."""
    from tpython.cli import tables
    from tpython.cli.tables import Column

    keys, names = results.keys_of(table), list(table[0].metrics) if table else []
    same = {key for key in keys if len({row.values.get(key) for row in table}) == 1}
    unnamed = not all(row.values for row in table)
    columns = [
        Column("ID", right=True),
        *[Column("POINT", least=20)] * unnamed,
        *(Column(key, least=10, wraps=True, spare=3 * (key in same)) for key in keys),
        Column("STATE"),
        Column("TIME", right=True, spare=2),
        *(Column(name, right=True, spare=int(at > 1)) for at, name in enumerate(names)),
    ]
    rows = (
        (
            row.label,
            *[row.name] * unnamed,
            *(row.values.get(key, "") for key in keys),
            tables.State(row.state),
            "" if row.seconds is None else units.show_time(row.seconds),
            *(results.show_number(row.metrics.get(name)) for name in names),
        )
        for row in table
    )
    tables.print_rows(columns, rows)
