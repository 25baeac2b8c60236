import itertools
import math

import numpy as np
import pytest
import torch
from scipy.special import logsumexp

from fnunsup import tree
from fnunsup.models import markov
from tests.helpers import assert_close, normal


def chain(states, sparse=False):
    initial, transitions = (normal(i, *[states] * i, dtype=torch.float64).exp() for i in (1, 2))
    if sparse:  # left to right
        initial, transitions = torch.eye(states).double()[0], transitions.triu()
    return initial / initial.sum(), transitions / transitions.sum(1, keepdim=True)


def enumerated(initial, transitions, values):
    """The log-probability, posteriors, transition counts and best path, from the joint of every path."""
    steps, states = values.shape
    paths = torch.tensor(list(itertools.product(range(states), repeat=steps)))
    joint = initial.log()[paths[:, 0]] + transitions.log()[paths[:, :-1], paths[:, 1:]].sum(1)
    joint = joint + values[torch.arange(steps), paths].sum(1)
    weights, at = joint.softmax(0), torch.eye(states).double()[paths]
    counts = torch.einsum("p,pti,ptj->ij", weights, at[:, :-1], at[:, 1:])
    return joint.logsumexp(0), torch.einsum("p,pti->ti", weights, at), counts, paths[joint.argmax()]


def step_by_step(initial, transitions, values):
    """The same from the textbook's recursions."""
    log_a, values = transitions.log().numpy(), values.numpy()
    alpha, beta, best = values + initial.log().numpy(), np.zeros_like(values), values + initial.log().numpy()
    for t in range(1, len(values)):
        alpha[t] = np.logaddexp.reduce(alpha[t - 1][:, None] + log_a, 0) + values[t]
        best[t] = (best[t - 1][:, None] + log_a).max(0) + values[t]
        beta[-t - 1] = np.logaddexp.reduce(log_a + values[-t] + beta[-t], 1)
    total, path = logsumexp(alpha[-1]), [best[-1].argmax()]
    for row in best[-2::-1]:
        path.append((row + log_a[:, path[-1]]).argmax())
    counts = np.exp(alpha[:-1, :, None] + log_a + (values + beta)[1:, None] - total).sum(0)
    return tuple(torch.tensor(x) for x in (total, np.exp(alpha + beta - total), counts, path[::-1]))


def check(oracle, initial, transitions, sequences):
    totals, smoothed, counts, paths = zip(*(oracle(initial, transitions, x) for x in sequences), strict=True)
    got = markov.forward_backward(initial, transitions, sequences)
    wanted = torch.stack(totals), list(smoothed), sum(counts)
    assert_close((got.log_prob, list(got.smoothed), got.transition_counts), wanted, rtol=1e-7, atol=1e-8)
    assert_close(markov.log_prob(initial, transitions, sequences), wanted[0], rtol=1e-12)
    assert_close(list(markov.viterbi(initial, transitions, sequences)), list(paths))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("sharpness", [1, 1000])
@pytest.mark.parametrize("lengths", [[1], [2], [7], [1, 1, 1], [6, 1, 3, 7, 2], [5] * 3, [2] * 9])
def test_against_enumeration(sparse, sharpness, lengths):
    values = sharpness * normal(3, sum(lengths), 3, dtype=torch.float64)
    check(enumerated, *chain(3, sparse), list(values.split(lengths)))


@pytest.mark.parametrize(("sparse", "sharpness"), [(False, 1), (False, 300), (True, 1), (True, 300)])
@pytest.mark.parametrize(("states", "lengths"), [(1, [50]), (4, [1531, 1, 2, 400]), (30, [70, 31]), (101, [9, 4])])
def test_many_blocks_against_the_plain_recursions(sparse, sharpness, states, lengths):
    values = sharpness * normal(3, sum(lengths), states, dtype=torch.float64)
    check(step_by_step, *chain(states, sparse), list(values.split(lengths)))


def test_the_rarest_transitions_that_are_rescaled_stay_exact():
    transitions = torch.eye(3).double() + 1e-30
    check(step_by_step, chain(3)[0], transitions, [60 * normal(3, 3000, 3, dtype=torch.float64)])


@pytest.mark.parametrize("sparse", [False, True])
def test_filtering_is_smoothing_of_the_past(sparse):
    values = normal(3, 2, 6, 3, dtype=torch.float64)
    wanted = [[enumerated(*chain(3, sparse), x[: t + 1])[1][-1] for t in range(6)] for x in values]
    assert_close([list(x) for x in markov.forward_backward(*chain(3, sparse), values).filtered], wanted)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("at", [0, 3, 11])
def test_an_impossible_sequence_harms_no_other(sparse, at):
    sequences = list(normal(3, 140, 3, dtype=torch.float64).split([61, 12, 67]))
    sequences[1][at] = -math.inf
    if sparse and at == 0:  # impossible only because the chain cannot start there
        sequences[1][0, 1] = 0
    got, paths = (fn(*chain(3, sparse), sequences) for fn in (markov.forward_backward, markov.viterbi))
    assert got.log_prob[1] == -math.inf and got.smoothed[1].isnan().all() and (paths[1] == -1).all()
    for i in 0, 2:
        total, smoothed, _, path = step_by_step(*chain(3, sparse), sequences[i])
        assert_close((got.log_prob[i], got.smoothed[i], paths[i]), (total, smoothed, path), rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("sparse", [False, True])
def test_the_gradient_is_the_posterior_even_at_minus_infinity(sparse):
    initial, transitions = chain(3, sparse)
    values = normal(3, 7, 3, dtype=torch.float64)
    values[2, 1:] = -math.inf
    _, smoothed, counts, _ = enumerated(initial, transitions, values)
    by_moves, by_values = torch.func.grad(lambda *x: markov.log_prob(initial, *x)[0], (0, 1))(transitions, values)
    assert_close((by_values, by_moves * transitions), (smoothed, counts))


def test_tied_paths_give_one_of_them():
    swap = torch.tensor([[0.0, 1.0], [1.0, 0.0]])
    assert (markov.viterbi(torch.ones(2) / 2, swap, torch.zeros(501, 2)).diff().abs() == 1).all()


@pytest.mark.parametrize("fn", [markov.forward_backward, markov.viterbi])
def test_under_vmap(fn):
    initial, transitions = map(torch.stack, zip(chain(3), chain(3, sparse=True), strict=True))
    values = list(normal(3, 30, 3).split([19, 11]))
    together = torch.func.vmap(lambda *x: fn(*x, values))(initial, transitions)
    for i in range(2):
        assert_close(tree.take(together, i), fn(initial[i], transitions[i], values))


def test_bad_input_is_named():
    initial, transitions = chain(3)
    for arguments, message in [
        ((initial, transitions.T, torch.zeros(4, 3)), "`transitions` must hold probabilities"),
        ((initial.log(), transitions, torch.zeros(4, 3)), "`initial` must hold probabilities"),
        ((initial, transitions, torch.zeros(4, 2)), "`initial` must have shape"),
        ((initial, transitions, torch.full((4, 3), math.nan)), "NaN"),
        ((initial, transitions, [torch.zeros(4, 3), torch.zeros(0, 3)]), r"log_likelihoods\[1\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            markov.log_prob(*arguments)
