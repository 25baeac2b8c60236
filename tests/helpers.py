import json
import subprocess
import sys
from pathlib import Path

import torch

import fnunsup as fu

ROOT = Path(__file__).parent.parent


def normal(seed, *shape, dtype=torch.float32):
    return fu.random.normal(fu.random.key(seed), shape, dtype=dtype)


def blobs(rows=90, features=3, k=3, seed=0, spread=4.0):
    """Rows around k centres, and their labels."""
    labels = torch.arange(rows) % k
    return spread * normal(seed, k, features)[labels] + normal(seed + 1, rows, features), labels


def assert_equal(a, b):
    """Two trees, bit for bit."""
    torch.testing.assert_close(fu.tree.paths(a), fu.tree.paths(b), rtol=0, atol=0)


def assert_close(a, b, rtol=1e-4, atol=1e-5):
    torch.testing.assert_close(fu.tree.paths(a), fu.tree.paths(b), rtol=rtol, atol=atol)


def mean_finder(lr=0.1, noise=0.0):
    """The smallest algorithm: SGD towards the mean of the data, from a random start."""

    def loss(params, key, x):
        return 0.5 * (x + noise * fu.random.normal(key, x.shape) - params["mean"]).square().sum(1), {}

    return fu.descend(loss, lambda key, x: {"mean": fu.random.normal(key, x.shape[1:])}, fu.optim.sgd(lr))


def run_script(name, out, *arguments):
    """Run one of `scripts/`, and give its metrics."""
    command = [sys.executable, ROOT / "scripts" / name, "--out", out, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads((out / "metrics.json").read_text())
