"""One login to a server's tpython, with a time limit on every step."""

from __future__ import annotations

import os
import select
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast, get_args, get_origin, get_type_hints

from tpython import __version__
from tpython.base import text, units
from tpython.base.errors import CANNOT_START, TpythonError
from tpython.config.hosts import Host
from tpython.process.terminal import TerminalSpec
from tpython.servers.ssh import bootstrap, wire
from tpython.servers.ssh.bootstrap import MARK, ServerError
from tpython.servers.ssh.wire import Frame

_T = TypeVar("_T")
MOST_BYTES, _MOST_NOISE, _MOST_LOGINS = 64 << 20, 1 << 20, 4
_PATIENCE = 3  # Times host_timeout. A short hiccup of the network should not end a long request.


class LostError(ServerError):
    """The server had answered, and then the connection ended or fell silent."""


class Connection:
    """Takes one request after another.

    A `patient` connection waits for as long as the server's heartbeat goes on. Any other gives
    the server `host_timeout` for each whole answer.
    """

    def __init__(self, host: Host, terminal: TerminalSpec | None, *, patient: bool) -> None:
        self.host, self.terminal = host, terminal
        self.patient, self.patience = patient, host.timeout
        self.reader, self.greeted, self.marked = wire.Reader(MOST_BYTES), False, host.is_local
        self.logins, self.shown, self.deadline, self.release = 0, 0, 0.0, ""
        self.complaints = os.memfd_create("ssh")  # A ControlPersist master would hold a pipe open.
        self._log_in()

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *_: object) -> None:
        self._hang_up()
        os.close(self.complaints)

    def _log_in(self) -> None:
        self.logins += 1
        argv, env = bootstrap.command(self.host)
        try:
            # In a session of its own, Ctrl-C does not reach it.
            self.process = subprocess.Popen(
                argv,
                env=env,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.complaints,
                start_new_session=True,
            )
        except FileNotFoundError:
            raise TpythonError("ssh was not found.", "Install openssh-client.") from None
        assert self.process.stdin and self.process.stdout
        self.to_server, self.from_server = self.process.stdin, self.process.stdout
        os.set_blocking(self.to_server.fileno(), False)
        term = os.environ.get("TERM", "") if self.terminal else ""
        login = wire.Login(self.host.name, self.terminal, term, os.path.sameopenfile(1, 2))
        self._write(bootstrap.places_to_look(self.host) + wire.encode(login))

    def _hang_up(self) -> None:
        self.to_server.close()
        if self.host.is_local:  # Here, the end of its input is what a cut would be.
            return
        self.from_server.close()
        if not _is_control_master(self.process.pid):  # That ends by itself, after its last session.
            self.process.kill()
            self.process.wait()

    def ask(self, call: partial[_T]) -> _T:
        """Have the server make the call, and check its answer against the function's type."""
        self.request(call)
        kind = get_type_hints(call.func)["return"]
        if get_origin(kind) is Iterator:
            return cast(_T, self._until_end(*get_args(kind)))
        return cast(_T, self.expect(kind))

    def request(self, call: partial[Any]) -> None:
        """Have the server make the call. The time for its answer starts now."""
        self.deadline = 0.0
        if self.patient:
            self.patience = _PATIENCE * self.host.timeout
        self.send(wire.request_type(call.func)(*call.args, **call.keywords))

    def send(self, message: NamedTuple) -> None:
        self._write(wire.encode(message))

    def _write(self, data: bytes) -> None:
        """A failure shows at the next `receive`, with its reason."""
        rest = memoryview(data)
        with suppress(OSError, ValueError):
            while rest:
                if not select.select([], [self.to_server], [], self.patience)[1]:
                    self.to_server.close()
                    self.deadline = self.deadline or time.monotonic()
                rest = rest[self.to_server.write(rest) or 0 :]

    def receive(self) -> Frame:
        """The next message. Raises the server's refusal, or ServerError."""
        if not self.greeted:
            self._check_greeting(self._next()._replace(kind="Hello"))
        while (frame := self._next()).holds(wire.Beat):
            pass
        if frame.holds(wire.Refusal):
            cause, fix, code, kind = self.decode(frame, wire.Refusal)
            code = code if code > 0 else CANNOT_START
            raise TpythonError(self._naming_host(cause[:4000]), fix[:4000], code, kind)
        return frame

    def next_answer(self) -> Frame:
        """Show what the server says until a message of another kind comes."""
        while (frame := self.receive()).holds(wire.Output):
            self._show(self.decode(frame, wire.Output))
        return frame

    def expect(self, kind: type[_T]) -> _T:
        return self.decode(self.next_answer(), kind)

    def _until_end(self, kind: type[_T]) -> Iterator[_T]:
        while not (frame := self.next_answer()).holds(wire.End):
            yield self.decode(frame, kind)

    def decode(self, frame: Frame, kind: type[_T]) -> _T:
        if not frame.holds(kind):
            raise self._garbled("it ended early" if frame.holds(wire.Exit) else "")
        try:
            return frame.read_as(kind)
        except ValueError:
            raise self._garbled() from None

    def _show(self, output: wire.Output) -> None:
        """Print output that is tpython's own, so that it cannot drive the terminal."""
        self.shown += len(output.data)
        if self.shown > MOST_BYTES:
            raise self._too_large()
        lines = os.fsdecode(output.data).replace("\r\n", "\n").split("\n")
        for at, line in enumerate(lines):
            if line.startswith("tpython: "):
                lines[at] = f"tpython: {self._naming_host(line.removeprefix('tpython: '))}"
        safe = os.fsencode("\n".join(map(text.printable, lines)))
        wire.write_all(2 if output.is_stderr else 1, safe)

    def _garbled(self, how: str = "") -> ServerError:
        cause = f"the answer of {self.host.name} is garbled{f': {how}' if how else ''}."
        return ServerError("tpython", cause, "Check that `tpython doctor` runs there.")

    def _too_large(self) -> ServerError:
        cause = f"the answer of {self.host.name} is too large: over {MOST_BYTES >> 20} MiB."
        return ServerError("tpython", cause, "Ask for less, or log in there.")

    def _naming_host(self, words: str) -> str:
        return words if f"{self.host.name}:" in words else f"{self.host.name}: {words}"

    def _check_greeting(self, frame: Frame) -> None:
        version, self.release = self.decode(frame, wire.Hello)
        if version != wire.VERSION:
            fix = "Upgrade tpython here: in an up-to-date clone, run `pip install .`"
            raise ServerError(
                "tpython",
                f"{self.host.name} has tpython {self.release[:40]}, which speaks protocol "
                f"{version}. This one ({__version__}) speaks {wire.VERSION}.",
                bootstrap.install_hint(self.host) if version < wire.VERSION else fix,
            )
        self.greeted = True

    def _next(self) -> Frame:
        buffer = self.reader.buffer
        while True:
            if not self.marked and (at := buffer.find(MARK + b"\n")) >= 0:
                del buffer[: at + len(MARK) + 1]  # What a shell's rc file printed.
                self.marked = True
            if not self.marked:
                if len(buffer) > _MOST_NOISE:
                    raise self._garbled("its login prints over 1 MiB")
            elif not self.greeted and buffer and MARK.startswith(buffer[: len(MARK)]):
                if b"\n" in buffer or len(buffer) > _MOST_NOISE:
                    report = bytes(buffer[len(MARK) :]).partition(b"\n")[0]
                    raise bootstrap.without_tpython(self.host, report.decode(errors="replace"))
            elif frame := self._parse():
                return frame
            self._read()

    def _parse(self) -> Frame | None:
        try:
            return self.reader.next()
        except wire.TooLargeError:
            raise self._too_large() from None
        except ValueError:
            raise self._garbled() from None

    def _read(self) -> None:
        if not self.deadline or (self.patient and self.greeted):
            self.deadline = time.monotonic() + self.patience
        left, name = self.deadline - time.monotonic(), self.host.name
        if left < 0 or not select.select([self.from_server], [], [], min(left, 1e6))[0]:
            cause = f"{name} did not answer in {units.show_time(self.patience)}."
            fix = "If it is only slow, raise host_timeout in the settings."
            raise (LostError if self.greeted else ServerError)("ssh", cause, fix)
        if data := self.from_server.read(1 << 20):
            self.reader.buffer += data
            return
        if self.greeted:
            raise LostError("ssh", f"the connection to {name} was lost.", "Try again.")
        if self.marked:
            raise self._garbled("it ended early")
        self._log_in_again()

    def _log_in_again(self) -> None:
        """A busy sshd drops some logins before it has greeted them (MaxStartups)."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        size = os.fstat(self.complaints).st_size
        said = os.pread(self.complaints, 4096, max(0, size - 4096)).decode(errors="replace")
        if self.logins == _MOST_LOGINS or not bootstrap.is_worth_another_try(said):
            raise bootstrap.login_failed(self.host, said)
        self._hang_up()
        time.sleep(self.logins * (0.1 + os.urandom(1)[0] / 1000))
        self._log_in()


def _is_control_master(ssh_pid: int) -> bool:
    """With `ControlMaster auto` and no `ControlPersist`, later logins go through the first ssh."""
    import psutil

    try:
        return any(socket.laddr for socket in psutil.Process(ssh_pid).net_connections("unix"))
    except psutil.Error:
        return False
