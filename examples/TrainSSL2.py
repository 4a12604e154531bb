"""A small self-supervised training on made-up data, on any number of CPU or GPU ranks.

    tpython_ddp4 --gpus 0 1 2 3 TrainSSL2.py --lr 1e-3

It answers --write_metas, saves a checkpoint after each epoch and when it gets USR1, TERM or
Ctrl-C, and resumes from that checkpoint when it is run again.
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import sys
import time
from pathlib import Path


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Contrastive learning on made-up data.")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--steps", type=int, default=20, help="steps in an epoch")
    parser.add_argument("--pause", type=float, default=0, help="seconds to idle after each step")
    parser.add_argument("--out", help="the experiment's folder; default runs/ssl-lrLR")
    parser.add_argument("--gpus", type=int, nargs="+", default=[], help="CUDA device of each rank")
    parser.add_argument("--wandb", default="disabled", help="accepted, and not used")
    parser.add_argument("--write_metas", type=int, default=0)
    args = parser.parse_args()
    args.out = Path(args.out or f"runs/ssl-lr{args.lr:g}")
    return args


def say(words: str) -> None:
    sys.stdout.write(f"{words}\n")
    sys.stdout.flush()


def train(args: argparse.Namespace) -> int:
    stop_signals: list[int] = []
    for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda caught, _: stop_signals.append(caught))

    import torch
    import torch.distributed as dist
    from torch import nn

    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = torch.device("cpu")
    if torch.cuda.is_available():
        local = int(os.environ.get("LOCAL_RANK", 0))
        device = torch.device("cuda", args.gpus[local] if args.gpus else local)
        torch.cuda.set_device(device)
    cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    say(f"rank {rank} of {ranks} on {device}, CPUs {cpus}")

    torch.manual_seed(0)
    clusters = torch.randn(16, 64, device=device)
    encoder = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32)).to(device)
    optimizer = torch.optim.Adam(encoder.parameters(), lr=args.lr)
    checkpoint, step = args.out / "checkpoint.pt", 0
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location=device)
        encoder.load_state_dict(state["encoder"])
        optimizer.load_state_dict(state["optimizer"])
        step = state["step"]
        if rank == 0:
            say(f"resumed at step {step}")
    model: nn.Module = encoder
    if ranks > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        model = nn.parallel.DistributedDataParallel(encoder)

    stopped_by = 0
    while step < args.epochs * args.steps and not stopped_by:
        torch.manual_seed(step * ranks + rank)
        batch = clusters[torch.randint(16, (64,))] + torch.randn(64, 64, device=device)
        views = torch.cat([batch + 0.5 * torch.randn_like(batch) for _ in range(2)])
        one, other = nn.functional.normalize(model(views), dim=1).chunk(2)
        loss = nn.functional.cross_entropy(one @ other.T / 0.2, torch.arange(64, device=device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        time.sleep(args.pause)

        # All ranks must stop at the same step, whichever of them got the signal first.
        caught = torch.tensor(max(stop_signals, default=0), device=device)
        if ranks > 1:
            dist.all_reduce(caught, dist.ReduceOp.MAX)
        stopped_by = int(caught)
        if rank == 0 and (stopped_by or step % args.steps == 0):
            args.out.mkdir(parents=True, exist_ok=True)
            state = {"encoder": encoder.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({**state, "step": step}, checkpoint.with_suffix(".tmp"))
            checkpoint.with_suffix(".tmp").replace(checkpoint)
            say(f"step {step}: loss {loss.item():.3f}, saved")

    if ranks > 1:
        dist.barrier()
        del model  # If it outlives the group, gloo can deadlock while it is torn down.
        dist.destroy_process_group()
    if rank == 0:
        say(f"stopped at step {step}" if stopped_by else f"finished at step {step}")
    return 128 + stopped_by if stopped_by and stopped_by != signal.SIGUSR1 else 0


def main() -> int:
    args = parse_arguments()
    if args.write_metas:
        metadata = json.dumps({"exp_name": str(args.out)})
        say(f"__WRITE_META_SEP____START_META__{metadata}__END_META__")
        return 0
    return train(args)


if __name__ == "__main__":
    sys.exit(main())
