"""Notifications through Apprise, from a process of their own, so that no job waits for one."""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from tpython.base import environment, paths, secrets, text
from tpython.base.errors import TpythonError, usage
from tpython.config.files import parse_toml
from tpython.jobs import cause, records, submissions
from tpython.jobs.records import Job
from tpython.jobs.submissions import Submission
from tpython.model import Env

_LIMIT = 60
_COMMENT_OR_STRING = "|".join(
    (
        r"#.*",
        r'"""(?:\\[\s\S]|[^\\])*?"{3,5}',
        r"'''[\s\S]*?'{3,5}",
        r'"(?:\\.|[^"\\])*"',
        r"'[^']*'",
    )
)


def check(urls: Sequence[str]) -> None:
    try:
        import apprise
    except ImportError:
        raise usage(
            "--notify needs Apprise.", "Install tpython with its extra: tpython[notify]."
        ) from None
    import logging

    logging.getLogger("apprise").disabled = True  # Its complaints would show the URL.
    try:
        understood = all(apprise.Apprise().add(url) for url in urls)
    except ValueError:
        understood = False
    if not understood:
        raise usage(
            "Apprise does not understand a --notify URL.", "Try it with `apprise -v -b test URL`."
        )


def without_urls(content: str) -> str:
    """A sweep's TOML with an empty string for each URL, however it is written or commented out."""
    if "notify" not in content:
        return content
    try:
        urls = set(_urls(parse_toml(content.removeprefix("\ufeff"), "")))
    except TpythonError:
        return content

    def blanked(token: re.Match[str]) -> str:
        if token[0].startswith("#"):
            return "#" if "notify" in token[0] and "://" in token[0] else token[0]
        return '""' if parse_toml(f"x = {token[0]}", "")["x"] in urls else token[0]

    return re.sub(_COMMENT_OR_STRING, blanked, content)


def _urls(table: dict[str, Any]) -> Iterator[str]:
    for key, value in table.items():
        if isinstance(value, dict):
            given = value.get("notify", []) if key == "launch" else []
            yield from map(str, given if isinstance(given, list) else [given])
            yield from _urls(value)


def of_end(job: Job, submission: Submission) -> None:
    """Tell of the end of a job, or of the sweep whose last job it is."""
    title, body = f"{job.name} {job.state}", f"{job.outcome}, on {paths.hostname()}. Log: {job.log}"
    if job.cause:
        body += f"\nCause: {job.cause}"
    if submission.sweep:
        counts = submissions.summary(submissions.tally(submission.token))
        title = f"sweep {submission.sweep} ended: {counts}"
        body = f"{title}, on {paths.hostname()}.{_causes(submission)}"
    send(submission.context.notify, submission.context.env, f"tpython: {title}", body, job.log)


def _causes(submission: Submission) -> str:
    """A line for each of the most frequent causes among a sweep's first failures."""
    failed = []
    letters = zip(submission.ids, submissions.tally(submission.token), strict=False)
    for job_id in islice((job_id for job_id, letter in letters if letter in "FfL"), 200):
        with suppress(OSError, TpythonError):
            failed.append(records.read(job_id))
    return "".join(
        f"\n{len(ids)} failed, such as job {ids[0]}: {why}"
        for why, ids in cause.grouped(failed)[:5]
    )


def of_brake(submission: Submission) -> None:
    body = f"{submissions.BRAKE_REASON}, so the rest are held, on {paths.hostname()}."
    body += _causes(submission)
    context, log = submission.context, records.read(submission.first_id).log
    send(context.notify, context.env, f"tpython: sweep {submission.sweep} is held", body, log)


def send(urls: Sequence[str], env: Env, title: str, body: str, log: str = "") -> None:
    """Start sending a message. A failure is noted in `log`.

    The URLs go through a pipe, since any user can read a command line.
    """
    if not urls:
        return
    known = {*urls, *secrets.values_in(env)}
    title, body = secrets.hide(title, known), secrets.hide(body, known)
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
                pipe.write(json.dumps([urls, title, body[:4000], log]).encode())


def deliver() -> None:
    """The sending process."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    urls, title, body, log = json.load(sys.stdin)

    def give_up(*_signal: object) -> None:
        text.to_log(log, f"a notification was not delivered ({title}).")
        os._exit(1)

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(_LIMIT)
    import apprise

    services = apprise.Apprise()
    for url in urls:
        services.add(url)  # One string may hold several, which a list's items may not.
    if not services.notify(title=title, body=body, body_format=apprise.NotifyFormat.TEXT):
        give_up()
