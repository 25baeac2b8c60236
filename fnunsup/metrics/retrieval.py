"""How often a row finds its partner among the rows of another modality."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnunsup import _checks, _columns
from fnunsup._numerics import map_rows
from fnunsup.data.arrays import to_tensor
from fnunsup.metrics._arguments import checked, nan_for_failed_runs
from fnunsup.objectives._arguments import checked_groups, unit_rows

_BLOCK = 1 << 20  # cosines held at once
_TIED = 1e-13  # cosines this close differ only by rounding


class Recall(NamedTuple):
    """With the rows of `z1` as the queries, and with those of `z2`."""

    first_to_second: Tensor
    second_to_first: Tensor


@_columns.matched("z1", "z2")
@nan_for_failed_runs
def recall_at_k(z1: Any, z2: Any, k: int | Sequence[int] = 1, *, groups: Any = None) -> Recall:
    """The share of rows whose partner is among the `k` rows of the other set that are most similar, by cosine.

    Chance is k / rows. A partner that ties with others counts by its chance under a random order of them, so
    collapsed embeddings score exactly chance. Memory grows with the rows, and time with their square.

    Args:
        z1, z2: Embeddings in one space, [rows, width]. Row i of each are partners.
        k: One number, or a list, which gives a vector of recalls each way.
        groups: An integer for each row. The other rows of a query's group are left out of its ranking.

    >>> z = torch.eye(4)
    >>> recall_at_k(z, z).first_to_second.item(), recall_at_k(z, torch.ones(4, 4), [1, 2]).first_to_second.tolist()
    (1.0, [0.25, 0.5])
    """
    z1, z2 = (unit_rows(z.double()) for z in checked(1, z1=z1, z2=z2))
    _checks.same_shape(z1=z1, z2=z2)
    counts = [_checks.count("k", own) for own in (k if isinstance(k, Sequence) else [k])]
    if not counts:
        raise ValueError("`k` must be a number, or a list of one or more")
    groups = torch.arange(len(z1), device=z1.device) if groups is None else to_tensor(groups, "groups").to(z1.device)
    checked_groups("groups", groups, len(z1))

    def recall(queries: Tensor, candidates: Tensor) -> Tensor:
        def rivals(block: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            own, partners, own_groups = block
            leads = own @ candidates.T - (own * partners).sum(1, keepdim=True)
            leads = leads.masked_fill(own_groups[:, None] == groups, -torch.inf)
            return (leads > _TIED).sum(1), (leads.abs() <= _TIED).sum(1)

        ahead, tied = map_rows(rivals, (queries, candidates, groups), _BLOCK // len(candidates))
        found = torch.stack([((count - ahead).double() / (tied + 1)).clamp(0, 1).mean() for count in counts])
        return found if isinstance(k, Sequence) else found[0]

    return Recall(recall(z1, z2), recall(z2, z1))
