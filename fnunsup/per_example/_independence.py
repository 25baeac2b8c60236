"""Find a loss that couples rows, by changing some rows of its batch and watching the losses of the others.

The autograd graph cannot decide this: it lacks what is detached, and has operations that `_graph` does not know.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from fnunsup import _checks, random, tree
from fnunsup._numerics import epsilon
from fnunsup.objectives import _coupling
from fnunsup.per_example._jacobian import Leaves
from fnunsup.random import Key
from fnunsup.train.descent import Loss
from fnunsup.tree import Tree


def check_rows_apart(loss: Loss, leaves: Leaves, key: Key, batch: Tree, consequence: str) -> None:
    """`loss(leaves, key, batch)` has one value for each row. It is called about 2·log₂(rows) times."""
    if not _checks.readable():
        return
    message = f"`loss` couples the rows of a batch, as negatives and batch norm do, so {consequence}"
    # A layer that starts at zero would hide whatever comes before it.
    leaves = {
        path: torch.where(x == 0, random.uniform(key, x.shape, low=0.01, high=0.1).to(x), x.detach())
        for path, x in leaves.items()
    }

    def losses_of(index: Tensor) -> Tensor:
        rows = tree.map(lambda x: x[index.to(x.device)], batch)
        return torch.func.vjp(lambda leaves: loss(leaves, key, rows)[0], leaves)[0].detach()

    index = torch.arange(tree.rows(batch), device=tree.leaves(batch)[0].device)
    with _coupling.refused(message):
        usual = losses_of(index)
    rounding = 1e-4 * (usual - usual.mean()).abs().mean() + 8 * epsilon(usual) * usual.abs()
    rounding = torch.where(losses_of(index) == usual, rounding, torch.inf)  # a loss that does not repeat shows nothing
    for kept, first in _halves(index):
        moved = (losses_of(torch.where(kept, index, first)) - usual).abs() > rounding
        if _checks.anywhere(moved & kept):
            raise ValueError(message)


def _halves(index: Tensor) -> Iterator[tuple[Tensor, int]]:
    """Sets of rows, with the first of each. For any two rows, one set has the former and lacks the latter."""
    for bit in range((len(index) - 1).bit_length()):
        yield index & (1 << bit) == 0, 0
        yield index & (1 << bit) != 0, 1 << bit
