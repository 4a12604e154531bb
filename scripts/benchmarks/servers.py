"""What other servers cost. Needs root and sshd."""

import itertools
import os
from collections.abc import Iterator
from contextlib import closing

from bed.lab import User
from bed.servers import Servers

from benchmarks.launching import first_line, project
from benchmarks.measure import Result, against, medians, timer


def twelve_servers(user: User) -> Iterator[Result]:
    with closing(Servers(user, 12, gpus=8)) as servers:
        servers.before_each_login("sleep 0.1")
        names = [server.name for server in servers]
        loop = f"for host in {' '.join(names)}; do ssh $host .local/bin/tpython status; done"
        ours, theirs = medians(
            7,
            timer(user, "tpython", "status", "--host", ",".join(names), settles=False),
            timer(user, "sh", "-ec", loop, settles=False),
        )
    work = "`status` of 12 servers with 100 ms added to each login, over `ssh` to each in turn"
    yield Result(work, ours / theirs, against(ours, theirs), 0.5)


def launch_there(user: User) -> Iterator[Result]:
    big, edits = project(user, "big", 5000, 10_000), itertools.count()
    with closing(Servers(user, 2)) as servers:
        servers.before_each_login("sleep 0.1")
        servers.settings(s1='python = "/usr/bin/python3"')
        by_hand = (
            "rsync -a --exclude .git . s1:by-hand && "
            "ssh s1 'cd by-hand && ~/.local/bin/tpython first.py'"
        )

        def after_an_edit(*argv: str):
            def run() -> float:
                user.write(f"{big}/package0/module0.py", f"# {next(edits)}")
                return timer(user, *argv, cwd=big, settles=False)()

            return run

        launch = after_an_edit("tpython", "--host", "s1", "first.py")
        ours, theirs = medians(7, launch, after_an_edit("sh", "-c", by_hand))
        work = "A launch there after one edit among 5,000 files, over rsync and `ssh` by hand"
        yield Result(work, ours / theirs, against(ours, theirs), 1.5)

        servers.before_each_login(f"exec < <(tee {user.home}/sent)")
        launch()
        sent = os.path.getsize(user.home / "sent")
        yield Result("The same, MB sent", sent / 1e6, f"{sent:,} bytes into ssh", 1)


def no_host(user: User) -> Iterator[Result]:
    launch = first_line(user, project(user, "plain", 300))

    def with_hosts(count: int) -> float:
        user.settings("".join(f"[hosts.s{n}]\n" for n in range(count)))
        return launch()

    many, none = medians(21, lambda: with_hosts(12), lambda: with_hosts(0))
    work = "A launch without `--host`, with 12 servers in the settings over none"
    yield Result(work, many / none, against(many, none), 1.05)


ALL = (twelve_servers, launch_there, no_host)
