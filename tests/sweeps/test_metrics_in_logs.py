"""A log gives the right number or none."""

import math
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpython.base.errors import TpythonError
from tpython.sweeps import metrics

UNCLEAR = "none, and the line is shown"


def read(log, word="loss"):
    try:
        return metrics.in_log([log.encode()], metrics.parse([word])[0])
    except metrics.UnclearError:
        return UNCLEAR


@pytest.mark.parametrize(
    "line",
    [
        *("loss=0.31", "loss: 0.31", "{'loss': 0.31}", "loss 3.1e-1", '"loss":"0.31","a":1'),
        *("loss = tensor(0.31,", "│ loss │ .31 │", "loss: [0.31]", "loss: tensor([[0.31]])"),
        *("loss=0.31,acc=2", "the loss: 0.31.", "(loss=0.31)", "loss=np.float32(0.31)"),
        *("loss: 0.31%", "\x1b[1mloss\x1b[0m: 0.31", "loss=7\rloss=0.31", "loss 0.31 (best 0.2)"),
        "loss=0.31\nval_loss=2 train/loss=3 --loss 4 loss2 loss_x=5\nloss information",
        "loss=0.31\ntpython: job 1; arguments: loss=2",
        'loss=0.31\n  File "a.py", line 1\n    loss = 1 / 0',
        "loss=0.31\n│ ❱ 12 │   loss = 0        │",
        "loss=0.31\na.py:3: UserWarning: sizes differ\n  loss = mse(a, b)",
        "loss=0.31\nsaved to out/epoch=3-loss=0.20.ckpt",
        "loss 0.31\nSaving samples for loss: 100%",
        "loss 0.31\nloss:  45%|████▌     | 45/100 [00:03<00:04]\nloss: 100%|██████████| 100/100",
        "loss 0.31\nloss: 12it [00:03,  3.9it/s]\nloss ━━━━━━━━ 100% 0:00:00",
        "loss 0.31\nloss: 100% |████| 9/9\nloss 100% (9 of 9) |####|\nloss: 100% [====>]",
        "loss 0.31\nSaving samples for loss: 100% done",
        *(
            "loss [0.31]",
            "Loading done, loss: 0.31%",
            "loss 0.31 steps 900",
            "loss=0.31 - 2s/epoch",
        ),
        *("loss: 0.31 samples/s: 9", "loss 0.31 min 0.4 max 7", "loss: 0.31 x=2"),
        *("Results for config (lr=0.1, loss=0.31)", "Results with args: lr=0.1 loss=0.31"),
        "Namespace(lr=0.1) loss=0.31",
        "config:\n  lr: 0.1\nloss: 0.31",
        "Results for this config:\n  loss: 0.31",
    ],
)
def test_the_last_plain_number_is_taken(line):
    assert read(f"loss=0.9\n{line}\n") == 0.31
    assert read(f"loss=0.9\n{line}\n", "min:loss") == 0.31


@pytest.mark.parametrize(
    "value",
    [
        *("100.000 ( 40.000)", "9912/10000 (99%)", "1.2M", "1.2 M", "0:01:04", "0,31", "1.2.3"),
        *("[0.3, 0.4]", "0.3 0.4", "0.3 +/- 0.1", "0.3 -> 0.2", "3 / 4", "12ms", "1e", "0x1f"),
        *("100.0 (avg: 40.0)", "0.3 => 0.2", "0.3 --> 0.2", "0.3 to 0.2", "0.3 - 0.4", "0.3; 0.4"),
        *("0.3 + 0.2 = 0.5", "1.2 x 10^-3", "1.2 million", "1 day, 2:03:04", "1 min 30 s"),
        *("", "high", "0.3, val loss: 0.4"),
    ],
)
def test_what_is_not_one_number_hides_the_older_value(value):
    assert read(f"loss=0.9\nloss: {value}\n") == UNCLEAR
    assert read(f"loss: {value}\nloss=0.9\n", "min:loss") == UNCLEAR


@pytest.mark.parametrize(
    "log",
    [
        *("loss=0.9\nloss: None", "loss=0.9\nloss=nan", "loss=1e300", "loss\n3"),
        "Namespace(lr=0.1, sizes=(1, 2), loss=3, seed=0)",
        "args: {'lr': 0.1, 'loss': 3}",
        "TrainingArguments(\nlr=0.1,\nloss=3,\n)",
        "Config:\n  lr: 0.1\n  model:\n    loss: 3",
        "------ arguments ------\n  lr: 0.1\n  loss: 3",
        *("+ python train.py loss=3", "loss 0.9\nloss None", "Overriding: loss = 3"),
        *("[INFO] Arguments: lr=0.1, loss=3", "argv: ['t.py', 'loss=3']", "Options: {'loss': 3}"),
    ],
)
def test_no_result_is_no_number(log):
    assert read(log) is None


@pytest.mark.parametrize("line", ["Computing FID 50000 samples", "FID: 50 epochs without gain"])
def test_a_count_of_something_else_is_not_the_metric(line):
    assert read(f"FID 12.3\n{line}\n", "FID") == read(f"FID 12.3\n{line}\n", "max:FID") == UNCLEAR


@pytest.mark.parametrize("line", ["Evaluating FID: 100%", "[3] validating with FID:  45%"])
def test_what_may_be_progress_is_not_the_metric(line):
    assert read(f"FID 12.3\n{line}\n", "FID") == read(f"FID 12.3\n{line}\n", "max:FID") == UNCLEAR


@pytest.mark.parametrize(
    ("train", "other"),
    [
        ("train acc {}", "val acc {}"),
        ("Train: [3/9] loss: 2 acc: {}", "Test: loss: 3, acc: {}, lr: 1"),
        ("| INFO | train | epoch 3 | acc {} |", "| INFO | valid | epoch 3 | acc {} |"),
        ("Training {{'acc': {}}}", "Training paused. Evaluation {{'acc': {}}}"),
    ],
)
@pytest.mark.parametrize("in_one_block", [True, False])
def test_the_best_value_is_not_taken_across_splits(train, other, in_one_block):
    blocks = [f"{other.format(0.7)}\n{other.format(0.6)}\n", f"{train.format(0.99)}\n"]
    log = "".join(blocks)
    with pytest.raises(metrics.UnclearError, match="and for train") as raised:
        metrics.in_log(
            map(str.encode, [log] if in_one_block else blocks), *metrics.parse(["max:acc"])
        )
    assert read(log, shlex.split(str(raised.value).rpartition("--metric")[2])[0]) == 0.7


@pytest.mark.parametrize(
    "log",
    [
        "train loss 2\nval acc 0.7\ntest loss 3\nVal acc 0.6",
        "train loss 2, val acc 0.7\nTraining is over. Validation acc 0.6",
        "val acc 0.7\ntrain_acc 0.9\nsaved runs/test/1 with acc 0.6",
    ],
)
def test_one_split_gives_its_best_value(log):
    assert read(log, "max:acc") == 0.7


# Written in the manner of each trainer, with made-up numbers. Model-labelled.
TRAINERS = {
    "lightning": (
        "Epoch 7: 100%|██████████| 430/430 [00:09<00:00, 44.1it/s, v_num=2, val_loss=0.217]\n"
        "Epoch 7, global step 3440: 'val_loss' reached 0.19000 (best 0.19000)\n"
        "1.4 M     Trainable params\n┃  Test metric  ┃  DataLoader 0  ┃\n│  test/acc  │  0.9375  │",
        {"val_loss": 0.217, "test/acc": 0.9375, "acc": None, "params": None},
    ),
    "transformers": (
        "{'loss': 1.41, 'grad_norm': 2.5, 'learning_rate': 3e-05, 'epoch': 1.5}\n"
        "{'eval_loss': 1.62, 'eval_runtime': 4.1, 'epoch': 2.0}\n***** eval metrics *****\n"
        "  eval_accuracy = 0.8125\n  eval_runtime  = 0:00:04.10\n  total_flos = 1830GF",
        {"loss": 1.41, "eval_loss": 1.62, "eval_accuracy": 0.8125, "learning_rate": 3e-5}
        | {"eval_runtime": UNCLEAR, "total_flos": UNCLEAR},
    ),
    "timm": (
        "Test: [  39/39]  Time: 0.020 (0.051)  Loss:   0.912 ( 2.204)  Acc@1: 100.000 ( 40.000)\n"
        "*** Best metric: 40.0 (epoch 3)",
        {"Acc@1": UNCLEAR, "Loss": UNCLEAR, "Best metric": 40, r"top1=Acc@1: .*\( *(\S+)\)": 40},
    ),
    "keras": (
        "Epoch 4/4\n 12/90 ━━━━━━━━ 1s 9ms/step - loss: 0.9\b\b\b\b\r"
        "90/90 ━━━━━━━━ 1s 9ms/step - accuracy: 0.8810 - loss: 0.3302 - val_loss: 0.4107\n"
        "Epoch 4: val_loss did not improve from 0.39000",
        {"loss": 0.3302, "val_loss": 0.4107, "accuracy": 0.881, "Epoch": UNCLEAR},
    ),
    "fairseq": (
        "2031-02-03 10:00:00 | INFO | valid | epoch 012 | loss 4.118 | nll_loss 2.53 | ppl 5.78"
        " | wps 41200.5 | best_loss 4.1",
        {"loss": 4.118, "nll_loss": 2.53, "ppl": 5.78, "epoch": 12},
    ),
    "nanogpt": (
        "step 500: train loss 1.7210, val loss 1.8843\niter 510: loss 1.75, time 31ms, mfu 11.50%",
        {"val loss": 1.8843, "loss": 1.75, "mfu": 11.5, "time": UNCLEAR, "min:loss": UNCLEAR},
    ),
    "cleanrl": (
        "global_step=800, episodic_return=21.0\nglobal_step=990, episodic_return=[187.]\nSPS: 2210",
        {"episodic_return": 187, "min:episodic_return": 21, "SPS": 2210},
    ),
    "stable-baselines3": (
        "Eval num_timesteps=5000, episode_reward=180.20 +/- 12.75\n| rollout/       |       |\n"
        "|    ep_rew_mean | -96.5 |\n|    loss        | 1.2e+03 |",
        {"ep_rew_mean": -96.5, "loss": 1200, "episode_reward": UNCLEAR},
    ),
    "mmengine": (
        "02/03 10:00:00 - mmengine - INFO - Epoch(val) [9][50/50]  coco/bbox_mAP: 0.3710  "
        "coco/bbox_mAP_50: 0.5720  eta: 1:02:03",
        {"coco/bbox_mAP": 0.371, "bbox_mAP": None, "eta": UNCLEAR},
    ),
    "ultralytics": (
        "   Class  Images  Box(P   R   mAP50  mAP50-95): 100%|██████████| 4/4 [00:01<00:00]\n"
        "     all     128  0.64  0.53  0.61   0.45",
        {"mAP50": None, "mAP50-95)": None, "all": UNCLEAR},
    ),
    "torchvision": (
        "Test:  [100/196]  eta: 0:00:09  loss: 1.9021 (1.2250)  acc1: 56.2500 (70.1000)\n"
        "Test:  Acc@1 69.758 Acc@5 89.078",
        {"Acc@1": 69.758, "Acc@5": 89.078, "acc1": UNCLEAR, "loss": UNCLEAR},
    ),
    "megatron": (
        " iteration 2/ 50 | consumed samples: 102,400 | lm loss: 6.512300E+00 | loss scale: 8.0",
        {"lm loss": 6.5123, "consumed samples": 102400, "iteration": UNCLEAR, "loss": 6.5123},
    ),
}


@pytest.mark.parametrize("trainer", TRAINERS)
def test_popular_trainers(trainer):
    log, expected = TRAINERS[trainer]
    assert {word: read(log, word) for word in expected} == expected


@pytest.mark.parametrize(
    ("name", "line", "expected"),
    [
        ("Acc@1", "Acc@1: 100.000 ( 40.000)  Acc@5: 100.000 ( 90.000)", 40),
        ("Accuracy", "Test set: Accuracy: 9912/10000 (99%)", 99),
        ("params", "params: 1.2M", 1.2),
        ("eta", "eta: 0:01:04", 4),
        ("loss", "step 5: train loss 1.7, val loss 1.8", 1.8),
    ],
)
def test_the_pattern_that_is_offered_works(name, line, expected):
    with pytest.raises(metrics.UnclearError) as raised:
        metrics.in_log([line.encode()], metrics.parse([name])[0])
    assert line in str(raised.value)
    assert read(line, shlex.split(str(raised.value).rpartition("--metric")[2])[0]) == expected


@given(st.lists(st.floats(-1e9, 1e9) | st.just(math.nan), min_size=1, max_size=600), st.data())
def test_the_last_the_best_and_the_curve_of_any_values(values, data):
    lines = [f"step {at}: loss={value}, lr=3\n".encode() for at, value in enumerate(values)]
    cut = data.draw(st.integers(0, len(lines)))
    blocks = [b"".join(lines[cut:]), b"".join(lines[:cut])]
    numbers = [value for value in values if not math.isnan(value)]
    last, low, high = metrics.parse(["loss", "min:loss", "max:loss"])
    assert metrics.in_log(blocks, last) == (None if math.isnan(values[-1]) else values[-1])
    assert metrics.in_log(blocks, low) == min(numbers, default=None)
    assert metrics.in_log(blocks, high) == max(numbers, default=None)
    curve = metrics.curve_in_log(blocks, last)
    assert len(curve) <= 201
    assert all(values[step - 1] == value for step, value in curve)


@pytest.mark.parametrize(
    ("word", "named"),
    [
        ("a=(", "no regular expression"),
        (r"a=\d+", "no group"),
        ("a=", "no group"),
        ("min:", "no name"),
    ],
)
def test_a_wrong_metric_is_named(word, named):
    with pytest.raises(TpythonError, match=named):
        metrics.parse([word])


def test_a_pattern_holds_for_its_name_and_must_take_a_number():
    assert metrics.parse([r"a=x(\d)", "max:a"])[1][:4] == ("max:a", "a", "max", r"x(\d)")
    assert read("got 3\ngot many", r"a=got (\S+)") == UNCLEAR


@pytest.mark.parametrize(
    "dump",
    [
        "print(vars(args))",
        "import json; print(json.dumps(vars(args), indent=1))",
        "for key, value in vars(args).items(): print(f'{key}: {value}')",
    ],
)
def test_a_dump_of_the_arguments_is_known_without_a_heading(me, dump):
    me.write(
        "t.py",
        f"""
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("-l", "--loss", default=0.01)
        parser.add_argument("--batch-size", default=8)
        parser.add_argument("--no-gpu", dest="gpu")
        parser.add_argument("--seed")
        args = parser.parse_args()
        {dump}
        if args.seed == "2": print({{"seed": 2, "batch_size": 8, "loss": 0.31}})
        """,
    )
    me.run("sweep", "t.py", "--set", "seed=1", "--set", "seed=2", "--wait")
    points = me.json("results", "t", "--metric", "loss", "--metric", "min:loss")["points"]
    assert [set(point["metrics"].values()) for point in points] == [{None}, {0.31}]
