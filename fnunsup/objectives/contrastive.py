"""The normalised temperature-scaled cross-entropy of SimCLR (Chen et al., 2020)."""

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import Scalar, cast, widen
from fnunsup.objectives import _arguments


def nt_xent(z1: Float[Tensor, "rows width"], z2: Float[Tensor, "rows width"], temperature: Scalar) -> Tensor:
    """For each example, the mean loss of its two directed pairs, to be minimised.

    Row i of `z1` and of `z2` are two views of one example, and all other rows of both are negatives,
    so each value depends on the whole batch. A zero row has cosine 0 with everything.
    """
    _arguments.matching(z1=z1, z2=z2)
    _arguments.one_number("temperature", temperature)
    _checks.within("temperature", temperature, 0, open_low=True)
    if z1.ndim != 2:
        raise ValueError(f"`z1` and `z2` must be [rows, width], not {tuple(z1.shape)}")
    rows = len(z1)
    z = _unit_rows(widen(torch.cat([z1, z2])))
    scaled = z / cast(temperature, z)
    itself = torch.eye(2 * rows, dtype=torch.bool, device=z.device)
    normalizer = (scaled @ z.T).masked_fill(itself, -torch.inf).logsumexp(1)
    positive = (scaled[:rows] * z[rows:]).sum(1)
    return 0.5 * (normalizer[:rows] + normalizer[rows:]) - positive


def _unit_rows(z: Tensor) -> Tensor:
    # Dividing by the largest entry first keeps the squares in range, with no epsilon to bias short rows.
    largest = z.detach().abs().amax(1, keepdim=True)
    z = z / torch.where(largest == 0, 1, largest)
    return z * torch.where(largest == 0, 1, z.square().sum(1, keepdim=True)).rsqrt()
