"""Stands in for your training script in the manual. Needs only the standard library.

It saves when it gets TERM, and goes on from there with --resume.
"""

import argparse
import json
import random
import signal
import sys
import threading
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--pause", type=float, default=0, help="seconds to idle after each step")
parser.add_argument("--resume", action="store_true")
args, _ = parser.parse_known_args()
checkpoint = Path(f"runs/lr{args.lr}-seed{args.seed}.json")


def save(step, weight):
    checkpoint.parent.mkdir(exist_ok=True)
    checkpoint.write_text(json.dumps([step, weight]))


def load():
    return json.loads(checkpoint.read_text())


def train_one_step(weight):
    time.sleep(args.pause)
    return weight - args.lr * weight


first, weight = 0, random.Random(args.seed).uniform(5, 10)
stopping = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: stopping.set())

if args.resume and checkpoint.exists():  # It may have been stopped before it could save.
    first, weight = load()
for step in range(first, args.steps):
    if stopping.is_set():
        save(step, weight)  # In real training: the model, the optimiser and the random state.
        sys.exit()
    weight = train_one_step(weight)
sys.stdout.write(f"loss={weight**2:.4f}\n")  # One write, so that ranks do not mix their lines.
