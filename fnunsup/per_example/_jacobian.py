"""The Jacobian of a batch's losses, reduced without holding all of it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnunsup import _checks, tree
from fnunsup._numerics import concatenated, row_sums, widen
from fnunsup.nn import _kernels
from fnunsup.per_example._graph import Factors, Unproven, factored_gradients, repair_cdist
from fnunsup.random import Key
from fnunsup.train.descent import Loss, checked_result
from fnunsup.tree import Tree

Leaves = dict[str, Tensor]


class General(NamedTuple):
    """Right for any loss: a backward pass through the whole batch for each row, `chunk` at a time."""

    pull_back: Callable[[Tensor], tuple[Leaves]]
    losses: Tensor
    chunk: int

    def stacked(self) -> Leaves:
        return concatenated(self._chunks(lambda gradient: gradient), len(self.losses))

    def squared_norms(self) -> Tensor:
        return concatenated(self._chunks(squared_norm), len(self.losses))

    def weighted_sum(self, weights: Tensor) -> Leaves:
        return self.pull_back(weights.to(self.losses.dtype))[0]

    def _chunks(self, reduce: Callable[[Leaves], Any]) -> Iterator[Any]:
        index = torch.arange(len(self.losses), device=self.losses.device)
        for chosen in index.split(self.chunk):
            yield torch.func.vmap(lambda i: reduce(self.weighted_sum(index == i)))(chosen)


class Dense(NamedTuple):
    """From the inputs of dense layers and the gradients at their outputs (Goodfellow, 2015)."""

    parts: dict[str, Factors | Tensor]
    leaves: Leaves
    losses: Tensor

    def stacked(self) -> Leaves:
        found = {path: x.left.mT @ x.right if isinstance(x, Factors) else x for path, x in self.parts.items()}
        return self._completed(found, len(self.losses))

    def squared_norms(self) -> Tensor:
        return torch.stack([_squared_norms(x) for x in self.parts.values()]).sum(0)

    def weighted_sum(self, weights: Tensor) -> Leaves:
        return self._completed({path: _weighted_sum(x, weights) for path, x in self.parts.items()})

    def _completed(self, found: Leaves, *rows: int) -> Leaves:
        return {
            path: found[path].to(leaf.dtype) if path in found else leaf.new_zeros((*rows, *leaf.shape))
            for path, leaf in self.leaves.items()
        }


def jacobian(
    loss: Loss, leaves: Leaves, key: Key, batch: Tree, method: str, chunk: int
) -> tuple[General | Dense, tuple[Any, ...]]:
    """The Jacobian with respect to `leaves`, and all that `loss(leaves, key, batch)` returned, from one call."""
    check_options(method, chunk)

    def forward(leaves: Leaves) -> tuple[Tensor, tuple[Any, ...]]:
        with _kernels.reading_graph():
            result = loss(leaves, key, batch)
        losses, info, new_params = checked_result(result)
        _check_one_per_row(losses, tree.rows(batch))
        return losses, ((losses, info, new_params)[: len(result)], _dense_parts(losses, leaves, method))

    losses, pull_back, (result, parts) = torch.func.vjp(forward, leaves, has_aux=True)  # type: ignore[misc]
    return Dense(parts, leaves, losses) if parts else General(pull_back, losses, chunk), result


def check_options(method: str, chunk: int) -> None:
    _checks.choice("method", method, ("auto", "dense", "general"))
    _checks.count("chunk", chunk)


def squared_norm(gradient: Leaves) -> Tensor:
    return torch.cat([_row_squares(g[None]) for g in gradient.values()]).sum()


def _dense_parts(losses: Tensor, leaves: Leaves, method: str) -> dict[str, Factors | Tensor]:
    """Empty if the general method is to be used."""
    try:
        if method != "general":
            return factored_gradients(losses, leaves)
    except Unproven as reason:
        if method == "dense":
            raise ValueError(f"`method` 'dense' does not fit this loss: {reason}; leave `method` out") from None
    repair_cdist(losses)
    return {}


def _check_one_per_row(losses: Tensor, rows: int) -> None:
    if losses.shape != (rows,):
        raise ValueError(
            f"per-example gradients need one loss for each of the {rows} rows, but `loss` gave shape "
            f"{tuple(losses.shape)}; leave out the mean over rows. A loss of the batch as a whole has no such gradients"
        )


def _squared_norms(part: Factors | Tensor) -> Tensor:
    if not isinstance(part, Factors):
        return _row_squares(part)
    uses, inputs, outputs = *part.left.shape[1:], part.right.shape[2]
    if uses == 1:
        return _row_squares(part.left) * _row_squares(part.right)
    left, right = part.left.double(), part.right.double()  # the uses may nearly cancel
    # Whichever is cheaper is also no larger than the factors themselves.
    if uses * (inputs + outputs) < inputs * outputs:
        return row_sums((left @ left.mT) * (right @ right.mT)).clamp(min=0)
    return _row_squares(left.mT @ right)


def _row_squares(x: Tensor) -> Tensor:
    # In float32 the squares of exploding gradients overflow, just when clipping is needed.
    return torch.linalg.vector_norm(x.reshape(len(x), -1).double(), dim=1).square()


def _weighted_sum(part: Factors | Tensor, weights: Tensor) -> Tensor:
    if not isinstance(part, Factors):
        part = widen(part)
        return torch.tensordot(weights.to(part.dtype), part, 1)
    left, right = widen(part.left), widen(part.right)
    weights = weights.to(left.dtype)[:, None, None]
    left, right = (left * weights, right) if left.numel() < right.numel() else (left, right * weights)
    return left.flatten(0, 1).T @ right.flatten(0, 1)
