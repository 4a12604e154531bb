"""The line of a project's README runs with `tpython` before it, as it does under torchrun."""

import json
import shlex
from contextlib import suppress

import pytest
from bed import machines, needs
from bed.lab import BIN, PROBE, probes
from hypothesis import given, settings
from hypothesis import strategies as st

from tpython.base.errors import TpythonError
from tpython.command import declared, split, torchrun

DIRECT = ("--launcher", "direct")
SAME_JOB = [
    "--ddp 4 probe.py",
    "torchrun --standalone --nproc_per_node 4 probe.py",
    "--nproc-per-node=4 probe.py",
    "python -u -m torch.distributed.run --nproc 4 --nnode=1:1 --master_port 29500 probe.py",
    "exec torchrun --nproc_per_node 4 --rdzv-backend c10d --rdzv-endpoint=node1:0 probe.py",
    "--ngpus 4 torchrun --nproc_per_node gpu probe.py",
    "--nproc_per_node auto probe.py --strip_gpus 0-3",
]
PARSER = """
    import json, torch.distributed.launch as launch
    parser = launch.get_args_parser()
    parser.parse_args, launch.get_args_parser = list, lambda: parser
    launch.parse_args([])  # Adds the old module's own flag.
    print(json.dumps({a.dest: [a.option_strings, a.nargs != 0] for a in parser._actions}))
"""


def declaring(me, declaration):
    """A probe.py that declares a flag, and still runs without a parser."""
    me.write("probe.py", f"{PROBE}    if False: {declaration}\n")


def offered(message):
    return [shlex.split(line.partition(" tpython ")[2]) for line in message.splitlines()[1:]]


def test_the_table_has_the_flags_of_torchruns_own_parser(me):
    needs.torch()
    theirs = json.loads(me.spawn("python", me.write("ask.py", PARSER)).finish().stdout)
    theirs = {name: flag for name, flag in theirs.items() if flag[0] and name != "help"}
    assert {name: takes_value for name, (_, takes_value) in theirs.items()} == {
        name: option.takes_value for name, option in torchrun.OPTIONS.items()
    }
    for name, (spellings, _) in theirs.items():
        assert {torchrun.name_of(spelled) for spelled in spellings} == {name}
    # After the word torchrun, none of tpython's flags may pass for a prefix of one of these.
    assert [name for name in split.FLAGS if torchrun.name_of(f"--{name}", abbreviated=True)] == []


PASSED = [name for name, option in torchrun.OPTIONS.items() if not option.decided]
WORD = st.text("ab1 $=,:", min_size=1, max_size=4)
ANY_FLAG = st.sampled_from([f"--{name}" for name in torchrun.OPTIONS] + ["-m", "-t", "--", "-r3"])
STARTS = ["", "torchrun", "-m torch.distributed.run", "exec torchrun"]


def split_line(words):
    return split.split_exec(words[1:]) if words[:1] == ["exec"] else split.split_launch(words)


@settings(max_examples=200)
@given(
    st.sampled_from(STARTS),
    st.dictionaries(st.sampled_from(PASSED), st.tuples(WORD, st.booleans(), st.booleans())),
    st.lists(WORD | ANY_FLAG),
)
def test_every_spelling_is_the_same_job_and_the_script_keeps_its_words(start, flags, args):
    words, passed = [*start.split(), "--nproc-per-node", "3", "--master_port=1"], []
    for name, (value, dashes, joined) in flags.items():
        spelled = f"--{name.replace('_', '-') if dashes else name}"
        if torchrun.OPTIONS[name].takes_value:
            words += [f"{spelled}={value}"] if joined else [spelled, value]
            passed.append(f"--{name}={value}")
        else:
            words.append(spelled)
            passed.append(f"--{name}")
    options = split_line([*words, "a.py", *args])
    assert list(options.pop("torchrun", ())) == passed
    assert options == {"kind": "script", "target": "a.py", "ddp": 3, "args": tuple(args)}


@settings(max_examples=300)
@given(st.sampled_from(STARTS), st.lists(WORD | ANY_FLAG | st.just("2"), max_size=6))
def test_any_line_is_split_or_refused_and_its_arguments_are_its_last_words(start, words):
    with suppress(TpythonError):
        args = list(split_line([*start.split(), *words])["args"])
        assert args == words[len(words) - len(args) :]


def test_the_spellings_plan_one_job(me, lab):
    lab.install(machines.ten_gpus())
    me.write("torch/__init__.py", "__version__ = '2.13.0'")
    me.env["CUDA_VISIBLE_DEVICES"] = "0,1,2,3"
    line, *others = (
        me.run(*words.replace("probe.py", "--basic probe.py").split()).stdout for words in SAME_JOB
    )
    assert others == [line] * 6
    assert "CUDA_VISIBLE_DEVICES=0,1,2,3 " in line
    assert "rank.sh 0-5,64-69/6-11,70-75/" in line


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("torchrun -m --nproc_per_node 2 pkg.train", {"kind": "module", "target": "pkg.train"}),
        ("exec torchrun --no-python ./run.sh", {"kind": "exec", "ranks_from": "default"}),
        ("exec env/bin/python -m torch.distributed.run a.py", {"launched_by": "env/bin/python"}),
        (
            "python_ddp2 -m torch.distributed.run --nproc_per_node=2 a.py",
            {"ddp": 2, "kind": "script"},
        ),
        ("-m torch.distributed.launch a.py", {"local_rank": True}),
        ("-m torch.distributed.launch --use_env a.py", {"local_rank": False}),
        ("torchrun --nproc_per_node 2 a.py --gpus 6 7", {"gpus": ("6", "7"), "args": ()}),
        ("exec torchrun --nproc_per_node 2 a.py --gpus 6", {"args": ("--gpus", "6")}),
        ("exec deepspeed --num_gpus=2 a.py", {"own_ranks": 2}),
        ("exec deepspeed --include localhost:2,3,5 a.py", {"own_ranks": 3}),
        ("exec accelerate launch --gpu_ids=0,1 a.py", {"own_ranks": 2}),
        ("exec uv run torchrun --nproc-per-node 4 a.py", {"own_ranks": 4, "target": "uv"}),
        ("exec env A=1 python -m torch.distributed.run --nproc_per_node=2 a.py", {"own_ranks": 2}),
        ("exec python a.py torchrun.log --num_gpus 2", {"own_ranks": None}),
        ("python -um pkg.train", {"kind": "module", "python_flags": ("-u",)}),
        ("python -um torch.distributed.run --nproc_per_node 2 a.py", {"ddp": 2, "target": "a.py"}),
        ("exec python -um torch.distributed.run --nproc_per_node 2 a.py", {"ddp": 2}),
        ("exec uv run torchrun --nproc 4 a.py", {"own_ranks": 4}),
        ("exec uv run torchrun -m --nproc 4 pkg.train", {"own_ranks": 4}),
        ("python -m accelerate.commands.launch --num_processes 2 a.py", {"own_ranks": 2}),
        ("python -m pkg.train --num_processes 2", {"own_ranks": None}),
        ("exec accelerate launch -m pkg.train --num_processes 8", {"own_ranks": None}),
        ("exec deepspeed --include localhost:2,3 --module pkg.train", {"own_ranks": 2}),
        ("exec deepspeed a.py --num_gpus 2", {"own_ranks": None}),
        ("exec accelerate launch --multi_gpu --num_processes 4 a.py", {"own_ranks": 4}),
        ("exec accelerate launch --num_processes 16 --num_machines 2 a.py", {"own_ranks": None}),
    ],
)
def test_what_a_line_means(line, expected):
    options = split_line(line.split())
    assert {name: options.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("torchrun --nnodes 2 a.py", "--nodes 2"),
        ("--nnodes=1:4 a.py", "--nodes 4"),
        ("--nnodes= a.py", "a number of nodes"),
        ("--ddp 2 torchrun --nproc_per_node 4 a.py", "as 2 and as 4"),
        ("--ddp 2 --ngpus 4 --nproc_per_node gpu a.py", "as 2 and as gpu"),
        ("--nproc_per_node cpu a.py", "gpu, auto or a whole number"),
        ("torchrun --nproc_per_node 2", "needs a script"),
        ("exec NCCL_DEBUG=INFO torchrun a.py", "NCCL_DEBUG=... tpython exec"),
        ("torchrun --rdzv x a.py", "unknown flag --rdzv"),
    ],
)
def test_a_line_that_cannot_be_meant_is_refused(line, words):
    with pytest.raises(TpythonError) as refusal:
        split_line(line.split())
    assert words in f"{refusal.value.cause} {refusal.value.fix}"


def test_a_shell_script_is_not_handed_to_python(me):
    me.write("train.sh", "torchrun train.py")
    assert "Use: tpython exec bash train.sh 4" in me.run("train.sh", "4", code=2).stderr


def test_several_nodes_under_exec_only_get_their_gpus(me):
    typed = "torchrun --nnodes 2 --nproc_per_node 4 --node_rank 1 probe.py"
    line = me.run("exec", "--basic", *typed.split()).stdout
    assert line.endswith(f" {typed}\n")
    assert "CUDA_VISIBLE_DEVICES=0,1,2,3 " in line


def test_ranks_without_a_number_follow_the_callers_variables(me):
    def ranks(*words, **env):
        return [p["gpus"] for p in probes(me.run(*DIRECT, *words, "probe.py", env=env).stdout)]

    assert ranks("--nproc_per_node", "gpu", CUDA_VISIBLE_DEVICES="6,7") == ["6,7"] * 2
    assert ranks("torchrun", PET_NPROC_PER_NODE="2") == ["0,1"] * 2
    assert ranks("torchrun") == ["0"]
    assert "--tee is torchrun's" in me.refused(*DIRECT, "--tee", "3", "probe.py", code=2)


def test_ranks_get_all_that_plain_torchrun_gives_them(me):
    needs.torch()
    (me.project / "other").symlink_to(BIN.parent)
    env = {"PYTHON_EXEC": str(me.project / "other/bin/python")}
    line = "torchrun --nproc_per_node 2 --max-restarts 2 --role x probe.py --tee 3 -m".split()
    plain = probes(me.spawn(*line, env=env).finish().stdout)
    ours = probes(me.run("exec", *line, env=env).stdout)
    assert [probe["gpus"] for probe in ours] == ["0,1"] * 2
    each_run = {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"}
    for before, after in zip(plain, ours, strict=True):
        assert (after["args"], after["python"]) == (before["args"], env["PYTHON_EXEC"])
        assert set(before["env"]) <= set(after["env"])
        changed = {name for name, value in before["env"].items() if after["env"][name] != value}
        assert changed <= each_run | {"OMP_NUM_THREADS"}
        assert len(after["env"]["TORCHELASTIC_RUN_ID"]) == len(before["env"]["TORCHELASTIC_RUN_ID"])


def test_torchruns_flags_reach_it_and_a_restart_is_no_failure(me):
    needs.torch()
    me.write(
        "once.py",
        """
        import os, sys
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        print("try", attempt, "of", os.environ["WORLD_SIZE"])
        sys.exit(attempt == "0" and os.environ["RANK"] == "1")
        """,
    )
    flags = "--nproc_per_node=2 --master_port 1 --tee 3 --log-dir logs --max-restarts 1".split()
    output = me.run("-m", "torch.distributed.run", *flags, "once.py", ddp=2).stdout
    assert sorted(line for line in output.splitlines() if "try 1" in line) == [
        f"[default{rank}]:try 1 of 2" for rank in range(2)
    ]
    assert len(list(me.project.glob("logs/*/attempt_1/*/stdout.log"))) == 2


def test_a_pods_variables_leave_one_node_and_each_rank_its_cores(me):
    needs.torch()
    pod = {
        "PET_NNODES": "2",
        "PET_NODE_RANK": "1",
        "PET_VIRTUAL_LOCAL_RANK": "1",
        "PET_MODULE": "1",
    }
    found = probes(me.run("--gpus", "0", "4", "probe.py", ddp=2, env=pod).stdout)
    assert [(p["gpus"], p["env"]["LOCAL_RANK"]) for p in found] == [("0", "0"), ("4", "0")]
    assert [p["cpus"] for p in found] == [[cpu] for cpu in machines.real_cpus()]


def test_a_script_that_reads_only_the_flag_is_told_its_rank(me):
    def args(*words):
        return [probe["args"] for probe in probes(me.run(*words, "probe.py", "a", ddp=2).stdout)]

    needs.torch()
    old = (*DIRECT, "-m", "torch.distributed.launch")
    assert args(*old) == [["--local-rank=0", "a"], ["--local-rank=1", "a"]]
    declaring(me, 'parser.add_argument("--local_rank", type=int, default=-1)')
    assert args() == [["--local_rank=0", "a"], ["--local_rank=1", "a"]]
    assert args(*old, "--use_env") == [["a"]] * 2
    assert me.probe("probe.py")["args"] == []


@pytest.mark.parametrize(
    ("source", "reads"),
    [
        ("rank = os.environ['LOCAL_RANK']", True),
        ("os.getenv('LOCAL_RANK', 0)", True),
        ("# torchrun sets 'LOCAL_RANK'", False),
        ("if 'LOCAL_RANK' not in os.environ: os.environ['LOCAL_RANK'] = str(rank)", False),
    ],
)
def test_only_a_reading_of_the_variable_counts(tmp_path, source, reads):
    (tmp_path / "a.py").write_text(f"p.add_argument('--local_rank', type=int)\n{source}\n")
    assert declared.local_rank_flags(str(tmp_path / "a.py")) == (["--local_rank"], reads)


def test_a_count_of_gpus_is_refused_with_two_lines_that_work(me):
    declaring(me, "click.option('--gpus', type=click.IntRange(min=1))")
    message = me.refused("probe.py", "a b", "--gpus", "4", "--x", code=2)
    assert me.refused("probe.py", "a b", "--gpus=4", "--x", code=2) == message
    found = [me.probe(*line) for line in offered(message)]
    assert [(probe["gpus"], probe["args"]) for probe in found] == [
        ("0,1,2,3", ["a b", "--gpus", "4", "--x"]),
        ("4", ["a b", "--x"]),
    ]
    assert me.probe("probe.py", "--gpus=1")["args"] == ["--gpus=1"]


def test_numbers_beside_an_inherited_list_are_refused_with_both_readings(me):
    env = {"CUDA_VISIBLE_DEVICES": "5,6"}
    message = me.refused("probe.py", "--gpus", "1,", env=env, code=2)
    found = [me.probe(*line, env=env) for line in offered(message)]
    assert [(p["gpus"], p["args"]) for p in found] == [(gpu, ["--gpus", "0,"]) for gpu in "61"]
    assert me.probe("probe.py", "--gpus", "6", env=env)["gpus"] == "6"


def test_ranks_that_a_shell_script_starts_on_one_gpu_are_offered_more(me):
    needs.torch()
    me.write("train.py", "import os, sys; sys.exit(os.environ['LOCAL_RANK'] == '1')")
    me.write("run.sh", "torchrun --standalone --nproc_per_node 2 train.py")
    hint = "(2 ranks shared 1 GPU: try --ngpus 2)"
    assert hint in me.run("exec", "sh", "run.sh", code=1).stderr
    assert me.job(1)["cause"].endswith(hint)
    assert "try --ngpus" not in me.run("exec", "--ngpus", "2", "sh", "run.sh", code=1).stderr
