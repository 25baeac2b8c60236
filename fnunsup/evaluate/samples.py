"""How good a generative model's samples are: as a distribution, and as training data."""

from typing import Any, NamedTuple

from fnunsup import metrics, random
from fnunsup.evaluate import _labelled
from fnunsup.evaluate._feature_sets import Features, described, matrices
from fnunsup.evaluate._labelled import Pair
from fnunsup.evaluate.linear import LinearProbe, linear_probe
from fnunsup.random import Key


class SampleScores(NamedTuple):
    """The measures of `fu.metrics`. Compare them only where the last four fields agree."""

    frechet_distance: float
    kernel_distance: float
    mmd: float
    sliced_wasserstein: float
    precision: float
    recall: float
    density: float
    coverage: float
    features: str
    real_rows: int
    sample_rows: int
    neighbors: int


def judge_samples(
    key: Key, real: Any, samples: Any, *, features: Features = None, name: str | None = None, neighbors: int = 5
) -> SampleScores:
    """Every distance between `samples` and `real`, which should be rows that the model was not trained on.

    `features` is a function of a batch of rows, and `name` says what it is in the result. By default the rows are
    only flattened. `key` draws the directions of the sliced distance, so keep it when you compare models.
    """
    key, name = random.checked(key), described(features, name)
    x, y = matrices(features, real=real, samples=samples)
    support = metrics.precision_recall(x, y, neighbors)
    return SampleScores(
        frechet_distance=metrics.frechet_distance(x, y).item(),
        kernel_distance=metrics.kernel_distance(x, y).item(),
        mmd=metrics.mmd(x, y).item(),
        sliced_wasserstein=metrics.sliced_wasserstein(key, x, y).item(),
        **{measure: value.item() for measure, value in support._asdict().items()},
        features=f"{name} ({x.shape[1]} wide)",
        real_rows=len(x),
        sample_rows=len(y),
        neighbors=neighbors,
    )


def utility(
    key: Key, real: Pair, samples: Pair, *, features: Features = None, standardize: bool = False, **options: Any
) -> LinearProbe:
    """Train logistic regression on `samples` alone, and test it on `real`. Each is a pair (rows, labels).

    The penalty is chosen on folds of the samples, and a class that they lack counts as wrong. `options` are those
    of `linear_probe`. All features share one scale unless you `standardize`, as columns in different units need: a
    pixel that barely varies in the samples would be magnified, and then swamp the logits of real images.
    """
    (x, labels), (y, sample_labels) = _labelled.unpacked(real, "real"), _labelled.unpacked(samples, "samples")
    x, y = matrices(features, real=x, samples=y)
    return linear_probe(key, (y, sample_labels), (x, labels), standardize=standardize, **options)
