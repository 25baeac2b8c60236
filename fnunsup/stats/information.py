"""Fisher information and the Cramér-Rao bound of any log-density, by automatic differentiation.

`log_density(params, x)` gives log p(x | params) for each row, and gets both in float64. The rows
and columns of a matrix follow the leaves of `params`, each flattened.
"""

import contextlib
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

from fnunsup import _checks, tree
from fnunsup.data.arrays import as_tensors, as_vector, to_tensor
from fnunsup.tree import Tree

LogDensity: TypeAlias = Callable[[Tree, Tree], Tensor]
MAX_PARAMETERS = 2000  # matrices are dense, and are factorised in cubic time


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

    def terms(vector: Tensor) -> Tensor:
        with _GradientsKept():
            return log_densities(log_density, rebuild(vector), x)

    scores, hessian = derivatives(terms, vector, shares)[2:]
    information = -hessian if observed else (scores * shares) @ scores.T
    if _checks.readable() and not _checks.plain(information).isfinite().all():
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
    if _checks.readable() and _checks.plain(values).min() < 1e-13:
        raise ValueError(
            "the Fisher information is singular or not positive, so there is no bound; "
            "remove parameters that the density does not determine, or pass more rows in `x`"
        )
    root = vectors / scales[:, None] / values.sqrt()
    if of is not None:
        vector, rebuild = flat(in_float64(params, root.device))
        root = torch.func.jacrev(lambda v: flat(of(rebuild(v)))[0])(vector) @ root
    return root @ root.T / n


def derivatives(
    terms: Callable[[Tensor], Tensor], vector: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The terms; the gradient of their weighted sum; each one's gradient, as columns; and the sum's Hessian.

    Differentiating the gradient by the weights gives the last two in one pass for each parameter.
    """

    def gradient(vector: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        values, pull = torch.func.vjp(terms, vector)[:2]
        return pull(weights.to(values.dtype))[0], values

    slope, pull, values = torch.func.vjp(gradient, vector, weights, has_aux=True)  # type: ignore[misc]
    basis = torch.eye(len(vector), dtype=vector.dtype, device=vector.device)
    hessian, scores = torch.func.vmap(pull, chunk_size=max(1, (1 << 20) // len(weights)))(basis)
    return values, slope, scores, (hessian + hessian.T) / 2


def log_densities(log_density: LogDensity, params: Tree, x: Tree) -> Tensor:
    values = log_density(params, x)
    if not isinstance(values, Tensor) or values.shape != (tree.rows(x),):
        got = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
        raise ValueError(
            f"`log_density` must give a tensor with one value for each of the {tree.rows(x)} rows, not {got}; "
            "sum over the features only, and look for accidental broadcasting"
        )
    return values


def in_float64(values: Tree, device: torch.device | None = None) -> Tree:
    """A tree of numbers and arrays as float64 tensors."""

    def convert(x: Any) -> Tensor:
        tensor = torch.tensor(x, dtype=torch.float64) if isinstance(x, Real) else to_tensor(x, "params")
        return tensor.to(device, torch.float64)

    return tree.map(convert, values)


def flat(params: Tree) -> tuple[Tensor, Callable[[Tensor], Tree]]:
    """All the leaves as one vector, and the function that undoes that."""
    leaves, rebuild = tree.flatten(params)
    sizes = [x.numel() for x in leaves]
    if not 0 < sum(sizes) <= MAX_PARAMETERS:
        raise ValueError(
            f"`params` must hold 1 to {MAX_PARAMETERS} numbers, not {sum(sizes)}; train a larger model with fu.descend"
        )

    def unflatten(vector: Tensor) -> Tree:
        return rebuild([part.reshape(x.shape) for part, x in zip(vector.split(sizes), leaves, strict=True)])

    return torch.cat([x.reshape(-1) for x in leaves]), unflatten


@contextlib.contextmanager
def unvalidated() -> Iterator[None]:
    """Let torch.distributions give NaN for a bad parameter, where it would raise for a whole batch."""
    before = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(before)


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
