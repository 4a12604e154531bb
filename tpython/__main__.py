"""The entry point of every command. Also runs as a file, which is how scripts call tpython."""

import gc
import os
import sys


def main() -> None:
    gc.set_threshold(50_000)  # Imports make no garbage, so collecting during them is time lost.
    _shield_imports()
    from tpython.cli.router import route

    route(os.path.basename(sys.argv[0]), sys.argv[1:])


def _shield_imports() -> None:
    """Search the user's folders last, so that their json.py or git.py is never taken for ours."""
    package = os.path.dirname(os.path.realpath(__file__))
    theirs = {os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(":")}
    theirs.add(os.path.abspath(""))
    entries = [entry for entry in sys.path if os.path.realpath(entry) != package]
    first = [entry for entry in entries if os.path.abspath(entry) not in theirs]
    first.append(os.path.dirname(package))
    sys.path[:] = first + [entry for entry in entries if entry not in first]


if __name__ == "__main__":
    try:
        os.getcwd()
    except FileNotFoundError:
        os.chdir("/")
    main()
