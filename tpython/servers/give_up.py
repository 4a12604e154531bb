"""`kill --force`: give up on the jobs of servers that do not answer."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from tpython.base.errors import TpythonError
from tpython.control import actions, ids, steer
from tpython.jobs import sweep_records
from tpython.servers import ask, messages
from tpython.servers.ask import Servers


def give_up(servers: Servers, words: Sequence[str]) -> int:
    """Call it after `servers.locate`. Returns how many jobs and points were given up."""
    count = 0
    for server, hostname, job_ids in servers.stranded:
        count += server.ask(messages.GiveUp(job_ids), steer.Changed).jobs
        servers.errors.pop(hostname, None)
    for name in servers.silent:
        if given_up := sum(_on_silent_server(name, word) for word in words):
            count += given_up
            del servers.errors[name]
        elif error := servers.errors.get(name):
            fix = f"Only {name} has records of those jobs, so there is nothing to give up here."
            servers.errors[name] = TpythonError(error.cause, fix)
    return count


def _on_silent_server(server: str, word: str) -> int:
    """Our store has either the jobs themselves, or a sweep's note of where its points went."""
    names_server = word.startswith(f"{server}:")
    word = word.removeprefix(f"{server}:")
    count = 0
    if found := ids.sweep_named(word):
        with sweep_records.editing(found.name, found.root) as record:
            for where in record.servers.values():
                lost = [point for point in where if where[point] == server]
                where.update(dict.fromkeys(lost))
                count += len(lost)
            sweep_records.write(record)
    if names_server:
        with suppress(TpythonError):  # Then this store has no such job.
            jobs = actions.readable(ids.resolve([word]))
            own = [job.id for job in jobs if ask.is_name_of(server, job.host)]
            count += steer.give_up(own).jobs
    return count
