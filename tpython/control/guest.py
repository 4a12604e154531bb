"""On the server: turn another machine's errand into a job of this one."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from tpython import __version__
from tpython.backends.ssh import login
from tpython.backends.ssh.relay import Caller
from tpython.base import store
from tpython.base.errors import TpythonError, from_os
from tpython.config.flags import Options
from tpython.control import submit
from tpython.jobs.submissions import Submission
from tpython.launch import resolve
from tpython.model import JobSpec, Request, Workspace


class Arrival(NamedTuple):
    typed: Options
    defaults: Options
    code: Workspace | None


def too_old(caller: Caller, what: str) -> TpythonError:
    return TpythonError(
        f"its tpython ({__version__}) does not know {what}, which yours "
        f"({caller.request.fields.get('release')}) asks for.",
        "Upgrade tpython there: `tpython doctor --host all` shows each release.",
    )


def options_of(caller: Caller, key: str) -> Options:
    options = {name: store.frozen(value) for name, value in caller.request.fields[key].items()}
    for name in options.keys() - Request._fields:
        raise too_old(caller, f"--{name}")
    return options


def folder(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))


def arrive(caller: Caller, *, creates: bool = True) -> Arrival:
    """Take on the errand's Python and variables. If it `creates`, also its folder and its code."""
    fields = caller.request.fields
    typed = options_of(caller, "typed") | {"host": "", "origin": fields["origin"]}
    if fields["origin"] and not fields["activates"]:
        with suppress(*[TpythonError] * (not fields["needs_python"])):
            typed["python"] = login.find_python(fields["pythons"], fields["server"])
            login.activate(typed["python"])
    os.environ.update(fields["variables"])
    cwd, code = folder(fields["cwd"]), None
    if creates:
        try:
            os.makedirs(cwd, exist_ok=True)
        except OSError as error:
            fix = f"Say where projects live there, with roots under [hosts.{fields['server']}]."
            raise from_os(error, f"create {cwd}", fix) from None
    if creates and "root" in fields:
        from tpython.backends.ssh import delivery

        root = folder(fields["root"])
        code = delivery.receive(caller, root, cwd, fills_gaps=bool(fields["origin"]))
    if "script" in fields:
        typed["target"] = os.path.expanduser(fields["script"])
    typed["workdir"] = cwd if os.path.isdir(cwd) else folder("~")
    return Arrival(typed, options_of(caller, "defaults"), code)


def spec_of(caller: Caller, *, creates: bool = True) -> JobSpec:
    typed, defaults, code = arrive(caller, creates=creates)
    spec = submit.spec_of(*resolve.resolve(typed, inherited=defaults), code)
    if not (team := caller.request.fields.get("team")):
        return spec
    from tpython.backends.ssh import meeting

    links, env = meeting.meet(caller, team["names"], team["rank"], team["key"])
    request = spec.request._replace(nodes=len(team["names"]), host=",".join(team["names"]))
    context = spec.context._replace(env=spec.context.env | env)
    return spec._replace(request=request, context=context, links=links)


def with_consent(caller: Caller, request: Request | None = None) -> Callable[[Submission], None]:
    """The last step before jobs count: the caller learns their id, and must say go.

    So no cut connection leaves a job that the caller cannot name.
    """

    def ask(submission: Submission) -> None:
        foreground = bool(request and not (request.queue or request.reserves))
        caller.send("ready", id=submission.first_id, foreground=foreground)
        caller.expect("go")
        if not (request and request.wait):  # From now on, a cut calls nothing off.
            signal.signal(signal.SIGHUP, lambda *_: None)

    return ask


def room(caller: Caller) -> store.Json:
    """Whether the errand could start now, and how busy this server is. Raises if it never can."""
    from tpython.backends.local import waiting
    from tpython.gpus.reserve import GpuReserver
    from tpython.jobs import records
    from tpython.launch import gpu_needs

    request, _, context = spec_of(caller, creates=False)[:3]
    machine, need = gpu_needs.survey(request, context)
    reserver = GpuReserver(machine.gpus)
    overview = reserver.look(context.settings)
    need = gpu_needs.with_measurement(need, gpu_needs.peak_key(request, context, ""))
    verdict = reserver.decide(need, overview) if need.count else None
    claims = [claim for view in overview.views for claim in view.claims]
    running = {claim.job for claim in claims if claim.uid == os.getuid()}
    others = sum(waiter.uid != os.getuid() for waiter in overview.waiters)
    return {
        "refusal": verdict.reason if verdict and not verdict.gpus else "",
        "gpus": sum(not gpu.problem for gpu in machine.gpus),
        "free": len(waiting.free_gpus(overview)),
        "waiting": others + len(set(records.active_ids()) - running),
    }
