"""On the server: submit this machine's share of a sweep. divide_sweep.py is the other side."""

from __future__ import annotations

from typing import NamedTuple

from tpython.config.flags import FlagValues
from tpython.jobs import sweep_records
from tpython.launch import resolve
from tpython.model import Request
from tpython.servers import launch_server
from tpython.servers.messages import Setup
from tpython.servers.ssh.relay import Caller
from tpython.sweeps import resume, submit
from tpython.sweeps.submit import Order, Submitted


class Share(NamedTuple):
    """One machine's part of a sweep."""

    name: str
    root: str
    names: list[str]
    max_parallel: int


def submit_points(
    share: Share,
    setup: Setup,
    path: str,
    content: str,
    file_is_secret: bool,  # The file holds a notification URL, which `content` lacks.
    options: FlagValues,
    file_flags: FlagValues,  # Those of the file's [launch], in the server's terms.
    extra: tuple[str, ...],
    caller: Caller | None,
) -> Submitted:
    typed, code = launch_server.arrive(setup, caller)
    of_sender = {name: typed[name] for name in resolve.OF_SENDER if name in typed}
    order = submit.order_of(options | of_sender, path, content, extra)
    sweep = order.sweep._replace(launch=file_flags)
    order = order._replace(sweep=sweep, typed=typed, defaults=setup.defaults, saved=code)
    return _submit(order._replace(file_is_secret=file_is_secret), share, caller)


def resume_points(
    share: Share, options: FlagValues, extra: tuple[str, ...], caller: Caller | None
) -> Submitted:
    record = sweep_records.read(share.name, launch_server.folder(share.root))
    order = resume.order_of(record, options, extra, share.names)
    limit = share.max_parallel or order.max_parallel
    return _submit(order, share._replace(max_parallel=limit), caller)


def _submit(order: Order, share: Share, caller: Caller | None) -> Submitted:
    root = launch_server.folder(share.root)
    order = order._replace(only=frozenset(share.names), root=root, max_parallel=share.max_parallel)
    if caller:
        order = order._replace(on_commit=launch_server.with_consent(caller, Request(queue=True)))
    return submit.run(order)
