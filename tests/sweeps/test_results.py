"""What a sweep found, how its points are drawn, and what is no sweep."""

import csv
import io
import re
import sys
import tarfile
import time

import pytest
from bed.lab import until
from hypothesis import given
from hypothesis import strategies as st

from tpython.base.errors import TpythonError
from tpython.sweeps import file, grid

TRAIN = """
    import sys
    x = sys.argv[2]
    print("loss=9 val_loss=9")
    print({"1": "val_loss: 0.5", "2": "{'val_loss': 2e-1}", "-3": "val_loss nan"}.get(x, ""))
"""


def test_results_in_every_form(me):
    me.write("train.py", TRAIN)
    me.write(
        "s.toml", "command = 'train.py'\nmetrics = ['val_loss']\n[grid]\nx = [1, -3, 2, '=A1']"
    )
    done = me.run("sweep", "s.toml", "--archive").stdout
    assert re.search(r"2\s+succeeded.*0\.2\n", done)

    def column(*words):
        points = me.json("results", "s", *words)["points"]
        return [(p["values"]["x"], p["metrics"]["val_loss"]) for p in points]

    assert column("--sort", "val_loss") == [("2", 0.2), ("1", 0.5), ("=A1", 9), ("-3", None)]
    assert [x for x, _ in column("--sort", "val_loss", "--descending")] == ["=A1", "1", "2", "-3"]
    assert [x for x, _ in column("--sort", "x")] == ["-3", "1", "2", "=A1"]
    first = me.json("results", "s", "--metric", "loss")["points"][0]
    assert set(first) == {
        "id",
        "name",
        "values",
        "state",
        "seconds",
        "metrics",
        "code",
        "extra_args",
    }
    assert first["metrics"] == {"val_loss": 0.5, "loss": 9}
    rows = list(csv.DictReader(io.StringIO(me.run("results", "s", "--csv").stdout)))
    assert [row["x"] for row in rows] == ["1", "-3", "2", "'=A1"]
    assert "no log has a number after los" in me.run("results", "s", "--sort", "los").stderr
    with tarfile.open(me.project / done.split()[-1]) as archive:
        name = next(name for name in archive.getnames() if name.endswith("results.csv"))
        assert archive.extractfile(name).readline().endswith(b",val_loss,code\r\n")


def test_a_shared_log_gives_each_point_its_own_part(me):
    me.write("train.py", "import sys; sys.argv[2] == '2' or print('score', sys.argv[2])")
    me.write("s.toml", "command = 'train.py'\n[range]\nx = [1, 4]")
    me.run("sweep", "s.toml", "--wait", "--max_parallel", "1", "--log_file", "all.txt")
    points = me.json("results", "s", "--metric", "score")["points"]
    assert [point["metrics"]["score"] for point in points] == [1, None, 3]


def test_the_name_stands_for_earlier_points_too(me):
    me.write("s.toml", "command = 'probe.py'\n[grid]\nx = [1]")
    me.run("sweep", "s.toml", "--wait")
    me.run("sweep", "s.toml", "--wait", "--set", "x=2")
    assert [point["values"] for point in me.json("results", "s")["points"]] == [
        {"x": x} for x in "12"
    ]


def test_other_launch_flags_are_applied_or_refused(me):
    me.write("s.toml", "command = 'probe.py'\n[grid]\nx = [1, 2]")
    me.run("sweep", "s.toml", "--hold", "--gpus", "0")
    assert "changed" not in me.run("sweep", "s.toml", "--gpus", "0").stderr
    assert "changed --gpus of 2 waiting points" in me.run("sweep", "s.toml", "--gpus", "4").stderr
    refusal = me.refused(
        "sweep", "s.toml", "--retries", "2", "--set", "x=1", "--set", "x=3", code=2
    )
    assert "--retries" in refusal
    assert "tpython update s" in refusal
    me.run("release", "s")
    me.run("wait", "s")
    assert [job["gpus"] for job in me.jobs()] == [[4], [4]]


def test_another_python_or_variable_is_refused_for_waiting_points(me):
    me.write("s.toml", "command = 'probe.py'\n[grid]\nx = [1, 2]")
    same = ("--python", sys.prefix, "--env", "A=1", "--env", "B")
    me.run("sweep", "s.toml", "--hold", *same, env={"B": "1"})
    me.run("sweep", "s.toml", *same, env={"B": "1"})
    me.run("sweep", "s.toml", "--env", "A=1")
    for flag, value in (
        ("--env", "A=2"),
        ("--env", "B"),
        ("--env", "C=1"),
        ("--python", "/bin/sh"),
    ):
        assert flag in me.refused("sweep", "s.toml", flag, value, env={"B": "2"}, code=2)


def test_the_time_left_and_the_whole_time(me):
    me.write("slow.py", "import sys, time; time.sleep(3 if sys.argv[2] == '0' else 0)")
    me.write("s.toml", "command = 'slow.py'\n[range]\nx = [0, 25]")
    began = time.time()
    me.run("sweep", "s.toml", "--wait", "--max_parallel", "1")
    seconds = int(re.search(r" (\d+)s ", me.run("jobs").stdout)[1])
    assert 3 <= seconds <= time.time() - began
    me.write("t.txt", "sleep 1\nsleep 600\nsleep 601")
    me.run("sweep", "t.txt", "--max_parallel", "1")
    until(lambda: re.search(r"about \ds left", me.run("jobs").stdout))


def points(content):
    sweep = file.read(f"command = 'a.py'\n{content}", "s.toml", grid.Overrides())
    return [point.options()["args"] for point in sweep.points()]


def test_ranges_and_equals():
    found = points("arg_style = 'equals'\n[grid]\nlr = 1e-3\n[range]\na.fold = [0, 5, 2]")
    assert found == [("--lr=1e-3", f"--a.fold={fold}") for fold in (0, 2, 4)]


@given(st.integers(1, 40), st.integers(0, 9))
def test_samples_are_distinct_within_bounds_and_only_grow(samples, seed):
    axes = "[grid]\nm = [1, 2]\n[random]\nlr = {log_uniform = [1e-5, 1e-2]}\n[[exclude]]\nm = 2"
    drawn = points(f"samples = {samples}\nseed = {seed}\n{axes}")
    assert len(set(drawn)) == samples
    assert all(args[1] == "1" and 1e-5 <= float(args[3]) <= 1e-2 for args in drawn)
    assert points(f"samples = 50\nseed = {seed}\n{axes}")[:samples] == drawn
    assert len(set(points(f"samples = {samples}\n[range]\nx = [0, 30]"))) == min(samples, 30)


def test_a_file_gives_the_same_points_in_every_release():
    drawn = points(
        "samples = 2\n[random]\nlr = {log_uniform = [1e-5, 1e-2]}\nd = {uniform = [0, 1]}"
    )
    assert drawn == [
        ("--lr", "5.0338e-05", "--d", "0.83006"),
        ("--lr", "1.1815e-05", "--d", "0.72545"),
    ]


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("[random]\nlr = {uniform = [0, 1]}", "needs samples"),
        ("samples = 2\n[random]\nlr = {log_uniform = [0, 1]}", "above 0"),
        ("samples = 2\n[random]\nlr = {normal = [0, 1]}", "no way to draw"),
        ("samples = 2\n[random]\nlr = [0, 1]", "no way to draw"),
        ("samples = 0", "1 or more"),
        ("[range]\nx = [5, 0]", "whole numbers"),
        ("[range]\nx = [0, 0.5]", "whole numbers"),
        ("[range]\nx = [0, 1000000000000]", "the most is"),
        ("[range]\nx = [0, 2]\n[grid]\nx = 1", "more than one"),
        ("metrics = 'loss'", "a list"),
    ],
)
def test_a_wrong_axis_is_named(content, named):
    with pytest.raises(TpythonError, match=named):
        points(content)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.py", "import torch\nscore > best"),
        ("train.py", "score > best"),
        ("train.txt", "def f():\n    score > best"),
        ("sweep.yaml", "program: train.py\nscore > best"),
        ("run.sh", "if true; then\n  echo > best\nfi"),
        ("run.sh", "for x in 1 2\ndo\n  echo > best\ndone"),
        ("run.sh", "cat <<END\necho > best\nEND"),
        ("run.sh", "cd elsewhere\necho > best"),
        ("run.sh", "false &&\necho > best"),
    ],
)
def test_what_is_no_list_of_commands_is_refused(me, name, content):
    me.write("best", "kept")
    assert f"{name}, line " in me.refused("sweep", me.write(name, content), code=2)
    assert (me.read("best"), me.jobs()) == ("kept", [])


@pytest.mark.parametrize("name", ["list.py", "list.yaml", "list.sh", "list"])
def test_whole_commands_run_whatever_the_files_name(me, name):
    lines = (
        "#!/bin/bash\nA=1 python probe.py\nif true; then echo $((1 << 2)); fi\ncd . && echo 'a: b'"
    )
    me.run("sweep", me.write(name, lines), "--wait")
    assert len(me.jobs()) == 3
