"""The ssh commands for a server, tpython's own and those it prints, and why a login failed."""

from __future__ import annotations

import math
import os
import re
import sys

from tpython import __version__
from tpython.base import paths
from tpython.base.errors import TpythonError
from tpython.command import shell
from tpython.config.hosts import Host
from tpython.servers.ssh import places

# What the server prints before this line comes from its rc files.
MARK = b"--tpython-answers--"
# Find tpython and start it, or else report what the server has. The places to look in come on
# stdin, so no text of the user's meets a shell. Last comes a login's PATH, as in
# login_environment.py.
_START_TPYTHON = (
    'cd; found= last=; while read -r place && [ -n "$place" ]; do last=$place; '
    '[ -x "$found" ] || found=$(command -v "$place"); done; '
    'ask="echo; exec printenv PATH"; [ -x "$found" ] || [ "$last" = . ] || found=$(PATH=$('
    '{ "$SHELL" -lic "$ask" </dev/null || echo "$ask" | "$SHELL" -l; } 2>/dev/null | tail -n 1'
    "); command -v tpython); "
    'echo; echo MARK; code=0; [ -f "$found" ] && '
    '{ "$found" _step serve; code=$?; [ $code = 0 ] && exit; }; '
    '[ $code -lt 128 ] && echo "MARK$code|$(python3 -V 2>&1 | tail -n 1)|$(command -v rsync)|'
    '$([ -f "$found" ] && "$found" --version </dev/null 2>&1 | tail -n 1)"'
).replace("MARK", MARK.decode())
_INSTALL = (
    "cd && rm -rf .tpython/src && mkdir -p .tpython/src .local/bin && tar -xC .tpython/src && "
    "python3 -m venv .tpython/env && "
    ".tpython/env/bin/pip install .tpython/src && ln -sf ~/.tpython/env/bin/tpython* .local/bin"
)
_GET_RSYNC = "sudo apt install rsync, or without root: conda install rsync"
# They undo what ~/.ssh/config may ask for a login by hand: a terminal, tmux, a notebook's port.
_ONLY_A_COMMAND = ("-T", "-oRemoteCommand=none", "-oClearAllForwardings=yes")
# What ssh says when a busy sshd drops a login (MaxStartups), but also after a jump host's refusal.
_DROPPED = re.compile(r"_exchange_identification|^Connection (closed|reset) by ", re.MULTILINE)
_REFUSED = re.compile(
    r"^.*(asks for a password|Permission denied|Too many authentication failures"
    r"|Host key verification failed|open failed|Could not resolve|connect to host).*",
    re.MULTILINE,
)


class ServerError(TpythonError):
    """A server cannot be used. `about` and `lacking` are for `doctor`."""

    def __init__(self, about: str, cause: str, fix: str, **lacking: str) -> None:
        super().__init__(cause, fix)
        self.about, self.lacking = about, lacking


def command(host: Host) -> tuple[list[str], dict[str, str]]:
    """The command that starts tpython there, and its environment. It never prompts."""
    env = dict(os.environ)
    if host.is_local:
        return paths.step("serve"), env
    timeout = min(math.ceil(host.timeout) + 1, 3600)
    options = [*_ONLY_A_COMMAND, "-oBatchMode=yes", f"-oConnectTimeout={timeout}"]
    env["SSH_ASKPASS"] = f"{os.path.dirname(os.path.abspath(__file__))}/refuse_prompt.sh"
    env.pop("SSH_ASKPASS_REQUIRE", None)
    if not env.get("DISPLAY"):  # ssh uses SSH_ASKPASS only if this is set.
        env["DISPLAY"] = "none"
        options.append("-oForwardX11=no")
    return ["ssh", *options, "--", host.name, f"exec sh -c {_quote(_START_TPYTHON)}"], env


def line_for(server: str, script: str) -> str:
    """A line to paste here, which runs one line of bash there, whatever the login shell is."""
    return shell.join(["ssh", server, *_ONLY_A_COMMAND, f"bash --norc -c {_quote(script)}"])


def rsync_options() -> list[str]:
    """With these, rsync gets through wherever tpython does, also if an rc file prints."""
    mark = MARK.decode()
    after_mark = f"sed -nu /{mark}/q; cat"
    return [
        "--blocking-io",  # cat needs it.
        f"--rsh=sh -c 'ssh \"$@\" | ({after_mark})' ssh {' '.join(_ONLY_A_COMMAND)}",
        f"--rsync-path=echo {mark}; rsync",
    ]


def _quote(line: str) -> str:
    """One word for sh, zsh, tcsh and fish. In quotes, tcsh still acts on ! and fish on \\."""
    return "'" + re.sub(r"['!\\]", r"'\\\g<0>'", line) + "'"


def places_to_look(host: Host) -> bytes:
    """What _START_TPYTHON reads. A last line of `.` keeps it from asking the login shell."""
    if host.is_local:
        return b""
    ours = places.under_home(f"{os.path.dirname(sys.executable)}/tpython")
    listed = [host.tpython, "."] if host.tpython else ["~/.local/bin/tpython", "tpython", ours]
    return os.fsencode("".join(f"{re.sub('^~', '.', path)}\n" for path in listed) + "\n")


def install_hint(host: Host) -> str:
    return f"In a clone of tpython, run: git archive HEAD | {line_for(host.name, _INSTALL)}"


def without_tpython(host: Host, report: str) -> ServerError:
    """The error for _START_TPYTHON's report: an exit code, Python, rsync, and tpython's version."""
    code, python, rsync, said = [*report[:1000].split("|", 3), "", "", ""][:4]
    lacking = {} if rsync else {"rsync": f"not found.\nRun there: {_GET_RSYNC}"}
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


def is_worth_another_try(complaint: str) -> bool:
    """Whether ssh's stderr says that the login was dropped, and not that it was refused."""
    return bool(_DROPPED.search(complaint)) and not _REFUSED.search(complaint)


def login_failed(host: Host, complaint: str) -> ServerError:
    """The error for ssh's stderr."""
    refusal = _REFUSED.search(complaint)
    lines = complaint.strip().splitlines() or ["the connection was closed"]
    reason = (refusal[0] if refusal else lines[-1]).strip()
    if "asks for a password" in reason:
        fix = "tpython cannot type one. Run ssh-copy-id for the jump host."
    elif "Permission denied" in reason:
        fix = f"tpython cannot type a password. Run: ssh-copy-id {host.name}"
    elif "Host key verification failed" in reason:
        fix = f"Run `ssh {host.name}` once, and check its host key."
    else:
        fix = f"Check that `ssh {host.name}` logs in without a prompt."
    return ServerError("ssh", f"cannot reach {host.name}: {reason[:300].rstrip('.')}.", fix)
