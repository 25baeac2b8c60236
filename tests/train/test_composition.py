import pytest
import torch

import fnunsup as fu
from tests.helpers import assert_equal, mean_finder, normal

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


ROWS = normal(0, 12, 2)


def fit(algorithm, data=ROWS, **options):
    return fu.fit(KEY, algorithm, data, progress=False, **options)


def counting(name):
    def loss(params, key, x, count):
        return params[name] * torch.ones(len(x)), {"count": count, "noise": fu.random.normal(key), "first": x[0, 0]}

    return fu.descend(loss, None, fu.optim.sgd(1.0), wrt=name, schedules={"count": lambda count: count})


def test_parts_have_their_own_counts_keys_and_prefixes_and_run_in_order():
    algorithm = fu.alternate(
        lambda key, x: dict.fromkeys("abc", torch.tensor(0.0)),
        b=fu.repeat(counting("b"), 3, split=True),
        a=counting("a"),
        copy=fu.map_params(lambda params, key, x: {**params, "c": params["a"] + params["b"]}),
    )
    run = fit(algorithm, steps=2)
    assert {name: x.item() for name, x in run.params.items()} == pytest.approx({"a": -2, "b": -6, "c": -8})
    assert run.history["a/count"].tolist() == [0, 1]
    assert run.history["b/count"].tolist() == [1, 4]
    assert run.history["b/first"][0] == pytest.approx(ROWS[::4, 0].mean())
    assert len(torch.cat([run.history["a/noise"], run.history["b/noise"]]).unique()) == 4


def test_each_repeat_has_its_own_key():
    shift = fu.map_params(lambda p, key, x: torch.cat([p[1:], fu.random.normal(key, 1)]))
    assert len(fit(fu.repeat(shift, 4), steps=1, params=torch.zeros(4)).params.unique()) == 4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fu.repeat(mean_finder(), 5, split=True), "raise `batch_size`"),
        (lambda: fu.alternate(None, a=print), "each an Algorithm"),
        (
            lambda: fu.alternate(lambda k, x: x[0], a=fu.map_params(lambda p, k, x: p.double())),
            "a step changed 'params'",
        ),
    ],
)
def test_bad_input(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(make(), steps=1, batch_size=4)
