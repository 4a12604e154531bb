"""On the server: `_step serve` runs the functions that another machine's tpython asks for."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from tpython.base import paths, text
from tpython.base.errors import TpythonError, from_os
from tpython.process import signals
from tpython.servers import ask
from tpython.servers.ssh import login_environment, relay, wire
from tpython.servers.ssh.relay import Caller

# All that can be asked. A function's parameters are the request, and what it returns is the answer:
# a message, an iterator of messages, or an exit code. If a type changes, raise wire.VERSION.
FUNCTIONS = (
    # About a machine.
    "control.status.look",
    "control.doctor.findings",
    "servers.launch_server.find_python",
    # About records, which any machine of the store can read.
    "control.listing.rows",
    "control.listing.summaries",
    "control.listing.show",
    "control.compare.run_of",
    "control.rerun.earlier_launch",
    "control.output.print_logs",
    "control.steer.wait",
    "control.steer.locate",
    "control.steer.give_up",
    "servers.send_code.of_job",
    "sweeps.results.gather",
    "sweeps.points.read",
    "sweeps.points.forget",
    "sweeps.points.follow",
    # About processes and queues, which only a job's own machine can reach.
    "control.output.attach_to",
    "control.steer.kill",
    "control.steer.set_held",
    "control.steer.change",
    # Launches.
    "servers.launch_server.room",
    "servers.launch_server.render",
    "servers.launch_server.launch",
    "servers.launch_server.run_again",
    "servers.take_share.submit_points",
    "servers.take_share.resume_points",
)


def function_named(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(import_module(f"tpython.{module}"), name)


def run() -> int:
    return relay.serve(_answer_all)


def _answer_all(caller: Caller) -> int:
    """Until the caller leaves, or a request ends with an exit code."""
    if caller.login.server != "local":
        login_environment.take_on_environment()
        text.speak_as(caller.login.server)
        # The login may have named another TPYTHON_HOME.
        if not os.path.exists(paths.migrated_mark()) and os.access(paths.home(), os.W_OK):
            from tpython import migration

            migration.run()
    if caller.login.term:
        os.environ["TERM"] = caller.login.term
    caller.send(ask.own_identity())
    while (request := caller.receive()) and request.kind in FUNCTIONS:
        try:
            answer = _call(request, caller)
            sys.stdout.flush()
            if isinstance(answer, int):
                return answer
            if isinstance(answer, Iterator):
                for item in answer:
                    caller.send(item)
                answer = wire.End()
        except (TpythonError, OSError) as problem:
            error = from_os(problem) if isinstance(problem, OSError) else problem
            answer = wire.Refusal(error.cause, error.fix, error.code, error.kind)
        caller.send(answer)
        signals.raise_on_ending()  # A submission has set a hang-up aside.
    return 0


def _call(request: wire.Frame, caller: Caller) -> Any:
    function = function_named(request.kind)
    arguments = request.read_as(wire.request_type(function))._asdict()
    if "caller" in function.__annotations__:
        arguments["caller"] = caller
    return function(**arguments)
