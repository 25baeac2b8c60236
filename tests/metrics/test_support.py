import pytest
import torch

from fnunsup.metrics import mode_coverage
from tests.helpers import normal


@pytest.mark.parametrize(("modes", "features"), [(8, 2), (100, 2), (8, 50)])
def test_true_samples_cover_every_mode_by_default_and_a_dropped_one_shows(modes, features):
    centers, labels = 1000 * normal(0, modes, features), torch.arange(5000) % modes
    samples = centers[labels] + normal(1, 5000, features)
    found = mode_coverage(samples, centers, std=1)
    assert found.full and found.quality > 0.96
    assert mode_coverage(samples[labels > 0], centers, std=1).covered == modes - 1
