"""`tpython jobs`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

from tpython.base import text
from tpython.cli import common
from tpython.command.split import split_verb
from tpython.config.flags import switch
from tpython.control import listing
from tpython.control.ids import JobSelection
from tpython.control.listing import JobFilter, JobRow
from tpython.servers import ask
from tpython.servers.ask import Server, Servers

FLAGS = common.table_of(
    switch("all", "every finished job, not only the newest 20"),
    switch("failed", "only the jobs that failed or were lost"),
    common.JSON,
    common.HOSTS,
)
_T = TypeVar("_T")


def run(words: list[str]) -> int:
    """With --host it succeeds if any server answers. With ids, all of theirs must."""
    options, bare, _ = split_verb(words, FLAGS)
    hosts = ask.named(options["host"]) if "host" in options else []
    every, failed, as_json = (options.get(name, False) for name in ("all", "failed", "json"))
    with Servers(patient=bool(every or bare)) as servers:
        if hosts:
            machines = ask.one_per_queue(servers.reach(hosts))
            chosen = dict.fromkeys(machines, JobSelection(tuple(bare)))
        else:
            chosen = servers.select(bare)

        def listed(
            function: Callable[[JobSelection, JobFilter], Iterable[_T]],
        ) -> dict[Server, Iterable[_T]]:
            def of(server: Server) -> Iterable[_T]:
                jobs = server.ask(function, chosen[server], JobFilter(every, failed, bool(hosts)))
                return list(jobs) if server.line else jobs  # Ours need not fit in memory.

            return servers.each(chosen, of)

        if as_json and hosts:
            fields = {s.name: {"jobs": list(jobs)} for s, jobs in listed(listing.summaries).items()}
            common.print_json_by_host(hosts, fields, servers.errors, ["jobs"])
            return 0 if fields else servers.complain()
        if as_json:
            jobs = (
                job._replace(host=server.name) if server.line else job
                for server, own in listed(listing.summaries).items()
                for job in own
            )
            common.print_json_list("jobs", jobs)
            return servers.complain()
        answers = listed(listing.rows)
    rows = (row._replace(id=s.host.label(row.id)) for s, own in answers.items() for row in own)
    if not _print_table(rows, are_named=bool(bare)) and answers:
        text.say("no job has failed lately." if failed else "no jobs yet.")
    code = servers.complain()
    return 0 if answers and not bare else code


def _print_table(table: Iterable[JobRow], *, are_named: bool) -> bool:
    """Jobs that the user has named, such as a sweep's, differ in their arguments. So those stay."""
    from tpython.cli import tables
    from tpython.cli.tables import Column

    arguments = Column("ARGUMENTS", least=16, spare=1)
    if are_named:
        arguments = Column("ARGUMENTS", least=30, wraps=True)
    columns = (
        Column("ID", right=True),
        Column("NAME", least=12, spare=1 if are_named else 0),
        Column("STATE"),
        Column("GPUS", least=7, wraps=True),
        Column("TIME", right=True),
        Column("WHEN", spare=2),
        Column("PROJECT", least=10, spare=3),
        arguments,
        Column("NOTE", least=30, wraps=True),
    )
    cells = ((job, name, tables.State(state), *rest) for job, name, state, *rest in table)
    return tables.print_rows(columns, cells)
