"""Keep the job's child processes on the frozen code, and note when it waits for one."""

from __future__ import annotations

import os
import sys
from _thread import get_ident
from time import process_time, time_ns

from . import activity, commands, system
from .activity import Activity
from .commands import HOOK_FOLDER, HOOK_VARIABLE, SHIMS_FOLDER, runner_words
from .journal import JOB_ID
from .view import View

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Optional

    from .reading import Arguments, Call, Options

    # What waiting for a child means, a survey and the CPU time at its start, and if it is piped.
    Child = tuple[str, Optional[activity.Survey], float, bool]

_UNREACHABLE = (
    "has changed, and the job starts a Python with -I, -E or -S, which gets today's files. "
    "--cwd copy freezes them for it too."
)
_SOON = 1_000_000_000  # Nanoseconds.
_IDLE_CPU_SECONDS = 0.25


class Children:
    def __init__(self, view: View, own: Activity | None) -> None:
        """A helper of another Python, such as a spawned worker, has no activity of its `own`."""
        self.view, self.activity = view, own
        self.hook = f"{view.workspace}/{HOOK_FOLDER}"
        self.main_thread = get_ident()
        self.started: dict[int, Child] = {}

    def _enter(self, state: str, since: activity.Survey | None = None) -> None:
        if self.activity and get_ident() == self.main_thread:
            self.activity.enter(state, since)

    def _script(self, name: str, cwd: str) -> tuple[str, bytes]:
        """The copy of a script if it has changed, and the content that the job would see."""
        path = os.path.join(cwd, name)
        copy = self.view.copy_for(self.view.locate(path))
        info = system.look(copy or path)
        small = info and system.is_file(info) and info.st_size < 1 << 17
        return copy, system.read_if_there(copy or path) if small else b""

    def _with_hook(self, env: dict[str, str], *, shims: bool) -> dict[str, str]:
        """The variables that `env` needs, so that a Python which gets it finds the hook."""
        entries = env["PYTHONPATH"].split(":") if env.get("PYTHONPATH") else []
        if any(entry.endswith(f"/{HOOK_FOLDER}") and entry != self.hook for entry in entries):
            return {}  # It is another job's.
        if not system.look(f"{self.hook}/sitecustomize.py"):
            self.view.give_up(f"{self.hook} has been removed")
        wanted = {"PYTHONPATH": ":".join([self.hook, *(e for e in entries if e != self.hook)])}
        if self.view.journal.job.isdigit():
            wanted[JOB_ID] = self.view.journal.job
        path = env.get("PATH", "")
        if shims and path and SHIMS_FOLDER not in path:
            wanted.update({"PATH": f"{self.view.shims}:{path}", HOOK_VARIABLE: self.hook})
        return {name: value for name, value in wanted.items() if env.get(name) != value}

    def _prepare(
        self, argv: list[str], env: dict[str, str], cwd: str
    ) -> tuple[list[str], dict[str, str], str]:
        """The command to run, the variables to add, and what waiting for it will mean."""
        at, is_text = commands.shell_input(argv)
        copy, script = (
            self._script(argv[at], cwd) if not is_text and (at or "/" in argv[0]) else ("", b"")
        )
        text = argv[at] if is_text else system.decode(script) if at or script[:2] == b"#!" else ""
        may_change = commands.may_change_files(argv, lambda _: script)
        added = {}
        if text or any(map(commands.is_python, argv)):
            added = self._with_hook(env, shims="PYTHONPATH" in text or ".sh" in text)
        if commands.skips_hook(argv):
            self._note_unreachable()
        runner = runner_words(sys.executable, self.view.workspace)
        if copy and script[:4] != b"\x7fELF":
            argv = [*runner, *argv]
        elif is_text and ".sh" in text and self._has_changed_script():
            text = commands.before_each_script(text, " ".join(map(commands.quote, runner)))
            argv = [*argv[:at], text, *argv[at + 1 :]]
        return argv, added, activity.WAITS_FOR_PROGRAM if may_change else activity.WAITS_FOR_PYTHON

    def _note_unreachable(self) -> None:
        view = self.view
        changed = next((path for path in view.files if view.copy_for(path)), "")
        if changed:
            view.journal.note(changed, _UNREACHABLE)

    def _has_changed_script(self) -> bool:
        return any(path.endswith(".sh") and self.view.copy_for(path) for path in self.view.files)

    def system(self, original: Call, args: Arguments, options: Options) -> Any:
        text = system.as_text(args[0] if args else options.get("command"))
        if not text or not self.view.files:
            return original(*args, **options)
        argv, added, state = self._prepare(["sh", "-c", text], dict(os.environ), "")
        exports = "".join(f"export {name}={commands.quote(v)}; " for name, v in added.items())
        self._enter(state)
        try:
            return original(exports + argv[2])
        finally:
            self._enter(activity.RUNS)

    def fork_exec(self, original: Call, args: Arguments, options: Options) -> Any:
        """What subprocess, asyncio and multiprocessing end in. Its first arguments never change."""
        try:
            words, programs, cwd, pairs = args[0], args[1], args[4], args[5]
            argv = _command(programs[0] if len(programs) == 1 else words[0], words)
            env = dict(os.environ if pairs is None else (_pair(pair) for pair in pairs))
        except (TypeError, IndexError, AttributeError):
            argv = []
        if not argv or not self.view.files:
            return original(*args, **options)
        new, added, state = self._prepare(argv, env, system.as_text(cwd))
        changed = list(args)
        if new != argv:
            same_program = len(new) == len(argv)
            changed[0] = [words[0], *new[1:]] if same_program else new
            changed[1] = programs if same_program else [system.encode(new[0])]
        if added:
            changed[5] = [system.encode(f"{n}={v}") for n, v in {**env, **added}.items()]
        return self._start(lambda: original(*changed, **options), state, piped=args[9] != -1)

    def posix_spawn(self, original: Call, args: Arguments, options: Options) -> Any:
        changed, state = self._rewritten(args)
        if not state:
            return original(*args, **options)
        piped = bool(options.get("file_actions"))
        return self._start(lambda: original(*changed, **options), state, piped=piped)

    def execv(self, original: Call, args: Arguments, options: Options) -> Any:
        """For `os.execv` and `os.execve`."""
        changed, state = self._rewritten(args)
        if not state:
            return original(*args, **options)
        self._enter(state)
        try:
            return (_execve if len(changed) > 2 else original)(*changed, **options)
        finally:
            self._enter(activity.RUNS)

    def _rewritten(self, args: Arguments) -> tuple[Arguments, str]:
        """The program, its words and its environment, corrected. No state if they are odd."""
        try:
            argv = _command(args[0], args[1]) if isinstance(args[1], (list, tuple)) else []
            given = args[2] if len(args) > 2 and args[2] is not None else os.environ
            env = {system.as_text(name): system.as_text(given[name]) for name in given}
        except Exception:  # The real call says what is wrong.
            argv = []
        if not argv or not self.view.files:
            return args, ""
        new, added, state = self._prepare(argv, env, "")
        if len(new) != len(argv):
            args = (new[0], new, *args[2:])
        elif new != argv:
            args = (args[0], [args[1][0], *new[1:]], *args[2:])
        return (*args[:2], {**env, **added}) if added else args, state

    def _start(self, spawn: Call, state: str, *, piped: bool) -> int:
        if not self.activity or get_ident() != self.main_thread:
            return int(spawn())
        before = self.activity.survey() if state == activity.WAITS_FOR_PROGRAM else None
        waits = _is_waited_for_at_once()
        if waits:
            self._enter(state, before)
        try:
            pid = int(spawn())
        except BaseException:
            self._enter(activity.RUNS)
            raise
        self.started[pid] = ("" if waits else state, before, process_time(), piped)
        return pid

    def waitpid(self, original: Call, args: Arguments, options: Options) -> Any:
        pid = args[0] if len(args) == 2 and type(args[0]) is int else 0
        if pid not in self.started:
            return original(*args, **options)
        blocks = not args[1] & os.WNOHANG
        if blocks:
            self._begin_waiting(pid)
        ended = False
        try:
            result = original(*args, **options)
            ended = result[0] == pid
            if ended and not blocks:
                self._begin_waiting(pid)
            return result
        finally:
            if ended:
                self.started.pop(pid, None)
            if ended or blocks:
                self._enter(activity.RUNS)

    def _begin_waiting(self, pid: int) -> None:
        """A Python that has done little but read a child's output has waited since it started."""
        state, before, cpu, piped = self.started.get(pid, ("", None, 0, False))
        if before:
            idle = process_time() - cpu < _IDLE_CPU_SECONDS
            last_python = system.look(f"{self.view.journal.folder}/python")
            alone = not last_python or last_python.st_mtime_ns <= before[0]
            before = before if idle and alone and (piped or time_ns() - before[0] < _SOON) else None
        if state:
            self._enter(state, before)


_execve = os.execve


def _command(program: object, words: Any) -> list[str]:
    """The words as text, with the program that really runs as the first. None if one is odd."""
    argv = [system.as_text(word) for word in (program, *words[1:])]
    return argv if argv[0] and words and not any("\0" in word for word in argv) else []


def _pair(variable: bytes) -> tuple[str, str]:
    name, _, value = system.decode(variable).partition("=")
    return name, value


def _is_waited_for_at_once() -> bool:
    """Whether `subprocess.run` or `subprocess.call` is starting the child."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    while frame and frame.f_globals.get("__name__") == "subprocess":
        if frame.f_code.co_name in ("run", "call"):
            return True
        frame = frame.f_back
    return False
