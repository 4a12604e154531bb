"""Answer `open`, `stat` and folder listings from the snapshot, where the project has changed."""

from __future__ import annotations

import os
import sys
from posix import lstat, stat

from . import system
from .view import View
from .wrapping import hide_frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    Call = Callable[..., Any]
    Arguments = tuple[Any, ...]
    Options = dict[str, Any]

_READ_MODES = frozenset(("r", "rb", "rt", "br", "tr"))
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


def argument(args: Arguments, options: Options, at: int, name: str, default: Any = None) -> Any:
    return args[at] if len(args) > at else options.get(name, default)


def _is_for_shutil() -> bool:
    """Copying a control file with shutil is not reading it again."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return bool(frame and frame.f_globals.get("__name__") == "shutil")


class Reading:
    """Most calls must end at one lookup of the file's name, so the wrappers do that themselves."""

    def __init__(self, view: View) -> None:
        self.view = view

    def _copy_to_read(self, text: str, dir_fd: int | None = None) -> str:
        relative = not text.startswith("/") and dir_fd is None and not _is_for_shutil()
        return self.view.copy_for(self.view.locate(text, dir_fd), True, relative)

    def wrap_open(self, original: Call, for_writing: Call) -> Call:
        """For `open` and `io.FileIO`."""
        names, as_text, read_modes = self.view.names, system.as_text, _READ_MODES

        def call(*args: Any, **options: Any) -> Any:
            try:
                file = args[0] if args else options.get("file")
                mode = args[1] if len(args) > 1 else options.get("mode", "r")
                text = file if type(file) is str else as_text(file)
                if text and type(mode) is str:
                    if mode not in read_modes:
                        return for_writing(original, args, options, text, mode)
                    if text[text.rfind("/") + 1 :] in names:
                        return self._open(original, args, options, text)
                return original(*args, **options)
            except BaseException as error:
                hide_frames(error)
                raise

        return call

    def _open(self, original: Call, args: Arguments, options: Options, text: str) -> Any:
        # An opener of the job's own ends in `os.open`.
        has_opener = options.get("opener") or len(args) > (3 if isinstance(original, type) else 7)
        copy = "" if has_opener else self._copy_to_read(text)
        if copy:
            options = {**options, "opener": lambda _, flags: system.open_fd(copy, flags)}
        return original(*args, **options)

    def os_open(self, original: Call, args: Arguments, options: Options, for_writing: Call) -> Any:
        text, flags = (
            system.as_text(argument(args, options, 0, "path")),
            argument(args, options, 1, "flags"),
        )
        if text and isinstance(flags, int):
            dir_fd = options.get("dir_fd")
            if flags & _WRITE_FLAGS:
                return for_writing(original, args, options, text, flags)
            if system.name_of(text) in self.view.names:
                copy = self._copy_to_read(text, dir_fd)
                if copy:
                    return original(copy, flags)
                self._make_if_gone(self.view.locate(text, dir_fd))
        return original(*args, **options)

    def chdir(self, original: Call, args: Arguments, options: Options) -> Any:
        self._make_if_gone(self.view.locate(system.as_text(argument(args, options, 0, "path"))))
        return original(*args, **options)

    def _make_if_gone(self, folder: str) -> None:
        """A descriptor or a working directory needs a real folder, outside the snapshot."""
        if self.view.is_gone_folder(folder):
            system.make_folders(folder)

    def wrap_stat(self, original: Call) -> Call:
        """For `stat`, and the other functions that only look at the path which they take first."""
        names, files, as_text = self.view.names, self.view.files, system.as_text
        is_stat = original is stat

        def call(*args: Any, **options: Any) -> Any:
            try:
                path = args[0] if args else options.get("path")
                text = path if type(path) is str else as_text(path)
                if text and text[text.rfind("/") + 1 :] in names:
                    entry = is_stat and not options and len(args) == 1 and files.get(text)
                    now = entry and entry[4] and system.look(text)
                    if entry and now and now.st_ctime_ns == entry[2] and now.st_ino == entry[3]:
                        return now  # Each import comes here twice.
                    other = self._stand_in(text, options.get("dir_fd"))
                    if other:
                        options.pop("path", None)
                        args = (other, *args[1:])
                return original(*args, **options)
            except BaseException as error:
                hide_frames(error)
                raise

        return call

    def _stand_in(self, text: str, dir_fd: int | None) -> str:
        view = self.view
        path = view.locate(text, dir_fd)
        if path in view.files:
            return view.copy_for(path, relative=not text.startswith("/"))
        return view.workspace if view.is_gone_folder(path) else ""

    def _folder(self, path: Any) -> str:
        """The frozen folder that a listing asks for, if it is one."""
        if isinstance(path, int):
            text = system.path_of_fd(path)
        else:
            text = "." if path is None else system.as_text(path)
        folder = text and self.view.locate_folder(text)
        return folder if folder in self.view.folders else ""

    def _changes(self, folder: str, path: Any) -> tuple[set[str], list[str]]:
        hidden, missing = self.view.listing_changes(folder)
        if isinstance(path, int):  # As `rmtree` lists, which fails unless it sees every module.
            hidden = {name for name in hidden if ".tpython-" in name}
        return hidden, missing

    def listdir(self, original: Call, args: Arguments, options: Options) -> Any:
        path = argument(args, options, 0, "path")
        folder = self._folder(path)
        if not folder:
            return original(*args, **options)
        hidden, missing = self._changes(folder, path)
        names = [] if self.view.is_gone_folder(folder) else original(*args, **options)
        spell = _spelling(path)
        left_out = set(map(spell, [*hidden, *missing]))
        return [*(name for name in names if name not in left_out), *map(spell, missing)]

    def scandir(self, original: Call, args: Arguments, options: Options) -> Any:
        path = argument(args, options, 0, "path")
        folder = self._folder(path)
        if not folder:
            return original(*args, **options)
        view, spell = self.view, _spelling(path)
        hidden, gone = self._changes(folder, path)[0], view.is_gone_folder(folder)
        stand_ins = {}
        for name in view.folders[folder]:
            other = self._stand_in(system.join(folder, name), None)
            if other:
                stand_ins[spell(name)] = other
        if not (hidden or stand_ins or gone):
            return original(*args, **options)
        left_out = {*map(spell, hidden), *stand_ins}
        entries = [] if gone else [e for e in original(*args, **options) if e.name not in left_out]
        start = spell("") if isinstance(path, int) else "." if path is None else os.fspath(path)
        entries += [
            _Entry(name, os.path.join(start, name), other) for name, other in stand_ins.items()
        ]
        return _Listing(iter(entries))


def _spelling(path: Any) -> Call:
    """A listing is in bytes if its path is."""
    in_bytes = path is not None and not isinstance(path, int) and type(os.fspath(path)) is bytes
    return system.encode if in_bytes else str


class _Listing:
    """What `os.scandir` returns."""

    def __init__(self, entries: Iterator[Any]) -> None:
        self.entries = entries

    def __iter__(self) -> _Listing:
        return self

    def __next__(self) -> Any:
        return next(self.entries)

    def __enter__(self) -> _Listing:
        return self

    def close(self, *_error: object) -> None:
        self.entries = iter(())

    __exit__ = close


class _Entry:
    """An `os.DirEntry` that `other` answers for."""

    __class__ = os.DirEntry  # type: ignore[assignment]

    def __init__(self, name: Any, path: Any, other: str) -> None:
        self.name, self.path, self._other = name, path, other

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return stat(self._other)

    def inode(self) -> int:
        return lstat(self._other).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return system.is_folder(self.stat())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return system.is_file(self.stat())

    def is_symlink(self) -> bool:
        return False

    is_junction = is_symlink
