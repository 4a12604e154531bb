"""On the server: turn another machine's launch into a job of this one."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from typing import NamedTuple

from tpython.base.errors import TpythonError, from_os
from tpython.config.flags import FlagValues, Options
from tpython.control import start, submit
from tpython.jobs import records
from tpython.jobs.submissions import Submission
from tpython.launch import resolve
from tpython.model import JobSpec, Request, Workspace
from tpython.servers import messages
from tpython.servers.messages import Setup
from tpython.servers.ssh import login_environment
from tpython.servers.ssh.relay import Caller


class Room(NamedTuple):
    refusal: str  # Why the job could not start now.
    gpus: int
    free: int
    waiting: int


class TextAnswer(NamedTuple):
    text: str


def folder(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))


def arrive(setup: Setup, caller: Caller | None) -> tuple[Options, Workspace | None]:
    """Take on the job's Python and variables, and return its flags.

    With a `caller`, also make its folder, and return the code that it sends.
    """
    typed: Options = setup.typed | {"host": "", "origin": setup.origin}
    if setup.origin and not setup.activates:
        try:
            python = login_environment.find_python(setup.pythons, setup.server)
            login_environment.activate(python)
            typed["python"] = python
        except TpythonError:
            if setup.needs_python:
                raise
    os.environ.update(setup.variables)
    cwd, code = folder(setup.cwd), None
    if caller and not typed.get("reserves"):
        try:
            os.makedirs(cwd, exist_ok=True)
        except OSError as error:
            fix = f"Say where projects live there, with roots under [hosts.{setup.server}]."
            raise from_os(error, f"create {cwd}", fix) from None
    if caller and (offer := setup.offer):
        from tpython.servers import receive_code

        if not (code := receive_code.receive(caller, offer, folder(offer.root), cwd)):
            typed["origin"] = ""  # The folder is the caller's own, so nothing was sent.
    if setup.script:
        typed["target"] = os.path.expanduser(setup.script)
    typed["workdir"] = cwd if os.path.isdir(cwd) else folder("~")
    return typed, code


def _spec_of(setup: Setup, caller: Caller | None = None) -> JobSpec:
    typed, code = arrive(setup, caller)
    return submit.spec_of(*resolve.resolve(typed, inherited=setup.defaults), code)


def with_consent(caller: Caller, request: Request) -> Callable[[Submission], None]:
    """The last step before jobs count: the caller learns their id, and must say go.

    So no cut connection leaves a job that the caller cannot name.
    """

    def ask(submission: Submission) -> None:
        caller.send(
            messages.ReadyToStart(submission.first_id, not (request.queue or request.reserves))
        )
        caller.expect(messages.Go)
        if not request.wait:  # From now on, a cut calls nothing off.
            signal.signal(signal.SIGHUP, lambda *_: None)

    return ask


def find_python(candidates: list[str], server: str) -> TextAnswer:
    return TextAnswer(login_environment.find_python(candidates, server))


def room(setup: Setup) -> Room:
    """Whether the job could start now, and how busy this server is. Raises if it never can."""
    from tpython.backends.local import waiting
    from tpython.gpus.claiming import GpuReserver
    from tpython.launch import gpu_needs

    spec = _spec_of(setup)
    machine, need = gpu_needs.survey(spec.request, spec.context)
    reserver = GpuReserver(machine.gpus)
    overview = reserver.look(spec.context.settings)
    need = gpu_needs.with_measurement(need, gpu_needs.peak_key(spec.request, spec.context, ""))
    verdict = reserver.decide(need, overview) if need.count else None
    claims = [claim for view in overview.views for claim in view.claims]
    running = {claim.job for claim in claims if claim.uid == os.getuid()}
    others = sum(waiter.uid != os.getuid() for waiter in overview.waiters)
    return Room(
        refusal=verdict.reason if verdict and not (verdict.gpus or verdict.wants) else "",
        gpus=sum(not gpu.problem for gpu in machine.gpus),
        free=len(waiting.free_gpus(overview)),
        waiting=others + len(set(records.active_ids()) - running),
    )


def render(setup: Setup) -> TextAnswer:
    spec, cwd = _spec_of(setup), folder(setup.cwd)
    spec = spec._replace(context=spec.context._replace(cwd=cwd))
    return TextAnswer(submit.render(spec, "" if setup.origin else cwd))


def launch(setup: Setup, team: messages.Team | None, caller: Caller) -> int:
    spec = _spec_of(setup, caller)
    if team:
        from tpython.servers import connect_nodes

        links, env = connect_nodes.connect(caller, team)
        request = spec.request._replace(nodes=len(team.names), host=",".join(team.names))
        context = spec.context._replace(env=spec.context.env | env)
        spec = spec._replace(request=request, context=context, links=links)
    return start.start(spec, "", with_consent(caller, spec.request))


def run_again(
    job_id: int, typed: FlagValues, extra: list[str], variables: dict[str, str], caller: Caller
) -> int:
    from tpython.control import rerun

    os.environ.update(variables)
    spec = rerun.spec_from(records.read(job_id), typed | {"host": ""}, extra)
    if spec.request.prints_only:
        raise TpythonError("--basic and --taskset_debug print a rerun only on its own server.")
    return start.start(spec, "", with_consent(caller, spec.request))
