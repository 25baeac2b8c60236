"""Train one model over many seeds: with `fu.sweep`, as a loop of nn.Modules, and in JAX. One seed is `fu.fit`.

Every contender runs in a process of its own, on the same float32 data, model, optimizer and number of
steps, and records its loss at every step. They take turns, with new seeds each time, so that a slow spell of the
machine hits all alike. A step's time is the difference between a long and a short warm call, per step, as the median
over the turns. Start-up is the time of the short call: the first in its process, which compiles
unless `--cache` has the program, and later ones. That call has 10 steps, or with default settings 32, so that it
holds the first Python steps and the recording. The cases share one compiler cache.

The contenders marked "modules" train the loop's own nn.Modules through `fu.nn.from_module`.
"""

import argparse
import contextlib
import importlib.util
import os
import tempfile
import timeit
from functools import partial
from pathlib import Path

import harness
import numpy as np
from trainers import RATE, STEP_BY_STEP, Case

CASES = {
    "fit": Case("vae", 64, 128, 8, 64, 1, 2000),
    "three": Case("vae", 64, 128, 8, 64, 3, 1500),
    "medium": Case("vae", 64, 128, 8, 64, 32, 600),
    "large": Case("vae", 784, 256, 16, 128, 8, 150),
    "simclr": Case("simclr", 784, 32, 16, 64, 8, 100),
    "unet": Case("unet", 784, 16, 8, 16, 8, 40),
    "transformer": Case("transformer", 64, 64, 4, 16, 8, 40),
    "pipeline": Case("pipeline", 784, 32, 16, 64, 8, 100),
    "small": Case("vae", 8, 32, 2, 64, 256, 1000),
    "gan": Case("gan", 64, 128, 8, 64, 32, 200),
    "diffusion": Case("diffusion", 64, 128, 8, 64, 32, 200),
    "bf16": Case("vae", 64, 128, 8, 64, 8, 200),
    "gpu": Case("vae", 64, 128, 8, 64, 1024, 2000),
}
MAIN_CASES = list(CASES)[:8]
SHORT, RECORDED = 10, 32  # steps in a short call; a long one has `case.steps` more
LOOP_SEEDS = 2  # in each turn; they run one after another, so the time for more of them is a multiple


def load(case: Case) -> np.ndarray:
    """Fashion-MNIST for 784 features, the digits for 64, and the fourth line of each digit for 8."""
    if case.features == 784:
        x = harness.fashion_images(10_000)
        return x if case.model == "vae" else x.reshape(-1, 1, 28, 28)
    from sklearn.datasets import load_digits

    if case.model == "transformer":
        return load_digits().data.astype(np.int64)
    x = (load_digits().data / 16).astype(np.float32)
    return x if case.features == 64 else x[:, 24:32].copy()


def held_out(trainer, x):
    """The rows to train on, and those that the trainer holds out, if any."""
    rows = getattr(trainer, "HELD_OUT", 0)
    return x[rows:], x[:rows] if rows else None


# A contender takes (case, x, device) and gives `train(steps, seeds)`, which returns losses[seed, step].


def fnunsup_sweep(case, x, device, *, compile, **settings):
    import fnunsup as fu

    trainer = importlib.import_module(f"trainers.{case.model}")
    make, (x, unseen) = partial(trainer.algorithm, case, **settings), held_out(trainer, x)

    def train(steps, seeds):
        options = {"steps": steps, "batch_size": case.batch, "compile": compile, "device": device, "progress": False}
        with tempfile.TemporaryDirectory() as folder:
            options |= {} if unseen is None else trainer.options(unseen, folder)
            if len(seeds) == 1:
                runs = [fu.fit(fu.random.key(seeds[0]), make(), x, **options)]
            else:
                runs = fu.sweep(make, x, seeds=seeds, **options)
        return np.stack([run.history[trainer.METRIC].cpu() for run in runs])

    return train


def module_loop(case, x, device, *, fused=None, products=contextlib.nullcontext):
    import torch

    trainer = importlib.import_module(f"trainers.{case.model}")
    data, unseen = held_out(trainer, torch.from_numpy(x).to(device))
    per_epoch, adam = len(data) // case.batch, partial(torch.optim.Adam, lr=RATE, fused=fused)

    def train_one(seed, steps, folder):
        torch.manual_seed(seed)
        with torch.device(device):
            take_step, losses = trainer.modules(case, adam, *([] if unseen is None else [unseen, folder])), []
        for step in range(steps):
            if step % per_epoch == 0:
                batches = torch.randperm(len(data), device=device).split(case.batch)
            losses.append(take_step(data[batches[step % per_epoch]]).detach())
        return torch.stack(losses).cpu()

    def train(steps, seeds):
        with products(), tempfile.TemporaryDirectory() as folder:
            return np.stack([train_one(seed, steps, folder) for seed in seeds])

    return train


def tuned_loop(case, x, device):
    """Fused Adam, and the matrix kernels that `sweep` selects if the products repay their overhead."""
    from fnunsup.train.backends.cpu import fast_products

    large = case.batch * case.features * case.hidden > 1 << 21
    return module_loop(case, x, device, fused=True, products=fast_products if large else contextlib.nullcontext)


def jax_scan(case, x, device):
    os.environ |= {"JAX_PLATFORMS": device.split(":")[0], "JAX_DEFAULT_MATMUL_PRECISION": "float32"}
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the other contenders need the GPU's memory too
    return importlib.import_module("trainers.in_jax").contender(case, x)


CONTENDERS = {
    "loop": module_loop,
    "tuned-loop": tuned_loop,
    "jax": jax_scan,
    "default": partial(fnunsup_sweep, compile=False),
    "compiled": partial(fnunsup_sweep, compile=True),
    "default-modules": partial(fnunsup_sweep, compile=False, from_module=True),
    "compiled-modules": partial(fnunsup_sweep, compile=True, from_module=True),
    "default-bf16": partial(fnunsup_sweep, compile=False, bf16=True),
}
MAIN_CONTENDERS = list(CONTENDERS)[:6]


def contenders(label: str, case: Case, wanted: list[str] | None) -> list[str]:
    """The loop, and those of the `wanted` that have the case's model."""
    wanted = wanted or (["default", "default-bf16"] if label == "bf16" else MAIN_CONTENDERS)
    lacking = {"jax", "default-modules", "compiled-modules"} if case.model in ("gan", "diffusion") else set()
    lacking |= {"jax"} if case.model == "pipeline" or not importlib.util.find_spec("jax") else set()
    lacking |= {"default-bf16"} if case.model != "vae" else set()
    return [name for name in CONTENDERS if name in ("loop", *wanted) and name not in lacking]


def contender(name: str, case: Case, x: np.ndarray, device: str, cache: str):
    tempfile.tempdir = os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # precompiled headers go to the first
    return CONTENDERS[name](case, x, device)


def measure(names: list[str], case: Case, x: np.ndarray, args: argparse.Namespace) -> dict[str, dict[str, float]]:
    looping = {"loop", "tuned-loop"} | ({"jax"} if case.model in STEP_BY_STEP and args.device == "cpu" else set())
    seeds = {name: min(case.seeds, LOOP_SEEDS) if name in looping else case.seeds for name in names}
    with harness.workers({name: partial(contender, name, case, x, args.device, args.cache) for name in names}) as call:

        def timed(name: str, more: int, turn: int = 0) -> harness.Timing:
            steps = more + (RECORDED if name.startswith("default") else SHORT)
            return call(name, steps, range(turn * seeds[name], (turn + 1) * seeds[name]))

        first = {name: timed(name, 0).seconds for name in names}
        if "jax" in set(names) - looping:
            timed("jax", case.steps)  # it compiles once for each length
        calls = [
            {name: (timed(name, 0, turn), timed(name, case.steps, turn)) for name in names}
            for turn in range(args.turns)
        ]
    results = {}
    for name in names:
        short, long = (np.array([turn[name][i].seconds for turn in calls]) for i in (0, 1))
        finals = np.concatenate([turn[name][1].result[:, 3 * case.steps // 4 : case.steps].mean(1) for turn in calls])
        results[name] = {
            "ms_per_step": 1000 * np.median(long - short) / case.steps * case.seeds / seeds[name],
            "first_start_s": first[name],
            "warm_start_s": np.median(short),
            "peak_mb": calls[-1][name][1].peak_mb,
            "loss": float(finals.mean()),
            "loss_error": float(finals.std(ddof=1) / len(finals) ** 0.5) if len(finals) > 1 else np.inf,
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
        module_loop(case, x, "cpu")(1, [0])
    return counter.get_total_flops() * case.seeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, help="by default the first eight, or on a GPU the last")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, help="by default the first six; always the loop")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--turns", type=int, default=3, help="timings of each contender")
    parser.add_argument("--cache", help="a folder to keep compiled steps in, in place of an empty one")
    parser.add_argument("--quick", action="store_true", help="a tiny case, to see that the script works")
    parser.add_argument("--out", type=Path, default=Path("out/bench-sweep"), help="folder for metrics.json")
    args = parser.parse_args()
    chosen = args.cases or (MAIN_CASES if args.device == "cpu" else ["gpu"])
    cases = {"quick": Case("vae", 8, 8, 2, 16, 8, 100)} if args.quick else {name: CASES[name] for name in chosen}
    with tempfile.TemporaryDirectory() as empty:
        args.cache = args.cache or empty
        os.makedirs(args.cache, exist_ok=True)
        compare(cases, args)


def compare(cases: dict[str, Case], args: argparse.Namespace) -> None:
    peak, disagree = matrix_peak(args.device), []
    metrics = {"matrix_peak_gflops": peak / 1e9}
    print(f"matrix peak: {peak / 1e9:.0f} GFLOP/s")
    for label, case in cases.items():
        x = load(case)
        results, work = measure(contenders(label, case, args.contenders), case, x, args), matrix_work(case, x)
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
