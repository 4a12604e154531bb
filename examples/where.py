"""Show where this process was placed. Needs only the standard library.

tpython where.py
tpython_ddp2 --launcher direct where.py
"""

import os
import sys

cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))))
facts = [
    f"rank {os.environ.get('RANK', '-')}",
    f"GPUs {os.environ.get('CUDA_VISIBLE_DEVICES') or 'none'}",
    f"CPUs {cpus}",
    f"threads {os.environ.get('OMP_NUM_THREADS', 'unset')}",
    f"arguments {sys.argv[1:]}",
    f"code {os.path.abspath(__file__)}",
]
sys.stdout.write("; ".join(facts) + "\n")  # One write, so that ranks do not mix their lines.
