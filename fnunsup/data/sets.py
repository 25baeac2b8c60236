"""Data sets that need no download."""

from typing import NamedTuple

import torch
from torch import Tensor


class Dataset(NamedTuple):
    x: Tensor
    y: Tensor


def digits() -> Dataset:
    """1,797 handwritten digits: `x` is [1797, 64], 8 × 8 pixels in [0, 1], and `y` is the digit.

    From Alpaydin and Kaynak's optical digits in the UCI repository, as bundled with scikit-learn.
    """
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    return Dataset(torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y))
