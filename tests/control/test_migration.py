"""The migration gives the same store wherever it is killed, and keeps what it cannot read."""

import pytest
from bed.lab import BIN
from bed.releases import store_v1, store_v2

# Kills the migration before its first change to a file, then before its second, and so on.
KILL_AT_EACH_POINT = """
    import itertools, json, os, re, shutil, signal, sys
    from pathlib import Path
    from tpython import migration
    from tpython.jobs import saved_code, submissions

    state, pristine = Path(os.environ["TPYTHON_HOME"]), Path("../pristine")
    for wanted in state.glob("hosts/*/queue/changes"):  # No dispatcher is to start a job.
        wanted.unlink()
    shutil.copytree(state, pristine, symlinks=True)
    os.sync = lambda: None  # Slow, and nothing to a kill.

    def migrate(killed_at=-1):
        if pid := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        changes = itertools.count()

        def watch(event, args):
            writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
            if writes or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.symlink"):
                if next(changes) == killed_at:
                    os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(watch)
        migration.run()
        os._exit(0)

    def contents():
        found = {}
        for path in state.rglob("*"):
            if path.is_file() and "snapshots" not in path.parts and path.suffix != ".tmp":
                found[path] = re.sub(rb"[0-9a-f]{12}-\\d+", b"SNAPSHOT", path.read_bytes())
        for token in os.listdir(state / "submissions"):
            if (submission := submissions.read(token)).workspace:
                found[token] = saved_code.read(submission)
        return found

    assert migrate() == 0
    whole = contents()
    for point in itertools.count():
        shutil.rmtree(state)
        shutil.copytree(pristine, state, symlinks=True)
        if migrate(point) == 0:
            break
        assert migrate() == 0, point
        now = contents()
        assert now == whole, (point, [key for key in now | whole if now.get(key) != whole.get(key)])
    print(point)
"""


@pytest.mark.parametrize("store", [store_v1, store_v2])
def test_killed_at_any_point_and_run_again_it_gives_the_same(me, store):
    store(me)
    script = me.write("../kill.py", KILL_AT_EACH_POINT)
    assert int(me.spawn(BIN / "python", script).finish(patience=240).stdout) > 10
    assert (me.state / "migrated-to-3").exists()


def test_a_damaged_archive_is_named_and_kept_and_the_records_still_open(me):
    store_v1(me)
    (archive,) = me.state.glob("code/*.tar")
    archive.write_bytes(b"x" * 1000)
    assert f"{archive} is damaged" in me.run("jobs").stderr
    assert len(me.jobs()) == 7
    assert archive.exists()
