"""Import frozen modules, run a frozen main script, and load libraries from the snapshot."""

from __future__ import annotations

import _frozen_importlib_external as machinery
import _imp
import os
import sys

from . import mirror, system
from .view import View
from .wrapping import disguise, hide_frames, through

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .reading import Arguments, Call, Options

_MACHINERY_FILE = "<frozen importlib._bootstrap_external>"


def install(view: View) -> None:
    _guard_bytecode(view)
    _ignore_added_packages(view)
    sys.meta_path.append(_LastResort(view))
    if view.libraries:
        _redirect_libraries(view)
    _Main.take_over(view)


def _as_machinery(function: Any) -> Any:
    """Python leaves the import machinery's frames out of tracebacks and warnings, by this name."""
    function.__code__ = function.__code__.replace(co_filename=_MACHINERY_FILE)
    return function


def _guard_bytecode(view: View) -> None:
    """Bytecode is trusted by the second, so a changed module neither reads nor writes it."""
    original = machinery.SourceFileLoader.get_code

    def get_code(self: Any, fullname: str) -> Any:
        name = self.get_filename(fullname)
        text = system.as_text(name)
        path = view.locate(text) if system.name_of(text) in view.names else ""
        copy = view.copy_for(path, reading=True)
        if not copy:
            try:
                code = original(self, fullname)
            except Exception:
                copy = view.copy_for(path, reading=True)
                if not copy:
                    raise
            else:
                copy = view.copy_for(path, reading=True)  # An editor may have slipped in.
                if not copy:
                    return code
        return self.source_to_code(system.read_file(copy), name)

    machinery.SourceFileLoader.get_code = _as_machinery(get_code)  # type: ignore[method-assign]


def _ignore_added_packages(view: View) -> None:
    """A folder that was there at submission does not become a package afterwards."""
    original = machinery._path_isfile  # type: ignore[attr-defined]

    def is_file(path: str) -> bool:
        if not original(path):
            return False
        if not path.endswith("/__init__.py"):
            return True
        located = view.locate(path)
        return not view.is_added(located)

    machinery._path_isfile = is_file  # type: ignore[attr-defined]


class _LastResort:
    """Finds a module that was added after the submission, if nothing else has its name."""

    def __init__(self, view: View) -> None:
        self.view = view

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        last = name.rpartition(".")[2]
        endings = ["/__init__.py", *_imp.extension_suffixes(), ".py"]
        for entry in sys.path if path is None else path:
            folder = self.view.locate_folder(entry) if isinstance(entry, str) else ""
            if folder in self.view.searched:
                for ending in endings:
                    if system.is_file(system.look(f"{folder}/{last}{ending}")):
                        file = os.path.join(entry or system.getcwd(), last + ending)
                        return machinery.spec_from_file_location(name, file)
        return None

    def invalidate_caches(self) -> None:
        """It keeps none."""


def _redirect_libraries(view: View) -> None:
    """Rebuilding a library in place would crash a job that has it mapped."""

    def frozen(name: object) -> str:
        text = system.as_text(name)
        path = view.locate(text) if "/" in text and system.name_of(text) in view.names else ""
        if path not in view.files:
            return ""
        now = system.look(path)
        if not view.is_unchanged(path, now) and not view.copy_for(path, reading=True):
            return ""  # The job has built it.
        view.copy_of(path)
        return mirror.build(view, "libraries", view.libraries) + path

    def dlopen(original: Call, args: Arguments, options: Options) -> Any:
        copy = args and frozen(args[0])
        return original(copy, *args[1:]) if copy else original(*args, **options)

    def wrap_dlopen(module: Any) -> None:
        module.dlopen = disguise(module.dlopen, through(dlopen, module.dlopen))

    create = machinery.ExtensionFileLoader.create_module

    def create_module(self: Any, spec: Any) -> Any:
        origin, copy = spec.origin, frozen(spec.origin)
        spec.origin = copy or origin
        try:
            module = create(self, spec)
        finally:
            spec.origin = origin
        if copy and getattr(module, "__file__", None) == copy:
            module.__file__ = origin
        if spec.name == "_ctypes":
            wrap_dlopen(module)
        return module

    machinery.ExtensionFileLoader.create_module = _as_machinery(create_module)  # type: ignore[method-assign]
    if "_ctypes" in sys.builtin_module_names or "_ctypes" in sys.modules:
        wrap_dlopen(__import__("_ctypes"))
        if "ctypes" in sys.modules:
            sys.modules["ctypes"]._dlopen = sys.modules["_ctypes"].dlopen  # type: ignore[attr-defined]


class _Main:
    """Runs a script that has changed.

    The interpreter opens the script in C, but first asks whether an importer knows its path, as
    for a folder or a zip file. This is that importer.
    """

    def __init__(self, view: View, path: str, names: list[str]) -> None:
        self.view, self.path, self.names = view, path, names

    @classmethod
    def take_over(cls, view: View) -> None:
        script = getattr(sys, "argv", [""])[0]
        path = view.locate(script) if system.name_of(script) in view.names else ""
        copy = view.copy_for(path, reading=True)
        if copy and not script.endswith((".zip", ".pyz")):
            # Since Python 3.9 the interpreter makes the path absolute.
            names = [script, os.path.join(system.getcwd(), script)]
            sys.path_importer_cache.update(dict.fromkeys(names, cls(view, path, names)))

    def find_spec(self, name: str, target: Any = None) -> Any:
        if name != "__main__":
            return None
        return machinery.spec_from_file_location(name, sys.path[0], loader=self)  # type: ignore[arg-type]

    def get_code(self, name: str) -> Any:
        return compile("__loader__.run(globals())", _MACHINERY_FILE, "exec")

    def run(self, namespace: dict[str, Any]) -> None:
        file = namespace["__file__"]
        for name in self.names:
            sys.path_importer_cache.pop(name, None)
        if getattr(sys.flags, "safe_path", False):
            del sys.path[0]
        else:
            sys.path[0] = os.path.dirname(os.path.realpath(file))
        loader = machinery.SourceFileLoader("__main__", file)
        namespace.update(__spec__=None, __package__=None, __cached__=None, __loader__=loader)
        source = system.read_file(self.view.copy_of(self.path))
        try:
            exec(compile(source, file, "exec", dont_inherit=True), namespace)
        except BaseException as error:
            hide_frames(error)
            _report_from(error.__traceback__)
            raise


def _report_from(frames: Any) -> None:
    """Have the exception that ends the script shown without the frames that started it."""
    hook = sys.excepthook

    def once(kind: Any, error: Any, _all_frames: Any) -> None:
        sys.excepthook = hook
        sys.last_traceback = frames
        hook(kind, error.with_traceback(frames), frames)

    sys.excepthook = once
