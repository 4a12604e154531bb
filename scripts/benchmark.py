#!/usr/bin/env python
"""Measure the installed tpython beside its peers, on simulated GPUs.

Run it with the Python that tpython is installed in. docs/benchmarks.md gives the method.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from bed import simgpu
from bed.lab import Lab, User
from benchmarks import freezing, launching, queueing, servers, training, watching

GROUPS = (launching, freezing, queueing, training, watching, servers)
BENCHMARKS = {run.__name__: run for group in GROUPS for run in group.ALL}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(BENCHMARKS)}")
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {unknown.pop()}")
    missed = 0
    print("| Work | Measured | Target | Detail |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        driver = simgpu.compile_driver(Path(folder, "driver"))
        for name in names:
            lab = Lab(driver)
            del lab.env["TPYTHON_SYSFS"]  # The host's own CPUs.
            try:
                for result in BENCHMARKS[name](User(lab)):
                    print(result.row(), flush=True)
                    missed += not result.met
            finally:
                lab.close()
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
