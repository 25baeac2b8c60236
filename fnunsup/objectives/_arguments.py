"""What the objectives do to their arguments: check them, and bring them into a common form."""

import torch
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import Scalar, widen

_SLACK = 1e-3  # for rounding, as after resizing an image


def tensors(**arguments: Tensor) -> None:
    """An array is not converted silently, because one that comes from a network has lost its gradient."""
    for name, x in arguments.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"`{name}` must be a tensor, not {type(x).__name__}; convert an array with torch.as_tensor")


def matching(**arguments: Tensor) -> None:
    tensors(**arguments)
    _checks.same_shape(**arguments)


def one_number(name: str, value: Scalar) -> None:
    if isinstance(value, Tensor) and value.shape not in ((), (1,)):
        raise ValueError(f"`{name}` must be one number, not shape {tuple(value.shape)}; vmap over several")


def per_row(name: str, result: Tensor, rows: int) -> None:
    """What a callable gave must not have been reduced over the batch."""
    tensors(**{name: result})
    if result.shape[:1] != (rows,):
        raise ValueError(
            f"`{name}` must give a result for each of {rows} rows, not shape {tuple(result.shape)}; "
            "leave out any mean or sum over the batch"
        )


def checked_groups(name: str, groups: Tensor, rows: int) -> Tensor:
    tensors(**{name: groups})
    if groups.shape != (rows,) or groups.is_floating_point():
        raise ValueError(
            f"`{name}` must hold one integer for each of {rows} rows, not {groups.dtype} {tuple(groups.shape)}"
        )
    return groups


def shares(name: str, x: Tensor) -> None:
    if (span := _checks.bounds(x)) and (span[0] < 0 or span[1] > 1):
        raise ValueError(f"`{name}` must be in [0, 1], but spans {span}")


def distributions(name: str, x: Tensor) -> Tensor:
    """`x`, scaled to sum to 1 along its last axis. Zeros stay zeros."""
    unit_range(name, x, "a distribution", "of logits or logarithms, take a softmax")
    x = widen(x)
    totals = x.sum(-1, keepdim=True)
    return x / totals.masked_fill(totals == 0, 1)


def unit_range(name: str, x: Tensor, needed_by: str, remedy: str) -> None:
    """Outside [0, 1] a cross-entropy has no minimum, and training would run away."""
    if (span := _checks.bounds(x)) and (span[0] < -_SLACK or span[1] > 1 + _SLACK):
        raise ValueError(
            f"{needed_by} needs values in [0, 1], but `{name}` has some from {span[0]:g} to {span[1]:g}; {remedy}"
        )


def pair(**views: Tensor) -> tuple[Tensor, Tensor]:
    """Two matrices of one shape, in one dtype that is float32 or wider."""
    matching(**views)
    first, second = map(widen, views.values())
    if first.ndim != 2 or not first.numel():
        raise ValueError(f"`{'` and `'.join(views)}` must be [rows, width], not {tuple(first.shape)}")
    dtype = torch.promote_types(first.dtype, second.dtype)
    return first.to(dtype), second.to(dtype)


def unit_rows(z: Tensor) -> Tensor:
    """Each row at length 1. A zero row stays zero."""
    # Dividing by the largest entry first keeps the squares in range, with no epsilon to bias short rows.
    largest = z.detach().abs().amax(1, keepdim=True)
    z = z / torch.where(largest == 0, 1, largest)
    return z * torch.where(largest == 0, 1, z.square().sum(1, keepdim=True)).rsqrt()
