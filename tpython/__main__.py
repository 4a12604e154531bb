"""The entry point of every command. Also runs as a file, which is how scripts call tpython."""

import gc
import os
import sys


def main() -> None:
    gc.set_threshold(50_000)  # Imports make no garbage, so collecting during them is time lost.
    _shield_imports()
    from tpython.base import environment

    environment.leave_job()
    from tpython.cli.router import route

    _migrate()
    route(os.path.basename(sys.argv[0]), sys.argv[1:])


def _migrate() -> None:
    """Bring what an earlier release stored to today's format, before any verb reads it."""
    from tpython.base import errors, paths, store, text

    try:
        paths.anchor()
        if not os.path.exists(store.migrated_mark()) and os.access(paths.home(), os.W_OK):
            from tpython import migration

            migration.run()
    except OSError as error:
        problem = errors.from_os(error, f"bring the records in {paths.home()} to today's format")
        text.say(str(problem))
        sys.exit(problem.code)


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
