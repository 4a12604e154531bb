"""Follow a job that runs in its project: prepare the hook's journal, and report what it notes."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import suppress

from tpython.base import paths, text
from tpython.base.errors import TpythonError
from tpython.model import Workspace
from tpython.workspace.in_job import activity, commands, system
from tpython.workspace.in_job.activity import Activity
from tpython.workspace.in_job.view import View

_LAUNCH_AGAIN = "Launch it again to run today's code."


class _OutsideView(View):
    """The job's view, for a process that must outlive a damaged snapshot."""

    def give_up(self, cause: str) -> None:
        raise TpythonError(f"{cause}.", _LAUNCH_AGAIN)


class JobFiles:
    """`job` is the job's id, or for a printed script the workspace's name."""

    def __init__(self, workspace: Workspace, job: str) -> None:
        try:
            os.stat(f"{workspace.hook}/sitecustomize.py")
            self.view = _OutsideView(workspace.folder, job)
        except (OSError, EOFError, ValueError):
            cause = f"the job's frozen code is missing or damaged: {workspace.folder}."
            raise TpythonError(cause, _LAUNCH_AGAIN) from None
        self.folder = self.view.journal.folder
        self.runs_programs = False  # If not, all that reads Python files has the hook.
        self.told: set[tuple[str, str]] = set()
        self.reported: set[str] = set()

    def may_change_files(self, command: Sequence[str], cwd: str) -> bool:
        """Whether the job's command runs programs whose writes the hook does not see."""

        def script_of(name: str) -> bytes:
            entry = self.view.files.get(self.view.locate(os.path.join(cwd, name)))
            return system.read_if_there(entry[5]) if entry else b""

        return commands.may_change_files(list(command), script_of)

    def begin(self, *, runs_programs: bool) -> None:
        """Start a run, the first or one after a requeue."""
        self.runs_programs = runs_programs
        self.view.journal.create()
        shell = Activity(self.view, 0)
        shell.forget_earlier_run()
        if runs_programs:
            shell.enter(activity.WAITS_FOR_PROGRAM)

    def changed(self) -> list[str]:
        """The files that the job gets frozen although they differ. Each is returned only once.

        Raises TpythonError if the snapshot lacks one of them.
        """
        view, found = self.view, []
        for path, entry in view.files.items():
            if (self.runs_programs or not path.endswith(".py")) and path not in self.reported:
                now = system.look(path)
                if view.is_unchanged(path, now) or view.is_own(path, now):
                    continue
                state = view.writers.is_state(path, entry[2], now, view.parent, view.after)
                if not state or view.is_code(path):
                    view.copy_of(path)
                    found.append(path)
        self.reported.update(found)
        return found

    def shown(self, path: str) -> str:
        root = self.view.root
        return os.path.relpath(path, root) if paths.inside(path, root) else path

    def changed_note(self, changed: Sequence[str]) -> str:
        return (
            f"changed since the code was frozen: {text.some(map(self.shown, changed))}. "
            "The job's Python gets the frozen form, as does a program whose command names the "
            "file. Other readers get today's; --cwd copy freezes it for them too."
        )

    def new_notes(self) -> list[str]:
        notes = [note for note in self.view.journal.notes() if note not in self.told]
        self.told.update(notes)
        return [f"{self.shown(path)} {words}" for path, words in notes]

    def damage(self) -> str:
        """Why a process of the job gave up, if one did."""
        return system.decode(system.read_if_there(f"{self.folder}/broken"))

    def end(self, say: Callable[[str], None]) -> None:
        """Record what the job's last program has changed, and say all that is left to say."""
        with suppress(OSError, TpythonError):
            Activity(self.view, 0).close_window()
            for note in self.new_notes():
                say(note)
            self.reported.update(path for path, _ in self.told)
            if changed := self.changed():
                say(self.changed_note(changed))
