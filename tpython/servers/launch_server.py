"""On the server: turn another machine's launch, or its share of a sweep, into jobs of this one."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from tpython.base.errors import TpythonError, from_os
from tpython.config.flags import Options
from tpython.control import start, submit
from tpython.jobs import records
from tpython.jobs.submissions import Submission
from tpython.launch import resolve
from tpython.model import JobSpec, Request, Workspace
from tpython.servers import messages
from tpython.servers.messages import Setup, Share
from tpython.servers.ssh import login
from tpython.servers.ssh.relay import Caller

if TYPE_CHECKING:
    from tpython.control.probe import Finding
    from tpython.sweeps.submit import Order, Submitted


class _Arrival(NamedTuple):
    typed: Options
    code: Workspace | None


def _folder(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))


def _arrive(setup: Setup, caller: Caller | None) -> _Arrival:
    """Take on the job's Python and variables. With a `caller`, also get its folder and code."""
    typed: Options = setup.typed | {"host": "", "origin": setup.origin}
    if setup.origin and not setup.activates:
        try:
            python = login.find_python(setup.pythons, setup.server)
            login.activate(python)
            typed["python"] = python
        except TpythonError:
            if setup.needs_python:
                raise
    os.environ.update(setup.variables)
    cwd, code = _folder(setup.cwd), None
    if caller and not typed.get("reserves"):
        try:
            os.makedirs(cwd, exist_ok=True)
        except OSError as error:
            fix = f"Say where projects live there, with roots under [hosts.{setup.server}]."
            raise from_os(error, f"create {cwd}", fix) from None
    if caller and setup.root:
        from tpython.servers import receive_code

        if not (code := receive_code.receive(caller, _folder(setup.root), cwd)):
            typed["origin"] = ""  # The folder is the caller's own, so nothing was sent.
    if setup.script:
        typed["target"] = os.path.expanduser(setup.script)
    typed["workdir"] = cwd if os.path.isdir(cwd) else _folder("~")
    return _Arrival(typed, code)


def _spec_of(setup: Setup, caller: Caller | None = None) -> JobSpec:
    typed, code = _arrive(setup, caller)
    return submit.spec_of(*resolve.resolve(typed, inherited=setup.defaults), code)


def _with_consent(caller: Caller, request: Request) -> Callable[[Submission], None]:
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


def check_python(candidates: list[str], server: str) -> Finding:
    from tpython.control.probe import Finding

    try:
        return Finding("ok", "Python", login.find_python(candidates, server))
    except TpythonError as error:
        return Finding("FAULT", "Python", str(error))


def room(setup: Setup) -> messages.Room:
    """Whether the job could start now, and how busy this server is. Raises if it never can."""
    from tpython.backends.local import waiting
    from tpython.gpus.reserve import GpuReserver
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
    return messages.Room(
        refusal=verdict.reason if verdict and not verdict.gpus else "",
        gpus=sum(not gpu.problem for gpu in machine.gpus),
        free=len(waiting.free_gpus(overview)),
        waiting=others + len(set(records.active_ids()) - running),
    )


def render(setup: Setup) -> messages.Rendered:
    spec, cwd = _spec_of(setup), _folder(setup.cwd)
    spec = spec._replace(context=spec.context._replace(cwd=cwd))
    return messages.Rendered(submit.render(spec, "" if setup.origin else cwd))


def launch(caller: Caller, setup: Setup, team: messages.Team | None) -> int:
    spec = _spec_of(setup, caller)
    if team:
        from tpython.servers import connect_nodes

        links, env = connect_nodes.connect(caller, team)
        request = spec.request._replace(nodes=len(team.names), host=",".join(team.names))
        context = spec.context._replace(env=spec.context.env | env)
        spec = spec._replace(request=request, context=context, links=links)
    return start.start(spec, "", _with_consent(caller, spec.request))


def run_again(
    caller: Caller, job_id: int, typed: Options, extra: list[str], variables: dict[str, str]
) -> int:
    from tpython.control import rerun

    os.environ.update(variables)
    spec = rerun.spec_from(records.read(job_id), typed | {"host": ""}, extra)
    spec.context.env.update(variables)
    if spec.request.prints_only:
        raise TpythonError("--basic and --taskset_debug print a rerun only on its own server.")
    return start.start(spec, "", _with_consent(caller, spec.request))


def submit_points(
    caller: Caller | None,
    share: Share,
    setup: Setup,
    path: str,
    content: str,
    file_is_secret: bool,
    options: Options,
    file_flags: Options,
    extra: tuple[str, ...],
) -> Submitted:
    from tpython.sweeps import submit as sweeps

    typed, code = _arrive(setup, caller)
    of_server = {name: typed[name] for name in ("python", "origin") if name in typed}
    order = sweeps.order_of(options | of_server, path, content, extra)
    sweep = order.sweep._replace(launch=file_flags)
    order = order._replace(sweep=sweep, typed=typed, defaults=setup.defaults, saved=code)
    return _submit_share(caller, order._replace(file_is_secret=file_is_secret), share)


def resume_points(
    caller: Caller | None, share: Share, options: Options, extra: tuple[str, ...]
) -> Submitted:
    from tpython.jobs import sweep_records
    from tpython.sweeps import resume

    record = sweep_records.read(share.name, _folder(share.root))
    order = resume.order_of(record, options, extra, share.names)
    limit = share.max_parallel or order.max_parallel
    return _submit_share(caller, order, share._replace(max_parallel=limit))


def _submit_share(caller: Caller | None, order: Order, share: Share) -> Submitted:
    from tpython.sweeps import submit as sweeps

    order = order._replace(
        only=frozenset(share.names), root=_folder(share.root), max_parallel=share.max_parallel
    )
    if caller:
        order = order._replace(on_commit=_with_consent(caller, Request(queue=True)))
    return sweeps.run(order)
