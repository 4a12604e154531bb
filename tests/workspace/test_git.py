"""Repositories that are out of the ordinary, and what is recorded and passed on of them."""

import os
import tarfile
from pathlib import Path

import pytest
from bed import needs


@pytest.fixture(autouse=True)
def repository(me):
    needs.programs("git")
    me.write(".gitignore", "private*\n*.tar.gz")
    me.write("s.toml", "command = 'probe.py'")
    me.write("tool", "#!/bin/sh")
    me.write("sparse/away.py")
    (me.project / "link.py").symlink_to("probe.py")
    me.commit()
    for name in ("private.py", "zzz/private.py"):
        me.write(name)


def archived(me, *words, **options):
    path = me.run("sweep", *words, "--archive", **options).stdout.splitlines()[-1]
    with tarfile.open(me.project / options.get("cwd", "") / path) as archive:
        return {name.partition("/code/")[2] for name in archive.getnames()}


@pytest.mark.parametrize("case", ["submodule", "link", "variables", "outside", "dollar"])
def test_an_archive_never_holds_what_git_ignores(me, case):
    words, options = ["s.toml"], {}
    me.write("../lib/model.py")
    if case == "submodule":
        me.commit(cwd="../lib")
        me.git("-c", "protocol.file.allow=always", "submodule", "add", "../lib", "lib")
        me.write("lib/new.py")
    elif case == "link":
        (me.project / "lib").symlink_to("../lib")
        me.settings("workspace.copy = ['lib']")
    elif case == "variables":
        options["env"] = {"GIT_LITERAL_PATHSPECS": "1", "GIT_WORK_TREE": str(me.home)}
    elif case == "outside":
        me.write("../lib/s.toml", "command = '../project/probe.py'")
        options["cwd"] = "../lib"
    else:
        me.project = me.project.rename(me.home / "a$HOME:b")
    names = archived(me, *words, **options)
    assert "probe.py" in names
    assert not [name for name in names if "private" in name]


def test_a_repository_that_git_refuses_is_named_and_none_of_it_is_passed_on(me):
    needs.root("to give the repository to another user")
    os.chown(me.project, 65534, -1)
    assert "git cannot read" in me.run("probe.py").stderr
    assert archived(me, "s.toml") == {""}


def test_code_counts_as_edited_when_git_cannot_tell(me):
    me.write(".gitattributes", "*.dat filter=lfs")
    data = me.write("a.dat", "data")
    me.spawn("rm", "-r", "private.py", "zzz").finish()
    me.commit()
    me.git("config", "filter.lfs.clean", "missing-program")
    me.git("config", "filter.lfs.required", "true")
    os.utime(data, (1, 1))
    me.write("hold.py", "edited")
    assert "+ edits" in me.run("probe.py").stderr


def test_the_patch_holds_just_the_edits_and_applies(me):
    me.project = me.project.rename(me.home / "a$HOME:b")
    me.git("config", "core.splitIndex", "true")
    me.git("update-index", "--skip-worktree", "sparse/away.py")
    for name in ("sparse/away.py", "tool"):
        (me.project / name).unlink()
    me.write("tool/main.py", "NEW = 1\n")
    me.write("built.so", "\0")
    inside = set((me.project / ".git").rglob("*"))
    me.run("probe.py")
    assert set((me.project / ".git").rglob("*")) == inside
    me.git("clone", "-q", ".", "../clone")
    me.git("apply", Path(me.job()["edits"]), cwd="../clone")
    changes = me.git("status", "--porcelain", "--untracked-files=all", cwd="../clone")
    assert changes.split() == ["D", "tool", "??", "tool/main.py"]
