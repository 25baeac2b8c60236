"""How good an estimator can be (Fisher information, the Cramér-Rao bound), and how good one is in simulation.

`log_density(params, x)` gives log p(x | params) for each row, and gets both in float64. The rows
and columns of a matrix follow the leaves of `params`, each flattened.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fnunsup import _checks, random, tree
from fnunsup._sizes import check_room
from fnunsup.data.arrays import as_tensors, as_vector
from fnunsup.random import Key
from fnunsup.stats.densities import LogDensity, derivatives, flat, in_float64, log_densities
from fnunsup.tree import Tree


def fisher_information(
    log_density: LogDensity, params: Tree, x: Tree, *, weights: Any = None, observed: bool = False
) -> Tensor:
    """The information in one row, E[∇log p · ∇log pᵀ], as a mean over the rows of `x`.

    `x` holds draws from the model at `params`; or its outcomes, with their probabilities as `weights`,
    which makes the mean exact. With `observed` it is −E[∇²log p], the usual choice for real data.
    """
    x = in_float64(as_tensors(x, "x"))
    vector, rebuild = flat(in_float64(params, tree.leaves(x)[0].device))
    shares = _shares(weights, tree.rows(x)).to(vector.device)
    what = f"the information of {len(vector):,} parameters in {len(shares):,} rows"
    check_room(2 * len(vector) * len(shares), vector.device, what, "average the results for parts of `x`")

    def terms(vector: Tensor) -> Tensor:
        with _GradientsKept():
            return log_densities(log_density, rebuild(vector), x)

    scores, hessian = derivatives(terms, vector, shares)[2:]
    information = -hessian if observed else (scores * shares) @ scores.T
    if _checks.anywhere(~information.isfinite()):
        raise ValueError("`log_density` has no finite derivatives at `params`; check that `x` is in its support")
    return information


def cramer_rao(
    log_density: LogDensity,
    params: Tree,
    x: Tree,
    *,
    n: int,
    of: Callable[[Tree], Tree] | None = None,
    **options: Any,
) -> Tensor:
    """The least covariance of an unbiased estimator from `n` rows: J·I⁻¹·Jᵀ / n.

    It estimates `of(params)`, whose Jacobian is J, or else `params`. `x` and `options` are those of
    `fisher_information`. The bound holds only if the support does not depend on the params, which is not checked.
    A singular information matrix raises a `ValueError`.
    """
    n = _checks.count("n", n)
    information = fisher_information(log_density, params, x, **options)
    scales = information.diagonal().sqrt()
    # With a unit diagonal, being singular does not depend on the units.
    values, vectors = torch.linalg.eigh((information / scales / scales[:, None]).nan_to_num(0, 0, 0))
    if _checks.anywhere(values < 1e-13):
        raise ValueError(
            "the Fisher information is singular or not positive, so there is no bound; "
            "remove parameters that the density does not determine, or pass more rows in `x`"
        )
    root = vectors / scales[:, None] / values.sqrt()
    if of is not None:
        vector, rebuild = flat(in_float64(params, root.device))
        root = torch.func.jacrev(lambda v: flat(of(rebuild(v)))[0])(vector) @ root
    return root @ root.T / n


class Quality(NamedTuple):
    """Trees like the estimate, in float64, with mse = bias² + variance."""

    bias: Tree
    variance: Tree
    mse: Tree
    bias_error: Tree  # standard errors of the simulation itself
    mse_error: Tree
    failures: int  # trials whose estimate was not finite, which are left out


def estimator_quality(
    key: Key,
    estimator: Callable[[Tree], Tree],
    sample: Callable[[Key], Tree],
    truth: Tree,
    *,
    trials: int = 10_000,
    chunk: int | None = None,
) -> Quality:
    """How far `estimator(sample(key))` is from `truth`, over `trials` keys, under vmap.

    One `key` gives every estimator the same data sets. `chunk` is the most trials at once, by default
    about a million numbers' worth; it bounds memory and does not change the draws.
    """
    keys = random.split(key, _checks.count("trials", trials, minimum=2))
    _check_follows_key(sample, keys[:2])
    if chunk is None:
        chunk = max(1, (1 << 20) // max(1, sum(x.numel() for x in tree.leaves(sample(keys[0])))))
    estimates = torch.func.vmap(lambda key: estimator(sample(key)), chunk_size=_checks.count("chunk", chunk))(keys)
    found, rebuild = tree.paths(estimates), tree.flatten(estimates)[1]
    true = tree.paths(in_float64(truth, key.device))
    shapes = {path: tuple(x.shape[1:]) for path, x in found.items()}
    if shapes != (wanted := {path: tuple(x.shape) for path, x in true.items()}):
        raise ValueError(f"`truth` must be shaped like the estimate, {shapes}, not {wanted}")
    if not all(x.isfinite().all() for x in true.values()):
        raise ValueError("`truth` has NaN or infinite values; pass the values that `sample` draws from")

    errors = [x.double() - true[path] for path, x in found.items()]
    finite = torch.stack([x.isfinite().reshape(trials, -1).all(1) for x in errors]).all(0)
    kept = int(finite.sum())
    if kept < 2:
        raise ValueError(
            f"`estimator` gave NaN or infinity in {trials - kept} of {trials} trials; try it on one sample"
        )

    def over_trials(statistic: Callable[[Tensor], Tensor]) -> Tree:
        return rebuild([statistic(x[finite]) for x in errors])

    return Quality(
        bias=over_trials(lambda x: x.mean(0)),
        variance=over_trials(lambda x: x.var(0, correction=0)),
        mse=over_trials(lambda x: x.square().mean(0)),
        bias_error=over_trials(lambda x: x.std(0) / math.sqrt(kept)),
        mse_error=over_trials(lambda x: x.square().std(0) / math.sqrt(kept)),
        failures=trials - kept,
    )


class _GradientsKept(TorchFunctionMode):
    """A parameter that goes through `math.exp` would seem to carry no information."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in ("__float__", "item", "tolist") and args[0].requires_grad:
            raise ValueError("`log_density` makes a Python number of a parameter; use torch's functions, not math's")
        return func(*args, **(kwargs or {}))


def _shares(weights: Any, rows: int) -> Tensor:
    if weights is None:
        return torch.full((rows,), 1 / rows, dtype=torch.float64)
    shares = as_vector(weights, "weights", rows)
    _checks.within("weights", shares.min(), 0)
    _checks.within("the sum of weights", shares.sum(), 0, open_low=True)
    return shares / shares.sum()


def _check_follows_key(sample: Callable[[Key], Tree], keys: Key) -> None:
    """Under vmap other randomness is drawn once for all trials, which would report no variance."""
    first, second = (tree.leaves(torch.func.vmap(sample)(keys)) for _ in range(2))
    ignores_key = all(x.stride(0) == 0 for x in first)  # vmap only expands what does not depend on its input
    if ignores_key or not all(a.isclose(b, 0, 0, equal_nan=True).all() for a, b in zip(first, second, strict=True)):
        raise ValueError("`sample` must draw from the key that it is given, with fu.random, and from nothing else")
