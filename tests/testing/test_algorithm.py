"""Each check names the bug that is planted for it. The laws suite shows that they pass sound models."""

import itertools

import pytest
import torch

import fnunsup as fu
from fnunsup import _checks
from fnunsup.testing import check_algorithm
from fnunsup.testing.algorithm import _CHECKS
from fnunsup.train.backends import compilation
from tests.helpers import assert_equal, blobs, mean_finder

X = blobs(12, 2)[0]


def halfway(key, mean, x):
    return (mean + x.mean(0) + fu.random.normal(key, mean.shape)) / 2


def custom(update=halfway, init=lambda key, x: fu.random.normal(key, x.shape[1:]), evaluate=None):
    """An algorithm whose params are one vector."""

    def step(key, state, x):
        return fu.State(update(key, state.params, x), ()), {}

    return fu.Algorithm(lambda key, x, params=None: fu.State(init(key, x), ()), step, evaluate)


def gaussian(total=torch.sum, dtype=torch.float64, ridge=0.0):
    """EM for one Gaussian, whose keyword arguments plant bugs."""

    def init(key, x):
        return x[0].to(dtype), x.to(dtype).var(0) + ridge

    def e_step(params, key, x):
        x, (mean, variance) = x.to(dtype), params
        log_prob = -0.5 * ((x - mean).square() / variance + variance.log()).sum(1)
        return (total(x, 0), total(x * x, 0)), {"log_prob": log_prob}

    def m_step(params, sums, rows):
        return sums[0] / rows, sums[1] / rows - (sums[0] / rows).square() + ridge

    return fu.em(init, e_step, m_step)


def fails(message, algorithm, data=X, **options):
    """All the checks run, so this also shows that the earlier ones do not take the blame."""
    with pytest.raises(AssertionError, match=message):
        check_algorithm(algorithm, data, steps=4, **options)


def only(name):
    return [other for other in _CHECKS if other != name]


def test_sound_algorithms_pass():
    check_algorithm(custom(), X.numpy(), steps=4)
    check_algorithm(mean_finder, X, grid={"lr": [0.1, 0.3], "noise": [1.0]}, batch_size=4, steps=4)
    check_algorithm(gaussian(), X, rises="log_prob", offset_free="log_prob", unit_free="log_prob", steps=4)


def test_an_in_place_write():
    fails(r"^\[pure\] `step` writes in place .*`state/params`", custom(lambda key, mean, x: mean.mul_(0.5)))
    data = X.clone()
    fails(r"^\[pure\] `init` writes in place .*`data`", custom(init=lambda key, x: x.sub_(1)[0]), data)
    assert_equal(data, X)


def test_a_write_to_the_dict_of_params():
    def update(key, params, x):
        params["mean"] = x.mean(0)
        return params

    fails(r"(?s)^\[pure\] `step` changes its arg.*mean", custom(update, init=lambda key, x: {"mean": x[0]}))


def test_global_randomness():
    fails(r"^\[pure\] `init` uses torch's global", custom(init=lambda key, x: torch.randn(2)))
    fails(r"^\[pure\] `step` uses torch's global", custom(lambda key, mean, x: mean + torch.randn(2)))
    fails(r"^\[pure\] `evaluate` uses torch's", custom(evaluate=lambda mean, key, x: {"error": torch.rand(len(x))}))


def test_a_counter_of_its_own():
    count = itertools.count(1)
    fails(r"^\[pure\].*called again", custom(lambda key, mean, x: mean + 1 / next(count)))


def test_something_kept_between_sweeps():
    count = itertools.count(1)
    fails(r"^\[seeds\].*run again", lambda: mean_finder(lr=1 / next(count)))


@pytest.mark.parametrize(
    ("what", "algorithm"),
    [
        ("step", custom(lambda key, mean, x: halfway(key, halfway(key, mean, x), x))),
        ("step", custom(lambda key, mean, x: halfway(fu.random.key(5), mean, x))),
        ("init", custom(init=lambda key, x: fu.random.normal(key, 2) * fu.random.uniform(key, 2))),
        ("evaluate", custom(evaluate=lambda mean, key, x: {name: fu.random.normal(key, len(x)) for name in "ab"})),
    ],
)
def test_a_reused_key(what, algorithm):
    fails(rf"^\[keys\] `{what}` draws from one key twice", algorithm)


def test_a_reused_key_inside_a_gradient_and_a_vmap():
    def loss(mean, key, x):
        noise = torch.func.vmap(lambda key: fu.random.normal(key) + fu.random.normal(key))(fu.random.split(key, len(x)))
        return (x - mean).square().sum(1) * noise, {}

    fails(r"^\[keys\] `step`", fu.descend(loss, lambda key, x: x[0], fu.optim.sgd(0.1)))


def test_the_librarys_own_replay_of_a_key_is_no_reuse():
    def e_step(mean, key, x):
        return (x + fu.random.normal(key, x.shape)).sum(0), {}

    stepwise = fu.em(lambda key, x: fu.random.normal(key, 2), e_step, lambda mean, total, rows: total / rows, rate=0.5)
    check_algorithm(stepwise, X, skip=only("keys"))


def test_a_state_that_changes_form():
    fails(r"^\[state\].*`params` from torch.float32 \[2\] to torch.float32 \[12, 2\]", custom(lambda key, m, x: m + x))
    fails(r"^\[state\].*to torch.float64", custom(lambda key, mean, x: mean.double()))
    fails(r"^\[state\].*only tensors", custom(lambda key, mean, x: mean, init=lambda key, x: 0.5))


def test_evaluate_without_a_value_per_row():
    fails(r"^\[evaluate\].*'error' in shape \(12, 2\)", custom(evaluate=lambda mean, key, x: {"error": x - mean}))
    fails(r"^\[evaluate\].*at least one metric", custom(evaluate=lambda mean, key, x: {}))


def test_a_step_that_cannot_be_batched():
    fails(r"^\[seeds\].*does not batch", custom(lambda key, mean, x: mean / 2 if mean.sum() > 0 else mean))


def test_a_run_that_diverges():
    fails(r"^\[seeds\].*NaN or infinite.*after 1 sound steps", custom(lambda key, mean, x: mean * 1e30))


def test_a_grid_value_that_acts_unlike_a_number():
    def make(lr):
        return mean_finder(lr if isinstance(lr, float) else 0.1)

    fails(r"^\[seeds\].*'lr': 0.3.*differs in a sweep", make, grid={"lr": [0.1, 0.3]})


def test_a_step_that_depends_on_the_gradient_mode():
    fails(r"^\[unroll\]", custom(lambda key, mean, x: mean + torch.is_grad_enabled()))


def test_a_failure_that_is_hidden():
    fails(r"^\[failure\].*as if it were sound", custom(lambda key, mean, x: mean.nan_to_num() / 2))


def test_a_failure_that_stops_the_other_runs():
    def update(key, mean, x):
        return mean + x[torch.searchsorted(torch.linspace(0, 1, len(x)), mean.sigmoid()), 0] / 100

    fails(r"^\[failure\].*stops the whole sweep", custom(update))


def test_a_mean_for_a_sum_in_the_e_step():
    fails(r"^\[monotone\] 'log_prob' fell .* after step 1", gaussian(total=torch.mean), rises="log_prob")


def test_a_metric_that_goes_the_wrong_way_or_nowhere():
    fails(r"^\[monotone\] 'log_prob' rose", gaussian(), falls="log_prob", skip=only("monotone"))
    fails(r"^\[monotone\] 'loss' never improved", mean_finder(lr=0.0), falls="loss", skip=only("monotone"))


@pytest.mark.parametrize("argument", ["rises", "falls", "offset_free", "unit_free"])
def test_a_nan_metric_ends_no_run_but_keeps_no_promise(argument):
    def step(key, state, x):
        return state, {"ratio": x.sum() * 0 / 0}

    algorithm = custom()._replace(step=step)
    check_algorithm(algorithm, X, skip=only("seeds"))
    check = "units" if argument.endswith("free") else "monotone"
    fails(rf"^\[{check}\] 'ratio' is nan in step 1.*`{argument}`", algorithm, skip=only(check), **{argument: "ratio"})


def test_a_variance_that_cancels_at_an_offset():
    fails(r"^\[units\] Adding \d+ to float32", gaussian(dtype=torch.float32), offset_free="log_prob")


def test_an_absolute_ridge():
    fails(r"^\[units\] Multiplying", gaussian(ridge=1e-6), offset_free="log_prob", unit_free="log_prob")


def test_a_step_that_reads_a_value_into_python():
    fails(r"^\[trace\].*cannot be traced", custom(lambda key, mean, x: mean / 2 + float(x.mean())))
    reads_when_it_can = custom(lambda key, mean, x: mean / 2 + (float(x.mean()) if _checks.readable() else 0))
    fails(r"^\[trace\].*differs from the eager one", reads_when_it_can)


@pytest.mark.filterwarnings("ignore::fnunsup.PerformanceWarning")
def test_a_compiler_that_is_wrong_or_missing(monkeypatch):
    def miscompiled(graph, *_):
        def program(*inputs):  # it writes the new state over the old
            before, results = [x.clone() for x in inputs], graph(*inputs)
            for x, old in zip(inputs, before, strict=True):
                if x.is_floating_point() and not torch.equal(x, old):
                    x.mul_(1.01)
            return results

        return program

    monkeypatch.setattr(compilation, "_programs", {})
    monkeypatch.setattr(compilation, "_compile", miscompiled)
    for found, message in (True, "differs from the eager one"), (False, "ran eagerly"):
        monkeypatch.setattr(compilation, "has_compiler", lambda found=found: found)
        fails(rf"^\[compile\].*{message}", custom(), compile=True, skip=only("compile"))


@pytest.mark.parametrize(
    ("algorithm", "options", "message"),
    [
        (3, {}, "`algorithm` must be an Algorithm"),
        (lambda: 3, {}, "`algorithm` must give an Algorithm"),
        (mean_finder, {"grid": {"rate": [1]}}, "do not fit"),
        (custom(), {"batch_size": 99}, "`batch_size` is 99"),
        (custom(), {"steps": 1}, "`steps` must be at least 4"),
        (custom(), {"skip": "speed"}, "`skip` must be one of"),
        (gaussian(), {"rises": "elbo", "skip": only("monotone")}, r"`rises` must be one of \['log_prob'\]"),
    ],
)
def test_misuse_is_not_a_failed_check(algorithm, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        check_algorithm(algorithm, X, **options)


def test_a_step_that_works_only_in_float32_is_told_so():
    def e_step(center, key, x):
        return x.sum(0), {"cost": (x - center).square().sum(1)}

    algorithm = fu.em(lambda key, x: x[0], e_step, lambda center, total, rows: (total / rows).float())
    with pytest.raises(AssertionError, match=r"^\[units\].*fails on the data in float64"):
        check_algorithm(algorithm, fu.random.normal(fu.random.key(0), (20, 3)), unit_free="cost")
