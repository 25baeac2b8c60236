from types import SimpleNamespace

import pytest
import torch

import fnunsup as fu
from fnunsup.train.backends import cpu

TRIM_THRESHOLD, NEVER = -1, -1


@pytest.fixture
def settings(monkeypatch):
    """What glibc has been told."""
    told = {}
    monkeypatch.setattr(cpu, "_untuned_glibc", lambda: SimpleNamespace(mallopt=told.__setitem__, sbrk=lambda _: 0))
    return told


def fit():
    fu.fit(fu.random.key(0), fu.models.kmeans.algorithm(2), torch.eye(3), steps=1, progress=False)


def test_a_fit_within_another_leaves_the_allocator_to_the_outer_one(settings):
    with cpu.reused_memory():
        fit()
        assert settings[TRIM_THRESHOLD] == NEVER
    assert settings[TRIM_THRESHOLD] == 64 << 20


def test_the_allocator_is_restored_after_an_error_and_can_be_set_again(settings):
    with pytest.raises(KeyboardInterrupt), cpu.reused_memory():
        raise KeyboardInterrupt
    assert settings[TRIM_THRESHOLD] == 64 << 20
    with cpu.reused_memory():
        assert settings[TRIM_THRESHOLD] == NEVER
