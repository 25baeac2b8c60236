"""The time, size and memory of `fu.save` and `fu.load`, for many small runs and for runs with many leaves.

A few runs are trained, and copied with other seeds and values up to each count. Every case has a process of its own.
"""

import copy
import dataclasses
import functools
import tempfile
from pathlib import Path

import harness
import torch

import fnunsup as fu
from fnunsup.models import mae, vae

CASES = {"small": [1_000, 10_000, 100_000], "mixed": [10_000, 100_000], "transformer": [160, 1_600]}


def trained(case, device):
    x = fu.data.digits().x[:64].to(device)
    options = {"seeds": 2, "batch_size": 16, "progress": False}

    def small(lr, width):
        return vae.algorithm(vae.mlp(4, [width], 2), fu.optim.adam(lr))

    if case == "small":
        return list(fu.sweep(small, x[:, :4], grid={"lr": [1e-3]}, static={"width": [4]}, steps=20, **options))
    if case == "mixed":  # in shape, length, status and settings
        axes = {"grid": {"lr": [1e-3, 1e30]}, "static": {"width": [3, 4, 5]}}
        return [run for steps in (5, 20, 35) for run in fu.sweep(small, x[:, :4], steps=steps, **axes, **options)]
    algorithm = mae.algorithm(mae.vit((1, 8, 8), 4, 8, 8, 2, decoder_width=4), fu.optim.adam(1e-3))
    return list(fu.sweep(lambda: algorithm, x.view(-1, 1, 8, 8), steps=2, **options))


def copied(run, seed):
    state, history = fu.tree.map(torch.clone, (run.state, run.history))
    record = copy.deepcopy(run.record) | {"seed": seed}
    return dataclasses.replace(run, state=state, history=history, config=run.config | {"seed": seed}, record=record)


def saver(case, count, device):
    torch.set_num_threads(1)
    few = trained(case, device)
    runs = fu.Runs(copied(few[seed % len(few)], seed) for seed in range(count))
    return lambda path: path and fu.save(path, runs)  # without a path, it shows the memory before saving


def loader():
    torch.set_num_threads(1)
    kept = []  # freeing the runs is no part of loading them
    return lambda path: kept.append(fu.load(path))


def measure(case, count, device, path):
    with harness.workers({"save": functools.partial(saver, case, count, device)}) as call:
        idle, saved = call("save", None), call("save", path)
    with harness.workers({"load": loader}) as call:
        loaded = call("load", path)
    return {
        "save_s": saved.seconds,
        "load_s": loaded.seconds,
        "file_mb": path.stat().st_size / 2**20,
        "runs_in_memory_mb": idle.peak_mb,
        "save_peak_mb": saved.peak_mb,
        "load_peak_mb": loaded.peak_mb,
    }


if __name__ == "__main__":
    parser = harness.make_parser(__doc__, "storage", quick="only the smallest count of each case")
    args, metrics = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder:
        for case, counts in CASES.items():
            for count in counts[:1] if args.quick else counts:
                measured = measure(case, count, args.device, Path(folder) / "runs.safetensors")
                print(f"{case:12}{count:8,} runs", *(f"{name}={x:.1f}" for name, x in measured.items()), flush=True)
                metrics |= {f"{case}/{count}/{name}": x for name, x in measured.items()}
    harness.write_metrics(args.out, metrics)
