"""A sweep of a VAE on a fast source of rows or batches, against the same sweep on a tensor.

The figure is the speed as a share of the tensor's: of whole warm calls, as the median over turns.
"""

import itertools
import time

import harness
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from trainers import Case, vae

import fnunsup as fu

CASES = [Case("vae", 64, 128, 8, 64, 8, 1000), Case("vae", 784, 256, 16, 128, 8, 150)]


class Rows(Dataset):
    def __init__(self, x):
        self.x = x

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row]


def sources(x, size):
    """For each kind of source, a function that gives `data` and `batch_size`."""
    return {
        "tensor": lambda: (x, size),
        "generator": lambda: (itertools.cycle(x[: len(x) // size * size].split(size)), None),
        "DataLoader": lambda: (DataLoader(Rows(x), size, shuffle=True), None),
        "Dataset": lambda: (Rows(x), size),
    }


def seconds(case, source, **options):
    data, batch_size = source()
    started = time.perf_counter()
    fu.sweep(lambda: vae.algorithm(case), data, seeds=case.seeds, batch_size=batch_size, progress=False, **options)
    return time.perf_counter() - started


def main():
    args = harness.make_parser(__doc__, "streams", quick="ten uncompiled steps of the small VAE").parse_args()
    metrics = {}
    for case, compile in [(CASES[0], False)] if args.quick else itertools.product(CASES, (False, True)):
        x = fu.data.digits().x if case.features == 64 else torch.from_numpy(harness.fashion_images())
        kinds, options = sources(x, case.batch), {"compile": compile, "device": args.device}
        for source in kinds.values():
            seconds(case, source, steps=2, **options)
        steps, turns = (10, 1) if args.quick else (case.steps * (1 + compile), 3)
        times = np.array([[seconds(case, own, steps=steps, **options) for own in kinds.values()] for _ in range(turns)])
        shares = dict(zip(kinds, np.median(times[:, :1] / times, 0), strict=True))
        label = f"{case}, {'compiled' if compile else 'default'}"
        metrics |= {f"{label}/{kind}": share for kind, share in shares.items()}
        print(f"{label}: {np.median(times[:, 0]):.1f} s;", *(f"{k} {x:.0%}" for k, x in shares.items()), flush=True)
    harness.write_metrics(args.out, metrics)


if __name__ == "__main__":
    main()
