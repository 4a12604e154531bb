"""Tell a program that someone types into from one that runs a script."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from tpython.model import Request

_SHELLS = r"(ba|da|z|k|t?c|fi)?sh"
_PYTHONS = r"i?python[\d.]*"
_NOTEBOOKS = (
    r"ipykernel(_launcher)?|jupyterlab|notebook|nbclassic"
    r"|jupyter[-_](lab|notebook|nbclassic|server|kernel|console|qtconsole)"
)
_FLAGS_WITH_A_VALUE = ("--rcfile", "--init-file", "--profile", "-W", "-X")


def is_interactive(request: Request) -> bool:
    """Whether it is a shell or Python without a script, or a Jupyter server or kernel."""
    if request.kind not in ("exec", "module"):
        return False
    return _waits_for_input(request.target, request.args)


def _waits_for_input(program: str, args: Sequence[str]) -> bool:
    name = os.path.basename(program).lower()
    if name == "jupyter" and args:
        name = f"jupyter-{args[0]}"
    if re.fullmatch(_NOTEBOOKS, name) or (name.startswith("ipython") and "kernel" in args[:1]):
        return True
    if not re.fullmatch(f"{_SHELLS}|{_PYTHONS}", name):
        return False
    words = iter(args)
    for word in words:
        if word.startswith("-m") and re.fullmatch(_PYTHONS, name):
            return _waits_for_input(word[2:] or next(words, ""), list(words))
        if word in _FLAGS_WITH_A_VALUE:
            next(words, "")
        elif not word.startswith("-") or re.match(r"-[A-Za-z]*c|--command", word):
            return False
    return True
