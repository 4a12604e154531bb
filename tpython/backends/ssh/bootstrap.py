"""The ssh command that starts tpython on a server, and what to tell the user if that fails."""

from __future__ import annotations

import math
import os
import re
import sys

from tpython import __version__
from tpython.backends.ssh import places
from tpython.base import paths
from tpython.base.errors import TpythonError
from tpython.config.hosts import Host

MARK = b"--tpython-answers--"
# Any login shell passes this on unchanged: it has no single quote, backslash, `!` or newline.
# The places to look in come on stdin, so no text of the user's meets a shell.
_SCRIPT = (
    'cd; p= l=; while read -r t && [ -n "$t" ]; do l=$t; [ -x "$p" ] || p=$(command -v "$t"); '
    'done; [ -x "$p" ] || [ "$l" = . ] || '
    'p=$("$SHELL" -lc "command -v tpython" </dev/null 2>/dev/null | tail -n 1); '
    'echo; echo MARK; c=0; [ -f "$p" ] && { "$p" _step serve; c=$?; [ $c = 0 ] && exit; }; '
    '[ $c -lt 128 ] && echo "MARK$c|$(python3 -V 2>&1 | tail -n 1)|$(command -v rsync)|'
    '$([ -f "$p" ] && "$p" --version </dev/null 2>&1 | tail -n 1)"'
).replace("MARK", MARK.decode())
_COMMAND = f"exec sh -c '{_SCRIPT}'"
_INSTALL = (
    "rm -rf .tpython/src && mkdir -p .tpython/src .local/bin && tar -xC .tpython/src && "
    "python3 -m venv .tpython/env && "
    ".tpython/env/bin/pip install .tpython/src && ln -sf ~/.tpython/env/bin/tpython* .local/bin"
)
GET_RSYNC = "sudo apt install rsync, or without root: conda install rsync"


class ServerError(TpythonError):
    """A server cannot be used. `about` and `lacking` are for `doctor`."""

    def __init__(self, about: str, cause: str, fix: str, **lacking: str) -> None:
        super().__init__(cause, fix)
        self.about, self.lacking = about, lacking


def command(host: Host) -> list[str]:
    """The user's ssh configuration applies, but ssh never prompts and forwards no port."""
    if host.is_local:
        return paths.step("serve")
    options = (
        "BatchMode=yes",
        f"ConnectTimeout={min(math.ceil(host.timeout) + 1, 3600)}",
        "ClearAllForwardings=yes",
        "RemoteCommand=none",
    )
    return ["ssh", "-T", *(f"-o{option}" for option in options), "--", host.name, _COMMAND]


def places_to_look(host: Host) -> bytes:
    """What the script reads. A last line of `.` keeps it from asking the login shell."""
    if host.is_local:
        return b""
    ours = places.under_home(f"{os.path.dirname(sys.executable)}/tpython")
    listed = [host.tpython, "."] if host.tpython else ["~/.local/bin/tpython", "tpython", ours]
    return os.fsencode("".join(f"{re.sub('^~', '.', path)}\n" for path in listed) + "\n")


def install_hint(host: Host) -> str:
    return f"In a clone of tpython, run: git archive HEAD | ssh {host.name} '{_INSTALL}'"


def without_tpython(host: Host, report: str) -> ServerError:
    """The error for the script's report: an exit code, Python, rsync, and tpython's version."""
    code, python, rsync, said = [*report[:1000].split("|", 3), "", "", ""][:4]
    lacking = {} if rsync else {"rsync": f"not found.\nRun there: {GET_RSYNC}"}
    version = re.fullmatch(r"Python 3\.(\d{1,3})\b.*", python)
    if not version or int(version[1]) < 10:
        lacking["Python"] = (
            f"tpython needs 3.10 or later, and there is {python if version else 'no python3'}.\n"
            "Run there: sudo apt install python3-venv, or without root: conda install python=3.12"
        )
    if code == "0":
        where = f" at {host.tpython}" if host.tpython else ""
        cause = f"{host.name} has no tpython{where}."
    elif re.fullmatch(r"tpython [\w.+]+", said):
        cause = f"{host.name} has {said}, which is too old for this one ({__version__})."
    else:
        cause = f"tpython does not start on {host.name}: {said or f'exit code {code}'}"
    fix = f"{install_hint(host)}\nIf it is installed elsewhere, set tpython in [hosts.{host.name}]."
    return ServerError("tpython", cause, fix, **lacking)


def login_failed(host: Host, complaint: str) -> ServerError:
    fix = f"Check that `ssh {host.name} true` works without a prompt."
    if "Permission denied" in complaint:
        fix = f"tpython cannot type a password. Run: ssh-copy-id {host.name}"
    elif "Host key verification failed" in complaint:
        fix = f"Run `ssh {host.name}` once, and check its host key."
    last = (complaint.strip().splitlines() or ["the connection was closed"])[-1][:300].rstrip(".")
    return ServerError("ssh", f"cannot reach {host.name}: {last}.", fix)
