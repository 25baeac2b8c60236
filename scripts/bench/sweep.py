"""Train one model over many seeds: with `fu.sweep`, as a loop of nn.Modules, and for the VAE in JAX.

Every contender runs in a process of its own, on the same float32 data, model, optimizer and number of
steps, and records its loss at every step. They take turns, so that a slow spell of the machine hits
all alike. A step's time is the difference between a long and a short warm call, per step, as the median
over the turns. Start-up is the time of the short call: the first in its process, which compiles
unless `--cache` has the program, and later ones.
"""

import argparse
import contextlib
import importlib
import os
import tempfile
import timeit
from functools import partial
from pathlib import Path

import harness
import numpy as np
from trainers import RATE, Case

CASES = {
    "small": Case("vae", 8, 32, 2, 64, 256, 1000),
    "medium": Case("vae", 64, 128, 8, 64, 32, 1000),
    "large": Case("vae", 784, 256, 16, 128, 8, 200),
    "gan": Case("gan", 64, 128, 8, 64, 32, 200),
    "diffusion": Case("diffusion", 64, 128, 8, 64, 32, 200),
    "simclr": Case("simclr", 784, 32, 16, 64, 8, 50),
    "bf16": Case("vae", 64, 128, 8, 64, 8, 200),
    "gpu": Case("vae", 64, 128, 8, 64, 1024, 2000),
}
SHORT = 10  # steps
LOOP_SEEDS = 8  # the loop's seeds run one after another, so its time for more of them is a multiple


def load(case: Case) -> np.ndarray:
    """Fashion-MNIST for 784 features, the digits for 64, and the fourth line of each digit for 8."""
    if case.features == 784:
        return harness.fashion_images(10_000)
    from sklearn.datasets import load_digits

    x = (load_digits().data / 16).astype(np.float32)
    return x if case.features == 64 else x[:, 24:32].copy()


# A contender takes (case, x, device) and gives `train(steps)`, which trains every seed and returns losses[seed, step].


def fnunsup_sweep(case, x, device, *, compile, **settings):
    import fnunsup as fu

    trainer = importlib.import_module(f"trainers.{case.model}")
    make = partial(trainer.algorithm, case, **settings)

    def train(steps):
        options = {"steps": steps, "batch_size": case.batch, "compile": compile, "device": device, "progress": False}
        return np.stack([run.history[trainer.METRIC].cpu() for run in fu.sweep(make, x, seeds=case.seeds, **options)])

    return train


def module_loop(case, x, device, *, fused=None, products=contextlib.nullcontext):
    import torch

    modules = importlib.import_module(f"trainers.{case.model}").modules
    data, per_epoch = torch.from_numpy(x).to(device), len(x) // case.batch

    def train_one(seed, steps):
        torch.manual_seed(seed)
        with torch.device(device):
            take_step, losses = modules(case, partial(torch.optim.Adam, lr=RATE, fused=fused)), []
        for step in range(steps):
            if step % per_epoch == 0:
                batches = torch.randperm(len(data), device=device).split(case.batch)
            losses.append(take_step(data[batches[step % per_epoch]]).detach())
        return torch.stack(losses).cpu()

    def train(steps):
        with products():
            return np.stack([train_one(seed, steps) for seed in range(case.seeds)])

    return train


def tuned_loop(case, x, device):
    """Fused Adam, and the matrix kernels that `sweep` selects if the products repay their overhead."""
    from fnunsup.train.backends.cpu import fast_products

    large = case.batch * case.features * case.hidden > 1 << 21
    return module_loop(case, x, device, fused=True, products=fast_products if large else contextlib.nullcontext)


def jax_scan(case, x, device):
    os.environ |= {"JAX_PLATFORMS": device.split(":")[0], "JAX_DEFAULT_MATMUL_PRECISION": "float32"}
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the other contenders need the GPU's memory too
    return importlib.import_module("trainers.vae_in_jax").contender(case, x, RATE)


CONTENDERS = {
    "loop": module_loop,
    "loop, tuned": tuned_loop,
    "jax": jax_scan,
    "sweep, eager": partial(fnunsup_sweep, compile=False),
    "sweep, compiled": partial(fnunsup_sweep, compile=True),
    "sweep, eager, bf16": partial(fnunsup_sweep, compile=False, bf16=True),
}


def contenders(name: str, case: Case) -> list[str]:
    if name == "bf16":
        return ["loop", "sweep, eager", "sweep, eager, bf16"]
    return ["loop", "loop, tuned", *(["jax"] if case.model == "vae" else []), "sweep, eager", "sweep, compiled"]


def contender(name: str, case: Case, x: np.ndarray, device: str, cache: str):
    tempfile.tempdir = os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # precompiled headers go to the first
    return CONTENDERS[name](case, x, device)


def measure(names: list[str], case: Case, x: np.ndarray, args: argparse.Namespace) -> dict[str, dict[str, float]]:
    seeds = {name: min(case.seeds, LOOP_SEEDS) if name.startswith("loop") else case.seeds for name in names}
    with tempfile.TemporaryDirectory() as empty:
        where = x, args.device, args.cache or empty
        makers = {name: partial(contender, name, case._replace(seeds=n), *where) for name, n in seeds.items()}
        with harness.workers(makers) as call:
            first = {name: call(name, SHORT).seconds for name in names}
            if "jax" in names:
                call("jax", case.steps)  # it compiles once for each length
            calls = [{name: (call(name, SHORT), call(name, case.steps)) for name in names} for _ in range(args.turns)]
    results = {}
    for name in names:
        short, long = (np.array([turn[name][i].seconds for turn in calls]) for i in (0, 1))
        _, losses, peak = calls[-1][name][1]
        finals = losses[:, -case.steps // 4 :].mean(1)
        results[name] = {
            "ms_per_step": 1000 * np.median(long - short) / (case.steps - SHORT) * case.seeds / seeds[name],
            "first_start_s": first[name],
            "warm_start_s": np.median(short),
            "peak_mb": peak,
            "loss": float(finals.mean()),
            "loss_error": float(finals.std(ddof=1) / len(finals) ** 0.5),
        }
    return results


def matrix_peak(device: str) -> float:
    """FLOP/s of the best of 30 large float32 products, with the kernels that `sweep` selects."""
    import torch

    from fnunsup.train.backends.cpu import fast_products

    size = 1024 if device == "cpu" else 8192
    a = torch.randn(2, size, size, device=device)
    with fast_products():
        return 4 * size**3 / min(timeit.repeat(lambda: (a @ a)[0, 0, 0].item(), number=1, repeat=30))


def matrix_work(case: Case, x: np.ndarray) -> int:
    """The FLOP in the products and convolutions of one step of all seeds."""
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        module_loop(case._replace(seeds=1), x, "cpu")(1)
    return counter.get_total_flops() * case.seeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, help="by default all but gpu, or on a GPU that one")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--turns", type=int, default=7, help="timings of each contender")
    parser.add_argument("--cache", help="a folder to keep compiled steps in, in place of an empty one")
    parser.add_argument("--quick", action="store_true", help="a tiny case, to see that the script works")
    parser.add_argument("--out", type=Path, default=Path("out/bench-sweep"), help="folder for metrics.json")
    args = parser.parse_args()
    chosen = args.cases or [name for name in CASES if (name == "gpu") != (args.device == "cpu")]
    cases = {"quick": Case("vae", 8, 8, 2, 16, 8, 100)} if args.quick else {name: CASES[name] for name in chosen}

    peak, disagree = matrix_peak(args.device), []
    metrics = {"matrix_peak_gflops": peak / 1e9}
    print(f"matrix peak: {peak / 1e9:.0f} GFLOP/s")
    for label, case in cases.items():
        x = load(case)
        results, work = measure(contenders(label, case), case, x, args), matrix_work(case, x)
        print(f"\n{case}: {case.steps} steps")
        print(f"{'':19}  ms/step  × loop  × jax  of peak  first s  warm s  peak MB   loss ± s.e.")
        loop = results["loop"]
        for name, own in results.items():
            ms = own["ms_per_step"]
            own |= {f"against_{peer}": results[peer]["ms_per_step"] / ms for peer in ("loop", "jax") if peer in results}
            own["share_of_peak"] = work / (ms / 1000) / peak
            print(
                f"{name:19}{ms:9.2f}{own['against_loop']:8.2f}{own.get('against_jax', np.nan):7.2f}"
                f"{own['share_of_peak']:9.0%}{own['first_start_s']:9.1f}{own['warm_start_s']:8.1f}{own['peak_mb']:9.0f}"
                f"   {own['loss']:.3f} ± {own['loss_error']:.3f}",
                flush=True,
            )
            metrics.update({f"{case}/{name}/{key}": value for key, value in own.items()})
            if not abs(own["loss"] - loop["loss"]) <= 4 * np.hypot(own["loss_error"], loop["loss_error"]):
                disagree.append(f"{name} on {case}")
    harness.write_metrics(args.out, metrics)
    if disagree:
        raise SystemExit(f"the loss is over four standard errors from the loop's for: {'; '.join(disagree)}")


if __name__ == "__main__":
    main()
