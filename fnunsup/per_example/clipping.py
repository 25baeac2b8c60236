"""Per-example clipping and noise: the step of Abadi et al. (2016), without its sampling or accounting."""

import contextlib
import functools
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fnunsup import _checks, _describe, random, tree
from fnunsup._numerics import Scalar, cast, safe_sqrt
from fnunsup.per_example._independence import check_rows_apart
from fnunsup.per_example._jacobian import check_options, jacobian
from fnunsup.random import Key
from fnunsup.train.descent import Gradient, Loss
from fnunsup.tree import Tree

# The loss gets the step's key as it is, so the noise takes a stream that no loss will fold in by chance.
_NOISE_STREAM = 0x3F84D5B5B5470917
_UNBOUNDED = (
    "one row moves the gradients of the others, and `clipped` cannot bound its effect; "
    "clip the batch's gradient with fu.optim.clip_by_global_norm, or keep the rows apart, as layer norm does"
)


def clipped(max_norm: Scalar, *, noise: Scalar = 0.0, method: str = "auto", chunk: int = 16) -> Gradient:
    """A `gradient=` for `descend`: (Σᵢ gᵢ·min(1, max_norm / ‖gᵢ‖) + noise·max_norm·N(0, I)) / rows.

    It adds the metric "clipped", the share of rows whose norm was above `max_norm`. It gives no privacy
    guarantee: batches are not Poisson samples, and keys are not secret. See `gradients` for the options.

    A loss that couples rows is refused, since `max_norm` would not bound the effect of one.

    Args:
        max_norm: Each row's gradient is scaled down to this norm if it is longer.
        noise: The standard deviation of the Gaussian noise, as a multiple of `max_norm`.
        method, chunk: As in `gradients`.
    """
    _checks.within("max_norm", max_norm, 0, open_low=True)
    _checks.within("noise", noise, 0)
    check_options(method, chunk)
    if not isinstance(max_norm * noise, Tensor) and max_norm * noise == torch.inf:
        raise ValueError("`noise` is in units of `max_norm`, so both must be finite; lower `max_norm` or drop `noise`")

    passed: WeakValueDictionary[int, Loss] = WeakValueDictionary()  # so that a loop of direct calls checks once

    def add_noise(grads: Tree, key: Key, rows: int) -> Tree:
        if not isinstance(noise, Tensor) and noise == 0:
            return grads
        leaves, replaced = tree.edit(grads)
        return replaced(_noised(leaves, random.fold_in(key, _NOISE_STREAM), _spread(noise, max_norm) / rows))

    def gradient(loss: Loss, params: Tree, key: Key, batch: Tree, noisy: bool = True) -> tuple[Tree, tuple[Any, ...]]:
        leaves, replaced = tree.edit(params)

        def of_leaves(leaves: Tree, key: Key, batch: Tree) -> tuple[Any, ...]:
            return loss(replaced(leaves), key, batch)

        slopes, (losses, info, *rest) = jacobian(of_leaves, leaves, key, batch, method, chunk)
        if id(loss) not in passed and _checks.readable() and _is_early(loss):
            check_rows_apart(of_leaves, leaves, key, batch, _UNBOUNDED)
            with contextlib.suppress(TypeError):  # it takes no weak reference
                passed[id(loss)] = loss
        if "clipped" in info:
            raise ValueError("the info of `loss` has an entry 'clipped', which `clipped` adds itself; rename it")
        excess = safe_sqrt(slopes.squared_norms()) / max_norm
        grads = slopes.weighted_sum(1 / (len(losses) * excess.clamp(min=1)))
        grads = add_noise(grads, key, len(losses)) if noisy else grads
        return replaced(grads), (losses, {**info, "clipped": (excess > 1).float()}, *rest)

    # For `accumulated`: noise in each part would add up to too much.
    gradient.noise_apart = functools.partial(gradient, noisy=False), add_noise  # type: ignore[attr-defined]
    gradient.description = _describe.call("clipped", max_norm, noise=noise)  # type: ignore[attr-defined]
    return gradient


def _is_early(loss: Loss) -> bool:
    """The loss of a step of `descend` has its `count`. The second is checked too, since a weight may rise from 0."""
    count = getattr(loss, "count", None)
    return not isinstance(count, Tensor) or _checks.anywhere(count < 2)


def _spread(noise: Scalar, max_norm: Scalar) -> Scalar:
    if not isinstance(noise, Tensor):
        return noise * max_norm
    limit = max_norm + torch.zeros_like(noise, dtype=torch.float64)
    return noise * torch.where((noise == 0) & limit.isinf(), 0, limit)  # a grid's baseline is 0·∞


def _noised(grads: dict[str, Tensor], key: Key, spread: Scalar) -> dict[str, Tensor]:
    return {
        path: g + cast(spread, g) * random.normal(own_key, g.shape, dtype=g.dtype)
        for (path, g), own_key in zip(grads.items(), random.split(key, len(grads)), strict=True)
    }
