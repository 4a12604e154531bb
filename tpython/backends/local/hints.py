"""Advice after a failure: which rank failed first, or what is wrong with the command line."""

from __future__ import annotations

import os

from tpython.config.flags import FLAGS
from tpython.jobs.cause import Failure
from tpython.model import Request

_USAGE_ERROR = 2  # As argparse and click exit.
_COMPLAINTS = (b"unrecognized arguments", b"no such option")


def after_failure(request: Request, exit_code: int, last_output: bytes, failure: Failure) -> str:
    script = request.target if request.kind == "script" else ""
    if script.endswith(".sh") and b"SyntaxError" in last_output:
        return f"Python ran {script}. For a shell, use: tpython exec bash {script}"
    # The launcher's own report has buried it, and --quiet leaves out the closing line.
    if failure.rank and exit_code != _USAGE_ERROR:
        return f"rank {failure.rank} failed first" + (
            f": {failure.cause}" if request.quiet else "."
        )
    if exit_code != _USAGE_ERROR:
        return ""
    lines = last_output.lower().splitlines()
    refused = b" ".join(line for line in lines if any(sign in line for sign in _COMPLAINTS)).split()
    ours = (a for a in request.args if a.startswith("--") and a[2:].partition("=")[0] in FLAGS)
    if flag := next((arg for arg in ours if os.fsencode(arg) in refused), None):
        return f"{flag} went to the script. If it is meant for tpython, put it before the script."
    return ""
