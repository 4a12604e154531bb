"""What the script receives, and what the printed forms do."""

import json
import os

import pytest
from bed import machines, needs
from bed.lab import AWKWARD, PROBE, probes

AFTER_THE_SCRIPT = [
    "-c",
    "x",
    "-n",
    "5",
    "--time",
    "10",
    "--log",
    "x",
    "--b",
    "64",
    "--r=16",
    "--help",
]
ORDERED = ["a.b=1", "positional", "--tag", "a", "--tag", "b", "--amp"]


def declaring(me, *declarations, name="train.py"):
    lines = [f"    if False: parser.add_argument({declaration})\n" for declaration in declarations]
    me.write(name, PROBE + "".join(lines))


@pytest.mark.parametrize("launcher", ["", "torchrun", "direct"])
def test_arguments_arrive_byte_for_byte(me, launcher):
    if launcher == "torchrun":
        needs.torch()
    args = [*AWKWARD, *AFTER_THE_SCRIPT, *ORDERED]
    flags = ["--ddp", "2", "--launcher", launcher] if launcher else []
    found = probes(me.run(*flags, "probe.py", *args).stdout)
    assert [probe["args"] for probe in found] == [args] * (2 if launcher else 1)


@pytest.mark.parametrize("shell", ["bash", "zsh"])
@pytest.mark.parametrize("ranks", [[], ["--ddp", "2", "--launcher", "direct"], ["--ddp", "2"]])
def test_the_run_and_both_printed_forms_agree(me, shell, ranks):
    needs.programs(shell)
    needs.torch()
    me.write("../.zshrc")
    words = [*ranks, "--gpus", "6", "1", "probe.py", *AWKWARD]

    def seen(result):
        return [[p[key] for key in ("args", "gpus", "cpus", "cwd")] for p in probes(result.stdout)]

    real = seen(me.run(*words))
    line = me.run("--basic", *words).stdout
    script = me.run("--taskset_debug", "--shell", shell, "--log_file", "l/og.txt", *words).stdout
    assert line.count("\n") == 1
    assert real[0][0] == AWKWARD
    assert seen(me.spawn(shell, "-c", line).finish()) == real
    (me.home / "script").write_bytes(os.fsencode(script))
    ran = me.spawn(shell, me.home / "script").finish()
    assert seen(ran) == real
    assert "/workspaces/" in probes(ran.stdout)[0]["env"]["TPYTHON_FROZEN"]
    assert len(probes(me.read("l/og.txt"))) == len(real)
    assert me.workspaces() == []


def test_printing_creates_and_reserves_nothing(me, lab):
    me.run("--basic", "probe.py")
    me.run("probe.py", "--taskset_debug")
    assert not me.state.exists()
    assert list(lab.shared.iterdir()) == []


def test_the_saved_script_repeats_the_run(me):
    first = me.probe("--taskset_scripts_dir", "scripts", "--gpus", "5", "probe.py", "a b")
    (again,) = probes(me.spawn(me.project / "scripts/job-1.sh").finish().stdout)
    assert (again["args"], again["gpus"], again["cpus"]) == (["a b"], "5", first["cpus"])


def test_the_ten_gpu_server_uses_the_static_table(me, lab):
    lab.install(machines.ten_gpus())
    line = me.run("--basic", "--gpus", "4", "train.py").stdout
    assert "CUDA_VISIBLE_DEVICES=4 " in line
    assert "OMP_NUM_THREADS=8 " in line
    assert line.endswith("taskset -c 24-31,88-95 python train.py\n")
    assert me.run("--basic").stdout.endswith("taskset -c 0-5,64-69 python\n")


@pytest.mark.parametrize(
    ("words", "args", "gpus"),
    [
        (["probe.py", "a", "--gpus", "6", "7", "--x"], ["a", "--gpus", "0", "1", "--x"], "6,7"),
        (["probe.py", "--gpus", "6,7"], ["--gpus", "0,1"], "6,7"),
        (["probe.py", "--strip_gpus", "3", "--x"], ["--x"], "3"),
        (["--gpus", "2-3", "probe.py", "--gpus", "7"], ["--gpus", "7"], "2,3"),
        (["--", "probe.py", "--gpus", "7", "--basic"], ["--gpus", "7", "--basic"], "0"),
        (["--gpus", "5", "4", "probe.py"], [], "5,4"),
        (["--gpus", "5", "4", "list.py"], ["--gpus", "0", "1"], "5,4"),
        (["--gpus=5", "--forward-gpus", "0", "list.py"], [], "5"),
        (["--gpus", "none", "list.py"], [], ""),
        (["--gpus", "1", "python", "-u", "-m", "probe", "x"], ["x"], "1"),
    ],
)
def test_gpus_reach_only_a_script_that_takes_them(me, words, args, gpus):
    declaring(me, '"--gpus", nargs="+", type=int', name="list.py")
    found = me.probe(*words)
    assert (found["args"], found["gpus"]) == (args, gpus)
    assert found["env"]["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"


def test_the_start_line_shows_each_change(me):
    declaring(me, '"--wandb", default="off"', name="TrainSSL2.py")
    start = me.run("TrainSSL2.py", "--gpus", "6").stderr.splitlines()[0]
    assert "--gpus 6 -> --gpus 0" in start
    assert "added --wandb online" in start
    assert me.probe("TrainSSL2.py", env={"WANDB_MODE": "offline"})["args"] == []
    assert me.probe("TrainSSL2.py", "--wandb=off")["args"] == ["--wandb=off"]


def test_a_script_that_counts_gpus_is_not_guessed_at(me):
    declaring(me, '"--gpus", type=int')
    message = me.refused("train.py", "--gpus", "2", code=2)
    assert "tpython --ngpus 2 train.py --gpus 2" in message
    assert me.probe("--ngpus", "2", "train.py", "--gpus", "2")["args"] == ["--gpus", "2"]


def test_a_uuid_names_a_gpu(me, lab):
    uuid = (lab.sim / "gpu/3/uuid").read_text().strip()
    assert me.probe("--gpus", uuid, "probe.py")["gpus"] == "3"


def metadata_script(me, answer, before=""):
    block = f"noise __WRITE_META_SEP____START_META__{json.dumps(answer)}__END_META__ noise"
    head = f"""
    import sys
    if "--write_metas" in sys.argv:
        {before}
        print({block!r})
        sys.exit()
    """
    me.write("train.py", head.rstrip(" ") + PROBE)


def test_metadata_names_the_log_and_adds_arguments(me):
    metadata_script(me, {"exp_name": "runs/a/", "include_in_args": {"uid": "x1", "seed": 7}})
    commit = me.commit()
    assert me.probe("train.py", "--seed", "1")["args"] == [
        "--seed",
        "7",
        "--gpus",
        "0",
        "--uid",
        "x1",
    ]
    assert '"--uid", "x1"' in me.read("runs/a/log.txt")
    assert me.read("runs/a/cur_git_sha.txt").strip() == commit
    assert "--write_metas" in me.run("--basic", "train.py").stderr
    assert "--uid x1" in me.run("--taskset_debug", "train.py").stdout


@pytest.mark.parametrize(
    ("before", "words"),
    [
        ("raise KeyError('oops')", "KeyError: 'oops'"),
        ("import time; time.sleep(600)", "did not finish"),
    ],
)
def test_a_failing_probe_starts_nothing(me, lab, before, words):
    me.settings('probe_time = "2s"')
    metadata_script(me, {}, before)
    assert words in me.refused("train.py", code=125)
    assert (me.jobs(), lab.claims(), lab.processes()) == ([], [], [])


def test_exec_runs_any_program_and_each_runs_several(me):
    assert (
        me.run("exec", "--gpus", "2", "--", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES").stdout
        == "2\n"
    )
    both = me.run(
        "exec", "--each", "until [ -e b ]; do sleep .05; done; echo a", "touch b; exit 4", code=4
    )
    assert both.stdout == "a\n"


def test_workdir_and_an_rc_file_shape_the_run(me):
    me.write("sub/probe.py", PROBE)
    me.write("../.bashrc", "export FROM_RC='a b'\n")
    found = me.probe("--workdir", "sub", "--shell", "bash", "probe.py")
    assert (found["cwd"], found["env"]["FROM_RC"]) == (str(me.project / "sub"), "a b")


def test_conda_env_asks_conda_for_the_environment(me):
    me.write(
        "bin/conda",
        '#!/bin/sh\n[ "$3" = lab ] || { echo no such env >&2; exit 1; }\nshift 3; '
        'CONDA_PREFIX=/lab exec "$@"\n',
    ).chmod(0o755)
    env = {"CONDA_EXE": str(me.project / "bin/conda")}
    assert me.probe("--conda_env", "lab", "probe.py", env=env)["env"]["CONDA_PREFIX"] == "/lab"
    assert "no such env" in me.refused("--conda_env", "other", "probe.py", env=env, code=125)


def test_torch_before_1_9_gets_the_older_launcher(me):
    me.write("torch/__init__.py")
    me.write("torch/version.py", "__version__ = '1.8.1+cu111'")
    assert "torch.distributed.launch" in me.run("--basic", "probe.py", ddp=2).stdout
    me.write("torch/version.py", "__version__ = '1.13.0'")
    assert "torch.distributed.run" in me.run("--basic", "probe.py", ddp=2).stdout
