"""Notifications through Apprise, from a process of their own, so that no job waits for one."""

from __future__ import annotations

import json
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

from tpython import environment, paths
from tpython.environment import Env
from tpython.errors import usage

_LIMIT = 60


def check(urls: Sequence[str]) -> None:
    try:
        import apprise
    except ImportError:
        raise usage(
            "--notify needs Apprise.", "Install tpython with its extra: tpython[notify]."
        ) from None
    import logging

    logging.getLogger("apprise").disabled = True  # Its complaints would show the URL.
    if not all(apprise.Apprise().add(url) for url in urls):
        raise usage(
            "Apprise does not understand a --notify URL.", "Try it with `apprise -v -b test URL`."
        )


def send(urls: Sequence[str], env: Env, title: str, body: str) -> None:
    """Returns at once. The URLs go through a pipe, since any user can read a command line."""
    if not urls:
        return
    with suppress(OSError):
        sender = subprocess.Popen(
            paths.step("notify"),
            env={name: value for name, value in env.items() if name != environment.RUN_TAG},
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        if sender.stdin:
            with sender.stdin as pipe:
                pipe.write(json.dumps([urls, title, body[:4000]]).encode())


def deliver() -> None:
    """The sending process."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.alarm(_LIMIT)
    urls, title, body = json.load(sys.stdin)
    import apprise

    apprise.Apprise(list(urls)).notify(title=title, body=body)
