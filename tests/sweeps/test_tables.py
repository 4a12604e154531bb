"""A sweep's table: its means, its forms, and what tells its rows apart."""

import csv
import io
import json
import re
import shutil

import pytest
from markdown_it import MarkdownIt

from tpython.cli import paper_tables
from tpython.sweeps.groups import Spread

TRAIN = """
    import sys
    lr, seed = float(sys.argv[2]), int(sys.argv[4])
    for loss in (9, lr * seed, 8):
        print(f"loss={loss}")
    sys.exit(lr == 2 and seed > 1)
"""
REPEATED = (
    "command = 't.py'\nmetrics = ['min:loss']\n[grid]\nlr = [1, 2]\n[repeat]\nseed = [1, 2, 3]"
)
TEXTS = [
    *("a|b", "[x](y)", "*a* _b_ c_d", "`a`", "<b>&amp;", "\\input{x}", "100% $5 #1 ~^", "--x"),
    *("\"a\" 'b'", "=1+1", "é α 中", "a\\"),  # noqa: RUF001
]


@pytest.fixture
def repeated(me):
    me.write("t.py", TRAIN)
    me.write("s.toml", REPEATED)
    return me.run("sweep", "s.toml", "--wait", code=1).stdout


def test_the_mean_counts_only_successes_and_closes_the_sweep(me, repeated):
    assert repeated.split() == "lr n min:loss 1 3 2.0 ± 1.0 2 1 2".split()
    assert me.run("results", "s", "--mean_over", "seed").stdout == repeated
    answer = me.json("results", "s", "--mean_over", "seed", "--sort", "lr", "--descending")
    assert [(g["values"], g["jobs"], g["metrics"]["min:loss"]) for g in answer["groups"]] == [
        ({"lr": "2"}, [4], {"mean": 2, "std": None, "n": 1}),
        ({"lr": "1"}, [1, 2, 3], {"mean": 2, "std": 1, "n": 3}),
    ]
    assert len(answer["points"]) == 6
    assert me.run("results", "s", "--mean_over", "seed", "--csv").stdout.split() == [
        "lr,min:loss_mean,min:loss_std,min:loss_n",
        "1,2.0,1.0,3",
        "2,2.0,,1",
    ]
    assert "Did you mean seed?" in me.refused("results", "s", "--mean_over", "sed", code=2)
    assert "no group" in me.refused("results", "s", "--metric", "a=b", code=2)
    assert "exclude each other" in me.refused("results", "s", "--latex", "--csv", code=2)
    for order in ((), ("--descending",)):
        rows = me.json("results", "s", "--sort", "min:loss", *order)["points"]
        assert [row["state"] for row in rows] == 4 * ["succeeded"] + 2 * ["failed"]
    drawn = me.run("results", "s", "--plot", "--mean_over", "seed").stdout
    assert re.fullmatch(r"(?s)loss\n.*9\.0.*2\.0.*\n\* lr=1\no lr=2\n", drawn)


def test_other_code_and_other_arguments_are_shown(me, repeated):
    assert not re.search("CODE|ARGS", me.run("results", "s").stdout)
    me.write("t.py", TRAIN.replace("lr == 2 and seed > 1", "0"))
    assert re.search(r"\n2 +mixed: \w+ \w+ +3 ", me.run("sweep", "s.toml", "--wait").stdout)
    me.run("sweep", "s.toml", "--wait", "--only", "lr=1", "--only", "seed=1", "--", "--short")
    assert re.search(r"ARGS +CODE", me.run("results", "s").stdout)
    answer = me.json("results", "s", "--mean_over", "seed")
    old, new = answer["points"][0]["code"], answer["points"][-1]["code"]
    assert old != new
    assert [(p["code"], p["extra_args"]) for p in answer["points"]] == [
        *4 * [(old, [])],
        *2 * [(new, [])],
        (new, ["--short"]),
    ]
    assert [len(group["jobs"]) for group in answer["groups"]] == [3, 3, 1]


def test_a_mean_says_what_it_leaves_out_and_joins_no_plain_jobs(me):
    me.write("t.py", "print('loss=1')")
    me.write("s.toml", "command = 't.py'\nmetrics = ['loss']\nrepeat.seed = [1, 2]")
    me.run("sweep", "s.toml", "--wait")
    me.write("s.toml", me.read("s.toml").replace("t.py", "t.py --more"))
    me.run("sweep", "s.toml", "--wait", "--only", "seed=1")
    assert "out of date: 1 run" in me.run("results", "s", "--mean_over", "seed").stderr
    me.run("--name", "one", "t.py")
    me.run("--name", "other", "t.py")
    groups = me.json("results", "s", "one", "other", "--mean_over", "seed")["groups"]
    assert [group["jobs"] for group in groups] == [[3], [4], [5]]


def test_collections_are_not_averaged_together(me):
    me.write("t.py", TRAIN)
    me.write("s.toml", f"{REPEATED}\n[collections.long]\ncommand = 't.py --lr 3 --seed 1'")
    for flags in ((), ("--collection", "long")):
        me.run("sweep", "s.toml", "--wait", "--only", "lr=1", *flags)
    shown = me.run("results", "s", "--mean_over", "seed").stdout
    assert shown.split() == "lr SWEEP n min:loss 1 s 3 2.0 ± 1.0 1 s/long 3 3 ± 0".split()


def test_a_narrow_terminal_loses_no_metric_and_no_difference(me):
    names = [f"validation_metric_{letter}" for letter in "abcd"]
    me.write("t.py", f"for name in {names}: print(name, 0.123456)")
    me.write("s.toml", f"command = 't.py'\nmetrics = {names}\n[grid]\nnet = 'big'\nlr = [11, 22]")
    me.run("sweep", "s.toml", "--wait")
    shown = me.run("results", "s", "--sort", names[3], env={"COLUMNS": "80"})
    assert shown.stdout.split()[:7] == ["ID", "lr", "STATE", *names]
    assert shown.stdout.count("0.123456") == 8
    assert "no room for net, TIME." in shown.stderr


def test_an_unclear_line_is_shown_once_and_an_earlier_attempt_does_not_count(me):
    first_time = (
        "import os\nif not os.path.exists('x'): open('x', 'w'); print('fid=1 acc=1'); 1 / 0"
    )
    me.write("t.py", f"{first_time}\nprint('acc: 100.0 ( 40.0)')")
    me.write("s.toml", "command = 't.py'\nmetrics = ['fid', 'min:fid', 'acc']\n[grid]\nx = [1, 2]")
    closing = me.run("sweep", "s.toml", "--wait", "--retries", "1", "--max_parallel", "1").stderr
    assert closing.count("acc: 100.0 ( 40.0)") == 1
    assert set(me.json("results", "s")["points"][0]["metrics"].values()) == {None}
    pasted = re.search("--metric .*", closing)[0]
    answer = me.spawn("bash", "-c", f"tpython results s --json {pasted}").finish().stdout
    assert [point["metrics"]["acc"] for point in json.loads(answer)["points"]] == [40, 40]


def test_points_that_wrote_one_log_together_have_no_number(me):
    both = "import os, sys\nopen(sys.argv[2], 'w')\nwhile not {'1', '2'} <= {*os.listdir()}: pass"
    me.write("t.py", f"{both}\nprint('score', sys.argv[2])")
    me.write("s.toml", "command = 't.py'\nmetrics = ['score']\n[grid]\nx = [1, 2]")
    assert "other jobs wrote" in me.run("sweep", "s.toml", "--wait", "--log_file", "all").stderr
    assert [point["metrics"]["score"] for point in me.json("results", "s")["points"]] == [None] * 2


def test_users_text_stays_text(me):
    me.write("t.py", "print('a_b%=1')")
    me.write("s.toml", f"command = 't.py'\nmetrics = ['a_b%']\n[grid]\nx = {json.dumps(TEXTS)}")
    me.run("sweep", "s.toml", "--wait")
    parsed = MarkdownIt().enable("table").parse(me.run("results", "s", "--markdown").stdout)
    cells = [token.children for token in parsed if token.type == "inline"]
    assert [(cell.type, cell.content) for (cell,) in cells[::2]] == [
        ("text", text) for text in ["x", *TEXTS]
    ]
    rows = csv.DictReader(io.StringIO(me.run("results", "s", "--csv").stdout))
    assert [row["x"] for row in rows] == [f"'{t}" if t[0] in "=-" else t for t in TEXTS]
    table = me.run("results", "s", "--latex").stdout
    assert "x & a\\_b\\% \\\\\n\\midrule" in table
    assert "\\textbackslash{}input\\{x\\} & 1 \\\\" in table


def test_the_latex_table_compiles(me):
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex")
    every = [chr(code) for code in (*range(1, 0x250), *range(0x391, 0x3CA))]
    rows = [["a", "b"], *([text, "1.0 ± 0.1"] for text in [*TEXTS, "[1]", "*", "".join(every)])]
    start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    me.write("t.tex", f"{start}\n{paper_tables.latex(rows, [False, True])}\n\\end{{document}}")
    me.spawn("pdflatex", "-halt-on-error", "-no-shell-escape", "t.tex").finish()
    assert (me.project / "t.pdf").stat().st_size


@pytest.mark.parametrize(
    ("mean", "std", "shown"),
    [
        (0.12345, 0.00678, "0.1235 ± 0.0068"),
        (1234.5, 120.0, "1234 ± 120"),
        (3e-9, 1e-10, "3e-09 ± 1e-10"),
    ],
)
def test_a_mean_has_the_digits_that_its_deviation_allows(mean, std, shown):
    assert Spread(mean, std, 3).show() == shown
