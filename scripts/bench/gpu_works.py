"""The benchmarks of gpu.py. As a script it times one contender, and prints a line of JSON after each timing.

A benchmark gives `work(steps)`, which waits for the device and returns the objective; the steps of a long call; and
the number of times that the work must be repeated to train all seeds. A step's time is the difference between a long
and a short call, per step. The data is random, since no time depends on its values.
"""

import argparse
import json
import time

import numpy as np
import sweep
import torch
from torch import nn
from trainers import RATE, minimise

import fnunsup as fu
from fnunsup.models import classifier, kmeans

SHORT = 5  # steps
CLASSES = 10


def vae(contender, device, quick):
    """1,024 seeds of the 64-128-8 VAE."""
    case = sweep.CASES["gpu"]._replace(**{"hidden": 8, "seeds": 2, "steps": 40} if quick else {"steps": 1000})
    x = np.random.default_rng(0).beta(0.3, 0.6, (1797, case.features)).astype(np.float32)
    train, seeds = sweep.CONTENDERS[contender](case, x, device), 1 if contender == "loop" else case.seeds
    return lambda steps: train(steps, range(seeds))[:, -SHORT:].mean(), case.steps, case.seeds // seeds


def convolution(inputs, outputs, kernel, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs, 3))
        self.shortcut = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu()


def residual_network(stages, blocks_per_stage):
    """`fu.nn.resnet` as a module, for the loop."""
    widths = [width for width in stages for _ in range(blocks_per_stage)]
    blocks = map(Block, [widths[0], *widths], widths)
    return nn.Sequential(convolution(3, widths[0], 3), nn.ReLU(), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def resnet(contender, device, quick):
    """8 seeds of a ResNet-18 in bfloat16, which classify 32 × 32 images in batches of 128."""
    widths, blocks, side, batch, seeds = ([4, 8], 1, 8, 16, 2) if quick else ([64, 128, 256, 512], 2, 32, 128, 8)
    y, long = torch.arange(64 * batch, device=device) % CLASSES, 50 if quick else 120
    x = torch.randn(len(y), 3, side, side, device=device) + torch.randn(CLASSES, 3, 1, 1, device=device)[y]

    def loop(steps):
        torch.backends.cudnn.benchmark = True
        with torch.device(device):
            net = nn.Sequential(residual_network(widths, blocks), nn.Linear(widths[-1], CLASSES))
        net.to(memory_format=torch.channels_last)
        optimizer, losses = torch.optim.Adam(net.parameters(), RATE, fused=True), []
        for rows in torch.randint(len(x), (steps, batch), device=device):
            with torch.autocast(x.device.type, torch.bfloat16):
                loss = nn.functional.cross_entropy(net(x[rows].contiguous(memory_format=torch.channels_last)), y[rows])
            losses.append(minimise(optimizer, loss).detach())
        return torch.stack(losses[-SHORT:]).mean().item()

    if contender == "loop":
        return loop, long, seeds
    encoder = fu.nn.mixed_precision(fu.nn.resnet([3, *widths], blocks))
    algorithm = classifier.algorithm(classifier.with_head(encoder, widths[-1], CLASSES), fu.optim.adam(RATE))
    options = {"seeds": seeds, "batch_size": batch, "compile": contender == "compiled", "progress": False}

    def ours(steps):
        runs = fu.sweep(lambda: algorithm, (x, y), steps=steps, **options)
        return np.mean([run.history["loss"][-SHORT:].mean().item() for run in runs])

    return ours, long, 1


def lloyd(contender, device, quick):
    """k-means on 1,000,000 × 128 with k = 1,024, from one start, with float32 products."""
    rows, features, k = (5000, 16, 32) if quick else (1_000_000, 128, 1024)
    x = torch.randn(rows, features, device=device)

    def plain(steps):
        centers = x[:k]
        for _ in range(steps):
            norms = centers.square().sum(1)
            labels = torch.cat([torch.addmm(norms, block, centers.T, alpha=-2).argmin(1) for block in x.split(1 << 17)])
            sums, counts = torch.zeros_like(centers).index_add_(0, labels, x), labels.bincount(minlength=k)[:, None]
            centers = torch.where(counts > 0, sums / counts, centers)
        return kmeans.Params(centers)

    def ours(steps):
        return kmeans.fit(fu.random.key(0), x, k, init=x[None, :k], steps=steps, tol=0)

    fit = plain if contender == "torch" else ours
    return lambda steps: kmeans.cost(fit(steps), x[:5000]).item(), 25, 1


BENCHMARKS = {"vae": vae, "resnet": resnet, "kmeans": lloyd}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", help="a benchmark and a contender, such as vae/loop")
    parser.add_argument("device")
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    name, contender = args.part.split("/")
    card = torch.cuda.get_device_name(args.device) if args.device.startswith("cuda") else args.device
    print(f"{args.part} on {card}, with torch {torch.__version__}")
    torch.manual_seed(0)
    work, steps, repeats = BENCHMARKS[name](contender, args.device, args.quick)

    def timed(steps):
        start = time.perf_counter()
        return float(work(steps)), time.perf_counter() - start

    result = {"first_call_s": timed(SHORT)[1]}
    print(json.dumps(result))
    if contender == "jax":
        work(steps)  # it compiles once for each length
    shorts, longs = [], []
    for _ in range(1 if args.quick else 2):
        shorts.append(timed(SHORT)[1])
        objective, seconds = timed(steps)
        longs.append(seconds)
        ms = 1000 * repeats * (min(longs) - min(shorts)) / (steps - SHORT)
        print(json.dumps(result | {"ms_per_step": ms, "objective": objective}))


if __name__ == "__main__":
    main()
