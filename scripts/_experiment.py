"""What the experiment scripts share: their usual options, and the file of metrics."""

import argparse
import dataclasses
import json
import os
import sys
from pathlib import Path

import pandas as pd
import torch

import fnunsup as fu

DATA = Path(os.environ.get("FNUNSUP_DATA", "data"))  # the published data sets that docs/results.md lists


def make_parser(description, *, quick, fashion_mnist=False, search=False):
    """A parser with `--out`, `--device` and `--quick`, whose help is `quick`, and if asked `--data` and `--search`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help=f"a trial run: {quick}")
    out = f"out/{Path(sys.argv[0]).stem}"
    parser.add_argument("--out", type=made_folder, default=out, help="folder for the results (default: %(default)s)")
    parser.add_argument("--device", type=usable_device, default="cpu", help="where to train, such as cuda")
    if fashion_mnist:
        parser.add_argument("--data", type=Path, help="folder of the IDX files (default: Debian's, or a download)")
    if search:
        parser.add_argument("--search", action="store_true", help="only repeat the search that chose the settings")
    return parser


def made_folder(path):
    """Made at once, so that a wrong path fails before the training and not after it."""
    Path(path).mkdir(parents=True, exist_ok=True)
    return Path(path)


def usable_device(name):
    try:
        torch.ones((), device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(f"{name} cannot be used here: {error}") from error
    return torch.device(name)


def training_on(device):
    """`fu.fit` and `fu.sweep`, which train on `device` and give their runs on the CPU, to be judged and drawn there."""

    def on_cpu(run):
        parts = {name: getattr(run, name) for name in ("state", "best_params", "history", "evals")}
        return dataclasses.replace(run, **fu.tree.map(lambda x: x.cpu() if torch.is_tensor(x) else x, parts))

    def fit(*arguments, **options):
        return on_cpu(fu.fit(*arguments, device=device, **options))

    def sweep(*arguments, **options):
        return fu.Runs(map(on_cpu, fu.sweep(*arguments, device=device, **options)))

    return fit, sweep


def write_metrics(out, metrics):
    print(f"Writing the results to {out}")
    (out / "metrics.json").write_text(json.dumps(metrics, indent=2))


def print_metrics(metrics):
    width = max(map(len, metrics))
    for name, value in metrics.items():
        print(f"{name:{width}}  {value:.5g}")


def with_intervals(scores):
    """Print each list of scores, one for each seed, as its mean and 95% interval, and give those as flat metrics."""
    metrics, width = {}, max(map(len, scores))
    for name, own in scores.items():
        if isinstance(own, list):
            mean, low, high = fu.stats.mean([float(score) for score in own])
            metrics |= {name: mean, f"{name}_low": low, f"{name}_high": high}
            print(f"{name:{width}}  {mean:.5g}  ({low:.5g} to {high:.5g} over {len(own)} seeds)")
        else:
            metrics[name] = float(own)
            print(f"{name:{width}}  {metrics[name]:.5g}")
    return metrics


def end_search(out, runs, score):
    """Print a search's settings from the highest `score(run)` down, write the best one, and end the script."""
    table = pd.DataFrame([run.config | {"score": float(score(run))} for run in runs]).drop(columns="seed")
    table = table.sort_values("score", ascending=False)
    print(table.to_string(index=False))
    write_metrics(out, table.iloc[0].to_dict())
    sys.exit()
