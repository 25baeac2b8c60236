"""A replayed step gives the bits of the Python one, and a step that a replay would falsify stays Python."""

import contextlib
import ctypes
import gc
import itertools
import logging
import sys
import types
import weakref

import numpy as np
import pytest
import torch

import fnunsup as fu
from fnunsup.train.backends.replay import Replay, Unreplayable
from tests.helpers import assert_equal, mean_finder, normal
from tests.laws.test_laws import CASES

X = normal(0, 40, 2)
KEY = fu.random.key(0)
STEPS = 60


@contextlib.contextmanager
def debugged():
    """Under a debugger every step runs as Python. Gives the names of the functions that are called."""
    called, before = [], sys.gettrace()
    sys.settrace(lambda frame, event, argument: called.append(frame.f_code.co_name))
    try:
        yield called
    finally:
        sys.settrace(before)


def contents(runs):
    return [(run.state, run.history, run.evals, run.best_params or ()) for run in runs]


def assert_as_python(train):
    """`train()` gives runs. It is called twice, so it makes its own Python state."""
    runs = train()
    with debugged():
        expected = train()
    assert [(run.status, run.failure) for run in runs] == [(run.status, run.failure) for run in expected]
    torch.testing.assert_close(contents(runs), contents(expected), rtol=0, atol=0, equal_nan=True)
    return runs


def descent(scale):
    """Of a mean, with the loss times `scale(losses)`."""

    def loss(params, key, x):
        losses = (x + fu.random.normal(key, x.shape) - params).square().sum(1)
        return losses * scale(losses), {}

    return fu.descend(loss, lambda key, x: torch.ones(2), fu.optim.sgd(0.01, momentum=0.5))


def fit(algorithm, **options):
    return [fu.fit(KEY, algorithm, X, **{"steps": STEPS, "batch_size": 8, "progress": False, **options})]


def python_calls(train):
    """How often `train(algorithm)` ran the step's Python. The count is kept where no check can find it."""
    calls = ctypes.c_int()
    train(descent(lambda losses: setattr(calls, "value", calls.value + 1) or 1))
    return calls.value


@pytest.mark.parametrize("batch_size", [8, None])
def test_most_steps_are_replayed(batch_size):
    options = {"steps": 500, "batch_size": batch_size, "progress": False}
    assert python_calls(lambda algorithm: fit(algorithm, **options)) < 12
    assert python_calls(lambda algorithm: fu.sweep(lambda: algorithm, X, seeds=3, **options)) < 12


def test_evaluations_are_replayed_and_a_callback_costs_one_python_step(tmp_path):
    options = {"steps": 1000, "every": 20}
    assert python_calls(lambda algorithm: fit(algorithm, held_out=X[:8], checkpoint=tmp_path, **options)) < 25
    assert python_calls(lambda algorithm: fit(algorithm, callback=lambda *_: None, **options)) < 50 + 12


def test_a_debugger_sees_every_step():
    with debugged() as called:
        fit(descent(lambda losses: 1))
    assert called.count("loss") >= STEPS


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_algorithm_gives_the_bits_of_python(case):
    options = {"grid": case.grid, "batch_size": case.batch_size, "seeds": 2, "steps": 38, "progress": False}
    assert_as_python(lambda: fu.sweep(case.make, case.data, **options))


def test_runs_that_converge_and_diverge_between_evaluations():
    stop, grid = fu.plateau("val/loss", "min", tol=1e-3, patience=2), {"lr": [0.7, 1.5, 3.0, 0.002, 1e12]}
    options = {"steps": 200, "every": 12, "batch_size": 8, "held_out": X[:9], "keep_best": ("val/loss", "min")}
    runs = assert_as_python(lambda: fu.sweep(mean_finder, X, seeds=2, grid=grid, stop=stop, progress=False, **options))
    assert {run.status for run in runs} == {"converged", "diverged", "finished"}


@pytest.mark.parametrize("recovers", [False, True])
def test_a_leaf_that_is_infinite_for_one_step_ends_the_run_there(recovers):
    def step(params, key, x):
        spike = 1 / (params["count"] - 30)
        return {"count": params["count"] + 1, "value": spike if recovers else params["value"] + spike}

    start = {"count": torch.zeros(()), "value": torch.zeros(())}
    (run,) = assert_as_python(lambda: fit(fu.map_params(step), params=start, steps=100))
    assert run.failure.step == 30


def test_a_resumed_run_repeats_bit_for_bit(tmp_path):
    fit(descent(lambda losses: 1), steps=45, checkpoint=tmp_path)
    resumed = fit(descent(lambda losses: 1), steps=100, checkpoint=tmp_path)
    assert_equal(contents(resumed), contents(fit(descent(lambda losses: 1), steps=100)))


READS = {
    "item": lambda losses: 1 / losses.mean().item(),
    "tolist": lambda losses: 1 / max(fu._checks.plain(losses).tolist()),
    "a branch that is rarely taken": lambda losses: 0.0 if losses.max() > 18 else 1.0,
    "a rounded value": lambda losses: 0.5 ** int(losses.max() / 18),
    "a shape": lambda losses: 0.5 ** len(losses[losses > 18]),
    "nonzero": lambda losses: 0.5 ** len((losses > 18).nonzero()),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_step_that_reads_values(read):
    assert_as_python(lambda: fit(descent(read), steps=150))


def test_a_step_that_reads_through_numpy():
    algorithm = fu.map_params(lambda params, key, x: params + float(np.asarray(x).max() > 2.1))
    (run,) = assert_as_python(lambda: fit(algorithm, params=torch.zeros(()), batch_size=1, steps=150))
    assert run.params > 0


def closure_counter():
    count = 0

    def scale(losses):
        nonlocal count
        count += 1
        return 1.0 if count < 40 else 0.0

    return scale


def iterator():
    counter = itertools.count()
    return lambda losses: float(next(counter) < 40)


def another_librarys_object():
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.zeros(1)], lr=1.0), 40)
    scheduler.optimizer.step()
    return lambda losses: scheduler.step() or scheduler.get_last_lr()[0]


def array_counter():
    count = np.zeros(1)
    return lambda losses: float(np.add(count, 1, out=count)[0] < 40)


def long_list():
    counts = [0] * 1000

    def scale(losses):
        counts[7] += 1
        return float(counts[7] < 40)

    return scale


def installed_modules_global():
    module = types.ModuleType("installed")
    module.__file__ = "/site-packages/installed.py"
    exec("n = 0\ndef scale(losses):\n global n\n n += 1\n return float(n < 40)", vars(module))
    hidden = (ctypes.py_object * 1)(module.scale)
    return lambda losses: hidden[0](losses)


def cycle():
    weights = itertools.cycle([1.0] * 15 + [0.0])
    return lambda losses: next(weights)


PROGRESS = {"steps": 0}


def backward_pass():
    class Reversed(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: torch.ones_like(x))
        setup_context = staticmethod(lambda ctx, inputs, output: None)

        @staticmethod
        def backward(ctx, gradient):
            PROGRESS["steps"] += 1
            return gradient * -float(PROGRESS["steps"] > 40) / 100

    PROGRESS["steps"] = 0
    return Reversed.apply


def counting_in(holder):
    def make():
        own = holder()
        own.count = 0

        def scale(losses):
            own.count += 1
            return float(own.count < 40)

        return scale

    return make


class Slotted:
    __slots__ = ("count",)


COUNTERS = {
    make.__name__: make
    for make in (closure_counter, iterator, cycle, another_librarys_object, array_counter, long_list, backward_pass)
} | {
    "an installed module's global": installed_modules_global,
    "a module": counting_in(lambda: types.ModuleType("settings")),
    "an inherited slot": counting_in(type("Derived", (Slotted,), {"__slots__": ()})),
    "an attribute of a dict": counting_in(type("Config", (dict,), {})),
}


@pytest.mark.parametrize("make", COUNTERS.values(), ids=COUNTERS)
def test_a_step_that_counts(make):
    assert_as_python(lambda: fit(descent(make())))


@pytest.mark.parametrize("make", COUNTERS.values(), ids=COUNTERS)
def test_a_step_that_counts_is_not_compiled_either(make, uncompiled):
    with pytest.warns(fu.PerformanceWarning, match="runs uncompiled"):
        fit(descent(make()), steps=2, compile=True)


def test_a_step_that_counts_in_a_tensor():
    def train():
        count = torch.zeros(())
        return fit(fu.map_params(lambda params, key, x: params + (count.add_(1) < 40)), params=torch.zeros(()))

    assert_as_python(train)


@pytest.mark.parametrize("holder", [dict, torch.zeros, np.zeros, lambda n: (ctypes.c_int * n)()])
def test_a_value_that_a_callback_sets(holder):
    def train():
        held = {0: 0} if holder is dict else holder(1)

        def callback(config, step, metrics):
            held[0] = step // 50

        return fit(descent(lambda losses: 1 / (1 + 2 * held[0])), steps=200, every=25, callback=callback)

    assert_as_python(train)


@pytest.mark.parametrize("rows", [40, 400_000])
def test_a_callback_that_changes_one_row_behind_torchs_back(rows):
    def train():
        weights = torch.ones(rows)
        algorithm = fu.map_params(lambda params, key, row: params + (2 * weights)[row].sum())
        options = {"steps": 200, "every": 50, "batch_size": 1, "params": torch.zeros(()), "progress": False}
        return [fu.fit(KEY, algorithm, torch.arange(40), callback=lambda *_: weights.data[7].add_(1), **options)]

    assert_as_python(train)


def test_a_tensor_that_is_made_of_a_scheduled_value():
    def loss(params, key, x, beta):
        return (x - params).square() @ torch.tensor([1.0, beta]), {}

    schedules = {"beta": lambda count: (count >= 30).float()}
    assert_as_python(lambda: fit(fu.descend(loss, lambda key, x: X[0], fu.optim.sgd(0.1), schedules=schedules)))


@pytest.mark.parametrize("seed", range(4))
def test_eigenvalues_alone_round_as_in_python(seed):
    algorithm = fu.map_params(lambda params, key, x: params + torch.linalg.eigvalsh(x.T @ x)[-1])
    options = {"steps": STEPS, "batch_size": 8, "params": torch.zeros((), dtype=torch.float64), "progress": False}
    assert_as_python(lambda: [fu.fit(KEY, algorithm, normal(seed, 40, 4), **options)])


def test_the_data_is_freed_when_the_call_returns():
    x = X.clone()
    alive = weakref.ref(x.untyped_storage())
    fu.fit(KEY, descent(lambda losses: 1), x, steps=STEPS, batch_size=8, progress=False)
    del x
    gc.collect()
    assert alive() is None


def test_a_value_that_an_evaluation_sets():
    def train():
        seen = []

        def evaluate(params, key, x):
            seen.append(0)
            return {"first": params[0]}

        algorithm = descent(lambda losses: 0.5 ** (len(seen) // 4))._replace(evaluate=evaluate)
        return fit(algorithm, held_out=X[:4], every=20, steps=200)

    assert_as_python(train)


def test_a_step_that_prints_or_logs_does_so_every_time(capsys, caplog):
    fit(descent(lambda losses: print("here") or 1))
    assert capsys.readouterr().out.count("here") >= STEPS
    fit(descent(lambda losses: logging.getLogger("test").warning("here") or 1))
    assert len(caplog.records) >= STEPS


def test_a_hook_gets_the_last_steps_tensor():
    kept = (ctypes.py_object * 1)()  # which cannot be looked into
    algorithm = fu.map_params(lambda params, key, x: kept.__setitem__(0, params + 1) or params + 1)
    assert fit(algorithm, params=torch.zeros(()))[0].params == kept[0] == STEPS


def test_an_error_in_a_late_step_comes_from_the_users_line():
    def look_up(params, key, x):
        return params + 1 + 0 * torch.arange(50)[params]

    with pytest.raises(IndexError) as caught:
        fit(fu.map_params(look_up), params=torch.zeros(1, dtype=torch.int64))
    assert caught.traceback[-1].name == "look_up"
    assert caught.value.runs[0].params == 50


def in_place_through_views(x):
    y, z = torch.zeros(3, 4), torch.zeros(3, 4)
    before = y + 1
    y.T[1].add_(x[:, 0])
    y[0].mul_(2).t_()
    z[:, 1:].copy_(x[:, :3])
    return before, y, z.T, x.T[1:], (x * 2).T @ x, x * 2


def batch_norm(x):
    mean, variance = torch.zeros(4), torch.ones(4)
    return torch.nn.functional.batch_norm(x, mean, variance, training=True), mean, variance


def overlapping_operands(x):
    y = (x.T @ x).exp()
    return (y + y.T).relu(), torch.cat([x, x]).sort(0).values, (x > 0) * 2.5, x.long() * 0.5, x.double() / 3, 1 - x


def rows_of_a_table(x):
    return X[(x.abs() * 5).long()], X[(x * 5).long()], X.T[(x > 0).long()], x.half() * 0.1, x.view(torch.int32) + 1


@pytest.mark.parametrize("fn", [in_place_through_views, batch_norm, overlapping_operands, rows_of_a_table])
def test_a_replay_equals_its_function_on_other_values(fn):
    replay = Replay(fn, normal(0, 3, 4))
    for seed in 1, 2:
        x = normal(seed, 3, 4)
        assert_equal(tuple(replay.flat(x)), fn(x))
        assert_equal(x, normal(seed, 3, 4))


@pytest.mark.parametrize(
    "fn", [lambda x: x.add_(1), lambda x: x.view(torch.int16) + 1, lambda x: x.to_sparse().to_dense()]
)
def test_what_cannot_be_replayed_is_refused(fn):
    with pytest.raises(Unreplayable):
        Replay(fn, normal(0, 3, 4))


def draws(step):
    keys = fu.random.split(fu.random.fold_in(KEY, step), 3)
    uniform = torch.func.vmap(lambda key: fu.random.uniform(key, (2, 5)))(keys)
    others = fu.random.randint(keys[1], 7, 0, 9), fu.random.bernoulli(keys[2], 0.3, 4), fu.random.normal(keys[0], 33)
    return keys[1:], uniform.mT / 3, step.double() * torch.ones(2), (step * 0.1 + X[0]).add_(step), *others


def test_what_depends_on_the_step_alone_is_right_at_every_step():
    replay = Replay(draws, torch.tensor(3), counts=True)
    for step in map(torch.tensor, [4, 31, 32, 33, 1000, 5]):
        assert_equal(tuple(replay.flat(step)), draws(step))
