"""Masking, noise and gain, for tables, signals and images alike."""

from torch import Tensor

from fnunsup import _checks, random
from fnunsup._numerics import Scalar, cast
from fnunsup.data.augment import _batch
from fnunsup.data.augment._batch import Augmentation
from fnunsup.random import Key


def mask(rate: Scalar, *, value: Scalar = 0) -> Augmentation:
    """Replace each element by `value` with probability `rate`. The rest is not rescaled, and tokens stay integers."""
    _checks.share("rate", rate)

    def apply(key: Key, x: Tensor) -> Tensor:
        return _batch.filled(random.bernoulli(key, rate, x.shape), value, x)

    return _batch.checked("mask", apply)


def jitter(std: Scalar) -> Augmentation:
    """Add Gaussian noise to each element. `std` is in the units of the data, so standardise them first."""
    _checks.within("std", std, 0)
    return _batch.in_floats("jitter", lambda key, x: x + cast(std, x) * random.normal(key, x.shape, dtype=x.dtype))


def scale(std: Scalar) -> Augmentation:
    """Multiply each channel of each row, or each entry of a table, by its own gain from N(1, std²)."""
    _checks.within("std", std, 0)

    def apply(key: Key, x: Tensor) -> Tensor:
        return x * (1 + cast(std, x) * random.normal(key, (*x.shape[:2], *[1] * (x.ndim - 2)), dtype=x.dtype))

    return _batch.in_floats("scale", apply)
