"""Grids and lists of commands."""

import json
import shutil
import signal
import tarfile
from pathlib import Path

import pytest
from bed.lab import AWKWARD, REPOSITORY, probes, until

GRID = """\
name = "grüße"
command = ["probe.py", "--out", "results/{name}"]

[grid]
lr = [1e-4, 1e-3]
model = ["cnp", "gnp"]

[[exclude]]
model = "gnp"
lr = 0.001

[[include]]
model = "np"
lr = 1e-2

[collections.eeg.grid]
data = ["eeg"]
"""
POINT = """
    import os, sys, time
    n = sys.argv[2]
    print("point", n, "old code")
    open("ran", "a").write(n + "\\n")
    while os.path.exists(f"hang-{n}"):
        time.sleep(0.02)
    sys.exit(os.path.exists(f"fail-{n}"))
"""


def listed(me, *words):
    return [line.split(" ", 4)[4] for line in me.run("sweep", "--list", *words).stdout.splitlines()]


def points(me, count):
    me.write("point.py", POINT)
    me.write("s.toml", f"command = 'point.py'\n[grid]\nn = {list(range(count))}")


def ran(me):
    numbers = sorted(map(int, me.read("ran").split()))
    (me.project / "ran").unlink()
    return numbers


def test_the_grid_is_expanded_narrowed_and_overlaid(me):
    me.write("g.toml", GRID)
    assert listed(me, "g.toml") == [
        "--lr 1e-4 --model cnp",
        "--lr 1e-4 --model gnp",
        "--lr 1e-3 --model cnp",
        "--model np --lr 1e-2",
    ]
    assert listed(me, "g.toml", "--only", "lr=0.001", "--collection", "eeg") == [
        "--lr 1e-3 --model cnp --data eeg"
    ]
    assert listed(me, "g.toml", "--set", "lr=5", "--only", "model=np", "--", "-x") == [
        "--model np --lr 5 -x"
    ]
    me.write(
        "h.toml",
        "command = 'probe.py a b'\narg_style = 'hydra'\n[grid]\noptim.lr = [1e-3]\ndims = [[1, 2]]",
    )
    assert listed(me, "h.toml") == ["optim.lr=1e-3 'dims=[1,2]'"]
    assert not me.state.exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_file_reads_the_same_however_it_was_saved(me, encoding):
    me.write("g.toml", GRID)
    (me.project / "saved.toml").write_bytes(f"\n{GRID}".replace("\n", "\r\n").encode(encoding))
    assert (
        me.run("sweep", "saved.toml", "--list").stdout == me.run("sweep", "g.toml", "--list").stdout
    )


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.toml", GRID.encode("latin-1"), "line 1"),
        ("a.toml", b"command = 'x.py'\n[grd]", "Did you mean grid?"),
        ("a.toml", b"command = 'x.py {modle}'\n[grid]\nmodel = [1]", "Did you mean model?"),
        ("a.toml", b"command = 'x.py'\n[grid]\na = []", "one value or more"),
        ("a.toml", b"command = 'x.py'\n[grid]\na = [1]\n[[exclude]]\nb = 1", "exclude.b"),
        (
            "a.toml",
            b"command = 'x.py'\n[grid]\n"
            + b"".join(b"k%d = [1,2,3,4,5,6,7,8,9,0]\n" % n for n in range(12)),
            "1,000,000,000,000 points",
        ),
        ("a.txt", b"true\n\necho 'open\n", "line 3"),
        ("a.txt", b"# nothing\n", "no points"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(me, name, content, said):
    (me.project / name).write_bytes(content)
    assert said in me.refused("sweep", name, code=2)


def test_a_value_stays_one_argument_and_its_name_stays_in_its_folder(me):
    values = [
        *(value for value in AWKWARD if value.isascii()),
        "../../etc",
        "--basic",
        "{name}",
        "日本語",
        "中文",
    ]
    me.write(
        "v.toml",
        f"command = ['probe.py', 'out/{{name}}', '{{v}}']\n[grid]\nv = {json.dumps(values)}",
    )
    me.run("sweep", "v.toml", "--wait")
    found = [probes(Path(job["log"]).read_text())[0] for job in me.jobs()]
    assert [probe["args"][1:] for probe in found] == [[value] for value in values]
    folders = {(me.project / probe["args"][0]).resolve() for probe in found}
    assert (len(folders), {folder.parent.name for folder in folders}) == (len(values), {"out"})
    assert len({probe["file"] for probe in found}) == 1


def test_running_it_again_runs_exactly_what_is_missing(me):
    points(me, 40)
    marks = [me.write(name) for name in ("fail-11", "fail-20", "fail-39", "hang-7", "hang-30")]
    sweep = me.start("sweep", "s.toml", "--wait").wait_for("submitted")
    until(lambda: (me.project / "ran").exists() and len(me.read("ran").split()) == 40)
    me.run("kill", "8", "31")
    assert "35 succeeded, 3 failed, 2 killed" in sweep.finish(1).stderr
    assert ran(me) == list(range(40))
    for mark in marks:
        mark.unlink()
    me.write("point.py", POINT.replace("old", "new"))
    assert "code has changed" in me.run("sweep", "s.toml", "--wait").stderr
    assert ran(me) == [7, 11, 20, 30, 39]
    assert "point 11 old code" in me.log(12)
    me.run("clean", "--older_than", "0")
    assert "nothing to run" in me.run("sweep", "s.toml", "--wait").stderr
    assert me.workspaces() == []


def test_ctrl_c_stops_the_sweep_and_resume_uses_the_stored_code(me, lab):
    points(me, 4)
    hang = me.write("hang-1")
    sweep = me.start("sweep", "s.toml", "--wait", "--max_parallel", "1")
    until(lambda: (me.project / "ran").exists() and me.read("ran") == "0\n1\n")
    sweep.signal(signal.SIGINT)
    sweep.finish(-signal.SIGINT)
    assert ([job["state"] for job in me.jobs()], lab.claims()) == (
        ["succeeded"] + ["killed"] * 3,
        [],
    )
    for path in (hang, me.project / "s.toml", me.project / "ran"):
        path.unlink()
    me.write("point.py", "raise SystemExit('new')")
    assert "code has changed" in me.run("sweep", "--resume", "s", "--wait", cwd="..").stderr
    assert ran(me) == [1, 2, 3]


def test_five_failures_at_the_start_hold_the_rest(me):
    points(me, 9)
    marks = [me.write(f"fail-{n}") for n in range(9)]
    assert "4 more are held" in me.run("sweep", "s.toml", "--wait", "--gpus", "0", code=1).stderr
    assert ran(me) == list(range(5))
    assert "first five" in me.job()["reason"]
    for mark in marks:
        mark.unlink()
    me.run("sweep", "s.toml", "--wait")
    assert ran(me) == list(range(9))


def test_the_example_runs_without_a_gpu_skips_what_is_complete_and_evaluates(me, lab):
    lab.remove_gpus()
    for name in ("fit.py", "fit.toml"):
        shutil.copy(REPOSITORY / "examples" / name, me.project)
    assert "6 succeeded" in me.run("sweep", "fit.toml", "--wait").stderr
    shutil.rmtree(next(me.project.glob("results/*")))
    fresh = {"TPYTHON_HOME": str(me.home / "fresh")}
    assert "1 succeeded, 5 skipped" in me.run("sweep", "fit.toml", "--wait", env=fresh).stderr
    assert "6 succeeded" in me.run("sweep", "fit.toml", "--wait", "--", "--evaluate").stderr
    assert "error of the slope" in me.log()


def test_each_point_is_asked_for_its_own_metadata(me):
    me.write(
        "train.py",
        """
        import sys
        if "--write_metas" in sys.argv:
            answer = '{"exp_name": "runs/%s"}' % sys.argv[2]
            sys.exit(print(f"__WRITE_META_SEP____START_META__{answer}__END_META__"))
        print("today", sys.argv[2])
        """,
    )
    me.write("runs/b/code/train.py", "print('saved')")
    me.write("s.toml", "command = 'train.py'\n[grid]\nn = ['a', 'b']")
    me.run("sweep", "s.toml", "--wait")
    assert "\ntoday a\n" in me.read("runs/a/log.txt")
    assert "\nsaved\n" in me.read("runs/b/log.txt")
    assert me.workspaces() == []


def test_a_sweeps_outputs_come_back_between_its_jobs(me):
    me.write(
        "w.py",
        "import os, sys; d = __file__[:-4] + 'out'; os.makedirs(d, exist_ok=True); "
        "open(d + '/all', 'a').write(sys.argv[2])",
    )
    me.write("s.toml", "command = 'w.py'\n[grid]\nn = [1, 2, 3]")
    me.run("sweep", "s.toml", "--wait", "--max_parallel", "1")
    assert me.read("out/all") == "123"


def test_the_archive_has_all_but_ignored_files_and_secrets(me):
    points(me, 2)
    me.write(".gitignore", "local.py")
    me.write("local.py")
    me.write(".env", "hush")
    me.commit()
    path = me.run("sweep", "s.toml", "--archive", env={"API_KEY": "hush"}).stdout.splitlines()[-1]
    with tarfile.open(me.project / path) as archive:
        files = {
            member.name.partition("/")[2]: archive.extractfile(member).read() for member in archive
        }
    assert {"s.toml", "results.csv", "code/point.py"} <= set(files)
    assert (
        sum(name.startswith("logs/") for name in files)
        == files["results.csv"].count(b"succeeded")
        == 2
    )
    assert "code/local.py" not in files
    assert not any(b"hush" in content for content in files.values())


def test_other_scripts_survive_an_ascii_locale(me):
    me.write("a.txt", "echo grüße")
    me.run(
        "sweep",
        "a.txt",
        "--wait",
        env={"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
    )
    assert "\ngrüße\n" in me.log()


def test_hydra_points_that_would_share_a_folder_are_warned_of(me):
    me.write("h.toml", 'command = "probe.py"\narg_style = "hydra"\ngrid.lr = [1, 2]')
    assert "hydra.run.dir" in me.run("sweep", "h.toml", "--wait").stderr
    me.write("h.toml", me.read("h.toml").replace(".py", ".py hydra.run.dir=outputs/{name}"))
    assert "Hydra" not in me.run("sweep", "h.toml", "--wait", "--again").stderr


def test_hydra_points_get_their_own_folders_unless_a_config_names_one(me):
    me.write("train.py", "# @hydra.main(config_name='config')")
    me.write("h.toml", 'command = "train.py"\narg_style = "hydra"\ngrid.lr = [1, 2]')
    listed = me.run("sweep", "h.toml", "--list")
    folders = {line.partition("hydra.run.dir=outputs/")[2] for line in listed.stdout.splitlines()}
    assert (len(folders), listed.stderr) == (2, "")
    me.write("conf/config.yaml", "hydra:\n  run:\n    dir: runs/${lr}")
    assert "hydra.run.dir" not in me.run("sweep", "h.toml", "--list").stdout


def test_a_line_whose_script_has_changed_since_runs_the_frozen_one(me):
    me.write("train.py", "print('old')")
    me.write("lines.txt", "python train.py --lr 1\npython probe.py")
    me.run("sweep", "lines.txt", "--hold")
    me.write("train.py", "print('new')")
    me.run("release", "lines")
    me.run("wait", "lines")
    assert "old" in me.log(1).splitlines()
    assert "train.py has changed" in me.log(1)
    assert "changed" not in me.log(2)


def test_the_stored_code_can_be_run_with_new_arguments(me):
    me.write("point.py", "import sys; print('old code', *sys.argv[1:])")
    me.write("s.toml", "command = 'point.py'")
    me.run("sweep", "s.toml", "--wait")
    me.write("point.py", "print('new code')")
    me.run("sweep", "--resume", "s", "--wait", "--", "--evaluate")
    assert "old code --evaluate\n" in me.log()


def test_the_way_to_resume_includes_the_extra_arguments(me):
    me.write("s.toml", "command = 'hold.py'")
    sweep = me.start("sweep", "s.toml", "--wait", "--", "a b").wait_for("submitted")
    me.reaches(1, "running")
    sweep.signal(signal.SIGINT)
    assert "`tpython sweep --resume s -- 'a b'`" in sweep.finish(-signal.SIGINT).stderr


def test_a_rerun_of_a_point_shows_others_only_the_sweeps_name(me):
    me.write("s.toml", "command = 'probe.py'\ngrid.idea = ['hush']")
    me.run("sweep", "s.toml", "--wait")
    me.run("rerun", "last", "--wait")
    assert me.job()["name"] == "s"
