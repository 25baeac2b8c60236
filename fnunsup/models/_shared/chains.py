"""The recursions of a Markov chain, parallel in time, for `hmm` and `markov`.

All sequences lie end to end in a `Line`, and where one starts the chain forgets its state. A `Layout` cuts that line
into blocks, which a `Chain` advances together: first to find each block's transfer matrix, then, once a tree over
those has given every block its incoming message, to find the messages inside it. Messages are [states, blocks], in
float64.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import concatenated, sum_by
from fnunsup.data import as_tensors
from fnunsup.data.arrays import to_tensor

T = TypeVar("T")

# Stands in for log 0, so that no difference or gradient is NaN and an impossible sequence harms no other.
NEVER = -1e200
# If no transition is rarer than this, a likelihood under e⁻¹⁸⁰ of its step's best cannot change a result.
# Then probabilities can be rescaled at each step, which is much faster than adding logarithms.
RAREST = 1e-30
_PAIRS = 1 << 22  # the most terms for pairs of states that are held at once


class Packed(NamedTuple):
    """Sequences end to end, with each step's position in its own sequence. Nothing is padded."""

    values: Shaped[Tensor, "steps features"]
    positions: Int[Tensor, " steps"]


class Line(NamedTuple):
    """Packed sequences and the form that they came in. `shape` is that of the steps in an array, or None for a list."""

    packed: Packed
    lengths: list[int]
    shape: tuple[int, ...] | None

    @property
    def period(self) -> int | None:
        """The length of the sequences, if they all have the same."""
        return self.lengths[0] if len(set(self.lengths)) == 1 else None

    def restore(self, values: Tensor) -> Any:
        """A value for each step, arranged as the input was."""
        return list(values.split(self.lengths)) if self.shape is None else values.unflatten(0, self.shape)

    def totals(self, values: Tensor) -> Tensor:
        """The sum over each sequence."""
        if self.period:
            return values.reshape(-1, self.period).sum(1)
        return sum_by(self.sequence_of_step(), values, len(self.lengths))

    def sequence_of_step(self) -> Tensor:
        return (self.packed.positions == 0).cumsum(0) - 1


def as_line(x: Any, name: str = "x", *, finite: bool = True) -> Line:
    """From [sequences, time, features], a list of sequences, or one: [time, features] or [time]."""
    if isinstance(x, Packed):
        check_order(x.positions)
        starts = (x.positions[1:] == 0).nonzero()[:, 0] + 1
        x = x.values.tensor_split(starts.tolist())

    def converted(array: Any, label: str, most_axes: int) -> Tensor:
        array = to_tensor(array, label)
        if not 1 <= array.ndim <= most_axes or array.numel() == 0:
            wanted = "[sequences, time, features] or " * (most_axes == 3) + "[time, features]"
            raise ValueError(f"`{label}` must be {wanted} and not empty, but has shape {tuple(array.shape)}")
        return as_tensors(array, label) if finite else array

    if isinstance(x, Sequence):
        parts = [converted(part, f"{name}[{i}]", 2) for i, part in enumerate(x)]
        parts = [part.reshape(len(part), -1) for part in parts]
        if len(widths := {part.shape[1] for part in parts}) != 1:
            raise ValueError(f"`{name}` must hold sequences with one number of features, not {sorted(widths)}")
        if len(columns := {tuple(part.columns) for part in x if hasattr(part, "columns")}) > 1:
            raise ValueError(
                f"`{name}` holds DataFrames with different columns, {columns}; give all the same, in order"
            )
        if len({part.dtype for part in parts}) > 1:
            parts = [part.double() for part in parts]  # torch would round large integers to float32
        positions = torch.cat([torch.arange(len(part), device=part.device) for part in parts])
        return Line(Packed(torch.cat(parts), positions), [len(part) for part in parts], None)
    x = converted(x, name, 3)
    shape = tuple(x.shape[:2] if x.ndim == 3 else x.shape[:1])
    sequences = len(x) if x.ndim == 3 else 1
    positions = torch.arange(shape[-1], device=x.device).repeat(sequences)
    return Line(Packed(x.reshape(len(positions), -1), positions), [shape[-1]] * sequences, shape)


def in_order(positions: Tensor) -> Tensor:
    return ((positions[1:] == 0) | (positions.diff() == 1)).all()


def check_order(positions: Tensor) -> None:
    if _checks.anywhere(~in_order(positions)):
        raise ValueError("the steps of packed sequences are out of order; do not shuffle them or give a `batch_size`")


class Layout:
    """The cut of a line of steps into blocks that advance together.

    Its masks are [steps of a block, blocks]. The last block is padded with a sequence of its own.
    """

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


class Arithmetic(NamedTuple):
    """How to add and multiply probabilities that are held as they are, or as logarithms."""

    zero: float
    one: float
    from_log: Callable[[Tensor], Tensor]
    to_log: Callable[[Tensor], Tensor]
    times: Callable[[Tensor, Tensor], Tensor]
    over: Callable[[Tensor, Tensor], Tensor]
    total: Callable[[Tensor, int], Tensor]

    def product(self, matrix: Tensor, x: Tensor) -> Tensor:
        """The product of a matrix with the first axis of `x`."""
        flat = x.flatten(1)
        if self is SCALED:
            return (matrix @ flat).view_as(x)
        parts = (self.total(matrix[:, :, None] + columns, 1) for (columns,) in _in_pieces(flat))
        return (next(parts) if _at_once(flat) else concatenated(parts, flat.shape[1], 1)).view_as(x)

    def relative(self, x: Tensor) -> Tensor:
        """`x` divided by its largest value along the first axis."""
        return self.over(x, x.detach().amax(0))


SCALED = Arithmetic(0.0, 1.0, torch.exp, torch.log, torch.mul, torch.div, torch.sum)
LOG = Arithmetic(NEVER, 0.0, torch.positive, torch.positive, torch.add, torch.sub, torch.logsumexp)
MAX = LOG._replace(total=torch.amax)


def _at_once(messages: Tensor) -> bool:
    return len(messages) * messages.numel() <= _PAIRS


def _in_pieces(*messages: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """Each [states, blocks], cut so that a term for every pair of states in a piece takes bounded memory."""
    if _at_once(messages[0]):
        return [messages]
    return zip(*(x.split(max(1, _PAIRS // len(x) ** 2), 1) for x in messages), strict=True)


def safe_log(p: Tensor) -> Tensor:
    return torch.where(p == 0, NEVER, torch.where(p == 0, 1, p).log())


def can_scale(initial: Tensor, transitions: Tensor) -> bool:
    return _checks.readable() and not any(_checks.anywhere(p < 0.5 * RAREST) for p in (initial, transitions))


def normalized(p: Tensor) -> Tensor:
    """Float32 probabilities miss a sum of 1 by enough to show on a long sequence."""
    return p / p.detach().sum(-1, keepdim=True)


class Chain:
    """The forward pass, which is run at once, and the backward pass, which is `smooth`.

    `filtered` lists p(state | the past and present) for each step of the blocks, in `arithmetic`.
    """

    def __init__(
        self,
        initial: Tensor,
        transitions: Tensor,
        log_likelihoods: Iterable[Tensor],
        layout: Layout,
        arithmetic: Arithmetic,
    ) -> None:
        """`log_likelihoods` comes in the pieces of `layout.pieces`, each [states, its steps]."""
        self.layout, self.arithmetic = layout, arithmetic
        self.initial, self.transitions = (arithmetic.from_log(safe_log(normalized(p))) for p in (initial, transitions))
        self.evidence: list[Tensor] = []
        self._highest = []
        for piece in log_likelihoods:
            self._highest.append(piece.detach().amax(0).clamp(min=NEVER))
            logs = piece - self._highest[-1]
            if arithmetic is SCALED:  # exp2 takes a third of the time of exp
                evidence = logs.clamp_min_(-180).mul_(math.log2(math.e)).exp2_()
            else:
                evidence = logs.clamp_min_(NEVER)
            self.evidence += evidence.split(layout.blocks, 1)

        before = after = initial.new_full((len(initial), layout.blocks), arithmetic.one)
        if layout.linked:
            before, after = _borders(*self._transfers(), arithmetic)
        self.before, self.after = (arithmetic.over(x, arithmetic.total(x, 0)) for x in (before, after))

        message, self.filtered, self.totals = self.before, [], []
        for evidence, first in zip(self.evidence, layout.restarts, strict=True):
            message = self._advance(message, self.initial[:, None], evidence, first)
            self.totals.append(arithmetic.total(message, 0))
            message = arithmetic.over(message, self.totals[-1])
            self.filtered.append(message)

    def log_increments(self) -> Tensor:
        """log p(observation | the past), in the order of time."""
        increments = self.layout.join(self.arithmetic.to_log(torch.cat(self.totals)) + torch.cat(self._highest))
        return torch.where(increments < 0.1 * NEVER, -torch.inf, increments)

    def log_likelihood(self) -> Tensor:
        """The sum of `log_increments`, with fewer logarithms and copies."""
        if self.arithmetic is not SCALED:
            return self.log_increments().sum()
        size, total = self.layout.piece_length, self.initial.new_zeros(())
        for i, highest in enumerate(self._highest):
            logs = torch.cat(self.totals[i * size : (i + 1) * size]).log() + highest
            total = total + logs @ self.layout.real[i * size : (i + 1) * size].flatten().double()
        return torch.where(total < 0.1 * NEVER, -torch.inf, total)

    def _advance(self, message: Tensor, initial: Tensor, evidence: Tensor, first: Tensor | None) -> Tensor:
        predicted = self.arithmetic.product(self.transitions.T, message)
        return self.arithmetic.times(predicted if first is None else torch.where(first, initial, predicted), evidence)

    def _transfers(self) -> tuple[Tensor, Tensor]:
        """For each state before each block: p(last state | block), [to, from, blocks], and p(block) up to a factor."""
        arithmetic, restarts = self.arithmetic, self.layout.restarts
        identity = torch.eye(len(self.initial), dtype=torch.float64, device=self.initial.device)
        matrices = arithmetic.from_log(safe_log(identity))[:, :, None].expand(-1, -1, self.layout.blocks)
        weights = torch.full_like(matrices[0], arithmetic.one)
        for t, evidence in enumerate(self.evidence, 1):
            matrices = self._advance(matrices, self.initial[:, None, None], evidence[:, None], restarts[t - 1])
            # A step loses a factor of RAREST at most, so six cannot underflow. A restart needs sums of 1.
            if t % 6 == 0 or t == len(restarts) or restarts[t] is not None:
                totals = arithmetic.total(matrices, 0)
                matrices = arithmetic.over(matrices, totals)
                weights = arithmetic.relative(
                    arithmetic.times(weights, totals if arithmetic is SCALED else arithmetic.relative(totals))
                )
        return matrices, weights

    def smooth(self, use: Callable[[int, Tensor], T]) -> tuple[list[T], Tensor]:
        """`use(i, p(state | the whole sequence))` for each piece i, and the expected count of each transition."""
        arithmetic, layout, transitions = self.arithmetic, self.layout, self.transitions
        future = arithmetic.over(self.after, arithmetic.total(arithmetic.times(self.filtered[-1], self.after), 0))
        future = torch.where(layout.real[-1], future, arithmetic.zero)  # padding gets no posterior
        results, piece, counts = [], [], torch.zeros_like(transitions)
        for t in reversed(range(layout.length)):
            piece.append(arithmetic.times(self.filtered[t], future))
            if t % layout.piece_length == 0:
                joined, piece = torch.cat(piece[::-1], 1), []
                results.append(use(t // layout.piece_length, joined if arithmetic is SCALED else joined.exp()))
            first, previous = layout.restarts[t], self.filtered[t - 1] if t else self.before
            ratios = arithmetic.times(arithmetic.over(self.evidence[t], self.totals[t]), future)
            ratios = ratios if first is None else torch.where(first, arithmetic.zero, ratios)
            if arithmetic is SCALED:
                counts = counts + previous @ ratios.T
            else:
                for before, after in _in_pieces(previous, ratios):
                    counts = counts + (before[:, None] + transitions[:, :, None] + after).exp().sum(2)
            future = arithmetic.product(transitions, ratios)
            future = future if first is None else torch.where(first, arithmetic.one, future)
        return results[::-1], counts * transitions if arithmetic is SCALED else counts


def _borders(matrices: Tensor, weights: Tensor, arithmetic: Arithmetic) -> tuple[Tensor, Tensor]:
    """The forward message into each block and the backward message into its end, up to a factor.

    Neighbouring blocks are merged, the problem is solved for the pairs, and the gaps are filled in.
    """
    blocks, times, total, relative = weights.shape[1], arithmetic.times, arithmetic.total, arithmetic.relative
    if blocks == 1:
        return torch.full_like(weights, arithmetic.one), torch.full_like(weights, arithmetic.one)
    if blocks % 2:  # a last block that says nothing
        matrices, weights = (
            torch.cat([x, torch.full_like(x[..., :1], arithmetic.one)], -1) for x in (matrices, weights)
        )
    left, right, left_weights, right_weights = (x[..., i::2].contiguous() for x in (matrices, weights) for i in (0, 1))
    middle = times(left, right_weights[:, None])
    gains = total(middle, 0)
    merged = total(times(right[:, :, None], arithmetic.over(middle, gains)), 1)
    before, after = _borders(merged, relative(times(left_weights, relative(gains))), arithmetic)
    before_right = relative(total(times(left, relative(times(before, left_weights))), 1))
    after_left = relative(times(right_weights, relative(total(times(right, after[:, None]), 0))))
    return _interleave(before, before_right)[:, :blocks], _interleave(after_left, after)[:, :blocks]


def smooth_short(initial: Tensor, transitions: Tensor, log_likelihoods: Tensor, first: Tensor) -> tuple[Tensor, ...]:
    """For a chain that `can_scale`: the posterior, [states, steps], the count of each transition, and log p(x).

    It multiplies the steps' matrices in runs of 2, 4, 8 and so on, forwards and backwards at once. That takes a
    third of the operations of a `Chain` but far more arithmetic, so it pays only on a short line.
    """
    highest = log_likelihoods.amax(0).clamp(min=NEVER)
    evidence = (log_likelihoods - highest).clamp(min=-180).exp()
    matrices = torch.where(first, initial[:, None], transitions[:, :, None]) * evidence  # [from, to, steps]
    # Each direction starts from a matrix that says nothing, so that its message at a step leaves out that step.
    both = torch.stack([matrices, matrices.transpose(0, 1).flip(2)])
    products = torch.nn.functional.pad(both, (1, -1), value=1)
    for level in range((len(first) - 1).bit_length()):
        earlier = torch.nn.functional.pad(products, (2**level, -(2**level)), value=1)
        products = (earlier[:, :, :, None] * products[:, None]).sum(2)
        if level % 2:  # a product loses a factor of RAREST at most, so two cannot underflow
            products = products / products.sum((1, 2), keepdim=True)
    messages = products.sum(1)
    before, after = messages / messages.sum(1, keepdim=True)
    pairs = before[:, None] * matrices
    total = (pairs.sum((0, 1)).log() + highest).sum()
    pairs = pairs * after.flip(1)
    pairs = pairs / pairs.sum((0, 1))
    return pairs.sum(0), pairs @ (~first).double(), torch.where(total < 0.1 * NEVER, -torch.inf, total)


def follow(maps: Tensor) -> Tensor:
    """The path s[t] = maps[t, s[t − 1]], for `maps` [steps, states] whose first row is constant."""
    steps = len(maps)
    if steps == 1:
        return maps[:, 0]
    even, odd = (torch.cat([maps, maps[:1]]) if steps % 2 else maps).unflatten(0, (-1, 2)).unbind(1)
    at_odd = follow(odd.gather(1, even))
    return _interleave(even.gather(1, at_odd.roll(1)[:, None])[:, 0], at_odd)[:steps]


def _interleave(a: Tensor, b: Tensor) -> Tensor:
    return torch.stack([a, b], -1).flatten(-2)
