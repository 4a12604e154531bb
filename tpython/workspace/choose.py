"""Choose the files to freeze. The job gets all others from the project.

Untracked folders are searched for source within one budget, the most promising first, so a data
set is never walked.
"""

from __future__ import annotations

import heapq
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from tpython.base import paths, secrets
from tpython.base.files import read_if_there
from tpython.workspace import kinds

_BUDGET = 4000  # Entries that turn out not to be code.
_FOLDER_LIMIT = 1500
_MANY_CONFIGS = 500  # More of these in one untracked folder are a data set.
_SMALL = 1 << 20
_LARGEST_LIBRARY = 64 << 20
_MOST_LINKS = 50
# A folder outside the root with more files, such as a checkout of torch, is not frozen.
_LARGEST_OUTSIDE = 5000
_PROJECT_MARKS = frozenset(("__init__.py", "pyproject.toml", "setup.py"))


class Rules(NamedTuple):
    """Paths are relative to the root."""

    tracked: frozenset[str] = frozenset()
    needed: tuple[str, ...] = ()  # Copied whatever they look like.
    linked: frozenset[str] = frozenset()
    copy_globs: Sequence[str] = ()
    link_globs: Sequence[str] = ()
    only_packages: bool = False  # Search no folder but Python packages.


class Choice(NamedTuple):
    files: list[str]
    unsearched: list[str]
    searched: set[str]  # Folders with chosen files, all of whose entries were looked at.
    left_out: list[str]  # The modules and folders in those that were not chosen.
    maybe_links: list[str]  # Chosen files whose real path may be another.
    other_links: list[str]  # Links that were not chosen, such as those to folders.
    keys: list[str]  # Files that were passed over because they are named like a key.


def folders_of(files: Collection[str]) -> set[str]:
    """Every folder above these files, the root ("") included."""
    found = {""}
    for folder in {name.rpartition("/")[0] for name in files}:
        while folder not in found:
            found.add(folder)
            folder = folder.rpartition("/")[0]
    return found


def choose(root: str, rules: Rules) -> Choice:
    search = _Search(root, rules)
    search.run()
    asked = [*rules.needed, *globbed(root, rules.copy_globs)]
    files = dict.fromkeys([*search.files, *asked])
    real = folders_of(files)
    # A folder with nothing else to freeze is one for data or outputs.
    files |= dict.fromkeys(name for name in search.placeholders if os.path.dirname(name) in real)
    unsearched = {_outermost(folder, real) for folder in search.unsearched if folder not in real}
    searched = search.visited & real
    left_out = [
        name
        for name in search.importable
        if name not in files and name not in real and name.rpartition("/")[0] in searched
    ]
    return Choice(
        list(files),
        sorted(unsearched),
        searched,
        left_out,
        [*(name for name in search.links if name in files), *asked],
        [name for name in search.links if name not in files and name not in real],
        [name for name in search.keys if name not in files],
    )


def _outermost(folder: str, real: set[str]) -> str:
    while (above := folder.rpartition("/")[0]) not in real:
        folder = above
    return folder


def globbed(root: str, patterns: Sequence[str]) -> list[str]:
    if not patterns:
        return []
    from glob import glob

    wide = [form for pattern in patterns for form in (pattern, f"{pattern.rstrip('/')}/**")]
    found = (name for form in wide for name in glob(form, root_dir=root, recursive=True))
    names = map(os.path.normpath, found)
    return [n for n in names if not n.startswith(("/", "../")) and os.path.isfile(f"{root}/{n}")]


class _Search:
    def __init__(self, root: str, rules: Rules) -> None:
        self.root, self.rules = root, rules
        self.files: list[str] = []
        self.placeholders: list[str] = []
        self.unsearched: list[str] = []
        self.visited: set[str] = set()
        self.importable: list[str] = []  # Except the modules that are chosen.
        self.links: list[str] = []
        self.keys: list[str] = []
        self.budget = _BUDGET
        self.tracked_folders = folders_of(rules.tracked)
        code = [n for n in rules.tracked if n.endswith(".py") or kinds.suffix(n) in kinds.CODE]
        self.code_folders = folders_of([*code, *rules.needed])
        self.tracked_in = Counter(name.rpartition("/")[0] for name in rules.tracked)
        self.queue = [(-1, "")]
        self.link_pattern = None
        if rules.link_globs:
            from fnmatch import translate

            globs = (translate(glob.rstrip("/")) for glob in rules.link_globs)
            self.link_pattern = re.compile("|".join(globs))

    def run(self) -> None:
        while self.queue:
            doubt, folder = heapq.heappop(self.queue)
            if self.budget <= 0 and doubt >= 0:
                self.unsearched.append(folder)
            elif (entries := self._list(folder)) is not None:
                self._visit(folder, entries, max(doubt, 0))

    def _list(self, folder: str) -> list[os.DirEntry[str]] | None:
        path = f"{self.root}/{folder}"
        whole = folder in self.code_folders or os.path.exists(f"{path}/__init__.py")
        limit = None if whole else _FOLDER_LIMIT + self.tracked_in[folder]
        try:
            with os.scandir(path) as listing:
                entries = list(islice(listing, limit))
        except OSError:
            return None
        if len(entries) == limit:
            self.budget -= _FOLDER_LIMIT // 4
            self.unsearched.append(folder)
            return None
        if folder and any(entry.name in kinds.ENVIRONMENT_MARKS for entry in entries):
            return None
        return entries

    def _visit(self, folder: str, entries: list[os.DirEntry[str]], doubt: int) -> None:
        prefix = folder and f"{folder}/"
        folders, configs, waste, has_code = [], [], 0, False
        self.visited.add(folder)
        plain = not (self.link_pattern or self.rules.linked)
        for entry in entries:
            if plain and entry.name.endswith(".py") and entry.is_file(follow_symlinks=False):
                has_code = True  # Most entries are such, and a launch waits for this loop.
                self.files.append(prefix + entry.name)
                continue
            name, ending = prefix + entry.name, kinds.suffix(entry.name)
            if not ending and entry.name.isidentifier():
                self.importable.append(name)
            if self._is_linked(name, entry.name):
                self.importable.append(name)
                continue
            if entry.is_symlink():
                self.links.append(name)
            if entry.is_dir(follow_symlinks=False):
                folders.append(name)
            elif ending in kinds.CODE:
                has_code = True
                fits = _is_file(entry, _LARGEST_LIBRARY if ending == "so" else None)
                (self.files if fits else self.importable).append(name)
            elif secrets.is_key_file(entry.name):
                self.keys.append(name)
            elif name in self.rules.tracked:
                if ending not in kinds.DATA and _is_file(entry, _SMALL):
                    kept = self.placeholders if kinds.is_placeholder(entry.name) else self.files
                    kept.append(name)
            else:
                waste += 1
                if ending in kinds.CONFIG:
                    configs.append(entry)
        if configs and not has_code:
            written = any(kinds.suffix(entry.name) in kinds.CHECKPOINT for entry in entries)
            configs = [e for e in configs if not (written or kinds.is_among_runs(prefix + e.name))]
        if has_code or len(configs) <= _MANY_CONFIGS:
            self.files += [prefix + entry.name for entry in configs if _is_file(entry, _SMALL)]
        else:
            self.unsearched.append(folder)
        if not has_code and folder not in self.tracked_folders:
            self.budget -= waste + 5
        self._enqueue(folders, 0 if has_code else doubt + waste + len(folders))

    def _enqueue(self, folders: list[str], doubt: int) -> None:
        # run_001, run_002... come after a folder whose name is one of a kind.
        shapes = [re.sub(r"\d+", "", name) for name in folders]
        alike = Counter(shapes)
        for name, shape in zip(folders, shapes, strict=True):
            sure = name in self.tracked_folders or name in self.code_folders
            if sure or (alike[shape] < 50 and os.path.exists(f"{self.root}/{name}/__init__.py")):
                heapq.heappush(self.queue, (-1, name))
            elif not self.rules.only_packages:
                heapq.heappush(self.queue, (doubt + alike[shape], name))

    def _is_linked(self, name: str, base: str) -> bool:
        if name in self.rules.linked or base == "__pycache__":
            return True
        if base in kinds.TOOL_FOLDERS and name not in self.code_folders:
            return True
        pattern = self.link_pattern
        return bool(pattern and (pattern.match(name) or pattern.match(base)))


def _is_file(entry: os.DirEntry[str], largest: int | None) -> bool:
    try:
        return entry.is_file() and (largest is None or entry.stat().st_size <= largest)
    except OSError:
        return False


def outside_root(
    root: str, links: Iterable[str], env: Mapping[str, str], rules: Rules
) -> dict[str, Choice]:
    """The files to freeze in linked folders and editable installs. `links` lie under the root."""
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
            choice = choose(top, own_rules)
            if len(choice.files) <= _LARGEST_OUTSIDE:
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
                lines = os.fsdecode(read_if_there(f"{site}/{name}")).splitlines()
                found = [line.rstrip() for line in lines if line.startswith("/")]
            elif name.startswith(("__editable__", "_editable_impl")) and name.endswith(".py"):
                source = os.fsdecode(read_if_there(f"{site}/{name}"))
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
