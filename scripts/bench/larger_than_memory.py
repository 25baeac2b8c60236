"""Train k-means and a VAE on a memory-mapped file four times the cap on the process's heap (Linux).

The file holds Fashion-MNIST as uint8, repeated. Each method runs on a tenth of it and on all of it:
k-means for 3 steps of Lloyd's algorithm with k = 10, and a 784-32-8 VAE for one epoch.
"""

import resource
import tempfile
import time

import harness
import numpy as np
import psutil
import torch

import fnunsup as fu
from fnunsup.models import kmeans, vae


def run_kmeans(x):
    return fu.fit(fu.random.key(0), kmeans.algorithm(10), x, steps=3, progress=False).final("j")


def run_vae(x):
    algorithm = vae.algorithm(vae.mlp(784, [32], 8, divide_by=255), fu.optim.adam(3e-3))
    return fu.fit(
        fu.random.key(0), algorithm, x, steps=len(x) // 2048, batch_size=2048, every=10, progress=False
    ).final("elbo")


parser = harness.make_parser(__doc__, "memory", quick="a file four times the room left under the cap", device=None)
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)

METHODS = {"kmeans": run_kmeans, "vae": run_vae}
ROOM = 150e6  # bytes of heap beyond what the loaded libraries hold
images = (harness.fashion_images(10_000) * 255).round().astype(np.uint8)
for method in METHODS.values():
    method(images[:2048])  # loads what torch imports lazily
cap = int(psutil.Process().memory_info().data + ROOM)

with tempfile.TemporaryFile(dir=args.out) as file:
    while file.tell() <= 4 * (ROOM if args.quick else cap):
        file.write(images)
    file.flush()
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    x = np.memmap(file, np.uint8, mode="r").reshape(-1, 784)
    try:
        torch.empty(x.shape, dtype=torch.uint8)
    except RuntimeError:
        print(f"heap capped at {cap / 1e6:.0f} MB; the file has {len(x):,} rows and {x.nbytes / 1e6:.0f} MB")
    else:
        raise SystemExit("this system does not enforce the cap")
    metrics = {"cap_mb": cap / 1e6, "room_mb": ROOM / 1e6, "file_mb": x.nbytes / 1e6}
    for name, method in METHODS.items():
        for size, rows in {"1x": len(x) // 10, "10x": len(x)}.items():
            start = time.perf_counter()
            objective = metrics[f"{name}/{size}/objective"] = method(x[:rows])
            seconds = metrics[f"{name}/{size}/seconds"] = time.perf_counter() - start
            print(f"{name:7}{rows:>11,} rows{seconds:8.1f} s   objective {objective:.6g}", flush=True)
harness.write_metrics(args.out, metrics)
