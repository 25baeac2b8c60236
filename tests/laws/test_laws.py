"""Every algorithm is held to the laws of docs/protocol.md. A vmap fallback fails here as in every test."""

import importlib
import pkgutil

import pytest
import torch

import fnunsup as fu
from fnunsup.train import compilation
from tests.helpers import assert_close, assert_equal
from tests.laws import cases

CASES = [
    case
    for module in pkgutil.iter_modules(cases.__path__)
    for case in importlib.import_module(f"{cases.__name__}.{module.name}").CASES
]
STEPS = 10


def each(condition=lambda case: True):
    return pytest.mark.parametrize("case", [case for case in CASES if condition(case)], ids=lambda case: case.name)


def first_algorithm(case):
    return case.make(**{name: values[0] for name, values in case.grid.items()})


def options(case):
    held_out = case.data if first_algorithm(case).evaluate else None
    return {"steps": STEPS, "batch_size": case.batch_size, "held_out": held_out, "every": 5, "progress": False}


def sweep(case, **changes):
    return fu.sweep(case.make, case.data, **{"seeds": [3, 7], "grid": case.grid, **options(case), **changes})


def outcome(run):
    return run.state, run.history, run.evals


def global_settings():
    return (
        torch.get_rng_state().tolist(),
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        torch.get_num_threads(),
        torch.get_float32_matmul_precision(),
        torch.backends.mkldnn.matmul.fp32_precision,
    )


@each()
def test_pure(case):
    algorithm, key = first_algorithm(case), fu.random.key(0)
    arguments = key, algorithm.init(key, case.data), case.data
    before = fu.tree.map(torch.clone, arguments)
    torch.manual_seed(1)
    settings = global_settings()
    algorithm.step(*arguments)
    first = sweep(case)
    assert global_settings() == settings
    assert_equal(arguments, before)
    torch.manual_seed(2)
    assert_equal(first.map(outcome), sweep(case).map(outcome))


@each()
def test_a_run_is_its_seed(case):
    runs = sweep(case)
    assert {run.status for run in runs} == {"finished"}
    assert_close(runs.map(outcome), sweep(case, chunk=1).map(outcome))
    for run in runs[0], runs[-1]:
        algorithm = case.make(**{name: run.config[name] for name in case.grid})
        alone = fu.fit(fu.random.key(run.config["seed"]), algorithm, case.data, **options(case))
        assert_close(outcome(run), outcome(alone))


@each()
def test_one_loop(case):
    def unroll(key):
        return fu.unroll(key, first_algorithm(case), case.data, steps=STEPS, batch_size=case.batch_size)

    unrolled = torch.func.vmap(unroll)(torch.stack([fu.random.key(3), fu.random.key(7)]))
    assert_close(unrolled, fu.tree.stack([(run.state, run.history) for run in sweep(case)[:2]]))


@each(lambda case: first_algorithm(case).evaluate)
def test_evaluate_gives_a_value_per_row(case):
    algorithm, key = first_algorithm(case), fu.random.key(0)
    info = algorithm.evaluate(algorithm.init(key, case.data).params, key, case.data)
    assert info
    assert {value.shape for value in info.values()} <= {(fu.tree.rows(case.data),), ()}


@each()
def test_a_failing_run_fails_alone(case):
    inner = first_algorithm(case)

    def poisoned(at):
        def init(key, data, params=None):
            params, carry = inner.init(key, data, params)
            return fu.State(params, (carry, torch.tensor(0)))

        def step(key, state, batch):
            carry, count = state.carry
            spoilt = fu.tree.map(
                lambda x: torch.where(count == at, torch.nan, x) if x.is_floating_point() else x, state.params
            )
            (params, carry), info = inner.step(key, fu.State(spoilt, carry), batch)
            return fu.State(params, (carry, count + 1)), info

        return inner._replace(init=init, step=step)

    def train(at, **changes):
        return fu.sweep(poisoned, case.data, seeds=1, grid={"at": at}, **{**options(case), **changes})

    (failed, survivor), healthy = train([3, 99]), train([98, 99])
    assert (failed.status, survivor.status) == ("diverged", "finished")
    assert_equal(outcome(survivor), outcome(healthy[1]))
    assert_equal(failed.state, train([98, 99], steps=3)[0].state)


@each(lambda case: case.rises or case.falls)
def test_the_objective_never_worsens(case):
    for run in sweep(case):
        gains = run.history[case.rises].diff() if case.rises else -run.history[case.falls].diff()
        assert gains.min() > -1e-6 * run.history[case.rises or case.falls].abs().max()
        assert gains.sum() > 0


@each(lambda case: case.offset_free)
def test_float32_at_an_offset_gets_the_float64_answer(case):
    shifted = fu.tree.map(lambda x: x + 4096 if x.is_floating_point() else x, case.data)
    exact = fu.tree.map(lambda x: x.double() - 4096 if x.is_floating_point() else x, shifted)
    got, wanted = (
        sweep(case._replace(data=x)).map(lambda run: run.history[case.offset_free].double()) for x in (shifted, exact)
    )
    assert_close(got, wanted, rtol=5e-4)


@each()
def test_the_traced_step_is_the_step(case, monkeypatch):
    """Tracing freezes Python values, so this finds a step that reads a tensor's value or a counter of its own."""
    monkeypatch.setattr(compilation, "has_compiler", lambda: True)
    monkeypatch.setattr(compilation, "_programs", {})
    monkeypatch.setattr(compilation, "_compile", lambda graph, inputs: graph)
    assert_close(sweep(case, compile=True).map(outcome), sweep(case).map(outcome))


@pytest.mark.slow
@each(lambda case: case.compile)
def test_compiled_agrees_with_eager_and_repeats(case):
    runs = sweep(case, compile=True)
    assert all(run.record["compile"] for run in runs)
    assert_close(runs.map(outcome), sweep(case).map(outcome))
    assert_equal(runs.map(outcome), sweep(case, compile=True).map(outcome))
