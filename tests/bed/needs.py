"""Skip a test that needs what this machine lacks. In CI, that is a failure."""

import importlib.util
import os
import shutil
import subprocess

import pytest

from bed.lab import BIN


def lacking(why):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(why)


def programs(*names):
    for name in names:
        if not shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin"):
            lacking(f"needs the program {name}")


def torch():
    if not importlib.util.find_spec("torch"):
        lacking("needs torch")


def root(what):
    if os.geteuid():
        lacking(f"needs root, {what}")


def other_user(account):
    root("to act as a second user")
    try:
        subprocess.run(
            [BIN / "tpython", "--version"], user=account, cwd="/", capture_output=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        lacking(f"needs an environment that the user {account} can read")
