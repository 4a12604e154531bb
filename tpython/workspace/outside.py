"""Find source outside the root that is being worked on: linked folders and editable installs."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice

from tpython.base import files, paths
from tpython.workspace import choose, kinds
from tpython.workspace.choose import Choice, Rules

_MOST_LINKS = 50
_MOST_FILES = 5000  # A bigger one, such as a checkout of torch, is a library and stays as it is.
_PROJECT_MARKS = frozenset(("__init__.py", "pyproject.toml", "setup.py"))


def search(
    root: str, links: Iterable[str], env: Mapping[str, str], rules: Rules
) -> dict[str, Choice]:
    """The files to freeze in each such folder. `links` are paths under the root."""
    likely = (name for name in links if kinds.suffix(name) not in kinds.DATA)
    linked = [os.path.realpath(f"{root}/{name}") for name in islice(likely, _MOST_LINKS)]
    installed = [os.path.realpath(path) for path in _editable_paths(env)]
    found: dict[str, Choice] = {}
    for top in sorted({*linked, *installed}):
        if paths.inside(root, top) or any(paths.inside(top, other) for other in (root, *found)):
            continue
        names = _first_names(top)
        is_project = not _PROJECT_MARKS.isdisjoint(names)
        has_source = is_project or top in installed or any(n.endswith(".py") for n in names)
        if has_source and kinds.ENVIRONMENT_MARKS.isdisjoint(names):
            own_rules = Rules(link_globs=rules.link_globs, only_packages=not is_project)
            choice = choose.choose(top, own_rules)
            if len(choice.files) <= _MOST_FILES:
                found[top] = choice
    return found


def _first_names(folder: str) -> list[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        return [entry.name for entry in islice(entries, 300)]
    return []


def _editable_paths(env: Mapping[str, str]) -> Iterator[str]:
    """The folders that `.pth` files and setuptools' import finders name for the job's Python."""
    for site in _site_folders(env):
        for name in os.listdir(site) if os.access(site, os.R_OK) else ():
            if name.endswith(".pth"):
                lines = os.fsdecode(files.read_if_there(f"{site}/{name}")).splitlines()
                found = [line.rstrip() for line in lines if line.startswith("/")]
            elif name.startswith(("__editable__", "_editable_impl")) and name.endswith(".py"):
                source = os.fsdecode(files.read_if_there(f"{site}/{name}"))
                found = re.findall(r"""[:,] ['"](/[^'"\n]+?)(?:/__init__\.py)?['"]""", source)
            else:
                continue
            yield from (path for path in found if not re.search("/(site|dist)-packages", path))


def _site_folders(env: Mapping[str, str]) -> Iterator[str]:
    """Those of the environment whose Python is first on PATH."""
    for folder in env.get("PATH", "").split(":"):
        if os.access(f"{folder}/python", os.X_OK) or os.access(f"{folder}/python3", os.X_OK):
            with suppress(OSError):
                library = f"{os.path.dirname(folder.rstrip('/'))}/lib"
                for name in os.listdir(library):
                    if name.startswith("python3"):
                        yield f"{library}/{name}/site-packages"
            return
