"""Compile the library that every job preloads: with `cc`, or with zig where there is none."""

import os
import platform
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FOLDER = "tpython/workspace/preload"
SOURCES = sorted((Path(__file__).parent / FOLDER).glob("*.c"))
FLAGS = "-std=gnu11 -O2 -shared -fPIC -fvisibility=hidden -fno-stack-protector -U_FORTIFY_SOURCE"
# Linked to no libc, so that one build suits any. dlsym is in libdl before glibc 2.34.
LINKS = "-nostdlib -Wl,--no-as-needed,-z,now -l:libdl.so.2 -lgcc"


def own_compiler():
    """The machine's compiler, if it has one that finds libc's headers and can link."""
    command = shlex.split(os.environ.get("CC") or "cc")
    trial = [*command, *FLAGS.split(), "-o", os.devnull, "-xc", "-", *LINKS.split()]
    try:
        subprocess.run(trial, input=b"#include <dlfcn.h>\n", capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return command


def compile_library(compiler, target, *more_flags):
    """With no `compiler`, use zig's."""
    links = LINKS.split()
    if not compiler:
        system = f"{platform.machine()}-linux-gnu.2.17"
        compiler = [sys.executable, "-m", "ziglang", "cc", "-target", system, "-s"]
        links = ["-Wl,-z,now", "-ldl"]
    command = [*compiler, *FLAGS.split(), *more_flags, "-o", target, *SOURCES, *links]
    subprocess.run(command, check=True)


class Build(BuildHookInterface):
    def dependencies(self):
        return [] if own_compiler() else ["ziglang"]

    def initialize(self, version, build_data):
        name = f"{FOLDER}/libtpython.so"
        self.scratch = tempfile.TemporaryDirectory()
        if version == "editable":
            compile_library(own_compiler(), f"{self.root}/{name}")
            return
        compile_library(own_compiler(), built := f"{self.scratch.name}/libtpython.so")
        build_data["force_include"][built] = name
        build_data.update(pure_python=False, tag=f"py3-none-linux_{platform.machine()}")

    def finalize(self, version, build_data, artifact_path):
        self.scratch.cleanup()
