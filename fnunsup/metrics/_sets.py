"""What the measures of sets of rows share: their checks, and passes over all pairs in bounded memory."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from fnunsup._numerics import concatenated
from fnunsup.data import as_matrix
from fnunsup.metrics.distances import pairwise_distances

TILE = 1024
TIED = 1 + 1e-8  # squared distances within this factor differ only by rounding
_BLOCK = 1 << 23  # distances held at once


def checked(least: int, **sets: Any) -> list[Tensor]:
    """The sets as matrices of one width, with `least` rows or more, and no gradient."""
    matrices = {name: as_matrix(x, name).detach() for name, x in sets.items()}
    if len({x.shape[1] for x in matrices.values()}) > 1:
        widths = ", ".join(f"`{name}` has {x.shape[1]}" for name, x in matrices.items())
        raise ValueError(f"the sets must have the same features, but {widths}")
    for name, x in matrices.items():
        if len(x) < least:
            raise ValueError(f"`{name}` needs at least {least} rows, but has {len(x)}")
    return list(matrices.values())


def squared_rows(x: Tensor, *others: Tensor) -> Iterator[Tensor]:
    """For consecutive blocks of `x`, the squared distances in float64 to all rows of `others`, side by side."""
    tiles, width = [tile for y in others for tile in y.split(TILE)], sum(map(len, others))
    for rows in x.split(min(TILE, max(1, _BLOCK // width))):
        rows = rows.double()
        yield concatenated((pairwise_distances(rows, tile, squared=True) for tile in tiles), width, 1)
