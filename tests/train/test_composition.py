"""The options of `alternate` for its metrics."""

import pytest
import torch

import fnunsup as fu
from tests.helpers import assert_equal, normal

KEY, X = fu.random.key(0), normal(0, 6)
DESCENT = fu.descend(lambda w, key, x: ((x - w).square(), {"noise": fu.random.normal(key)}), None, fu.optim.sgd(0.1))
HALVE = fu.map_params(lambda w, key, x: w / 2)


def start(key, x):
    return torch.ones(())


def test_without_prefixes_only_the_names_of_the_metrics_change():
    prefixed, plain = (fu.alternate(start, a=DESCENT, b=HALVE, prefix=prefix) for prefix in (True, False))
    (state, history), (wanted, named) = (fu.unroll(KEY, own, X, steps=2) for own in (plain, prefixed))
    assert_equal((state, history), (wanted, {"loss": named["a/loss"], "noise": named["a/noise"]}))
    held_out = prefixed.evaluate(state.params, KEY, X)
    assert_equal(plain.evaluate(state.params, KEY, X), {"loss": held_out["a/loss"], "noise": held_out["a/noise"]})


def test_without_prefixes_two_parts_cannot_report_one_metric():
    both = fu.alternate(start, a=DESCENT, b=DESCENT, prefix=False)
    state = both.init(KEY, X)
    for call in lambda: both.step(KEY, state, X), lambda: both.evaluate(state.params, KEY, X):
        with pytest.raises(ValueError, match=r"'b' and an earlier part both report \['loss', 'noise'\]"):
            call()


def test_evaluate_replaces_the_held_out_metrics_of_the_parts():
    algorithm = fu.alternate(start, a=DESCENT, evaluate=lambda w, key, x: {"error": (x - w).abs()})
    run = fu.fit(KEY, algorithm, X, held_out=X, steps=1, progress=False)
    assert list(run.evals) == ["val/error"]
    assert run.final("val/error") == pytest.approx((X - run.params).abs().mean())
    assert fu.alternate(start, a=HALVE).evaluate is None


@pytest.mark.parametrize("name", ["prefix", "evaluate"])
def test_a_part_cannot_have_the_name_of_an_option(name):
    with pytest.raises(TypeError, match="give the part another name"):
        fu.alternate(start, a=DESCENT, **{name: HALVE})
