"""Let the job's writes into the project, record them as its own, and lose no edit to them."""

from __future__ import annotations

import errno
import os
from _weakref import ref
from posix import chmod, listdir, rename, strerror, utime

from . import system
from .reading import argument
from .view import MODULE_ENDINGS, View

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from .reading import Arguments, Call, Options

# What a change does to the form that a file has.
_APPENDS, _REPLACES, _BUILDS_ON = "appends", "replaces", "builds on"


class Writing:
    def __init__(self, view: View) -> None:
        self.view = view
        self.open_files: dict[Any, list[str]] = {}  # Weak references, and the configs behind them.
        self.by_descriptor: set[str] = set()

    def open(self, original: Call, args: Arguments, options: Options, text: str, mode: Any) -> Any:
        """`mode` is that of `open`, or the flags of `os.open`."""
        if isinstance(mode, str):
            if options.get("opener"):  # It ends in `os.open`.
                return original(*args, **options)
            new, appends, empties = "x" in mode, "a" in mode, "w" in mode
        else:
            new, appends, empties = (bool(mode & f) for f in (os.O_EXCL, os.O_APPEND, os.O_TRUNC))
        dir_fd = options.get("dir_fd")
        paths = self._affected(text, dir_fd, follow=True)
        if new:
            self._refuse_if_frozen(paths, argument(args, options, 0, "path", text))
        how = _REPLACES if empties else _APPENDS if appends else _BUILDS_ON
        file = self._change(original, args, options, dict.fromkeys(paths, how), text, dir_fd)
        configs = self._configs(paths)
        if configs and isinstance(file, int):
            self.by_descriptor.update(configs)
        elif configs:
            self.open_files[ref(file, self._closed)] = configs
        return file

    def _closed(self, file: Any) -> None:
        for path in self.open_files.pop(file, ()):
            self.view.writers.end(path)

    def at_exit(self) -> None:
        """Record what the writes have left. A file that is still open is flushed only later."""
        for file in list(self.open_files):
            if getattr(file(), "closed", True):
                self._closed(file)
        for path in self.by_descriptor:
            self.view.writers.end(path)

    def unlink(self, original: Call, args: Arguments, options: Options) -> Any:
        text, dir_fd = system.as_text(argument(args, options, 0, "path")), options.get("dir_fd")
        changes = dict.fromkeys(self._affected(text, dir_fd, follow=False), _BUILDS_ON)
        return self._change_at_once(original, args, options, changes, "", None)

    def truncate(self, original: Call, args: Arguments, options: Options) -> Any:
        text = system.as_text(argument(args, options, 0, "path"))
        changes = dict.fromkeys(self._affected(text, None, follow=True), _BUILDS_ON)
        return self._change_at_once(original, args, options, changes, "", None)

    def rename(self, original: Call, args: Arguments, options: Options) -> Any:
        view = self.view
        source, source_fd = (
            system.as_text(argument(args, options, 0, "src")),
            options.get("src_dir_fd"),
        )
        target, target_fd = (
            system.as_text(argument(args, options, 1, "dst")),
            options.get("dst_dir_fd"),
        )
        changes = dict.fromkeys(self._affected(source, source_fd, follow=False), _BUILDS_ON)
        for path in self._affected(target, target_fd, follow=False):
            changes.setdefault(path, _REPLACES)
        moved = view.locate(source, source_fd) if system.name_of(source) in view.names else ""
        if moved in view.folders:
            inside = (path for path in view.files if path.startswith(f"{moved}/"))
            changes.update({path: _BUILDS_ON for path in inside if view.copy_for(path)})
            changes[moved] = _APPENDS
        if moved in view.folders or system.is_folder(system.look(source, source_fd)):
            arrival = view.locate(target.rstrip("/"), target_fd)
            if arrival and system.parent_of(arrival) in view.folders:
                changes.setdefault(arrival, _APPENDS)
        return self._change_at_once(original, args, options, changes, target, target_fd)

    def link(self, original: Call, args: Arguments, options: Options) -> Any:
        """For `os.link` and `os.symlink`."""
        target = system.as_text(argument(args, options, 1, "dst"))
        dir_fd = options.get("dst_dir_fd", options.get("dir_fd"))
        if original.__name__ == "link":
            self._make_real(
                system.as_text(argument(args, options, 0, "src")), options.get("src_dir_fd")
            )
        paths = self._affected(target, dir_fd, follow=False)
        self._refuse_if_frozen(paths, target)
        changes = dict.fromkeys(paths, _APPENDS)
        return self._change_at_once(original, args, options, changes, target, dir_fd)

    def adjust(self, original: Call, args: Arguments, options: Options) -> Any:
        """For `chmod`, `utime` and their kind, which change no content."""
        self._make_real(system.as_text(argument(args, options, 0, "path")), options.get("dir_fd"))
        return original(*args, **options)

    def _make_real(self, text: str, dir_fd: int | None) -> None:
        """Put a frozen file back if it has gone, and judge one that is there by its old times."""
        for path in self._affected(text, dir_fd, follow=True):
            if self.view.copy_for(path) and not system.look(path):
                self._restore(path)

    def mkdir(self, original: Call, args: Arguments, options: Options) -> Any:
        text = system.as_text(argument(args, options, 0, "path")).rstrip("/")
        return self._change(original, args, options, {}, text, options.get("dir_fd"))

    def rmdir(self, original: Call, args: Arguments, options: Options) -> Any:
        view, text = self.view, system.as_text(argument(args, options, 0, "path"))
        folder = (
            view.locate(text, options.get("dir_fd")) if system.name_of(text) in view.names else ""
        )
        if folder not in view.folders or view.journal.owns(folder):
            return original(*args, **options)
        hidden, missing = view.listing_changes(folder)
        if missing:
            raise OSError(errno.ENOTEMPTY, strerror(errno.ENOTEMPTY), text)
        if hidden and hidden.issuperset(listdir(folder)):  # To the job it is empty.
            self._note_kept(folder, self._move_aside(folder))
        elif not view.is_gone_folder(folder):
            original(*args, **options)
        view.journal.own(folder)
        return None

    def _affected(self, text: str, dir_fd: int | None, *, follow: bool) -> list[str]:
        """The frozen files and new modules that a change of this path would reach."""
        view, name, found = self.view, system.name_of(text), []
        if text and (name in view.names or name.endswith(MODULE_ENDINGS)):
            path = view.locate(text, dir_fd)
            above = system.parent_of(path)
            is_module = name.endswith(MODULE_ENDINGS) and (
                above in view.searched or system.parent_of(above) in view.searched
            )
            if path in view.files or is_module:
                found.append(path)
        info = system.look(text, dir_fd, False) if text else None
        if info and follow and system.is_link(info):
            target = system.readlink_fully(view.locate(text, dir_fd))
            found += [
                path for path in self._affected(target, None, follow=False) if path not in found
            ]
            info = system.look(text, dir_fd)
        # Removing one of two hard links leaves the other as it is.
        if info and (follow or info.st_nlink == 1):
            found += [path for path in view.same_file_as(info) if path not in found]
        return found

    def _configs(self, paths: Any) -> list[str]:
        return [path for path in paths if path in self.view.files and not self.view.is_code(path)]

    def _refuse_if_frozen(self, paths: list[str], name: Any) -> None:
        if any(self.view.copy_for(path) for path in paths):
            raise FileExistsError(errno.EEXIST, strerror(errno.EEXIST), os.fspath(name))

    def _change_at_once(
        self,
        original: Call,
        args: Arguments,
        options: Options,
        changes: dict[str, str],
        created: str,
        dir_fd: int | None,
    ) -> Any:
        result = self._change(original, args, options, changes, created, dir_fd)
        for path in self._configs(changes):
            self.view.writers.end(path)
        return result

    def _change(
        self,
        original: Call,
        args: Arguments,
        options: Options,
        changes: dict[str, str],
        created: str,
        dir_fd: int | None,
    ) -> Any:
        """Make the call. It is recorded first, so that no other rank takes it for an edit."""
        view = self.view
        for path, how in changes.items():
            if path in view.files:
                self._prepare(path, how)
        new = [path for path in changes if not view.journal.owns(path)]
        for path in new:
            view.journal.own(path)
        try:
            try:
                return original(*args, **options)
            except FileNotFoundError:
                if not (created and self._make_gone_parent(view.locate(created, dir_fd))):
                    raise
            return original(*args, **options)
        except BaseException:
            for path in new:
                view.journal.own(path, -1)
            for path in self._configs(changes):
                view.writers.end(path)
            raise

    def _make_gone_parent(self, path: str) -> bool:
        gone = bool(path) and self.view.is_gone_folder(system.parent_of(path))
        if gone:
            system.make_folders(system.parent_of(path))
        return gone

    def _prepare(self, path: str, how: str) -> None:
        """Keep a form that the job has not seen, and put the one that it has seen in its place."""
        view, now = self.view, system.look(path)
        seen = bool(now and view.has_seen(path, now))
        if now and not seen and how != _APPENDS:
            self._keep(path, now)
        if not seen and (not now or how == _BUILDS_ON) and view.copy_for(path):
            self._restore(path)
        if not view.is_code(path):
            view.writers.begin(path, view.files[path][2], now if seen or how == _APPENDS else None)

    def _keep(self, path: str, now: os.stat_result) -> None:
        if not system.is_file(now):
            self._note_kept(path, self._move_aside(path))
            return
        content = system.read_file(path)
        again = system.look(path)
        if not again or self.view.has_seen(path, again):  # Another rank has just kept it.
            return
        for other in self._names_beside(path):
            try:
                system.write_file(other, content, os.O_EXCL, now.st_mode & 0o777)
            except FileExistsError:
                if not content.startswith(system.read_if_there(other)):
                    continue
            self._note_kept(path, other)
            return

    def _move_aside(self, path: str) -> str:
        other = next(name for name in self._names_beside(path) if not system.look(name))
        rename(path, other)
        return other

    def _names_beside(self, path: str) -> Iterator[str]:
        """`model.tpython-7.py`, then `model.2.tpython-7.py`, and so on."""
        stem, ending = os.path.splitext(path)
        for number in range(1, 1 << 30):
            count = f".{number}" if number > 1 else ""
            yield f"{stem}{count}.tpython-{self.view.journal.job}{ending}"

    def _note_kept(self, path: str, other: str) -> None:
        words = f"had changes that the job never saw. They are kept in {system.name_of(other)}."
        self.view.journal.note(path, words)

    def _restore(self, path: str) -> None:
        copy = self.view.copy_of(path)
        info = system.stat(copy)
        system.make_folders(system.parent_of(path))
        system.write_file(path, system.read_file(copy))
        chmod(path, info.st_mode)
        utime(path, ns=(info.st_atime_ns, info.st_mtime_ns))
