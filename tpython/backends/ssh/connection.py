"""One login to a server's tpython, with a time limit on every step; and many of them at once."""

from __future__ import annotations

import os
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

from tpython import __version__
from tpython.backends.ssh import bootstrap, shapes, wire
from tpython.backends.ssh.bootstrap import MARK, ServerError
from tpython.backends.ssh.wire import Message
from tpython.base import text, units
from tpython.base.errors import TpythonError
from tpython.base.store import Json
from tpython.config.hosts import Host

_T = TypeVar("_T")
MOST_BYTES, _MOST_NOISE, _MOST_LOGINS = 64 << 20, 1 << 20, 4
_SHAPES = {
    "error": {"cause": str, "fix": str, "code": range(1, 256)},
    "exit": {"code": range(-signal.SIGRTMAX, 256)},
}


class LostError(ServerError):
    """The server had answered, and then the connection ended or fell silent."""


class Connection:
    """One request to one server.

    A `patient` connection waits for as long as the server's heartbeat goes on. Any other gives
    the server `host_timeout` for its whole answer.
    """

    def __init__(self, host: Host, *, patient: bool = True) -> None:
        self.host, self.patient, self.patience = host, patient, host.timeout
        self.reader, self.greeted, self.marked = wire.Reader(MOST_BYTES), False, host.is_local
        self.unconfirmed = bytearray(bootstrap.places_to_look(host))  # Sent again at a new login.
        self.logins, self.shown, self.deadline = 0, 0, 0.0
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
        self._write(bytes(self.unconfirmed))

    def _hang_up(self) -> None:
        self.to_server.close()
        if self.host.is_local:  # Here, the end of its input is what a cut would be.
            return
        self.from_server.close()
        if not _is_control_master(self.process.pid):  # That ends by itself, after its last session.
            self.process.kill()
            self.process.wait()

    def request(self, kind: str, /, **fields: Any) -> None:
        """Send the first message."""
        data = wire.encode(kind, **wire.GREETING, server=self.host.name, **fields)
        self.unconfirmed += data
        self._write(data)

    def send(self, kind: str, payload: bytes = b"", /, **fields: Any) -> None:
        self._write(wire.encode(kind, payload, **fields))

    def _write(self, data: bytes) -> None:
        """A failure shows at the next `receive`, with its reason."""
        rest = memoryview(data)
        with suppress(OSError, ValueError):
            while rest:
                if not select.select([], [self.to_server], [], self.patience)[1]:
                    self.to_server.close()
                    self.deadline = self.deadline or time.monotonic()
                rest = rest[self.to_server.write(rest) or 0 :]

    def greet(self) -> None:
        """Wait until the server's tpython has spoken."""
        if not self.greeted:
            self._check_greeting(self._next().fields)

    def receive(self) -> Message:
        """The next message. Raises the server's refusal, or ServerError."""
        self.greet()
        while (message := self._next()).kind == "beat":
            pass
        self.check(message.fields, _SHAPES.get(str(message.kind), {}))
        if message.kind == "error":
            cause, fix, code = (message.fields[key] for key in ("cause", "fix", "code"))
            raise TpythonError(self._naming_host(cause[:4000]), fix[:4000], code)
        return message

    def expect(self, kind: str, shape: object = None) -> Message:
        """Wait for a message of this kind, and show what the server says until then."""
        while (message := self.receive()).kind != kind:
            if message.kind not in ("out", "err"):
                raise self.garbled("it ended early" if message.kind == "exit" else "")
            self.show(message)
        self.check(message.fields, shape or {})
        return message

    def ask(self, kind: str, shape: object, /, **fields: Any) -> Json:
        self.request(kind, **fields)
        return self.expect("answer", shape).fields

    def show(self, message: Message) -> None:
        """Print output that is tpython's own, so that it cannot drive the terminal."""
        self.shown += len(message.payload)
        if self.shown > MOST_BYTES:
            raise self._too_large()
        lines = os.fsdecode(message.payload).replace("\r\n", "\n").split("\n")
        for at, line in enumerate(lines):
            if line.startswith("tpython: "):
                lines[at] = f"tpython: {self._naming_host(line.removeprefix('tpython: '))}"
        safe = os.fsencode("\n".join(map(text.printable, lines)))
        wire.write_all(1 if message.kind == "out" else 2, safe)

    def check(self, fields: Json, shape: object) -> None:
        if not shapes.fits(fields, shape):
            raise self.garbled()

    def garbled(self, how: str = "") -> ServerError:
        cause = f"the answer of {self.host.name} is garbled{f': {how}' if how else ''}."
        return ServerError("tpython", cause, "Check that `tpython doctor` runs there.")

    def _too_large(self) -> ServerError:
        cause = f"the answer of {self.host.name} is too large: over {MOST_BYTES >> 20} MiB."
        return ServerError("tpython", cause, "Ask for less, or log in there.")

    def _naming_host(self, words: str) -> str:
        return words if f"{self.host.name}:" in words else f"{self.host.name}: {words}"

    def _check_greeting(self, fields: Json) -> None:
        self.check(fields, {"version": int})
        if fields["version"] != wire.VERSION:
            release = str(fields.get("release", "?"))[:40]
            raise ServerError(
                "tpython",
                f"{self.host.name} has a newer tpython ({release}), whose answer has version "
                f"{fields['version']}. This one ({__version__}) reads version {wire.VERSION}.",
                "Upgrade tpython here.",
            )
        self.greeted = True

    def _next(self) -> Message:
        buffer = self.reader.buffer
        while True:
            if not self.marked and (at := buffer.find(MARK + b"\n")) >= 0:
                del buffer[: at + len(MARK) + 1]  # What a shell's rc file printed.
                self.marked = True
            if not self.marked:
                if len(buffer) > _MOST_NOISE:
                    raise self.garbled("its login prints over 1 MiB")
            elif not self.greeted and buffer and MARK.startswith(buffer[: len(MARK)]):
                if b"\n" in buffer or len(buffer) > _MOST_NOISE:
                    report = bytes(buffer[len(MARK) :]).partition(b"\n")[0]
                    raise bootstrap.without_tpython(self.host, report.decode(errors="replace"))
            elif message := self._parse():
                return message
            self._read()

    def _parse(self) -> Message | None:
        try:
            return self.reader.next()
        except wire.TooLargeError:
            raise self._too_large() from None
        except ValueError:
            raise self.garbled() from None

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
            raise self.garbled("it ended early")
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


@contextmanager
def to_all(hosts: Iterable[Host], *, patient: bool = True) -> Iterator[list[Connection]]:
    """Log in to all of them at once."""
    with ExitStack() as stack:
        yield [stack.enter_context(Connection(host, patient=patient)) for host in hosts]


def side_by_side(
    connections: Iterable[Connection], work: Callable[[Connection], _T]
) -> tuple[dict[Host, _T], dict[Host, TpythonError]]:
    """Do the work on all at once. Returns the results and the errors, in the order given."""
    outcomes: dict[Host, Any] = {}

    def run(connection: Connection) -> None:
        try:
            outcomes[connection.host] = work(connection)
        except Exception as error:
            outcomes[connection.host] = error

    threads = {c.host: threading.Thread(target=run, args=[c], daemon=True) for c in connections}
    outcomes = dict.fromkeys(threads)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    for thread in threads.values():  # Signals are left to the main thread.
        thread.start()
    signal.pthread_sigmask(signal.SIG_SETMASK, before)
    for thread in threads.values():
        thread.join()
    for outcome in outcomes.values():
        if isinstance(outcome, Exception) and not isinstance(outcome, TpythonError):
            raise outcome
    errors = {host: it for host, it in outcomes.items() if isinstance(it, TpythonError)}
    return {host: it for host, it in outcomes.items() if host not in errors}, errors
