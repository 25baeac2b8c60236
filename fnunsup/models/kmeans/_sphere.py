"""The cosine form is k-means on rows and centres of length 1, between which ‖x − c‖² = 2·(1 − cos)."""

import torch
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import map_rows
from fnunsup.models.kmeans._passes import Statistics, statistics

_TIE = 2.0**-48  # well above the rounding of a length, and far below all else
_SMALL = 1 << 22  # values, of which a float64 copy costs little


def unit(x: Tensor) -> Tensor:
    """The rows at length 1, in float64. A row of zeros stays as it is."""
    x = x.double()
    sizes = x.detach().abs().amax(-1, keepdim=True)  # or the squares could overflow
    x = x / torch.where(sizes > 0, sizes, 1)
    return x / torch.where(sizes > 0, torch.linalg.vector_norm(x, dim=-1, keepdim=True), 1)


def unit_copy(x: Tensor) -> Tensor:
    """`unit`, in float32 if the data is large and float32 holds it, and the angles between its rows are not tiny."""
    sample = unit(x[:: -(-len(x) // 32)])
    narrow = x.numel() > _SMALL and x.dtype.itemsize <= 4 and (sample @ sample.T).median() < 0.999
    dtype = torch.float32 if narrow else torch.float64
    return map_rows(lambda block: unit(block).to(dtype), x, (1 << 18) // x.shape[1])


def directions(means: Tensor, otherwise: Tensor) -> tuple[Tensor, Tensor]:
    """The centres for these `means`, [..., k, features], and the lengths of those. Means of 0 become `otherwise`.

    Each centre is a shade longer than the last. A row at right angles to all, such as a text that shares no word with
    them, then goes to the first, and not where rounding sends it.
    """
    lengths = torch.linalg.vector_norm(means, dim=-1, keepdim=True)
    wanted = 1 + _TIE * torch.arange(means.shape[-2], dtype=torch.float64, device=means.device)[:, None]
    centers = means * (wanted / torch.where(lengths == 0, 1, lengths))
    if not _checks.readable() or _checks.anywhere(lengths == 0):
        centers = torch.where(lengths == 0, otherwise, centers)
    return centers, lengths[..., 0]


def as_centers(points: Tensor) -> Tensor:
    """The `directions` of points of any size."""
    return directions(points := unit(points), points)[0]


def with_stand_ins(x: Tensor) -> tuple[Tensor, Tensor]:
    """The `unit` rows and which of them were zero. A step cannot drop those, so it gets copies of another row."""
    x = unit(x)
    zero = ~x.any(1)
    return torch.where(zero[:, None], _stand_in(x, zero), x), zero


def statistics_without(centers: Tensor, x: Tensor, zero: Tensor) -> Statistics:
    """The statistics of rows `with_stand_ins`, less those of the stand-ins."""
    both = zip(statistics(centers, x), statistics(centers, _stand_in(x, zero)), strict=True)
    return Statistics(*(whole - zero.sum() * each for whole, each in both))


def _stand_in(x: Tensor, zero: Tensor) -> Tensor:
    return x.index_select(0, zero.byte().argmin(0, keepdim=True))
