"""How good a generative model's samples are: as a distribution, and as training data."""

from functools import partial
from typing import Any, NamedTuple

from fnunsup import _columns, metrics, random
from fnunsup.data.rows import column_moments
from fnunsup.evaluate import _labelled
from fnunsup.evaluate._labelled import Pair
from fnunsup.evaluate.extraction import Features, described, matrices
from fnunsup.evaluate.linear import LinearProbe, faint_features, linear_probe
from fnunsup.random import Key

_NEEDED = 0.1  # the fall in validation loss, in nats, that is worth magnifying faint features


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
    key: Key, real: Pair, samples: Pair, *, features: Features = None, standardize: bool | None = None, **options: Any
) -> LinearProbe:
    """Train logistic regression on `samples` alone, and test it on `real`. Each is a pair (rows, labels).

    The penalty is chosen on folds of the samples, and a class that they lack counts as wrong. `options` are those
    of `linear_probe`. By default all features share one scale, since a pixel that barely varies in the samples would
    be magnified and then swamp the logits of real images. They get a scale each only if the folds show that the
    labels need it, as with columns in different units.
    """
    (x, labels), (y, sample_labels) = _labelled.unpacked(real, "real"), _labelled.unpacked(samples, "samples")
    columns = None if features else _columns.names_of(x) or _columns.names_of(y)
    if options.get("validation") is not None:
        rows, truth = _labelled.unpacked(options["validation"], "validation")
        options["validation"] = _columns.aligned(rows, columns, "validation", "real"), truth
    x, y = matrices(features, real=x, samples=y)
    fitted = partial(linear_probe, key, (y, sample_labels), (x, labels), **options)
    probe = fitted(standardize=bool(standardize))
    if standardize is None and len(probe.tuning) and faint_features(column_moments(y)[1]).any():
        each = fitted(standardize=True)
        probe = each if each.tuning.log_loss.min() < probe.tuning.log_loss.min() - _NEEDED else probe
    return probe._replace(params=_columns.named(probe.params, columns))
