"""Logistic regression on made-up points. It has a bug, which docs/what-happened.md tracks down."""

import argparse
import math
import random

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, required=True)
parser.add_argument("--scale", type=float, required=True)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()


def predict(score):
    return 1 / (1 + math.exp(-score))


chance = random.Random(args.seed)
data = [(chance.gauss(2 * y - 1, 1) * args.scale, y) for y in (0, 1) * 200]
train, held_out, weight = data[:300], data[300:], 0.0
for epoch in range(5):
    for x, y in train:
        weight -= args.lr * (predict(weight * x) - y) * x
    loss = sum((predict(weight * x) - y) ** 2 for x, y in held_out) / len(held_out)
    print(f"epoch {epoch}: val_loss={loss:.4f}")
