"""Train one VAE over many seeds: with `fu.sweep`, as a loop of nn.Modules, and in JAX.

Every contender runs in a process of its own, on the same float32 data, model, optimizer and number of
steps, and records its loss at every step. They take turns, so that a slow spell of the machine hits
all alike. A step's time is the difference between a long and a short warm call, per step, as the median
over the turns. Start-up is the time of the short call: cold, with an empty compiler cache, and warm.
"""

import argparse
import contextlib
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import harness
import numpy as np

RATE = 1e-3


class Case(NamedTuple):
    features: int
    hidden: int
    latent: int
    batch: int
    seeds: int
    steps: int

    def __str__(self) -> str:
        return f"{self.features}-{self.hidden}-{self.latent}, {self.batch}, {self.seeds}"


CASES = [Case(8, 32, 2, 64, 256, 600), Case(64, 128, 8, 64, 32, 600), Case(784, 256, 16, 128, 8, 200)]


def load(case: Case) -> np.ndarray:
    """Fashion-MNIST for 784 features, the digits for 64, and the fourth line of each digit for 8."""
    if case.features == 784:
        return harness.fashion_images(10_000)
    from sklearn.datasets import load_digits

    x = (load_digits().data / 16).astype(np.float32)
    return x if case.features == 64 else x[:, 24:32].copy()


# A contender takes (case, x) and gives `train(steps)`, which trains every seed and returns losses[seed, step].


def fnunsup_sweep(case, x, *, compile):
    import fnunsup as fu
    from fnunsup.models import vae

    def make():
        return vae.algorithm(vae.mlp(case.features, [case.hidden], case.latent), fu.optim.adam(RATE))

    def train(steps):
        options = {"steps": steps, "batch_size": case.batch, "compile": compile, "progress": False}
        return np.stack([run.history["loss"] for run in fu.sweep(make, x, seeds=case.seeds, **options)])

    return train


def module_loop(case, x, *, fused=None, products=contextlib.nullcontext):
    import torch
    from torch import nn

    data, per_epoch = torch.from_numpy(x), len(x) // case.batch

    def train_one(seed, steps):
        torch.manual_seed(seed)
        encoder, decoder = (
            nn.Sequential(nn.Linear(inputs, case.hidden), nn.ReLU(), nn.Linear(case.hidden, outputs))
            for inputs, outputs in [(case.features, 2 * case.latent), (case.latent, case.features)]
        )
        optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], RATE, fused=fused)
        losses = []
        for step in range(steps):
            if step % per_epoch == 0:
                batches = torch.randperm(len(data)).split(case.batch)
            batch = data[batches[step % per_epoch]]
            mean, log_variance = encoder(batch).chunk(2, dim=1)
            logits = decoder(mean + (0.5 * log_variance).exp() * torch.randn_like(mean))
            error = nn.functional.binary_cross_entropy_with_logits(logits, batch, reduction="sum")
            loss = (error + 0.5 * (mean.square() + log_variance.exp() - 1 - log_variance).sum()) / case.batch
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    def train(steps):
        with products():
            return np.array([train_one(seed, steps) for seed in range(case.seeds)])

    return train


def tuned_loop(case, x):
    """Fused Adam, and the matrix kernels that `sweep` selects."""
    from fnunsup.train.cpu import fast_products

    return module_loop(case, x, fused=True, products=fast_products)


def jax_scan(case, x):
    import jax
    import jax.numpy as jnp
    import optax

    optimizer, per_epoch = optax.adam(RATE), len(x) // case.batch
    sizes = [(case.features, case.hidden), (case.hidden, 2 * case.latent)]
    sizes += [(case.latent, case.hidden), (case.hidden, case.features)]

    def layer(key, inputs, outputs):
        draw = partial(jax.random.uniform, minval=-(inputs**-0.5), maxval=inputs**-0.5)
        weight_key, bias_key = jax.random.split(key)
        return draw(weight_key, (inputs, outputs)), draw(bias_key, (outputs,))

    def mlp(first, second, x):
        return jax.nn.relu(x @ first[0] + first[1]) @ second[0] + second[1]

    def loss(params, key, batch):
        mean, log_variance = jnp.split(mlp(*params[:2], batch), 2, axis=1)
        logits = mlp(*params[2:], mean + jnp.exp(0.5 * log_variance) * jax.random.normal(key, mean.shape))
        kl = 0.5 * (mean**2 + jnp.exp(log_variance) - 1 - log_variance).sum()
        return ((jax.nn.softplus(logits) - batch * logits).sum() + kl) / case.batch

    def train_one(key, data, steps):
        init_key, order_key, noise_key = jax.random.split(key, 3)
        params = [layer(k, *size) for k, size in zip(jax.random.split(init_key, 4), sizes, strict=True)]

        def step(carry, count):
            params, moments, order = carry
            order = jax.lax.cond(
                count % per_epoch == 0,
                lambda: jax.random.permutation(jax.random.fold_in(order_key, count), len(data)),
                lambda: order,
            )
            batch = data[jax.lax.dynamic_slice_in_dim(order, count % per_epoch * case.batch, case.batch)]
            value, grads = jax.value_and_grad(loss)(params, jax.random.fold_in(noise_key, count), batch)
            updates, moments = optimizer.update(grads, moments)
            return (optax.apply_updates(params, updates), moments, order), value

        return jax.lax.scan(step, (params, optimizer.init(params), jnp.arange(len(data))), jnp.arange(steps))

    program, data = jax.jit(jax.vmap(train_one, in_axes=(0, None, None)), static_argnums=2), jnp.asarray(x)
    return lambda steps: np.asarray(program(jax.random.split(jax.random.key(0), case.seeds), data, steps)[1])


CONTENDERS = {
    "loop": module_loop,
    "loop, fused Adam": partial(module_loop, fused=True),
    "loop, fused, oneDNN": tuned_loop,
    "jax": jax_scan,
    "sweep, eager": partial(fnunsup_sweep, compile=False),
    "sweep, compiled": partial(fnunsup_sweep, compile=True),
}
SHORT = 10  # steps
LOOP_SEEDS = 8  # the loop's seeds run one after another, so its time for more of them is a multiple


def contender(name: str, case: Case, x: np.ndarray, cache: str):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    return CONTENDERS[name](case, x)


def measure(case: Case, x: np.ndarray, turns: int) -> dict[str, dict[str, float]]:
    seeds = {name: min(case.seeds, LOOP_SEEDS) if name.startswith("loop") else case.seeds for name in CONTENDERS}
    with tempfile.TemporaryDirectory() as cache:
        makers = {name: partial(contender, name, case._replace(seeds=n), x, cache) for name, n in seeds.items()}
        with harness.workers(makers) as call:
            cold = {name: call(name, SHORT).seconds for name in CONTENDERS}
            call("jax", case.steps)  # it compiles once for each length
            calls = [{name: (call(name, SHORT), call(name, case.steps)) for name in CONTENDERS} for _ in range(turns)]
    results = {}
    for name in CONTENDERS:
        short, long = (np.array([turn[name][i].seconds for turn in calls]) for i in (0, 1))
        _, losses, peak = calls[-1][name][1]
        elbos = -losses[:, -100:].mean(1)
        results[name] = {
            "ms_per_step": 1000 * np.median(long - short) / (case.steps - SHORT) * case.seeds / seeds[name],
            "cold_start_s": cold[name],
            "warm_start_s": np.median(short),
            "peak_mb": peak,
            "elbo": float(elbos.mean()),
            "elbo_error": float(elbos.std(ddof=1) / len(elbos) ** 0.5),
        }
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", type=int, nargs="+", choices=range(len(CASES)), default=range(len(CASES)))
    parser.add_argument("--turns", type=int, default=3, help="timings of each contender")
    parser.add_argument("--quick", action="store_true", help="a tiny case, to see that the script works")
    parser.add_argument("--out", type=Path, default=Path("out/bench-sweep"), help="folder for metrics.json")
    args = parser.parse_args()

    metrics, disagree = {}, []
    for case in [Case(8, 8, 2, 16, 8, 100)] if args.quick else [CASES[i] for i in args.cases]:
        results = measure(case, load(case), 1 if args.quick else args.turns)
        print(f"\n{case}: {case.steps} steps")
        print(f"{'':20}{'ms/step':>9}{'× loop':>8}{'× jax':>7}{'cold s':>8}{'warm s':>8}{'peak MB':>9}   ELBO ± s.e.")
        loop = results["loop"]
        for name, own in results.items():
            own["against_loop"], own["against_jax"] = (
                results[p]["ms_per_step"] / own["ms_per_step"] for p in ("loop", "jax")
            )
            print(
                f"{name:20}{own['ms_per_step']:9.2f}{own['against_loop']:8.2f}{own['against_jax']:7.2f}"
                f"{own['cold_start_s']:8.1f}{own['warm_start_s']:8.1f}{own['peak_mb']:9.0f}"
                f"   {own['elbo']:.3f} ± {own['elbo_error']:.3f}",
                flush=True,
            )
            metrics.update({f"{case}/{name}/{key}": value for key, value in own.items()})
            if not abs(own["elbo"] - loop["elbo"]) <= 4 * np.hypot(own["elbo_error"], loop["elbo_error"]):
                disagree.append(f"{name} on {case}")
    harness.write_metrics(args.out, metrics)
    if disagree:
        raise SystemExit(f"the ELBO is over four standard errors from the loop's for: {', '.join(disagree)}")


if __name__ == "__main__":
    main()
