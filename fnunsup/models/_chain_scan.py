"""The recursions of a Markov chain, parallel in time.

All sequences lie end to end, and where one starts the chain forgets its state. That one line is cut into
blocks, which advance together: first to find each block's transfer matrix, then, once a tree over those
has given every block its incoming message, to find the messages inside it. Arrays are
[states, steps of a block, blocks], in float64.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fnunsup import _checks

# Stands in for log 0, so that no difference or gradient is NaN and an impossible sequence harms no other.
NEVER = -1e200
# If no transition is rarer than this, a likelihood under e⁻¹⁸⁰ of its step's best cannot change a result.
# Then probabilities can be rescaled at each step, which is much faster than adding logarithms.
RAREST = 1e-30


class Arithmetic(NamedTuple):
    """How to add and multiply probabilities that are held as they are, or as logarithms."""

    from_log: Callable[[Tensor], Tensor]
    to_log: Callable[[Tensor], Tensor]
    times: Callable[[Tensor, Tensor], Tensor]
    over: Callable[[Tensor, Tensor], Tensor]
    total: Callable[[Tensor, int], Tensor]
    log_total: Callable[[Tensor, int], Tensor]

    def product(self, matrix: Tensor, x: Tensor) -> Tensor:
        """Of a matrix and the first axis of `x`."""
        flat = x.flatten(1)
        return (matrix @ flat if self is SCALED else self.total(matrix[:, :, None] + flat, 1)).view_as(x)


SCALED = Arithmetic(torch.exp, torch.log, torch.mul, torch.div, torch.sum, torch.logsumexp)
LOG = Arithmetic(torch.positive, torch.positive, torch.add, torch.sub, torch.logsumexp, torch.logsumexp)
MAX = LOG._replace(total=torch.amax, log_total=torch.amax)


def safe_log(p: Tensor) -> Tensor:
    return torch.where(p == 0, NEVER, torch.where(p == 0, 1, p).log())


def can_scale(initial: Tensor, transitions: Tensor) -> bool:
    return _checks.readable() and not any((_checks.plain(p) < 0.5 * RAREST).any() for p in (initial, transitions))


class Layout:
    """The cut of a line of steps into blocks. It is padded with sequences of one step."""

    def __init__(self, first: Tensor, states: int, arithmetic: Arithmetic, period: int | None = None) -> None:
        """`first` marks the steps that start a sequence. `period` is the length of all, if they share one."""
        self.steps = len(first)
        # A transfer matrix costs states³ for each step. At some size a Python step is cheaper.
        most = max(16, 2**15 // states**2) if states <= (100 if arithmetic is SCALED else 24) else 1
        self.length = max(math.ceil(self.steps / most), math.ceil(self.steps ** (1 / 3)))
        self.linked = self.length < self.steps
        if period is not None and period <= 2 * self.length:  # whole sequences as blocks need no transfer matrices
            self.length, self.linked = period, False
        index = torch.arange(-(-self.steps // self.length) * self.length, device=first.device)
        index = index.view(-1, self.length).T.contiguous()
        self.real, self._index = index < self.steps, index.clamp(max=self.steps - 1)
        self.first = self.cut(first) | ~self.real | (index == 0)

    def cut(self, x: Tensor) -> Tensor:
        """[steps, ...] as [steps of a block, blocks, ...]."""
        return x[self._index]

    def join(self, x: Tensor) -> Tensor:
        """The inverse of `cut`."""
        return x.transpose(0, 1).flatten(0, 1)[: self.steps]


class Chain:
    """The forward pass, which is run at once, and the backward pass, which is `smooth`.

    `filtered` lists p(state | the past and present) for each step of the blocks, in `arithmetic`.
    `log_increments` is log p(observation | the past), laid out in blocks.
    """

    def __init__(
        self, initial: Tensor, transitions: Tensor, log_likelihoods: Tensor, layout: Layout, arithmetic: Arithmetic
    ) -> None:
        self.layout, self.arithmetic = layout, arithmetic
        self.initial, self.transitions = (arithmetic.from_log(safe_log(p)) for p in (initial, transitions))
        self.evidence, highest = [], []
        for values in log_likelihoods.unbind(1):
            highest.append(values.detach().amax(0).clamp(min=NEVER))
            self.evidence.append(
                arithmetic.from_log((values - highest[-1]).clamp_min(-180 if arithmetic is SCALED else NEVER))
            )

        states, _, blocks = log_likelihoods.shape
        before = after = log_likelihoods.new_zeros(states, blocks)
        if layout.linked:
            before, after = _borders(*self._transfers(), arithmetic.log_total)
        self.before, self.after = (arithmetic.from_log(x - arithmetic.log_total(x, 0)) for x in (before, after))

        message, self.filtered, self.totals = self.before, [], []
        for evidence, first in zip(self.evidence, layout.first, strict=True):
            message, total = self._advance(message, self.initial[:, None], evidence, first)
            self.filtered.append(message)
            self.totals.append(total)
        increments = torch.where(layout.real, arithmetic.to_log(torch.stack(self.totals)) + torch.stack(highest), 0)
        self.log_increments = torch.where(increments < 0.1 * NEVER, -torch.inf, increments)

    def _advance(self, message: Tensor, initial: Tensor, evidence: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        arithmetic = self.arithmetic
        joint = arithmetic.times(torch.where(first, initial, arithmetic.product(self.transitions.T, message)), evidence)
        total = arithmetic.total(joint, 0)
        return arithmetic.over(joint, total), total

    def _transfers(self) -> tuple[Tensor, Tensor]:
        """For each state before each block: log p(last state | block), [to, from, blocks], and log p(block)."""
        arithmetic, (states, blocks) = self.arithmetic, self.evidence[0].shape
        identity = torch.eye(states, dtype=torch.float64, device=self.initial.device)
        matrices = arithmetic.from_log(safe_log(identity))[:, :, None].expand(-1, -1, blocks)
        weights = identity.new_zeros(states, blocks)
        for evidence, first in zip(self.evidence, self.layout.first, strict=True):
            matrices, totals = self._advance(matrices, self.initial[:, None, None], evidence[:, None], first)
            weights = weights + (totals.log() if arithmetic is SCALED else _relative(totals))
        return arithmetic.to_log(matrices), _relative(weights)

    def smooth(self) -> tuple[Tensor, Tensor]:
        """p(state | the whole sequence) at each step, and the expected count of each transition."""
        arithmetic, transitions = self.arithmetic, self.transitions
        zero, one = (0.0, 1.0) if arithmetic is SCALED else (NEVER, 0.0)
        future = arithmetic.over(self.after, arithmetic.total(arithmetic.times(self.filtered[-1], self.after), 0))
        future = torch.where(self.layout.real[-1], future, zero)
        # What a step that starts a sequence passes back. Padding gets no posterior.
        fresh = torch.where(
            self.layout.real.roll(1, 0), torch.tensor(one, dtype=torch.float64, device=future.device), zero
        )
        posteriors, counts = [], torch.zeros_like(transitions)
        for t in reversed(range(self.layout.length)):
            posteriors.append(arithmetic.times(self.filtered[t], future))
            first, previous = self.layout.first[t], self.filtered[t - 1] if t else self.before
            ratios = torch.where(
                first, zero, arithmetic.times(arithmetic.over(self.evidence[t], self.totals[t]), future)
            )
            if arithmetic is SCALED:
                counts = counts + previous @ ratios.T
            else:
                counts = counts + (previous[:, None] + transitions[:, :, None] + ratios).exp().sum(2)
            future = torch.where(first, fresh[t], arithmetic.product(transitions, ratios))
        stacked = torch.stack(posteriors[::-1], 1)
        return (stacked, counts * transitions) if arithmetic is SCALED else (stacked.exp(), counts)


def _borders(matrices: Tensor, weights: Tensor, total: Callable[[Tensor, int], Tensor]) -> tuple[Tensor, Tensor]:
    """The forward message into each block and the backward message into its end, as logarithms up to a constant.

    Neighbouring blocks are merged, the problem is solved for the pairs, and the gaps are filled in.
    """
    blocks = weights.shape[1]
    if blocks == 1:
        return torch.zeros_like(weights), torch.zeros_like(weights)
    if blocks % 2:  # a last block that says nothing
        matrices, weights = (torch.nn.functional.pad(x, (0, 1)) for x in (matrices, weights))
    left, right = matrices[..., 0::2], matrices[..., 1::2]
    left_weights, right_weights = weights[:, 0::2], weights[:, 1::2]
    middle = left + right_weights[:, None]
    gains = total(middle, 0)
    merged = total(right[:, :, None] + (middle - gains), 1)
    before, after = _borders(merged, _relative(left_weights + _relative(gains)), total)
    before_right = _relative(total(left + _relative(before + left_weights), 1))
    after_left = _relative(right_weights + _relative(total(right + after[:, None], 0)))
    return _interleave(before, before_right)[:, :blocks], _interleave(after_left, after)[:, :blocks]


def follow(maps: Tensor) -> Tensor:
    """The path s[t] = maps[t, s[t − 1]], for `maps` [steps, states] whose first row is constant."""
    steps = len(maps)
    if steps == 1:
        return maps[:, 0]
    even, odd = (torch.cat([maps, maps[:1]]) if steps % 2 else maps).unflatten(0, (-1, 2)).unbind(1)
    at_odd = follow(odd.gather(1, even))
    return _interleave(even.gather(1, at_odd.roll(1)[:, None])[:, 0], at_odd)[:steps]


def _relative(logs: Tensor) -> Tensor:
    return logs - logs.detach().amax(0)


def _interleave(a: Tensor, b: Tensor) -> Tensor:
    return torch.stack([a, b], -1).flatten(-2)
