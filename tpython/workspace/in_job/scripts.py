"""Run a command whose program the hook cannot enter: a shell script, or a compiled program.

A workspace's `run-frozen COMMAND...` ends here.
"""

from __future__ import annotations

import errno
import os
import sys

from . import commands, mirror, system
from .commands import HOOK_FOLDER, HOOK_VARIABLE, SHIMMED, SHIMS_FOLDER, quote, runner_words
from .view import View


def run(view: View, argv: list[str]) -> None:
    """Replace this process with the command."""
    view.journal.create()
    _put_shims_first(view)
    at, is_text = commands.shell_input(argv)
    path = view.locate(argv[at]) if not is_text and (at or "/" in argv[0]) else ""
    script = _frozen_text(view, path)
    if script and not at and not script.startswith(b"\x7fELF"):
        now = system.look(path)
        if not now or now.st_mode & 0o111:
            program = commands.interpreter_of(script) or ["sh"]
            if system.name_of(program[0]) in commands.SHELLS or not view.is_unchanged(path, now):
                argv = [*program, *argv]
                at = commands.shell_input(argv)[0]
    if not _reaches_python(argv, system.decode(script) if at else ""):
        _point_at_copies(view, argv)
    if is_text:
        runner = " ".join(map(quote, runner_words(sys.executable, view.workspace)))
        argv[at] = commands.before_each_script(argv[at], runner)
    elif at and script:
        argv = _with_frozen_script(view, argv, at, script)
    _execute(argv)


def _put_shims_first(view: View) -> None:
    path = os.environ.get("PATH", "")
    if path and SHIMS_FOLDER not in path:
        os.environ["PATH"] = f"{view.shims}:{path}"
    os.environ[HOOK_VARIABLE] = f"{view.workspace}/{HOOK_FOLDER}"


def _frozen_text(view: View, path: str) -> bytes:
    """Even an unchanged script runs from the snapshot, since a shell reads it as it goes."""
    if path not in view.files:
        return b""
    if view.is_unchanged(path, system.look(path)) or view.copy_for(path, reading=True):
        return system.read_file(view.copy_of(path))
    return b""


def _reaches_python(argv: list[str], shell_text: str) -> bool:
    """Whether the arguments most likely end up in a Python that has the hook."""
    if commands.skips_hook(argv):
        return False
    if any(map(commands.is_python, [argv[0], *shell_text.split()])):
        return True
    if any(commands.is_python(word) and not word.endswith(".py") for word in argv):
        return True
    folders = [""] if "/" in argv[0] else os.environ.get("PATH", "").split(":")
    for program in (os.path.join(folder, argv[0]) for folder in folders):
        if os.access(program, os.R_OK | os.X_OK) and os.path.isfile(program):
            with open(program, "rb") as file:
                return any(map(commands.is_python, commands.interpreter_of(file.read(256))))
    return False


def _point_at_copies(view: View, argv: list[str]) -> None:
    """Make each argument that names a changed config name a frozen copy of it."""
    inputs = commands.named_inputs(argv, view.named_endings)
    named = {at: view.locate(path) for at, (_, path) in inputs.items() if at}
    changed = {at: path for at, path in named.items() if view.copy_for(path, reading=True)}
    if changed:
        frozen = [path for path in view.files if view.copy_for(path)]
        top = mirror.build(view, f"configs-{os.getpid()}", frozen, copies=True)
        for at, path in changed.items():
            argv[at] = "".join(argv[at].rpartition("=")[:2]) + top + path


def _with_frozen_script(view: View, argv: list[str], at: int, script: bytes) -> list[str]:
    """A command in which the shell reads the frozen text, and takes it for the project's file."""
    name, shell = argv[at], system.name_of(argv[0])
    first = _aliases(view, script, shell)
    folder = f"{view.journal.folder}/script-{os.getpid()}-{system.time_ns()}"
    if name.startswith("/"):
        import re

        # Nothing can stand in at an absolute path, and `eval` leaves BASH_SOURCE empty.
        own_name = rb"\$\{BASH_SOURCE(?:\[0\])?(%/\*)?\}|\$BASH_SOURCE\b"
        script = re.sub(own_name, rb"${tpython_script\1}", script)
        system.write_file(folder, script)
        text = f'{first}tpython_script=$0; eval "$(cat {quote(folder)})"'
        return [*argv[:at], "-c", text, *argv[at:]]
    # The shell opens a stand-in of the same relative name, whose first words go back.
    here, logical = system.getcwd(), os.environ.get("PWD", "")
    here = logical if logical and system.real_folder(logical) == here else here
    earlier = os.environ.get("OLDPWD")
    first += f"cd {quote(here)} || exit 125; "
    first += "unset OLDPWD; " if earlier is None else f"OLDPWD={quote(earlier)}; "
    start = folder + "/_" * name.count("..")
    os.makedirs(f"{start}/{os.path.dirname(name)}", exist_ok=True)
    system.write_file(f"{start}/{name}", system.encode(f"{{ {first}}} 2>/dev/null; ") + script)
    if "/" in argv[0]:
        argv[0] = os.path.abspath(argv[0])
    os.chdir(start)
    return argv


def _aliases(view: View, script: bytes, shell: str) -> str:
    """Shell text for a script that sets PYTHONPATH and also puts an environment before the shims.

    Aliases reach the shims whatever PATH is. `command -v` would show them, so then there are none.
    """
    sets_path = b"activate" in script or b"PATH=" in script.replace(b"PYTHONPATH=", b"")
    if b"PYTHONPATH" not in script or not sets_path or b"command -v" in script:
        return ""
    folder = f"{system.parent_of(view.shims)}/{'+'.join(SHIMMED)}"
    aliases = "".join(f"alias {name}={quote(quote(f'{folder}/{name}'))}; " for name in SHIMMED)
    return "shopt -s expand_aliases; " * (shell == "bash") + aliases


def _execute(argv: list[str]) -> None:
    signal = __import__("_signal")
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec keeps that.
        signal.signal(number, signal.SIG_DFL)
    try:
        try:
            os.execvp(argv[0], argv)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            os.execvp("sh", ["sh", *argv])
    except OSError as error:
        os.write(2, system.encode(f"tpython: cannot run {argv[0]}: {error.strerror}.\n"))
        sys.exit(127 if error.errno == errno.ENOENT else 126)
