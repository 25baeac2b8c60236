"""The cut of a line of steps into blocks that advance together."""

import math

import torch
from torch import Tensor

from fnunsup import _checks


class Layout:
    """Its masks are [steps of a block, blocks]. The last block is padded with a sequence of its own."""

    def __init__(self, first: Tensor, states: int, period: int | None, *, scaled: bool) -> None:
        """`first` marks the steps that start a sequence. `period` is the length of all, if they share one."""
        self.steps = len(first)
        # A transfer matrix costs states³ for each step. At some size a Python step is cheaper.
        most = max(16, 2**15 // states**2) if states <= (100 if scaled else 24) else 1
        self.length = max(math.ceil(self.steps / most), math.ceil(self.steps ** (1 / 3)))
        self.linked = self.length < self.steps
        if period is not None and period <= 2 * self.length:  # whole sequences as blocks need no transfer matrices
            self.length, self.linked = period, False
        self.blocks = math.ceil(self.steps / self.length)
        self.piece_length = max(1, 2**17 // (states * self.blocks))

        index = torch.arange(self.blocks * self.length, device=first.device).view(-1, self.length).T.contiguous()
        self.real, self._index = index < self.steps, index.clamp(max=self.steps - 1).flatten()
        self.first = (first[self._index].view(index.shape) & self.real) | (index == 0) | (index == self.steps)
        # The rows of `first`, or None for one that is known to be all false, which saves applying it.
        needed = self.first.any(1).tolist() if _checks.untransformed(self.first) else [True] * self.length
        self.restarts = [row if need else None for row, need in zip(self.first, needed, strict=True)]

    def pieces(self, x: Tensor) -> tuple[Tensor, ...]:
        """[steps, ...] in the order of the masks, and in pieces that fit the cache."""
        return x.index_select(0, self._index).split(self.piece_length * self.blocks)

    def join(self, x: Tensor) -> Tensor:
        """[steps, ...] in the order of the masks, back in the order of time."""
        return x.unflatten(0, (self.length, self.blocks)).transpose(0, 1).flatten(0, 1)[: self.steps]
