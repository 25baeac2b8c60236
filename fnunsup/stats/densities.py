"""A user's log-density as a checked function of one float64 vector, with its first and second derivatives."""

from collections.abc import Callable
from numbers import Real
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fnunsup import tree
from fnunsup.data.arrays import to_tensor
from fnunsup.tree import Tree

LogDensity: TypeAlias = Callable[[Tree, Tree], Tensor]
MAX_PARAMETERS = 2000  # matrices are dense, and are factorised in cubic time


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
