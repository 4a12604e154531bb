"""Find each job's machine, to kill, hold or change it there. Give up on one that is silent."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from tpython.base.errors import TpythonError
from tpython.config.flags import Options
from tpython.control import actions, ids, steer
from tpython.control.ids import JobSelection
from tpython.jobs import sweep_records
from tpython.servers import ask
from tpython.servers.ask import Server, Servers


class LocatedJobs:
    """`by_machine` leaves out machines whose jobs are all over, unless all jobs are."""

    def __init__(self, servers: Servers, verb: str, chosen: Mapping[Server, JobSelection]) -> None:
        servers.errors.pop(ask.GIVEN_UP, None)  # Those points need no steering.
        answers = servers.each(chosen, lambda s: s.ask(steer.locate, verb, chosen[s]))
        jobs = {server: found.here for server, found in answers.items() if found.is_unfinished}
        # A server that has the records of jobs, their machine that does not answer, and the jobs.
        self.stranded: list[tuple[Server, str, list[int]]] = []
        for server, found in answers.items():
            for hostname, job_ids in found.elsewhere.items():
                if machine := servers.machine(hostname, server.identity.store):
                    jobs[machine] = list(dict.fromkeys([*jobs.get(machine, ()), *job_ids]))
                    continue
                self.stranded.append((server, hostname, job_ids))
                servers.errors[hostname] = TpythonError(
                    f"job {server.host.label(job_ids[0])} is on the host {hostname}, and no "
                    "server in the settings answers as that.",
                    "Log in there, or name it under [hosts].",
                )
        if not (jobs or self.stranded):
            jobs = {server: found.here for server, found in answers.items()}
        self.servers, self.by_machine = servers, jobs

    def kill(self, grace: float | None) -> int | None:
        return self._change(lambda s: s.ask(steer.kill, self.by_machine[s], grace))

    def set_held(self, held: bool) -> int | None:
        return self._change(lambda s: s.ask(steer.set_held, self.by_machine[s], held))

    def update(self, changes: Options) -> int | None:
        own = dict.fromkeys(self.by_machine, changes)
        if "max_parallel" in changes and len(own) > 1:
            from tpython.servers.divide_sweep import share_out

            shares = share_out(changes["max_parallel"], dict.fromkeys(own, 1), list(own))
            own = {server: changes | {"max_parallel": shares[server]} for server in own}
        return self._change(lambda s: s.ask(steer.change, self.by_machine[s], own[s]))

    def _change(self, work: Callable[[Server], steer.Changed]) -> int | None:
        """How many jobs have changed. None if no machine could change any."""
        servers = self.servers
        if not (answers := servers.each(self.by_machine, work)):
            return None
        # On one machine, a job that no longer waits is passed over too.
        servers.errors = {n: e for n, e in servers.errors.items() if e.kind != "nothing_waits"}
        return sum(answer.jobs for answer in answers.values())

    def give_up(self, words: Sequence[str]) -> int:
        """`kill --force`. Returns how many jobs and points of silent servers were given up."""
        count, errors = 0, self.servers.errors
        for server, hostname, job_ids in self.stranded:
            count += server.ask(steer.give_up, job_ids).jobs
            errors.pop(hostname, None)
        for name in self.servers.silent:
            if given_up := sum(_give_up_on(name, word) for word in words):
                count += given_up
                del errors[name]
            else:
                fix = (
                    "This machine has no record of those jobs, so it has none to give up. If "
                    f"another server shares the home of {name}, put its name before the ID."
                )
                errors[name] = TpythonError(errors[name].cause, fix)
        return count


def _give_up_on(server: str, word: str) -> int:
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
