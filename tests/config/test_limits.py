"""Input far beyond what users bring gets a short refusal that names the file."""

import bz2
import os
import resource
import tarfile

import pytest

META = "'--write_metas'; print('__WRITE_META_SEP____START_META__' + %s + '__END_META__')"


def refusal(me, *words, code):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))

    message = me.refused(*words, code=code, preexec_fn=limit)
    assert len(message) < 1200
    assert me.jobs() == []
    return message


@pytest.mark.parametrize("name", ["s.toml", "s.txt"])
def test_a_sweep_file_of_gigabytes(me, name):
    os.truncate(me.write(name), 3 << 30)
    assert f"{name} is larger than" in refusal(me, "sweep", name, code=2)


@pytest.mark.parametrize(
    "line",
    [f"a = {'9' * 5000}", f"a = 0x{'f' * 5000}", "a." * 1500 + "a = 1", "a = " + "[" * 100_000],
    ids=["digits", "hex", "dots", "brackets"],
)
def test_a_huge_number_or_key(me, line):
    me.write("s.toml", f"command = 'probe.py'\n[grid]\n{line}")
    assert "s.toml has a" in refusal(me, "sweep", "s.toml", code=2)
    me.write(".tpython.toml", line)
    assert ".tpython.toml has a" in refusal(me, "probe.py", code=2)


def test_deeply_nested_metadata(me):
    me.write("deep.py", META % "'[' * 100_000 + ']' * 100_000")
    assert "deep.py --write_metas 1 gave no usable" in refusal(me, "deep.py", code=125)


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.XHDTYPE])
def test_a_small_code_tar_that_unpacks_to_gigabytes(me, kind):
    me.write("train.py", META % """'{"exp_name": "run"}'""")
    member = tarfile.TarInfo("train.py")
    member.size, member.type = 4 << 30, kind
    zeros = bz2.compress(bytes(16 << 20)) * 257
    me.write("run/code.tar").write_bytes(bz2.compress(member.tobuf()) + zeros)
    assert "code.tar" in refusal(me, "train.py", code=125)


def test_a_very_low_limit_of_open_files_is_named(me):
    job = me.spawn("sh", "-c", "ulimit -n 12; tpython probe.py").finish(125)
    assert "the limit of open files is 12" in job.stderr
