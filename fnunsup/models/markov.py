"""Inference in a hidden Markov chain from arrays of log-likelihoods, whatever model gave them.

`log_likelihoods[..., t, s]` is log p(observation t | state s), and may be −∞. Results for each step come in the
form of `log_likelihoods`, and are float64. The work is parallel in time, and runs under `vmap` and `grad`.

>>> half = torch.full((2, 2), 0.5)
>>> viterbi(half[0], half, torch.tensor([[0.9, 0.1], [0.2, 0.8]]).log()).tolist()
[0, 1]
"""

from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import concatenated
from fnunsup.models._shared.chains import LOG, MAX, SCALED, Arithmetic, Chain, Layout, Line, as_line, can_scale, follow
from fnunsup.stats.densities import in_float64


class Posterior(NamedTuple):
    """An impossible sequence has `log_prob` −∞, and NaN for its posteriors and for `transition_counts`."""

    log_prob: Float[Tensor, " sequences"]
    filtered: Any  # p(state at t | observations up to t)
    smoothed: Any  # p(state at t | the whole sequence)
    transition_counts: Float[Tensor, "states states"]  # expected, over all sequences


def log_prob(initial: Tensor, transitions: Tensor, log_likelihoods: Any) -> Float[Tensor, " sequences"]:
    """log p(observations) for each sequence, by the forward algorithm.

    Args:
        initial: The probabilities of the first state, [states].
        transitions: The probabilities of the next state, [from, to].
        log_likelihoods: [time, states], [sequences, time, states], or a list of [time, states].
    """
    line, chain = _forward(initial, transitions, log_likelihoods)
    return line.totals(chain.log_increments())


def forward_backward(initial: Tensor, transitions: Tensor, log_likelihoods: Any) -> Posterior:
    """The probabilities of the states at each step, and of the transitions between them.

    Args:
        initial: The probabilities of the first state, [states].
        transitions: The probabilities of the next state, [from, to].
        log_likelihoods: [time, states], [sequences, time, states], or a list of [time, states].
    """
    line, chain = _forward(initial, transitions, log_likelihoods)
    totals = line.totals(chain.log_increments())
    pieces, counts = chain.smooth(lambda i, piece: piece)
    smoothed, filtered = torch.cat(pieces, 1), torch.cat(chain.filtered, 1)
    possible = totals.isfinite()

    def restored(x: Tensor) -> Any:
        return line.restore(torch.where(possible[line.sequence_of_step(), None], chain.layout.join(x.T), torch.nan))

    filtered = filtered if chain.arithmetic is SCALED else filtered.exp()
    return Posterior(totals, restored(filtered), restored(smoothed), torch.where(possible.all(), counts, torch.nan))


def viterbi(initial: Tensor, transitions: Tensor, log_likelihoods: Any) -> Any:
    """The most probable path of states. That of an impossible sequence is all −1.

    Args:
        initial: The probabilities of the first state, [states].
        transitions: The probabilities of the next state, [from, to].
        log_likelihoods: [time, states], [sequences, time, states], or a list of [time, states].
    """
    line, chain = _forward(initial, transitions, log_likelihoods, MAX)
    layout = chain.layout
    scores = layout.join(torch.cat(chain.filtered, 1).T)
    # For each step, the best state given the state at the next, which at the end of a sequence plays no part.
    blocks = scores.split(max(1, (1 << 20) // chain.transitions.numel()))
    pointers = concatenated(((block[:, None, :] + chain.transitions.T).max(2).indices for block in blocks), len(scores))
    last = (line.packed.positions == 0).roll(-1)
    path = follow(torch.where(last[:, None], scores.argmax(1, keepdim=True), pointers).flip(0)).flip(0)
    possible = line.totals(chain.log_increments()).isfinite()
    return line.restore(torch.where(possible[line.sequence_of_step()], path, -1))


def _forward(
    initial: Tensor, transitions: Tensor, log_likelihoods: Any, arithmetic: Arithmetic | None = None
) -> tuple[Line, Chain]:
    line = as_line(log_likelihoods, "log_likelihoods", finite=False)
    values, positions = line.packed
    if _checks.anywhere(~(values < torch.inf)):
        raise ValueError("`log_likelihoods` has NaN or +inf; use 0 for every state where an observation is missing")
    initial, transitions = in_float64((initial, transitions))
    states = values.shape[1]
    _checks.probabilities("initial", initial, (states,))
    _checks.probabilities("transitions", transitions, (states, states))
    arithmetic = arithmetic or (SCALED if can_scale(initial, transitions) else LOG)
    layout = Layout(positions == 0, states, line.period, scaled=arithmetic is SCALED)
    pieces = (piece.T.contiguous().double() for piece in layout.pieces(values))
    return line, Chain(initial, transitions, pieces, layout, arithmetic)
