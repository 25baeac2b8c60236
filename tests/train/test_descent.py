import pytest
import torch

import fnunsup as fu
from tests.helpers import assert_close, mean_finder, normal

KEY = fu.random.key(0)
X = normal(0, 12, 2)


def fit(algorithm, data=X, **options):
    return fu.fit(KEY, algorithm, data, progress=False, **options)


def test_descend_follows_the_closed_form():
    run = fit(mean_finder(0.1), steps=7, params={"mean": torch.zeros(2)})
    assert_close(run.params["mean"], X.mean(0) * (1 - 0.9**7))
    assert run.history["loss"][0] == pytest.approx(0.5 * X.square().sum(1).mean())


def test_descend_trains_only_what_it_should_and_takes_the_rest_from_the_loss():
    one = torch.tensor(1.0)
    params = {"enc": {"w": one, "buffers": {"seen": one}, "calls": torch.tensor(0)}, "encoder": one, "frozen": one}

    def loss(params, key, x):
        enc = params["enc"]
        value = enc["w"] + enc["buffers"]["seen"] + params["encoder"] + params["frozen"]
        new = {"w": enc["w"], "buffers": {"seen": enc["buffers"]["seen"] * 2}, "calls": enc["calls"] + 1}
        return value.expand(len(x)), {}, {"enc": new, "encoder": params["encoder"] + 10}

    run = fit(fu.descend(loss, None, fu.optim.sgd(0.25), wrt="enc"), steps=3, params=params)
    got = {path: x.item() for path, x in fu.tree.paths(run.params).items()}
    assert got == pytest.approx({"enc/w": 0.25, "enc/buffers/seen": 8, "enc/calls": 3, "encoder": 31, "frozen": 1})


def test_a_scheduled_value_has_the_dtype_of_the_params():
    def loss(params, key, x, share):
        return torch.lerp(x[:, 0], params["w"] * x[:, 1], share), {"share": share}

    algorithm = descending(loss, schedules={"share": fu.optim.linear(0, 1, 2)})
    assert fu.sweep(lambda: algorithm, X, seeds=2, steps=3, progress=False)[1].history["share"].tolist() == [0, 0.5, 1]


def test_unroll_has_the_closed_form_hypergradient():
    def final(lr):
        state, _ = fu.unroll(KEY, mean_finder(lr), X, steps=5, params={"mean": torch.zeros(2)})
        return state.params["mean"][0]

    assert_close(torch.func.grad(final)(torch.tensor(0.1)), X[:, 0].mean() * 5 * 0.9**4)


def descending(loss, **options):
    return fu.descend(loss, lambda key, x: {"w": torch.ones(())}, fu.optim.sgd(0.1), **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: descending(lambda p, key, x: p["w"] * x[:, 0]), r"must return \(losses, info\)"),
        (lambda: descending(lambda p, key, x: (p["w"] * x, {})), "one value per row"),
        (lambda: descending(lambda p, key, x: (p["w"], None)), "info must be a dict"),
        (lambda: descending(lambda p, key, x: (p["w"], {}, {"v": p["w"]})), r"no leaf at \['v'\]"),
        (lambda: descending(lambda p, key, x: (p["w"], {}), wrt="v"), r"`wrt`.*\['w'\]"),
        (lambda: descending(lambda p, key, x: (p["w"] * torch.randn(4), {})), "global random"),
        (lambda: fu.descend(None, None, fu.optim.adam), "`optimizer` must come from"),
        (lambda: fu.descend(None, None, fu.optim.adam()), "`init` is None"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(make(), steps=1, batch_size=4)


def test_a_rule_of_ones_own_trains_half_precision_params():
    rule = fu.optim.Optimizer(
        lambda params: (), lambda grads, state, params: (fu.tree.map(lambda g: -1e-4 * g, grads), ())
    )
    algorithm = fu.descend(lambda w, key, x: (-w * x, {}), lambda key, x: torch.ones(1).bfloat16(), rule)
    assert fu.fit(fu.random.key(0), algorithm, torch.ones(1), steps=160, progress=False).params == 1 + 2**-6
