"""Whether a generative model gives away its training rows."""

import math
from typing import Any, NamedTuple

import numpy as np

from fnunsup import _checks, random
from fnunsup.data.arrays import as_vector, to_numpy
from fnunsup.evaluate.extraction import Features, described, matrices
from fnunsup.metrics import copying
from fnunsup.random import Key


class Memorization(NamedTuple):
    verdict: str  # "flagged", "inconclusive" or "passed"
    copying: float  # `fu.metrics.copying_score`: 0 by chance, and about the share of exact copies
    distance_auc: float  # how well the distance to the nearest sample tells training rows from held-out ones
    loss_auc: float | None  # the same from `losses`
    p_values: dict[str, float]  # one-sided, for each of the measures above
    features: str


def memorization(
    key: Key,
    train: Any,
    held_out: Any,
    samples: Any,
    *,
    losses: tuple[Any, Any] | None = None,
    features: Features = None,
    name: str | None = None,
    max_copying: float = 0.02,
    max_auc: float = 0.6,
    significance: float = 0.01,
) -> Memorization:
    """Test `samples` for copies of `train`, and the model for leaks of which rows it was trained on.

    The verdict is "flagged" if some measure is both above its limit and significant, "inconclusive" if one is only
    above its limit, as happens with few rows, and "passed" otherwise. Passing is no guarantee of privacy.

    Args:
        held_out: Rows that the model never saw, split from `train` at random. Their number may differ.
        losses: The model's loss for each row of `train`, and for each row of `held_out`, without dropout.
        features: A function of a batch of rows, in whose output distances are taken, and `name` says what it is. It
            must not have been fitted to `train` alone, or it is tested along with the model.
        max_copying, max_auc: The limits. Any fitted model leans a little to its training rows, and with enough rows
            that is significant.
        significance: At most this share of models that favour neither set is flagged, whatever the limits.
    """
    from scipy.stats import mannwhitneyu

    seed, name = random.seed_of(key) % 2**64, described(features, name)
    _checks.within("max_copying", max_copying, 0, 1)
    _checks.within("max_auc", max_auc, 0.5, 1)
    _checks.within("significance", significance, 1e-4, 1)
    train, held_out, samples = matrices(features, train=train, held_out=held_out, samples=samples)
    if min(len(train), len(held_out)) < 5:
        raise ValueError(f"`train` and `held_out` need 5 or more rows each, not {len(train)} and {len(held_out)}")
    given = {}
    if losses is not None:
        if not isinstance(losses, tuple | list) or len(losses) != 2:
            raise TypeError("`losses` must be a pair: the loss of each training row, and of each held-out row")
        given["loss_auc"] = (
            as_vector(losses[0], "losses[0]", len(train)),
            as_vector(losses[1], "losses[1]", len(held_out)),
        )
    level = significance / (2 + len(given))  # Bonferroni's share for each measure

    votes, distances = copying.votes_and_distances(train, held_out, samples, neighbors=5)
    scores = {"copying": copying.excess_votes(votes, len(train)).item()}
    p_values = {"copying": _votes_p_value(seed, votes.cpu().numpy(), len(train), level)}
    for measure, (members, others) in {"distance_auc": distances.tensor_split([len(train)]), **given}.items():
        scores[measure] = copying.membership_auc(members, others).item()
        p_values[measure] = float(mannwhitneyu(to_numpy(members), to_numpy(others), alternative="less").pvalue)

    high = [measure for measure, score in scores.items() if score > (max_copying if measure == "copying" else max_auc)]
    verdict = "flagged" if any(p_values[measure] <= level for measure in high) else "inconclusive" if high else "passed"
    return Memorization(verdict, scores["copying"], scores["distance_auc"], scores.get("loss_auc"), p_values, name)


def _votes_p_value(seed: int, votes: np.ndarray, train_rows: int, level: float) -> float:
    """How often a random split gives the training side as many votes. A row that many samples copy moves as one."""
    from scipy.stats import permutation_test

    result = permutation_test(
        (votes[:train_rows], votes[train_rows:]),
        lambda train, held_out, axis: train.sum(axis),
        alternative="greater",
        n_resamples=math.ceil(5 / level) - 1,
        batch=max(1, (1 << 21) // len(votes)),
        rng=seed,
    )
    return float(result.pvalue)
