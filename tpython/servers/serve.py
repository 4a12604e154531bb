"""Answer requests: those of this machine's command line, and with `_step serve` another's."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from tpython.base import paths, text
from tpython.base.errors import TpythonError, from_os
from tpython.process import signals, tree
from tpython.servers import messages

if TYPE_CHECKING:
    from tpython.servers.ssh.relay import Caller

# The function for each request. Its module is imported only when it is needed.
FUNCTIONS: dict[type, str] = {
    messages.GetStatus: "control.status.look",
    messages.CheckMachine: "control.doctor.findings",
    messages.CheckPython: "servers.launch_server.check_python",
    messages.ListJobs: "control.listing.list_jobs",
    messages.Show: "control.listing.show",
    messages.GetResults: "sweeps.results.gather",
    messages.GetRun: "control.compare.run_of",
    messages.GetLaunch: "control.rerun.earlier_launch",
    messages.GetSavedCode: "servers.send_code.of_job",
    messages.PrintLogs: "control.output.print_logs",
    messages.Attach: "control.output.attach_to",
    messages.Wait: "control.steer.wait",
    messages.Locate: "control.steer.locate",
    messages.GiveUp: "control.steer.give_up",
    messages.Kill: "control.steer.kill",
    messages.SetHeld: "control.steer.set_held",
    messages.Update: "control.steer.change",
    messages.GetRoom: "servers.launch_server.room",
    messages.Render: "servers.launch_server.render",
    messages.Launch: "servers.launch_server.launch",
    messages.Rerun: "servers.launch_server.run_again",
    messages.GetPoints: "sweeps.points.read",
    messages.ForgetPoints: "sweeps.points.forget",
    messages.FollowPoints: "sweeps.points.follow",
    messages.SubmitPoints: "servers.launch_server.submit_points",
    messages.ResumePoints: "servers.launch_server.resume_points",
}
# Their functions exchange more messages with the caller, which is their first argument.
WITH_CALLER = (messages.Launch, messages.Rerun, messages.SubmitPoints, messages.ResumePoints)


def call(request: NamedTuple, caller: Caller | None = None) -> Any:
    """Returns a message, an iterator of messages, or an exit code."""
    module, _, name = FUNCTIONS[type(request)].rpartition(".")
    function = getattr(import_module(f"tpython.{module}"), name)
    if isinstance(request, WITH_CALLER):
        return function(caller, **request._asdict())
    return function(**request._asdict())


def identity() -> messages.Identity:
    return messages.Identity(paths.hostname(), tree.boot_id(), _store_id())


def _store_id() -> str:
    """A link is made whole or not at all, also on NFS. Its inode tells a copied home apart."""
    path = f"{paths.home()}/id"
    with suppress(OSError):
        paths.private(paths.home())
        os.symlink(paths.token(), path)
    try:
        return f"{os.readlink(path)}-{os.lstat(path).st_ino}"
    except OSError:
        return paths.token()  # Nothing can be stored there, so nothing is shared.


def run() -> int:
    from tpython.servers.ssh import relay

    return relay.serve(_answer_all)


def _answer_all(caller: Caller) -> int:
    """Until the caller leaves, or a request ends with an exit code."""
    from tpython.servers.ssh import login, wire

    if caller.login.server != "local":
        login.take_on_environment()
        text.speak_as(caller.login.server)
        # The login may have named another TPYTHON_HOME.
        if not os.path.exists(paths.migrated_mark()) and os.access(paths.home(), os.W_OK):
            from tpython import migration

            migration.run()
    if caller.login.term:
        os.environ["TERM"] = caller.login.term
    caller.send(identity())
    while (request := caller.receive(*FUNCTIONS)) is not None:
        try:
            answer = call(request, caller)
            sys.stdout.flush()
            if isinstance(answer, int):
                return answer
            if isinstance(answer, Iterator):
                for item in answer:
                    caller.send(item)
                answer = messages.End()
        except (TpythonError, OSError) as problem:
            error = from_os(problem) if isinstance(problem, OSError) else problem
            answer = wire.Refusal(error.cause, error.fix, error.code, error.kind)
        caller.send(answer)
        signals.raise_on_ending()  # A submission has set a hang-up aside.
    return 0
