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
    assert run.history["b/first"][0] == pytest.approx(X[::4, 0].mean())
    assert len(torch.cat([run.history["a/noise"], run.history["b/noise"]]).unique()) == 4


def test_a_scheduled_value_has_the_dtype_of_the_params():
    def loss(params, key, x, share):
        return torch.lerp(x[:, 0], params["w"] * x[:, 1], share), {"share": share}

    algorithm = descending(loss, schedules={"share": fu.optim.linear(0, 1, 2)})
    assert fu.sweep(lambda: algorithm, X, seeds=2, steps=3, progress=False)[1].history["share"].tolist() == [0, 0.5, 1]


def test_each_repeat_has_its_own_key():
    shift = fu.map_params(lambda p, key, x: torch.cat([p[1:], fu.random.normal(key, 1)]))
    assert len(fit(fu.repeat(shift, 4), steps=1, params=torch.zeros(4)).params.unique()) == 4


def averaging(**options):
    def e_step(params, key, x):
        return {"sum": x.sum(0)}, {"first": x[:, 0]}

    return fu.em(lambda key, x: torch.zeros(2), e_step, lambda params, sums, rows: sums["sum"] / rows, **options)


@pytest.mark.parametrize("block", [None, 5, 4096])
def test_em_sums_over_blocks_of_rows(block):
    run = fit(averaging(block=block), steps=1, held_out=X[:7])
    assert_close(run.params, X.mean(0))
    assert run.final("first") == pytest.approx(X[:, 0].mean())
    assert run.final("val/first") == pytest.approx(X[:7, 0].mean())


def test_stepwise_em_with_a_harmonic_rate_averages_an_epoch_exactly():
    assert_close(fit(averaging(rate=lambda count: 1 / (count + 1)), steps=4, batch_size=3).params, X.mean(0))


def test_stepwise_em_starts_at_the_first_batch():
    assert_close(fit(averaging(rate=0.1), steps=1).params, X.mean(0))


def test_an_m_step_may_return_info():
    def m_step(mean, total, rows):
        return total / rows, {"move": (total / rows - mean).abs()}

    algorithm = fu.em(lambda key, x: x[0], lambda mean, key, x: (x.sum(0), {"first": x[:, 0]}), m_step, has_info=True)
    history = fit(algorithm, steps=2).history
    assert list(history) == ["first", "move"]
    assert history["move"].tolist() == pytest.approx([(X.mean(0) - X[0]).abs().mean().item(), 0])


@pytest.mark.parametrize(("rate", "batch_size"), [(None, None), (lambda count: 1 / (count + 1), 3)])
def test_both_steps_get_constants_of_the_start_and_of_all_the_data(rate, batch_size):
    def e_step(params, key, x, constants):
        return (x / constants["scale"]).sum(0), {}

    def m_step(params, total, rows, constants):
        return constants["start"] + total / rows

    def constants(params, x):
        return {"start": params, "scale": x.std(0)}

    algorithm = fu.em(None, e_step, m_step, rate=rate, block=2, constants=constants)
    run = fit(algorithm, steps=4, batch_size=batch_size, params=torch.ones(2))
    assert_close(run.params, 1 + X.mean(0) / X.std(0))
    with pytest.raises(ValueError, match="has no `evaluate`"):
        fit(algorithm, steps=1, params=torch.ones(2), held_out=X)


def test_an_m_step_may_keep_running_statistics_of_its_own():
    def m_step(params, total, batch, highest, share):
        highest = highest.maximum(batch.amax(0))
        return {"total": params["total"] + total, "highest": highest}, highest, {"share": share}

    def init(key, x):
        return {"total": torch.zeros(2), "highest": torch.zeros(2)}

    def make(rate):
        options = {"rate": rate, "has_info": True, "running": lambda params, x: x.amin(0)}
        return fu.em(init, lambda params, key, x: (x.sum(0), {}), m_step, **options)

    epoch, whole = fit(make(lambda count: 0.5**count / 2), steps=4, batch_size=3), fit(make(None), steps=1)
    assert_close([epoch.params, whole.params], [{"total": X.sum(0), "highest": X.amax(0)}] * 2)
    assert (epoch.history["share"].tolist(), whole.final("share")) == ([1, 1 / 4, 1 / 8, 1 / 16], 1)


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
        (averaging, "`rate` for stepwise EM"),
        (lambda: averaging(rate=1.5), "`rate`"),
        (lambda: averaging(rate=0.5, has_info=True), r"`m_step` must return \(params, info\)"),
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


def test_a_rule_of_ones_own_trains_half_precision_params():
    rule = fu.optim.Optimizer(
        lambda params: (), lambda grads, state, params: (fu.tree.map(lambda g: -1e-4 * g, grads), ())
    )
    algorithm = fu.descend(lambda w, key, x: (-w * x, {}), lambda key, x: torch.ones(1).bfloat16(), rule)
    assert fu.fit(fu.random.key(0), algorithm, torch.ones(1), steps=160, progress=False).params == 1 + 2**-6
