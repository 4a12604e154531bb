"""When a point's success still counts, and which runs a sweep's name stands for."""

import csv
import io
import json
import random
import tarfile

import pytest
from bed import needs
from bed.releases import store_v1, store_v2

TRAIN = """
    import os, sys
    open(os.path.expanduser("~/ran"), "a").write(" ".join(sys.argv[1:]) + "\\n")
    print("loss=1")
    sys.exit("typo" in sys.argv)
"""


@pytest.fixture(autouse=True)
def train(me):
    me.write("train.py", TRAIN)


def sweep(me, *words, **options):
    """The arguments of each point that ran."""
    (ran := me.home / "ran").write_text("")
    me.run("sweep", "--wait", *words, **options)
    return sorted(ran.read_text().splitlines())


def test_another_command_runs_the_points_again_and_says_why(me):
    me.write("s.toml", "command = 'train.py --epochs 1'\ngrid.a = [1, 2]\ngrid.b = [3]")
    assert len(sweep(me, "s.toml")) == 2
    me.write("s.toml", "command = 'train.py --epochs 1'\ngrid.b = [3]\ngrid.a = [2, 1]")
    assert sweep(me, "s.toml") == []
    me.write("s.toml", me.read("s.toml").replace("epochs 1", "epochs 100"))
    assert "the command has changed, so 2 points" in me.run("sweep", "s.toml", "--wait").stderr
    assert sweep(me, "s.toml") == []


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("s.toml", "command = 'train.py --config ../run.yaml'"),
        ("s.toml", "command = 'exec python train.py cfg=../run.yaml'"),
        ("s.txt", "python train.py '../run.yaml' > all.json"),
    ],
)
def test_a_named_config_counts_and_the_script_does_not(me, name, content):
    me.write(name, content)
    me.write("../run.yaml", "a: 1")
    assert len(sweep(me, name)) == 1
    me.write("train.py", f"{TRAIN}    # mended")
    me.write("../run.yaml", "a: 1")
    assert sweep(me, name) == []
    me.write("../run.yaml", "a: 2")
    assert len(sweep(me, name)) == 1


def test_a_named_file_that_the_points_write_is_no_config(me):
    me.write(
        "train.py",
        f"import os; open('best.json', 'w').write(str(os.getpid()))\n{TRAIN[1:]}".replace(
            "\n    ", "\n"
        ),
    )
    me.write("best.json", "0")
    me.write("s.toml", "command = 'train.py --track best.json'\ngrid.a = [1, 2]")
    assert len(sweep(me, "s.toml")) == 2
    assert sweep(me, "s.toml") == []


def test_a_changed_point_is_not_asked_whether_it_is_complete(me):
    me.write(
        "point.py",
        """
        import os, sys
        if "--done" in sys.argv:
            sys.exit(not os.path.exists("weights"))
        open("weights", "w")
        sys.exit(os.path.exists("fail"))
        """,
    )
    me.write("s.toml", "command = 'point.py 1'\ncompleted_flag = '--done'")
    me.run("sweep", "s.toml", "--wait")
    me.write("s.toml", "command = 'point.py 100'\ncompleted_flag = '--done'")
    fail = me.write("fail")
    me.run("sweep", "s.toml", "--wait", code=1)
    fail.unlink()
    assert "1 succeeded" in me.run("sweep", "s.toml", "--wait").stderr


def test_unfinished_points_of_another_command_are_not_taken_for_this_one(me):
    me.write("s.toml", "command = 'train.py 1'")
    me.run("sweep", "s.toml", "--hold")
    me.write("s.toml", "command = 'train.py 100'")
    assert "tpython kill s" in me.refused("sweep", "s.toml", code=2)
    me.run("kill", "s")
    assert sweep(me, "s.toml") == ["100"]


def test_a_second_folders_file_needs_a_name_of_its_own(me):
    for data in ("cifar", "imagenet"):
        me.write(f"{data}/sweep.toml", f"command = 'train.py {data}'")
    sweep(me, "cifar/sweep.toml")
    assert 'name = "' in me.refused("sweep", "imagenet/sweep.toml", code=2)
    (me.project / "cifar").rename(me.project / "moved")
    assert sweep(me, "moved/sweep.toml") == []
    me.write("imagenet/sweep.toml", "name = 'big'\ncommand = 'train.py imagenet'")
    assert sweep(me, "imagenet/sweep.toml") == ["imagenet"]


def test_the_archive_has_each_rows_code(me):
    me.write("model.py", "first")
    me.write("s.toml", "command = 'train.py'\ngrid.a = [1]")
    sweep(me, "s.toml")
    me.write("s.toml", "command = 'train.py'\ngrid.a = [1, 2]")
    sweep(me, "s.toml")
    me.run("clean", "--older_than", "0")
    me.write("model.py", "second")
    path = me.run("sweep", "s.toml", "--set", "a=1", "--set", "a=2", "--set", "a=3", "--archive")
    with tarfile.open(me.project / path.stdout.splitlines()[-1]) as archive:
        files = {m.name.partition("/")[2]: archive.extractfile(m).read().decode() for m in archive}
    codes = [row["code"] for row in csv.DictReader(io.StringIO(files["results.csv"]))]
    assert [files[f"code/{code}/model.py"] for code in codes] == ["first", "first", "second"]
    assert codes[0] == codes[1]


def test_a_run_with_extra_arguments_is_repeated_once_its_point_has_run_again(me):
    me.write("s.toml", "command = 'train.py'\ngrid.a = [1, 2]")
    sweep(me, "s.toml")
    assert len(sweep(me, "s.toml", "--", "-e")) == 2
    sweep(me, "s.toml", "--again", "--only", "a=2")
    assert sweep(me, "s.toml", "--", "-e") == ["--a 2 -e"]


def test_cleaned_points_stay_done_until_they_change(me):
    me.write("s.toml", "command = 'train.py 1'\ngrid.a = ['ok', 'typo']")
    sweep(me, "s.toml", code=1)
    me.run("clean", "--older_than", "0")
    assert sweep(me, "s.toml", code=1) == ["1 --a typo"]
    me.write("s.toml", "command = 'train.py 2'\ngrid.a = ['ok']")
    assert sweep(me, "s.toml") == ["2 --a ok"]


def test_wait_and_after_judge_the_points_that_the_file_has_now(me):
    me.write("s.toml", "command = 'train.py'\ngrid.a = ['ok', 'typo']")
    sweep(me, "s.toml", code=1)
    sweep(me, "s.toml", "--only", "a=ok")
    me.run("wait", "s", code=1)
    me.write("s.toml", "command = 'train.py'\ngrid.a = ['ok', 'type']")
    assert sweep(me, "s.toml") == ["--a type"]
    me.run("wait", "s")
    me.run("--after", "s", "--wait", "train.py")
    assert sweep(me, "--resume", "s") == []


def test_on_other_servers_too(me, servers):
    me.write("run.yaml", "a: 1")
    me.write("s.toml", "command = 'train.py run.yaml'\ngrid.a = ['ok', 'typo']")
    me.run("sweep", "s.toml", "--host", "s1", "--wait", code=1)
    me.write("s.toml", "command = 'train.py run.yaml'\ngrid.a = ['ok']")
    assert "nothing to run" in me.run("sweep", "s.toml", "--host", "s1").stderr
    me.run("wait", "s")
    me.write("run.yaml", "a: 2")
    said = me.run("sweep", "s.toml", "--host", "s1", "--wait").stderr
    assert (said.count("run.yaml has changed"), "1 point submitted" in said) == (1, True)
    assert "nothing to run" in me.run("sweep", "s.toml", "--host", "s1").stderr
    me.write("e.toml", "command = 'train.py'\nlaunch.env = ['B=1']")
    for value, said in (("1", "1 point submitted"), ("1", "nothing to"), ("2", "--env A has")):
        words = ("e.toml", "--host", "s1", "--wait", "--env", f"A={value}")
        assert said in me.run("sweep", *words).stderr


@pytest.mark.parametrize("cleaned", [False, True])
@pytest.mark.parametrize("store", [store_v1, store_v2])
def test_an_earlier_releases_success_counts_for_the_same_command(me, store, cleaned):
    store(me)
    (path,) = me.state.glob("sweeps/*.json")
    content = json.loads(path.read_text())["runs"][""]["text"]
    if cleaned:
        path.write_text(path.read_text().replace('": 2, ', '": 0, '))
    me.write("s.toml", content)
    assert "1 already succeeded" in me.run("sweep", "s.toml", "--wait", code=None).stderr
    name = json.loads(path.read_text())["name"]
    ids = [point["id"] for point in me.json("results", name)["points"]]
    assert ids.count(None) == cleaned
    assert min(filter(None, ids)) > 0
    assert "-1" not in me.run("results", name).stdout.split()
    me.write("s.toml", content.replace("point.py", "point.py --more"))
    assert "2 points submitted" in me.run("sweep", "s.toml", "--hold").stderr


@pytest.mark.parametrize(("edit", "said"), [(False, "nothing to run"), (True, "run.yaml has")])
def test_an_earlier_releases_success_counts_for_the_same_config(me, edit, said):
    store_v2(me)
    record = me.record(2)
    record["request"]["args"].insert(0, "run.yaml")
    (me.state / "jobs/2/job.json").write_text(json.dumps(record))
    (frozen,) = me.state.glob("snapshots/*/code/run.yaml")
    me.write("run.yaml", "a: 9" if edit else frozen.read_text())
    me.write("s.toml", "command = 'point.py run.yaml'\ngrid.x = [1]")
    assert said in me.run("sweep", "s.toml", "--hold").stderr


def test_an_earlier_releases_success_with_torchruns_line_counts(me):
    store_v2(me)
    record, args = me.record(2), ["--nproc_per_node", "2", "point.py"]
    request = record["request"]
    request |= {"kind": "exec", "target": "torchrun", "args": args + request["args"]}
    (me.state / "jobs/2/job.json").write_text(json.dumps(record))
    me.write("s.toml", f"command = 'exec torchrun {' '.join(args)}'\ngrid.x = [1]")
    assert "nothing to run" in me.run("sweep", "s.toml", "--hold").stderr


def listed(me, *words):
    result = me.run("sweep", "--list", *words)
    return [line.removeprefix("tpython train.py").strip() for line in result.stdout.splitlines()]


def test_repeat_runs_every_point_for_each_value(me):
    me.write(
        "s.toml",
        """
        command = "train.py"
        samples = 2
        random.lr = { uniform = [0, 1] }
        include = [{ lr = 5 }]
        repeat.seed = [1, 2, 3]
        """,
    )
    pairs = [line.split()[1::2] for line in listed(me, "s.toml")]
    rates = list(dict.fromkeys(rate for rate, _ in pairs))
    assert (len(rates), pairs) == (3, [[rate, seed] for rate in rates for seed in "123"])
    assert listed(me, "s.toml", "--set", "seed=7") == [f"--lr {rate} --seed 7" for rate in rates]
    me.write("s.toml", "command = 'train.py'\ngrid.seed = [1]\nrepeat.seed = [1]")
    assert "[repeat]" in me.refused("sweep", "s.toml", code=2)


def test_a_sweep_without_a_file(me):
    sets = ("--set", "lr=1", "--set", "lr=2", "--set", "b=x y")
    assert sweep(me, "train.py", *sets) == ["--lr 1 --b x y", "--lr 2 --b x y"]
    assert sweep(me, "train.py", *sets[4:], *sets[:4]) == []
    assert len(me.json("jobs", "train")["jobs"]) == 2
    named = ("--name", 'a "b"', "--arg_style", "hydra")
    assert sweep(me, "train.py", *sets[:2], *named) == ["lr=1"]
    assert sweep(me, "--resume", 'a "b"', "--again") == ["lr=1"]
    assert "--set" in me.refused("sweep", "train.py", code=2)
    assert "hydra" in me.refused("sweep", "train.py", *sets, "--arg_style", "x", code=2)
    me.write("other/train.py")
    assert "--name" in me.refused("sweep", "other/train.py", *sets, code=2)


def test_a_value_with_a_comma_is_one_value_with_a_note(me):
    result = me.run("sweep", "train.py", "--list", "--set", "lr=1e-3,1e-2", "--set", "d=[1,2]")
    assert result.stdout == "tpython train.py --lr 1e-3,1e-2 --d '[1,2]'\n"
    assert result.stderr.endswith(": --set lr=1e-3 --set lr=1e-2\n")


def test_a_flag_is_switched_on_and_off_by_a_list(me):
    me.write("s.toml", "command = 'train.py {amp}'\ngrid.amp = [['--amp'], []]")
    assert listed(me, "s.toml") == ["--amp", ""]


@pytest.mark.parametrize("line", ["python train.py &", "python train.py > log 2>&1 & # first"])
def test_a_line_that_ends_in_the_background_is_refused(me, line):
    me.write("s.txt", line)
    assert "Remove the &" in me.refused("sweep", "s.txt", code=2)


@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_a_line_fails_if_any_part_of_its_pipe_does(me, shell):
    needs.programs(shell)
    lines = {
        "python train.py typo | tee log": "failed",
        "python train.py typo | head": "failed",
        "yes | python train.py typo": "failed",
        "python train.py typo | tee log && true": "failed",
        "true | sh -c 'kill -PIPE $$'": "failed",
        "python train.py | cat": "succeeded",
        "cd . && seq 9999999 | python train.py # It reads little.": "succeeded",
        "yes | true && python train.py next": "succeeded",
    }
    me.write("s.txt", "\n".join(lines))
    assert "next" in sweep(me, "s.txt", "--shell", shell, code=1)
    assert [job["state"] for job in me.jobs()] == list(lines.values())


@pytest.mark.parametrize("in_file", [False, True])
def test_another_value_of_env_runs_the_points_again(me, in_file):
    def run(*words):
        me.write(
            "s.toml", f"command = 'train.py'\nlaunch.env = {list(words) if in_file else ['A=1']}"
        )
        return len(sweep(me, "s.toml", *(() if in_file else (f"--env={word}" for word in words))))

    assert [run("EPOCHS=1"), run("EPOCHS=1"), run("EPOCHS=9")] == [1, 0, 1]
    assert sweep(me, "--resume", "s", "--env", "EPOCHS=5") == []
    assert len(sweep(me, "--resume", "s", "--again")) == 1
    assert run("EPOCHS=2") == 1


def test_an_edit_of_the_sweeps_file_is_no_change_of_code(me):
    me.write("s.toml", "command = 'train.py'\ngrid.a = [1]")
    sweep(me, "s.toml")
    me.write("s.toml", "command = 'train.py'\ngrid.a = [1, 2]")
    assert "code has changed" not in me.run("sweep", "s.toml", "--wait").stderr


# Its score spells out all that it ran with, a digit for each.
SCORING = """
    import os, sys
    from model import CODE
    command, config, _, value, *extra = sys.argv[1:]
    open(os.path.expanduser("~/ran"), "a").write(value + "\\n")
    print(f"score={command}{os.getcwd()[-1]}{open(config).read()}{CODE}{value}{len(extra)}")
"""
CHANGES = ["command", "folder", "config", "code", "values", "extra", "clean", "nothing"]


@pytest.mark.parametrize("seed", range(3))
def test_after_each_change_the_right_points_run_and_the_table_is_true(me, seed):
    chance = random.Random(seed)
    now = dict.fromkeys(["command", "folder", "config", "code"], 1)
    values, rows = ["1", "2"], {}  # By value and extra arguments: score, code and being outdated.
    me.write("train.py", SCORING)
    me.commit()
    for change in ["nothing", *chance.sample(CHANGES, len(CHANGES)), "nothing"]:
        extra = ("-e",) if change == "extra" else ()
        if change in now:
            now[change] += 1
        elif change == "values":
            values = [chance.choice(values), "3"]
        elif change == "clean":
            me.run("clean", "--older_than", "0")
        chosen = [chance.choice(values)] if rows and chance.random() < 0.4 else values
        # Within one second, Python tells a file from its cached form only by its size.
        me.write("model.py", f"CODE = {now['code']}" + "\n" * now["code"])
        me.write("../run.yaml", str(now["config"]))
        folder = me.write(f"folder{now['folder']}/.keep").parent
        command = f"../train.py {now['command']} ../../run.yaml"
        me.write("s.toml", f"command = '{command}'\nmetrics = ['score']\ngrid.a = {values}")
        only = [word for value in chosen for word in ("--only", f"a={value}")]

        inputs = f"{now['command']}{now['folder']}{now['config']}"
        due = [v for v in chosen if not rows.get((v, extra), [""])[0].startswith(inputs)]
        assert sweep(me, "s.toml", "--workdir", folder, *only, "--", *extra) == sorted(due), change
        for (value, its_extra), row in rows.items():
            row[2] |= not row[0].startswith(inputs) or (its_extra > extra and value in due)
        for value in due:
            rows[value, extra] = [f"{inputs}{now['code']}{value}{len(extra)}", now["code"], False]

        table = {
            (p["values"]["a"], tuple(p["extra_args"])): p for p in me.json("results", "s")["points"]
        }
        said = {
            key: (p["metrics"]["score"], p.get("out_of_date", False)) for key, p in table.items()
        }
        assert said == {key: (int(row[0]), row[2]) for key, row in rows.items()}, change
        codes = {(table[key]["code"], row[1]) for key, row in rows.items()}
        assert len(codes) == len(dict(codes)) == len({code for _, code in codes})
