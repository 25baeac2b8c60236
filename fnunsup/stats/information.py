"""Fisher information and the Cramér-Rao bound of any log-density, by automatic differentiation.

`log_density(params, x)` gives log p(x | params) for each row, and gets both in float64. The rows
and columns of a matrix follow the leaves of `params`, each flattened.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fnunsup import _checks, tree
from fnunsup._sizes import check_room
from fnunsup.data.arrays import as_tensors, as_vector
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
    `fisher_information`. The bound holds only if the support does not depend on the params.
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
