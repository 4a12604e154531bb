#!/usr/bin/env python
"""Measure the installed tpython beside its peers, on simulated GPUs.

Run it with the Python that tpython is installed in. docs/benchmarks.md gives the method.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from bed import simgpu
from bed.lab import BIN, REPOSITORY, Lab, User
from benchmarks import freezing, launching, queueing, servers, sharing, training, watching
from benchmarks.measure import Result

GROUPS = (launching, freezing, queueing, sharing, training, watching, servers)
BENCHMARKS = {run.__name__: run for group in GROUPS for run in group.ALL}
BESIDE_THE_RELEASE = {*launching.ALL, *freezing.ALL, *queueing.ALL, training.ranks}


def install_release(commit: str, folder: Path) -> Path:
    """Install that commit of this repository. Returns a folder with only its commands."""
    venv, commands = folder / "release", folder / "commands"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    source = f"git+file://{REPOSITORY}@{commit}"
    subprocess.run([venv / "bin/pip", "install", "--quiet", source], check=True)
    commands.mkdir()
    for command in venv.glob("bin/tpython*"):
        (commands / command.name).symlink_to(command)
    return commands


def measure(name: str, driver: Path, commands: Path = BIN) -> list[Result]:
    lab = Lab(driver)
    del lab.env["TPYTHON_SYSFS"]  # The host's own CPUs.
    user = User(lab)
    user.commands, user.env["PATH"] = commands, f"{commands}:{user.env['PATH']}"
    try:
        return list(BENCHMARKS[name](user))
    finally:
        lab.close()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(BENCHMARKS)}")
    parser.add_argument("--release", metavar="COMMIT", help="also measure that commit")
    args = parser.parse_args()
    if unknown := set(args.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {unknown.pop()}")
    missed = 0
    print("| Work | Measured | Target | Release | Detail |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        driver = simgpu.compile_driver(Path(folder, "driver"))
        release = args.release and install_release(args.release, Path(folder))
        for name in args.names or BENCHMARKS:
            before = {}
            if release and BENCHMARKS[name] in BESIDE_THE_RELEASE:
                before = {old.work: old.value for old in measure(name, driver, release)}
            for result in measure(name, driver):
                print(result.row(before.get(result.work)), flush=True)
                missed += not result.met
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
