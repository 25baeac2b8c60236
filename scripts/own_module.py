"""Pretrain your own nn.Module on digits by SimCLR, and probe its features with 50 labels."""

import argparse
import json
from pathlib import Path

from torch import nn

import fnunsup as fu
from fnunsup.data import augment
from fnunsup.models import simclr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a few steps")
parser.add_argument("--out", type=Path, default=Path("out/own_module"), help="folder for metrics.json")
args = parser.parse_args()

module = nn.Sequential(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(576, 64), nn.ReLU())
model = simclr.with_head(fu.nn.from_module(module), 64)
x, y = fu.data.digits()
x, (train_key, label_key, probe_key) = x.view(-1, 1, 8, 8), fu.random.split(fu.random.key(0), 3)
algorithm = simclr.algorithm(model, fu.optim.adam(3e-3), augment.compose(augment.crop_resize(0.4), augment.jitter(0.2)))
run = fu.fit(train_key, algorithm, x[:1300], steps=20 if args.quick else 600, batch_size=128)

labelled, metrics = fu.evaluate.stratified_rows(label_key, y[:1300], 50), {}
untrained = simclr.encode(model, simclr.init(model, train_key), x)
for name, z in {"pixels": x, "untrained": untrained, "pretrained": simclr.encode(model, run.params, x)}.items():
    metrics[name] = fu.evaluate.linear_probe(probe_key, (z[labelled], y[labelled]), (z[1300:], y[1300:])).accuracy
    print(f"{name}: {metrics[name]:.1%} of the test digits")
args.out.mkdir(parents=True, exist_ok=True)
(args.out / "metrics.json").write_text(json.dumps(metrics))
