import pytest
import torch

import fnunsup as fu
from tests.helpers import assert_close, normal

KEY = fu.random.key(0)
X = normal(0, 12, 2)


def fit(algorithm, data=X, **options):
    return fu.fit(KEY, algorithm, data, progress=False, **options)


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


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (averaging, "`rate` for stepwise EM"),
        (lambda: averaging(rate=1.5), "`rate`"),
        (lambda: averaging(rate=0.5, has_info=True), r"`m_step` must return \(params, info\)"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(make(), steps=1, batch_size=4)
