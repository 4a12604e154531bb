"""`tpython results`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from tpython.base import text, units
from tpython.base.errors import usage
from tpython.cli import common, paper_tables
from tpython.command import shell
from tpython.command.split import split_verb
from tpython.config import flags
from tpython.config.flags import Flag, Options, switch
from tpython.control import ids
from tpython.jobs.sweep_records import SweepRecord
from tpython.servers.ask import Server, Servers
from tpython.sweeps import groups, metrics, results
from tpython.sweeps.groups import PointGroup
from tpython.sweeps.results import PointResult

FLAGS = common.table_of(
    Flag("metric", "NAME", flags.line, "a column: [min:|max:]NAME[=PATTERN]", "repeated"),
    Flag("from", "PATH", flags.line, "read CSV, JSON or TensorBoard files, as in runs/{name}"),
    Flag("mean_over", "KEY", flags.line, "mean and deviation over this key", "repeated"),
    Flag("sort", "NAME", flags.line, "by a metric, a key or seconds; the lowest first"),
    switch("descending", "the highest first"),
    common.JSON,
    switch("csv", "print CSV"),
    switch("markdown", "print a Markdown table"),
    switch("latex", "print a LaTeX table, for booktabs"),
    switch("plot", "draw each metric's curves"),
)
_FORMS = ("json", "csv", "markdown", "latex", "plot")
_IN_JSON = ("id", "name", "values", "state", "seconds", "metrics", "extra_args")
Cells = dict[str, list[str]]  # Columns by their headings.


def run(words: list[str]) -> int:
    options, bare, _ = split_verb(words, FLAGS)
    form, *others = [name for name in _FORMS if options.get(name)] or ["table"]
    if others:
        raise usage(f"--{form} and --{others[0]} exclude each other.", "Give one of them.")
    metrics.parse(asked := options.get("metric", ()))  # Refused once, and not by each server.
    wanted = (asked, options.get("sort", ""), options.get("from", ""), form == "plot")
    with Servers() as servers:
        chosen = servers.select(bare)
        parts = servers.each(chosen, lambda s: list(s.ask(results.gather, chosen[s], *wanted)))
    if parts:
        _present(merge(parts, ids.sweep_named(bare[0])), form, options)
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


def _present(table: list[PointResult], form: str, options: Options) -> None:
    names = _metrics_of(table)
    unread = [row for row in table if results.FILES in row.problems]
    if "from" in options and unread and not any(row.has_files for row in table):
        fix = "--from takes a file, a folder or a glob, from where the jobs ran."
        raise usage(f"job {unread[0].label}: {unread[0].problems[results.FILES]}", fix)
    by = options.get("sort") or (options.get("descending") and next(iter(names), "seconds"))
    descending = bool(options.get("descending"))
    summed = groups.over(table, options["mean_over"]) if "mean_over" in options else []
    if by:
        table = results.in_order(table, by, descending=descending)
        group_of = {(group.row.host, group.row.id): group for group in summed}
        ordered = results.in_order([group.row for group in summed], by, descending=descending)
        summed = [group_of[row.host, row.id] for row in ordered]
    if form == "json" and "mean_over" in options:
        common.print_json(points=list(map(_as_json, table)), groups=list(map(_group_json, summed)))
    elif form == "json":
        common.print_json_list("points", map(_as_json, table))
    elif form == "csv":
        print(results.as_csv(_groups_csv(summed) if summed else _points_csv(table)), end="")
    elif form == "plot":
        _plot([group.row for group in summed] or table)
    else:
        print_table(table, summed, form)
    print(end="", flush=True)
    if not names:
        text.say("add --metric NAME for a column with the last number after NAME in each log.")
    if summed and (left_out := sum(row.out_of_date for row in table)):
        text.say(f"left out, since out of date: {text.count(left_out, 'run')}.")
    explain(table)
    for name in names:
        if all(row.metrics.get(name) is None and name not in row.problems for row in table):
            text.say(f"no log has a number after {metrics.parse([name])[0].name}.")


def explain(table: Sequence[PointResult]) -> None:
    """Say once for each metric why it is absent, and what was wrong with the files."""
    for key in dict.fromkeys(key for row in table for key in row.problems):
        first, *others = (row for row in table if key in row.problems)
        jobs = f"job {first.label}" + (f" and {len(others):,} more" if others else "")
        text.say(f"{f'no {key} for ' if key else ''}{jobs}: {first.problems[key]}")


def _metrics_of(table: Sequence[PointResult]) -> list[str]:
    return list(dict.fromkeys(key for row in table for key in row.metrics))


def _as_json(row: PointResult) -> dict[str, object]:
    fields = {name: getattr(row, name) for name in _IN_JSON} | {"code": row.code or None}
    if row.id < 0:
        fields["id"] = None
    return fields | {
        name: getattr(row, name) for name in ("host", "out_of_date") if getattr(row, name)
    }


def _group_json(group: PointGroup) -> dict[str, object]:
    jobs = [
        row.id if row.label == str(row.id) else row.label for row in group.members if row.id > 0
    ]
    fields = {"values": group.row.values, "jobs": jobs, "metrics": group.spreads}
    return fields | {"code": group.row.code or None, "extra_args": group.row.extra_args}


def _differences(table: Sequence[PointResult]) -> Cells:
    """The columns beside the keys that tell these rows apart."""
    columns = {
        "SWEEP": [row.origin for row in table],
        "ARGS": [shell.join(row.extra_args) for row in table],
        "CODE": [row.code for row in table],
    }
    ran = {row.code for row in table if row.seconds is not None}
    if len(ran) < 2 and not any(code.startswith(groups.MIXED) for code in ran):
        del columns["CODE"]
    return {name: cells for name, cells in columns.items() if name == "CODE" or len({*cells}) > 1}


def _state(row: PointResult) -> str:
    return "out of date" if row.out_of_date else row.state


def _points_csv(table: Sequence[PointResult]) -> Iterator[list[object]]:
    keys, names, more = results.keys_of(table), _metrics_of(table), _differences(table)
    yield ["id", "name", *keys, "state", "seconds", *names, *map(str.lower, more)]
    for at, row in enumerate(table):
        start = [row.label, row.name, *map(row.values.get, keys), _state(row), row.seconds]
        yield [*start, *map(row.metrics.get, names), *(cells[at] for cells in more.values())]


def _groups_csv(summed: Sequence[PointGroup]) -> Iterator[list[object]]:
    table = [group.row for group in summed]
    keys, names, more = results.keys_of(table), _metrics_of(table), _differences(table)
    parts = [f"{name}_{part}" for name in names for part in groups.Spread._fields]
    yield [*keys, *parts, *map(str.lower, more)]
    for at, (row, _, spreads) in enumerate(summed):
        numbers = [part for name in names for part in spreads[name]]
        yield [*map(row.values.get, keys), *numbers, *(cells[at] for cells in more.values())]


def print_table(
    points: Sequence[PointResult], summed: Sequence[PointGroup] = (), form: str = "table"
) -> None:
    """The groups, if there are any. On a narrow terminal, only what all rows share may go."""
    from tpython.cli import tables
    from tpython.cli.tables import Column

    table, for_terminal = [group.row for group in summed] or points, form == "table"
    columns: list[tuple[Column, Sequence[str]]] = []
    if for_terminal and not summed:
        columns.append((Column("ID", right=True), [row.label for row in table]))
    if not (summed or all(row.values for row in table)):
        columns.append((Column("POINT", least=20, wraps=True), [row.name for row in table]))
    of_keys = [(key, [row.values.get(key, "") for row in table]) for key in results.keys_of(table)]
    for name, cells in [*of_keys, *_differences(table).items()]:
        spare = 2 if len({*cells}) == 1 and name != "CODE" else 0
        columns.append((Column(name, least=max(10, len(name)), wraps=True, spare=spare), cells))
    if summed:
        columns.append((Column("n", right=True), [str(len(group.members)) for group in summed]))
    elif for_terminal or not all(row.succeeded and not row.out_of_date for row in table):
        columns.append((Column("STATE"), [tables.State(_state(row)) for row in table]))
    if for_terminal and not summed:
        times = ["" if row.seconds is None else units.show_time(row.seconds) for row in table]
        columns.append((Column("TIME", right=True, spare=1), times))
    for name in _metrics_of(table):
        cells = [group.show(name) for group in summed]
        cells = cells or [results.show_number(row.metrics.get(name)) for row in table]
        columns.append((Column(name, right=True), cells))
    heads, rows = [head for head, _ in columns], zip(*(cells for _, cells in columns), strict=True)
    if for_terminal:
        tables.print_rows(heads, rows)
    elif table:
        write = paper_tables.latex if form == "latex" else paper_tables.markdown
        print(write([[head.name for head in heads], *rows], [head.right for head in heads]))


def _plot(table: Sequence[PointResult]) -> None:
    keys = [k for k in results.keys_of(table) if len({row.values.get(k) for row in table}) > 1]
    more, most = _differences(table).values(), len(paper_tables.MARKERS)
    labels = [
        " ".join(
            [*(f"{k}={row.values[k]}" for k in keys if k in row.values), *(c[at] for c in more)]
        )
        for at, row in enumerate(table)
    ]
    for name in dict.fromkeys(name for row in table for name in row.curves):
        pairs = zip(labels, table, strict=True)
        curves = [
            (label or row.name, row.curves[name]) for label, row in pairs if row.curves.get(name)
        ]
        if curves:
            print(paper_tables.plot(name, curves[:most]), flush=True)
        if len(curves) > most:
            text.say(f"these are the first {most} of {len(curves):,}. --sort or ids choose others.")
