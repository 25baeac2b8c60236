"""Many steps at once give what single steps do: in groups on threads, and through the buffers of a CUDA graph."""

import functools
import threading

import pytest
import torch

import fnunsup as fu
from fnunsup.train.backends import cpu, hints, programs
from fnunsup.train.engine import batches, trainer
from tests.helpers import assert_close, assert_equal, mean_finder, normal

X = normal(0, 40, 2)
pytestmark = pytest.mark.usefixtures("uncompiled")


def eventful(**options):
    """Of 15 runs, some converge, some finish, and some diverge between two evaluations."""
    stop, grid = fu.plateau("val/loss", "min", tol=1e-3), {"lr": [0.7, 300.0, 0.02, 1e5, 1e12]}
    settings = {"steps": 37, "every": 12, "batch_size": 8, "held_out": X[:9], "progress": False}
    runs = fu.sweep(
        mean_finder, lambda config: X[config["seed"] :], seeds=3, grid=grid, stop=stop, **settings, **options
    )
    return [run.status for run in runs], runs.map(lambda run: (run.state, run.history, run.evals))


@pytest.fixture(scope="module")
def expected():
    statuses, values = eventful()
    assert set(statuses) == {"converged", "diverged", "finished"}
    return statuses, values


@pytest.mark.parametrize("layout", [(1, 15), (2, 4), (3, 1)])
def test_groups_on_threads(layout, expected, monkeypatch):
    monkeypatch.setattr(cpu, "layout", lambda runs, step_bytes: layout)
    statuses, values = eventful(compile=True)
    assert statuses == expected[0]
    assert_close(values, expected[1])
    monkeypatch.setattr(trainer, "BLOCK_SECONDS", 0)  # as on a slow machine
    assert_equal(eventful(compile=True)[1], values)


@pytest.mark.parametrize("runs", [[4], [5, 0], [1, 2, 3, 5]])
def test_a_compiled_program_serves_fewer_runs(runs, monkeypatch):
    def compiled(step, inputs, data, index, compiled=programs.compiled):
        program, batches = compiled(step, inputs, data, index), index.expand(2, -1, -1)
        whole, part = program(inputs, 0, batches), program(fu.tree.take(inputs, runs), 0, batches[:, runs])
        compared.append((part, (fu.tree.take(whole.states, runs), *fu.tree.map(lambda x: x[:, runs], whole[1:]))))
        return program

    compared = []
    monkeypatch.setattr(cpu, "layout", lambda runs, step_bytes: (2, 3))
    monkeypatch.setattr(programs, "compiled", compiled)
    fu.sweep(mean_finder, X, seeds=6, steps=1, batch_size=8, compile=True, progress=False)
    ((part, expected),) = compared
    assert_equal(tuple(part), expected)


@pytest.mark.parametrize("steps_in_a_piece", [1, 2, 7])
@pytest.mark.parametrize("data", [X, lambda config: X[config["seed"] :]], ids=["whole epochs", "step by step"])
def test_batches_in_pieces_are_the_same_batches(data, steps_in_a_piece, monkeypatch):
    def history(**options):
        runs = fu.sweep(mean_finder, data, seeds=3, steps=60, batch_size=8, progress=False, **options)
        return [run.history for run in runs]

    at_once = history()
    monkeypatch.setattr(batches, "_INDICES", steps_in_a_piece * 3 * 8)
    assert_close(history(compile=True), at_once)
    assert_equal(history(), at_once)


def capture(fn):
    """What a CUDA graph does, on the CPU."""
    try:
        results = fn()
    except RuntimeError:
        return None

    def replay():
        for kept, new in zip(results, fn(), strict=True):
            kept.copy_(new)
        return results

    return replay


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """`compile=True` takes the way of a default step on a GPU."""
    monkeypatch.setattr(programs, "compiled", functools.partial(programs.captured, compile=False, capture=capture))
    hints.say_once.cache_clear()


def test_a_captured_step(expected, as_on_a_gpu):
    statuses, values = eventful(compile=True)
    assert statuses == expected[0]
    assert_close(values, expected[1])


def test_a_factorisation_that_fails_while_a_graph_is_prepared_ends_only_its_run(as_on_a_gpu):
    def make(drop):
        return fu.map_params(lambda params, key, x: torch.linalg.cholesky(params) - drop)

    runs = fu.sweep(make, X, params=torch.eye(1), grid={"drop": [0.0, 2.0]}, seeds=1, steps=4, compile=True)
    assert [(run.status, run.record["steps_taken"]) for run in runs] == [("finished", 4), ("diverged", 1)]


def test_a_step_that_cannot_be_traced_runs_without_a_graph(as_on_a_gpu):
    algorithm = fu.map_params(lambda params, key, x: params + x[fu.random.randint(key, (), 0, 40)])
    with pytest.warns(fu.PerformanceWarning, match="CUDA graph"):
        runs = [fu.fit(fu.random.key(0), algorithm, X, params=X[0], steps=4, compile=flag) for flag in (True, False)]
    assert_equal(runs[0].params, runs[1].params)


def test_all_finite_is_exact():
    x = torch.full((5, 70), 3e38)
    x[1, 69], x[2, 0], x[3, 33] = torch.nan, -torch.inf, torch.nan
    others = torch.ones(5, dtype=torch.bool), torch.empty(5, 3, 0), torch.full((5,), 1e300, dtype=torch.float64)
    assert programs.all_finite((x, *others)).tolist() == [True, False, False, False, True]
    assert programs.all_finite(others[:2]).all()


def test_leaves_may_swap_places():
    swap = fu.map_params(lambda params, key, x: {"a": params["b"], "b": params["a"]})
    run = fu.fit(fu.random.key(0), swap, X, params={"a": X[0], "b": X[1]}, steps=3, compile=True, progress=False)
    assert_equal(run.params, {"a": X[1], "b": X[0]})
    assert_equal(X, normal(0, 40, 2))


def test_workers_have_one_thread_each_and_leave_the_setting_alone():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        both = threading.Barrier(2)
        seen = cpu.workers.__wrapped__(2)(lambda _: (both.wait(60), torch.get_num_threads())[1], range(2))
        assert (list(seen), torch.get_num_threads()) == ([1, 1], 2)
    finally:
        torch.set_num_threads(before)
