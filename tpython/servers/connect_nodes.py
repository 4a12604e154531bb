"""On the servers of one job: connect each to the first, so that they need no caller afterwards.

The first listens only until the others, who prove themselves with the job's key, have come.
"""

from __future__ import annotations

import hmac
import ipaddress
import os
import socket
import time
from contextlib import suppress

from tpython.base.errors import TpythonError
from tpython.model import Env, NodeLink
from tpython.servers.messages import Listening, Team
from tpython.servers.ssh.relay import Caller

_PATIENCE, _WORD = 10, 64
_LINES = range(3)  # For orders, stdout and stderr.
# A node that has lost its power is given up after three minutes.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 60, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 12}


def connect(caller: Caller, team: Team) -> tuple[tuple[NodeLink, ...], Env]:
    """The links to the other nodes, and the variables that tell torchrun of them."""
    names, rank, key = team
    lines, port = (
        _connect_to_first(caller, names[0], rank, key)
        if rank
        else _accept_others(caller, names, key)
    )
    line = next(iter(lines.values()))
    own = line.getsockname()[0].removeprefix("::ffff:")
    env = {
        "PET_NODE_RANK": str(rank),
        "PET_MASTER_ADDR": line.getpeername()[0] if rank else own,
        "PET_MASTER_PORT": str(port),
    }
    if "GLOO_SOCKET_IFNAME" not in os.environ and (interface := interface_for_gloo(own)):
        env["GLOO_SOCKET_IFNAME"] = interface
    for line in lines.values():
        line.setblocking(True)
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            line.setsockopt(socket.IPPROTO_TCP, option, value)
    links = []
    for node in sorted({node for node, _ in lines}):
        orders, out, err = (lines[node, number].detach() for number in _LINES)
        links.append(NodeLink(names[node], orders, out, err, to_first=bool(rank)))
    return tuple(links), env


def _password(key: str, rank: int, number: int) -> bytes:
    return hmac.new(key.encode(), b"%d %d" % (rank, number), "sha256").hexdigest().encode()


def _listener() -> socket.socket:
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", 0))


def _accept_others(
    caller: Caller, names: list[str], key: str
) -> tuple[dict[tuple[int, int], socket.socket], int]:
    awaited = {_password(key, rank, n): (rank, n) for rank in range(1, len(names)) for n in _LINES}
    lines = {}
    with _listener() as listener, _listener() as for_torchrun:
        port = for_torchrun.getsockname()[1]
        caller.send(Listening(listener.getsockname()[1], port))
        give_up = time.monotonic() + 2 * _PATIENCE
        while awaited and (left := give_up - time.monotonic()) > 0:
            listener.settimeout(left)
            with suppress(OSError):
                line = listener.accept()[0]
                line.settimeout(2)
                if which := awaited.pop(line.recv(_WORD, socket.MSG_WAITALL), None):
                    lines[which] = line
    if awaited:
        raise TpythonError(
            f"{names[min(awaited.values())[0]]} did not connect to it.",
            f"Set address under [hosts.{names[0]}] to one that the other nodes can reach.",
        )
    return lines, port


def _connect_to_first(
    caller: Caller, first: str, rank: int, key: str
) -> tuple[dict[tuple[int, int], socket.socket], int]:
    listening, lines = caller.expect(Listening), {}
    address = listening.address or os.environ.get("SSH_CONNECTION", "").partition(" ")[0]
    try:
        for number in _LINES:
            line = lines[0, number] = socket.create_connection((address, listening.port), _PATIENCE)
            line.sendall(_password(key, rank, number))
    except OSError as error:
        raise TpythonError(
            f"cannot connect to {first} at {address}: {error.strerror or error}.",
            f"Set address under [hosts.{first}] to one that the other nodes can reach. "
            "No firewall may stand between them.",
        ) from None
    return lines, listening.master_port


def interface_for_gloo(address: str) -> str:
    """The interface with this address, if gloo would choose loopback by the host's name."""
    with suppress(OSError):
        if not ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
            return ""
    import psutil

    interfaces = psutil.net_if_addrs().items()
    return next((name for name, its in interfaces if any(a.address == address for a in its)), "")
