"""Send the imports of a job that runs in a copy to that copy, in any Python from 3.8.

This file, followed by a call of `install`, is the job's `sitecustomize`. It imports nothing that a
user's module could shadow.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

LINK_FATES = "link-fates"


class Redirect:
    def __init__(self, root: str, folder: str) -> None:
        self.root, self.folder = root, folder

    def frozen(self, path: str) -> str:
        """The copy of `path`, or nothing if it has none or is only linked."""
        real = os.path.realpath(path)
        if not (real + "/").startswith(self.root.rstrip("/") + "/"):
            return ""
        copy = self.folder + "/fs" + real
        return copy if os.path.exists(copy) and os.path.realpath(copy) == copy else ""

    def path_hook(self, entry: str) -> "Any":
        copy = self.frozen(entry) if isinstance(entry, str) else ""
        if copy and os.path.isdir(copy):
            return self.finder_for(copy)
        raise ImportError

    def finder_for(self, folder: str) -> "Any":
        for hook in sys.path_hooks:
            if hook != self.path_hook:
                try:
                    return hook(folder)
                except ImportError:
                    continue
        raise ImportError

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        """The last resort: a module that the job itself generated in the project."""
        prefix = self.folder + "/fs"
        for entry in sys.path if path is None else path:
            if not isinstance(entry, str):
                continue
            live = entry[len(prefix) :] if entry.startswith(prefix + "/") else entry
            if self.frozen(live) and os.path.isdir(live):
                spec = self.finder_for(os.path.abspath(live)).find_spec(name)
                if spec and spec.origin and _is_newer(spec.origin, self.folder + "/manifest.json"):
                    return spec
        return None


class Editable:
    """Stands before the finder of a `pip install -e`, which knows its modules by their paths."""

    def __init__(self, redirect: Redirect, finder: "Any") -> None:
        self.redirect, self.finder = redirect, finder

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        spec = self.finder.find_spec(name, path, target)
        copy = spec and spec.origin and self.redirect.frozen(spec.origin)
        if not copy:
            return spec
        from importlib.util import spec_from_file_location

        return spec_from_file_location(name, copy)


def _is_newer(path: str, than: str) -> bool:
    try:
        return os.stat(path).st_mtime >= os.stat(than).st_mtime
    except OSError:
        return False


def _watch_links(folder: str) -> None:
    """Record which of the copy's links the job destroys (-), and where it moves them (>)."""

    def target(link: "Any") -> str:
        return os.fsdecode(os.readlink(link)) if os.path.islink(link) else ""

    def watch(event: str, args: "tuple[Any, ...]") -> None:
        if event not in ("os.rename", "os.remove", "os.symlink"):
            return
        try:
            if any(fd not in (None, -1) for fd in args[1 if event == "os.remove" else 2 :]):
                return
            place = os.fsdecode(args[event != "os.remove"])
            arriving = os.fsdecode(args[0]) if event == "os.symlink" else target(args[0])
            lines = ""
            if event != "os.symlink" and target(place).startswith("/./"):
                lines += f"-{target(place)[2:]}\0"
            if event != "os.remove" and arriving.startswith("/./"):
                above, name = os.path.split(place)
                lines += f">{os.path.join(os.path.realpath(above), name)}\0"
            if lines:
                with open(f"{folder}/{LINK_FATES}", "ab") as file:
                    file.write(os.fsencode(lines))
        except (OSError, TypeError, ValueError):
            pass  # Without a record, both files are kept.

    sys.addaudithook(watch)


def install(root: str, folder: str) -> None:
    """Send imports from under `root` to the copy in `folder`."""
    redirect = Redirect(root, folder)
    sys.path_hooks.insert(0, redirect.path_hook)
    for entry in list(sys.path_importer_cache):
        if redirect.frozen(entry):
            del sys.path_importer_cache[entry]
    for finder in list(sys.meta_path):
        if "editable" in getattr(finder, "__module__", "").lower():
            sys.meta_path.insert(sys.meta_path.index(finder), Editable(redirect, finder))
    sys.meta_path.append(redirect)
    _watch_links(folder)
    _step_aside(os.path.dirname(os.path.abspath(__file__)))


def _step_aside(hook_folder: str) -> None:
    """Run the environment's own `sitecustomize`."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != hook_folder]
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)
