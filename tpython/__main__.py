"""The entry point of every command. Also runs as a file, which is how scripts call tpython."""

import gc
import os
import sys


def main() -> None:
    gc.set_threshold(50_000)  # Imports make no garbage, so collecting during them is time lost.
    _shield_imports()
    import signal

    # An import can swallow a KeyboardInterrupt. The router lets it through once it has a handler.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    from tpython.base import environment

    environment.leave_job()
    from tpython.cli.router import route

    route(os.path.basename(sys.argv[0]), sys.argv[1:])


def _shield_imports() -> None:
    """Search the user's folders last, so that their json.py or git.py is never taken for ours."""
    package = os.path.dirname(os.path.realpath(__file__))
    theirs = {*map(_absolute, os.environ.get("PYTHONPATH", "").split(":")), _absolute("")}
    entries = [entry for entry in sys.path if _absolute(entry) != package]
    first = [entry for entry in entries if _absolute(entry) not in theirs]
    if (top := os.path.dirname(package)) not in map(_absolute, first):
        first.insert(0, top)  # A job's own copy goes before the tpython that is installed now.
    sys.path[:] = first + [entry for entry in entries if entry not in first]


def _absolute(path: str) -> str:
    try:
        return os.path.realpath(path)
    except FileNotFoundError:  # The current directory has been deleted.
        return path


if __name__ == "__main__":
    main()
