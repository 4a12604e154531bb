"""Metrics from the files that a point writes."""

import json
import re
import tracemalloc

import pytest
from bed import needs
from bed.lab import until

from tpython.sweeps import metric_files

CLEAN = "step,loss\n1,0.9\n2,0.31\n3,0.42\n"
EXPECTED = {"": 0.42, "min": 0.31, "max": 0.9}
ROWS = [{"step": step, "loss": loss} for step, loss in enumerate((0.9, 0.31, 0.42), 1)]
LINES = "".join(f"{json.dumps(row)}\n" for row in ROWS)
# Writes the file that its first argument names, in the mode of its second, with the rest as lines.
WRITER = """
    import os, sys
    print("loss=7 speed=5")
    os.makedirs(os.path.dirname(sys.argv[1]), exist_ok=True)
    with open(sys.argv[1], sys.argv[2]) as file:
        print(*(sys.argv[5:] or ["step,loss", f"1,0.{sys.argv[4]}", "2,0.8"]), sep="\\n", file=file)
"""


def series(tmp_path, content, *, is_whole=True):
    path = tmp_path / "metrics"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return metric_files._series_in(str(path), 0, is_whole=is_whole)


@pytest.mark.parametrize(
    "content",
    [
        *(
            CLEAN,
            CLEAN.rstrip(),
            f"\ufeff{CLEAN}",
            CLEAN.encode("utf-16"),
            f"My run\n\n{CLEAN}\n,\n",
        ),
        *(CLEAN.replace("\n", ending) for ending in ("\r\n", "\r", ",\n")),
        *(CLEAN.replace(",", mark) for mark in (";", "\t", " , ")),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("3,", "\ufeffstep,loss\n3,"),
        CLEAN.replace("3,", "step,lr,loss\n3,1,"),
        CLEAN.replace("3,", '"3,000",'),
        CLEAN.replace("0.31", "\"tensor(0.31, device='cpu')\"") + "4,\n5,NA\n",
        *(LINES, f"\ufeff{LINES}\n".replace("\n", "\r\n"), json.dumps(ROWS, indent=1)),
        *(json.dumps({"log_history": ROWS}), '{"loss": [0.9, NaN, 0.31, null, 0.42]}'),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_numbers(tmp_path, content):
    found = series(tmp_path, content)["loss"]
    assert (found.extremes, found.problem) == (EXPECTED, "")


@pytest.mark.parametrize("content", [CLEAN + "4,0.", CLEAN + "4", LINES + '{"step": 4, "loss": 0.'])
def test_a_line_that_is_being_written_does_not_count(tmp_path, content):
    assert series(tmp_path, content, is_whole=False)["loss"].extremes == EXPECTED


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (CLEAN + "4", "line 5 is cut short"),
        (CLEAN + "4,0,5\n", "it has 3 fields"),
        ("loss,loss\n1,2\n", "twice"),
        (LINES + '{"loss": 0.', "line 4 on is cut short"),
        pytest.param("[\n" + "1,\n" * 1_500_000 + "1]", "limit of 4 MiB", id="huge"),
        pytest.param(json.dumps(dict.fromkeys(range(2000), 1)), "1,000 names", id="wide"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, content, named):
    with pytest.raises(ValueError, match=named):
        series(tmp_path, content)


@pytest.mark.parametrize("row", ["4,#DIV/0!", '4,"1,234"', "Total,1.63"])
def test_a_cell_that_is_no_result_is_named(tmp_path, row):
    assert re.search("#DIV/0!|1,234|Total", series(tmp_path, CLEAN + row)["loss"].problem)


@pytest.mark.parametrize(
    "content",
    [
        "epoch,split,loss,acc\n1,val,0.5,80\n1,train,0.1,\n",
        '{"mode": "val", "loss": 0.5, "acc": 80}\n{"mode": "train", "loss": 0.1}\n',
        '{"val": [{"loss": 0.5, "acc": 80}], "train": [{"loss": 0.1}]}',
    ],
)
def test_rows_of_different_splits_are_not_one_curve(tmp_path, content):
    found = series(tmp_path, content)
    assert "val/loss or train/loss" in found["loss"].problem
    assert (found["val/loss"].extremes["min"], found["train/loss"].extremes[""]) == (0.5, 0.1)
    assert (found["acc"].extremes[""], found["acc"].problem) == (80, "")


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("fold,loss\n0,0.3\n1,0.5\nstd,0.1\n", "'std'"),
        ("step,loss\n2,0.3\n1,0.5\n", "earlier step"),
    ],
)
def test_a_last_row_that_is_not_the_last_step_is_named(tmp_path, content, named):
    assert named in series(tmp_path, content)["loss"].problem


def test_memory_does_not_grow_with_the_file(tmp_path):
    content = ("step,loss\n" + "".join(f"{n},0.{n:0100}\n" for n in range(20_000))).encode()
    tracemalloc.start()
    found = series(tmp_path, content)["loss"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(content) / 10
    assert (found.points[-1][0], len(found.points) <= 201) == (19_999, True)


def sweep(me, mode="w", source="runs/{name}"):
    me.write("w.py", WRITER)
    stored = f"metrics_from = '{source}'" if source else ""
    command = f"command = 'w.py runs/{{name}}/m.csv {mode}'"
    me.write("s.toml", f"{command}\n{stored}\nmetrics = ['min:loss', 'speed']\n[grid]\nx = [1, 2]")


def column(me, *words, key="min:loss"):
    return [point["metrics"][key] for point in me.json("results", "s", *words)["points"]]


@pytest.mark.parametrize("mode", ["w", "a"])
@pytest.mark.parametrize("flags", [(), ("--cwd", "copy")])
def test_each_run_keeps_what_it_wrote(me, mode, flags):
    sweep(me, mode)
    assert re.search(r"succeeded.* 0\.2 +5\n", me.run("sweep", "s.toml", "--wait", *flags).stdout)
    me.run("sweep", "s.toml", "--wait", "--only", "x=1", "--", "step,loss", "1,0.6", "2,0.5")
    assert column(me) == [0.1, 0.2, 0.5]
    assert column(me, "--metric", "max:loss", key="max:loss") == [0.8, 0.8, 0.6]


def test_a_run_that_goes_on_from_an_earlier_one_keeps_its_best(me):
    sweep(me)
    me.run("sweep", "s.toml", "--wait", "--only", "x=1")
    me.run("sweep", "s.toml", "--wait", "--only", "x=1", "--", "step,loss", "1,0.1", "2,0.8", "3,1")
    assert column(me) == [0.1, 0.1]


@pytest.mark.parametrize(("flags", "best"), [((), 0.5), (("--resume_with", "again"), 0.1)])
def test_a_failed_attempt_counts_only_if_the_next_goes_on_from_it(me, flags, best):
    me.write(
        "t.py",
        """
        import os, sys
        is_first = os.environ["TPYTHON_ATTEMPT"] == "1"
        loss = 0.1 if is_first else 0.5
        print("filed", loss, sep="\\n", file=open("m.csv", "a"))
        print("logged", loss)
        sys.exit(is_first)
        """,
    )
    metrics = "metrics = ['min:filed', 'min:logged']\nmetrics_from = 'm.csv'"
    me.write("s.toml", f"command = 't.py'\n{metrics}")
    me.run("sweep", "s.toml", "--wait", "--retries", "1", *flags)
    assert list(me.json("results", "s")["points"][0]["metrics"].values()) == [best, best]


def test_an_earlier_runs_file_is_not_this_runs(me):
    sweep(me)
    me.run("sweep", "s.toml", "--wait")
    me.write("w.py", "print('nothing')")
    closing = me.run("sweep", "s.toml", "--wait", "--again").stderr
    assert closing.count("job 3 and 1 more: it has written no file at runs/{name}") == 1
    assert column(me) == [None, None]


def test_from_fills_only_the_newest_run_of_each_name(me):
    sweep(me, source="")
    me.run("sweep", "s.toml", "--wait")
    me.run("sweep", "s.toml", "--wait", "--only", "x=1", "--", "loss", "0.5")
    assert column(me) == [7, 7, 7]
    assert column(me, "--from", "runs/x-{x}_*/*.csv") == [7, 0.2, 0.5]
    assert "no file at rnus/{name}" in me.refused("results", "s", "--from", "rnus/{name}", code=2)
    assert "several points" in me.refused("results", "s", "--from", "runs", code=2)
    shown = me.run("results", "s", "--from", "runs/{name}", "--metric", "Loss").stderr
    assert "no Loss for job 2 and 1 more: its files have only step, loss." in shown
    (second,) = me.project.glob("runs/x-2*")
    (second / "other.json").write_text('{"loss": 3}')
    with open(second / "huge.csv", "wb") as file:
        file.truncate(65 << 20)
    shown = me.run("results", "s", "--from", "runs/{name}").stderr
    assert re.search(r"m\.csv and .*other\.json differ", shown)
    assert "huge.csv: it is larger than the limit of 64 MiB" in shown


def test_a_running_points_file_is_read(me):
    sweep(me)
    me.write("w.py", WRITER + "    print('written', flush=True); import time; time.sleep(600)")
    me.run("sweep", "s.toml", "--only", "x=1")
    until(lambda: "written" in me.run("logs", "1", code=None).stdout)
    assert column(me) == [0.1]


def test_points_may_not_share_their_files(me):
    sweep(me, source="runs/all.csv")
    assert "Put {name} in the path" in me.refused("sweep", "s.toml", code=2)
    assert me.jobs() == []


def test_tensorboards_event_files(me):
    needs.torch()
    me.write(
        "t.py",
        """
        import sys, torch
        from torch.utils.tensorboard import SummaryWriter
        with SummaryWriter(sys.argv[1]) as writer:
            writer.add_image("sample", torch.rand(3, 400, 400))
            for step, loss in enumerate((0.9, 0.31, 0.42)):
                writer.add_scalar("val/loss", loss, step)
                writer.add_scalar("acc", step / 10, step, new_style=True)
        """,
    )
    metrics = "metrics = ['min:val/loss', 'acc']\nmetrics_from = 'runs/{name}'"
    me.run("sweep", me.write("s.toml", f"command = 't.py runs/{{name}}'\n{metrics}"), "--wait")
    expected = {"min:val/loss": 0.31, "acc": 0.2}
    assert me.json("results", "s")["points"][0]["metrics"] == expected
    (events,) = me.project.glob("runs/*/events*")
    events.write_bytes(events.read_bytes()[:-9])
    assert column(me, "--from", "runs/{name}", key="acc") == [0.1]
    # The same tpython, in an environment that lacks the extra.
    without = (
        "import sys; sys.modules['tensorboard'] = None; import tpython.__main__ as t; t.main()"
    )
    shown = me.spawn("python", "-c", without, "results", "s", "--metric", "lr", "--from", "runs/*")
    assert "pip install 'tpython[tensorboard]'" in shown.finish(None).stderr
