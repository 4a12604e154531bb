"""Read the tar archives in which version 1 saved each run's code."""

from __future__ import annotations

from tpython.base import paths, store


def folder() -> str:
    return f"{paths.home()}/code"


def path_of(digest: str) -> str:
    return f"{folder()}/{digest}.tar"


def read(path: str) -> dict[str, bytes]:
    """The code's files, by their path under the root. Raises FileNotFoundError if pruned."""
    import tarfile

    try:
        with tarfile.open(path) as archive:
            return {
                member.name.removeprefix("code/"): content.read()
                for member in archive
                if member.name.startswith("code/") and (content := archive.extractfile(member))
            }
    except tarfile.TarError:
        raise store.damaged(path) from None
