"""Time the mean of clipped per-example gradients on a 784-256-32-256-784 autoencoder, batch 256.

The targets for `clipped`: at most 2× a plain gradient, and at least 20× faster than vmap(grad) at its
best chunk size. Everything is eager, with the same weights and batch, and is timed twice: with torch's
default matrix products, and with those that `fit` and `sweep` choose. A time is a median over the turns.
"""

import contextlib
import statistics
import warnings
from functools import partial

import harness
import torch

import fnunsup as fu
from fnunsup import per_example
from fnunsup.train.backends import cpu

SIZES, NOISE, KEY = [784, 256, 32, 256, 784], 1.0, fu.random.key(0)
NET = fu.nn.mlp(SIZES)
PRODUCTS = {"default": contextlib.nullcontext, "as in fit": cpu.fast_products}
CHUNKS = (4, 16, 256)
# For each process, what it times and how many calls make a turn.
CALLS = {
    "fnunsup": {"mean_gradient": 20, "clipped": 20, "clipped, noise": 10, "clipped, general": 1},
    "torch": {"backward": 20, **{f"vmap(grad), chunk {chunk}": 1 for chunk in CHUNKS}},
    "opacus": {"Opacus ghost": 20, "Opacus ghost, noise": 10},
}


def loss(params, key, x):
    return (NET.apply(params, x) - x).square().sum(1), {}


def ours(params, x, max_norm):
    gradients = {
        "mean_gradient": fu.mean_gradient,
        "clipped": per_example.clipped(max_norm),
        "clipped, noise": per_example.clipped(max_norm, noise=NOISE),
        "clipped, general": per_example.clipped(max_norm, method="general"),
    }
    return {name: lambda fn=fn: fu.tree.leaves(fn(loss, params, KEY, x)[0]) for name, fn in gradients.items()}


def as_module(params):
    layers = []
    for own in params:
        layers.append(torch.nn.Linear(*own["weight"].shape) if own else torch.nn.ReLU())
        layers[-1].load_state_dict({name: x.t() for name, x in own.items()})
    return torch.nn.Sequential(*layers).to(params[0]["weight"].device)


def plain_torch(params, x, max_norm):
    module = as_module(params)

    def backward():
        module.zero_grad()
        (module(x) - x).square().sum(1).mean().backward()
        return [p.grad.t() for p in module.parameters()]

    each = torch.func.vmap(torch.func.grad(lambda params, row: loss(params, KEY, row[None])[0][0]), (None, 0))

    def by_vmap(chunk):
        total = [torch.zeros_like(p) for p in fu.tree.leaves(params)]
        for rows in x.split(chunk):
            grads = [g.flatten(1) for g in fu.tree.leaves(each(params, rows))]
            norms = torch.stack([g.norm(dim=1) for g in grads]).norm(dim=0)
            weights = (max_norm / norms).clamp(max=1) / len(x)
            for own, g in zip(total, grads, strict=True):
                own.view(-1).addmv_(g.T, weights)
        return total

    return {"backward": backward, **{f"vmap(grad), chunk {chunk}": partial(by_vmap, chunk) for chunk in CHUNKS}}


def opacus(params, x, max_norm):
    from opacus.grad_sample import GradSampleModuleFastGradientClipping
    from opacus.optimizers import DPOptimizerFastGradientClipping
    from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping

    warnings.filterwarnings("ignore", "Full backward hook is firing")
    module = GradSampleModuleFastGradientClipping(as_module(params), max_grad_norm=max_norm, use_ghost_clipping=True)
    optimizer = DPOptimizerFastGradientClipping(
        torch.optim.SGD(module.parameters()), noise_multiplier=NOISE, max_grad_norm=max_norm, expected_batch_size=len(x)
    )

    def ghost(noise):
        optimizer.zero_grad(set_to_none=True)
        DPTensorFastGradientClipping(module, optimizer, (module(x) - x).square().sum(1)).backward()
        if noise:
            optimizer.pre_step()  # adds the noise and divides by the rows, without updating the weights
        return [p.grad.t() if noise else p.grad.div_(len(x)).t() for p in module.parameters()]

    return {"Opacus ghost": partial(ghost, False), "Opacus ghost, noise": partial(ghost, True)}


def contender(make, rows, device):
    cpu.keep_freed_memory()
    params, x = NET.init(KEY.to(device)), fu.random.uniform(fu.random.key(1, device=device), (rows, SIZES[0]))
    functions = make(params, x, float(per_example.norms(loss, params, KEY, x).median()))  # clips half the rows

    def run(name, products, calls):
        with PRODUCTS[products]():
            for _ in range(calls):
                grads = functions[name]()
        return [g.numpy(force=True) for g in grads]

    return run


def measure(call, products, turns):
    """Milliseconds for each contender, after checking that the clipped gradients agree."""
    jobs = [(process, name, calls) for process, own in CALLS.items() for name, calls in own.items()]
    warm = {name: fu.tree.map(torch.tensor, call(process, name, products, 1).result) for process, name, _ in jobs}
    for name, grads in warm.items():
        if "noise" not in name:
            reference = warm["mean_gradient" if name in ("mean_gradient", "backward") else "clipped"]
            torch.testing.assert_close(grads, reference, rtol=1e-3, atol=1e-5, msg=lambda text, n=name: f"{n}: {text}")
    times = [
        {name: 1000 * call(process, name, products, calls).seconds / calls for process, name, calls in jobs}
        for _ in range(turns)
    ]
    return {name: statistics.median(turn[name] for turn in times) for name in warm}


def main() -> None:
    parser = harness.make_parser(__doc__, "per-example", quick="a batch of 16 and one turn")
    parser.add_argument("--turns", type=int, default=7, help="timings of each contender")
    args = parser.parse_args()
    rows, turns = (16, 1) if args.quick else (256, args.turns)

    metrics = {}
    makers = {"fnunsup": ours, "torch": plain_torch, "opacus": opacus}
    with harness.workers({name: partial(contender, make, rows, args.device) for name, make in makers.items()}) as call:
        for products in PRODUCTS:
            ms = measure(call, products, turns)
            print(f"\nproducts: {products:16}{'ms':>9}{'× clipped':>11}")
            for name, value in ms.items():
                print(f"{name:26}{value:9.2f}{value / ms['clipped']:11.2f}")
                metrics[f"{products}/{name}/ms"] = value
            cost = ms["clipped"] / min(ms["mean_gradient"], ms["backward"])
            gain = min(value for name, value in ms.items() if name.startswith("vmap")) / ms["clipped"]
            print(
                f"{cost:.2f}× the faster plain gradient (target ≤ 2); {gain:.1f}× as fast as vmap(grad) (target ≥ 20)"
            )
            metrics.update({f"{products}/cost_over_plain": cost, f"{products}/speedup_over_vmap": gain})
    harness.write_metrics(args.out, metrics)


if __name__ == "__main__":
    main()
