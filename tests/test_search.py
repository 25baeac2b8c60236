import itertools
import math

import numpy as np
import pytest
import torch

import fnunsup as fu
from fnunsup.search import choice, log_uniform, sample, uniform

KEY = fu.random.key(0)
RANGES = {"lr": log_uniform(1e-5, 1e-1), "beta": uniform(-2, 6), "width": choice(np.array([8, 16, 32, 64]))}


def test_a_power_of_two_puts_one_setting_in_each_cell():
    settings = sample(KEY, 64, **RANGES)
    lr = np.array([(math.log10(s["lr"]) + 5) / 4 for s in settings])
    beta = np.array([(s["beta"] + 2) / 8 for s in settings])
    for rows in 1, 4, 8, 64:
        cells = (lr * rows).astype(int) * (64 // rows) + (beta * (64 // rows)).astype(int)
        assert sorted(cells) == list(range(64))
    assert sorted(s["width"] for s in settings) == sorted([8, 16, 32, 64] * 16)
    assert {tuple(map(type, s.values())) for s in settings} == {(float, float, int)}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("ranges", [RANGES, {"a": choice(range(7)), "b": choice([None, "x", [1], torch.relu, 0.5])}])
def test_a_sample_grows_and_follows_its_key(ranges):
    whole = sample(KEY, 33, **ranges)
    for n in 1, 2, 5, 32:
        assert sample(KEY, n, **ranges) == whole[:n]
    assert sample(fu.random.key(1), 33, **ranges) != whole


def test_choices_alone_give_each_combination_once():
    ranges = {"a": choice(range(3)), "b": choice(range(5)), "c": choice([True, False])}
    drawn = [tuple(setting.values()) for setting in sample(KEY, 30, **ranges)]
    assert sorted(drawn) == list(itertools.product(range(3), range(5), [False, True]))
    with pytest.raises(ValueError, match="only 30 combinations"):
        sample(KEY, 31, **ranges)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: uniform(1, 1), "is empty"),
        (lambda: log_uniform(2, 1), "is empty"),
        (lambda: log_uniform(-4, -1), "not their logarithms"),
        (lambda: uniform(0, math.inf), "`high` must be finite"),
        (lambda: uniform(math.nan, 1), "`low` must be finite"),
        (lambda: uniform("0", 1), "`low` must be a number"),
        (lambda: choice([]), "is empty"),
        (lambda: choice("adam"), "must be a list"),
        (lambda: choice({"a", "b"}), "must be a list"),
        (lambda: choice([1, 2, 1.0]), "repeats a value"),
        (lambda: sample(KEY, 4), "at least one range"),
        (lambda: sample(KEY, 0, **RANGES), "`n` must be at least 1"),
        (lambda: sample(KEY, 4, lr=(0.1, 1)), "`lr` must come from"),
        (lambda: sample(0, 4, **RANGES), "`key` must come from"),
    ],
)
def test_bad_ranges_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
