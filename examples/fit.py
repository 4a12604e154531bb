"""Fit a line by gradient descent. One point of fit.toml; needs only the standard library."""

import argparse
import json
import sys
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, required=True)
parser.add_argument("--momentum", type=float, default=0)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--check-completed", action="store_true")
parser.add_argument("--evaluate", action="store_true")
args = parser.parse_args()
result = args.out / "result.json"

if args.check_completed:
    sys.exit(0 if result.exists() else 1)
if args.evaluate:
    print(f"error of the slope: {abs(json.loads(result.read_text())['slope'] - 3):.5f}")
    sys.exit()

data = [(x / 10, 3 * x / 10) for x in range(-10, 11)]
slope = velocity = 0.0
for _ in range(100):
    gradient = sum(2 * (slope * x - y) * x for x, y in data) / len(data)
    velocity = args.momentum * velocity - args.lr * gradient
    slope += velocity
args.out.mkdir(parents=True, exist_ok=True)
result.write_text(json.dumps({"slope": slope}))
print(f"slope {slope:.5f}")
