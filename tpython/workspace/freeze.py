"""Freeze a job's code: take a snapshot, and make the workspace that serves it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tpython.base import environment, paths, text
from tpython.base.errors import TpythonError, from_os
from tpython.config.settings import project_root
from tpython.model import Settings, Workspace
from tpython.workspace import choose, closing, git, in_place, kinds, shared_files, snapshot
from tpython.workspace.choose import Choice
from tpython.workspace.snapshot import Snapshot


class Source(NamedTuple):
    """What to freeze. All paths are absolute."""

    root: str
    only_packages: bool = False
    scripts: tuple[str, ...] = ()
    experiment: str = ""
    configs: tuple[str, ...] = ()  # Those that the arguments name.
    saved: str = ""  # A snapshot, a folder or an archive whose code replaces today's.
    # What git knew of that code, if tpython saved it.
    commit: str = ""
    dirty: bool = False
    sent: bool = False  # That code is another machine's.


class Use(NamedTuple):
    """What the jobs that get the workspace need of it."""

    name: str
    env: Mapping[str, str]
    in_place: bool = True
    keep: bool = False
    quiet: bool = False
    after: tuple[int, ...] = ()  # All that they wait for, directly or not.


def find_root(cwd: str, script: str) -> tuple[str, bool]:
    """The root, and whether it is too wide to search: a home folder, or `/`."""
    wide = ("/", os.path.realpath(os.path.expanduser("~")))
    root = project_root(cwd)
    if root in wide and cwd not in wide:
        root = cwd  # A home folder that is a repository of dotfiles.
    beside = os.path.dirname(script)
    installed = os.path.basename(beside) == "bin"
    if script and not installed and (root in wide or not paths.inside(script, root)):
        root = project_root(beside)
        root = beside if root in wide else root
    return root, root in wide


def freeze(source: Source, settings: Settings, use: Use) -> Workspace:
    """Leaves no workspace behind if it fails."""
    copies = os.path.realpath(settings.workspace_dir or paths.workspaces())
    parent = os.path.realpath(paths.workspaces()) if use.in_place else copies
    workspace = Workspace(
        f"{parent}/{use.name}",
        source.root,
        restored=source.saved,
        keep=use.keep and not use.in_place,
        in_place=use.in_place,
        kept_code=f"{copies}/{use.name}.code" if use.in_place and use.keep else "",
    )
    try:
        paths.private(workspace.folder)
        with snapshot.locked():  # Until the workspace names its snapshot.
            return _fill(workspace, source, settings, use)
    except BaseException as error:
        closing.discard(workspace)
        if isinstance(error, OSError):
            raise from_os(error, f"freeze the code in {error.filename or parent}") from None
        raise


def _fill(workspace: Workspace, source: Source, settings: Settings, use: Use) -> Workspace:
    root, moment = source.root, snapshot.file_time()
    tracked = git.tracked(root)
    if not source.saved:
        has_edits, head = git.has_edits(root), git.head(root)
    listing, complaint = tracked()
    known = frozenset(os.fsdecode(listing).split("\0")[:-1])
    rules = rules_for(source, settings, known)
    choices = {root: (choice := choose.choose(root, rules))}
    if use.in_place and not source.sent:
        choices |= choose.outside_root(root, choice.other_links, use.env, rules)
    names = _names(source, choices)
    if use.in_place:
        shared_files.follow(_may_be_shared(root, names, choices))
    if source.saved:
        taken, commit, dirty = _restore(source, names), source.commit, source.dirty
    else:
        taken = snapshot.take(root, names)
        new_code = [name for name in choice.files if name.endswith(".py") and name not in known]
        commit = head()
        dirty = has_edits() or bool(set(new_code) - git.ignored(root, new_code))
        _explain(source, complaint, choice.unsearched, use.quiet)
    workspace = workspace._replace(snapshot=taken.name, commit=commit, dirty=dirty)
    if not use.in_place:
        from tpython.workspace.copy_mode import prepare

        prepare.make(workspace, taken, source.configs)
        return workspace
    if workspace.kept_code:
        taken.export(paths.private(workspace.kept_code))
    if source.sent:
        choices[root] = _beside_sent_code(choice, taken)
    if source.saved:
        shared_files.follow(_may_be_shared(root, taken.files, {}))
    in_place.make(
        workspace,
        taken,
        choices,
        moment=0 if source.saved else moment,
        was_sent=source.sent,
        named=(*source.scripts, *source.configs),
        awaited=use.after,
        submitter=use.env.get(environment.JOB_ID, ""),
    )
    return workspace


def _may_be_shared(root: str, names: Iterable[str], choices: Mapping[str, Choice]) -> set[str]:
    """The paths by which jobs may write the frozen files that are not code."""
    found = {os.path.join(root, name) for name in names if kinds.suffix(name) not in kinds.CODE}
    links = {os.path.join(top, name) for top, one in choices.items() for name in one.maybe_links}
    return found | set(map(os.path.realpath, found & links))


def rules_for(source: Source, settings: Settings, tracked: frozenset[str]) -> choose.Rules:
    def under_root(*candidates: str) -> list[str]:
        inside = (path for path in candidates if path and paths.inside(path, source.root))
        return [os.path.relpath(path, source.root) for path in inside]

    ours = map(os.path.realpath, (paths.home(), (settings.workspace_dir or paths.workspaces())))
    return choose.Rules(
        tracked=frozenset() if source.only_packages else tracked,
        needed=tuple(under_root(*source.scripts)),
        linked=frozenset(under_root(source.experiment, *ours)),
        copy_globs=settings.workspace_copy,
        link_globs=settings.workspace_link,
        only_packages=source.only_packages,
    )


def _beside_sent_code(choice: Choice, taken: Snapshot) -> Choice:
    """The library hides modules that the snapshot lacks. It leaves this server's own: built
    libraries, secrets, and what its git ignores.
    """
    extra = [name for name in choice.files if name not in taken.files]
    own = git.ignored(taken.root, extra)
    own.update(name for name in extra if kinds.stays_on_its_machine(name))
    linked = tuple(f"{link}/" for link in choice.other_links)
    return choice._replace(
        left_out=[*choice.left_out, *own, *choose.folders_of(own)],
        maybe_links=[*choice.maybe_links, *(n for n in taken.files if n.startswith(linked))],
    )


def _names(source: Source, choices: Mapping[str, Choice]) -> dict[str, None]:
    """The files to freeze, as a snapshot names them."""
    names = dict.fromkeys(choices[source.root].files)
    for top, choice in choices.items():
        if top != source.root:
            names |= dict.fromkeys(f"{top}/{name}" for name in choice.files)
    named = (path for path in source.configs if os.path.relpath(path, source.root) not in names)
    return names | dict.fromkeys(named)


def _restore(source: Source, today: Mapping[str, None]) -> Snapshot:
    if paths.inside(source.saved, snapshot.folder()):
        found = _reopen(source.saved)
        return snapshot.with_todays(found, [os.path.relpath(p, found.root) for p in source.scripts])
    from tpython.workspace import restore

    with snapshot.scratch_folder() as staging:
        staged = restore.unpack(source.saved, staging, source.root, source.scripts)
        # An experiment often saves its Python files alone. Today's configs then fill the gaps.
        gaps = [name for name in today if name[0] == "/" or not name.endswith(".py")]
        saved = {os.path.join(source.root, name) for name in staged}
        gaps = [name for name in gaps if os.path.join(source.root, name) not in saved]
        return snapshot.take(source.root, gaps, staged)


def _reopen(folder: str) -> Snapshot:
    try:
        found = snapshot.read(os.path.basename(folder))
        lacking = text.some(found.missing())
    except FileNotFoundError:
        lacking = "its manifest"
    if lacking:
        raise TpythonError(
            f"that run's code is no longer kept whole (see saved_code_cap): it lacks {lacking}.",
            "Add --fresh_code to run today's code.",
        )
    snapshot.mark_used(found)
    return found


def _explain(source: Source, git_complaint: str, unsearched: list[str], quiet: bool) -> None:
    if git_complaint:
        text.say(
            f"git cannot read {source.root} ({git_complaint}).\n"
            "So only source and config files are frozen, and no commit is recorded."
        )
    if source.only_packages and not quiet:
        text.say(f"{source.root} is no project, so only the source directly in it is frozen.")
    if unsearched and not quiet:
        text.say(
            f"too big to search for code, so not frozen: {text.some(unsearched, 3)}. "
            "Name data folders under [workspace] link to silence this."
        )
