"""Nothing is lost: exceptions carry the runs, one run's error stays its own, and a failure says why."""

import functools
import pickle
import sys

import pytest
import torch

import fnunsup as fu
from tests.helpers import assert_equal, mean_finder, normal

KEY = fu.random.key(0)
X = normal(0, 40, 2)


def sweep(make=mean_finder, **options):
    return fu.sweep(make, X, **{"seeds": 1, "steps": 6, "progress": False, **options})


def rising(extra, **options):
    """Its weight is the number of steps taken. `extra(w)` gives a term of the loss, and the info."""

    def loss(params, key, x):
        term, info = extra(params["w"])
        return term - params["w"], info

    return fu.descend(loss, lambda key, x: {"w": torch.zeros(())}, fu.optim.sgd(1.0), **options)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, OSError, SystemExit, ValueError])
def test_an_exception_carries_the_finished_and_the_unfinished_runs(kind):
    def callback(config, step, metrics):
        if (config["lr"], step) == (0.3, 4):
            raise kind

    options = {"seeds": 2, "static": {"lr": [0.1, 0.2, 0.3]}, "every": 2, "batch_size": 8, "held_out": X}
    with pytest.raises(kind, match=r"`\.runs`.*4 ended and 2 unfinished") as caught:
        sweep(callback=callback, **options)
    runs, wanted = caught.value.runs, [*sweep(**options)[:4], *sweep(steps=4, **options)[4:]]
    assert [run.status for run in runs] == ["finished"] * 4 + ["unfinished"] * 2
    assert_equal(*([(run.state, run.history, run.evals) for run in own] for own in (runs, wanted)))
    assert runs.summary("loss").failures.tolist() == [0, 0, 2]


def test_fit_carries_its_run_and_a_refusal_carries_none():
    with pytest.raises(ZeroDivisionError) as caught:
        fu.fit(KEY, mean_finder(), X, steps=9, progress=False, callback=lambda config, step, metrics: 1 / (step - 5))
    assert len(caught.value.runs[0].history["loss"]) == 5
    with pytest.raises(ValueError, match="`steps`") as caught:
        sweep(steps=0)
    assert len(caught.value.runs) == 0


def test_an_interruption_at_any_line_of_the_bookkeeping_leaves_whole_runs():
    def make(limit):
        return rising(lambda w: (0 * (limit - w).log(), {}), evaluate=lambda p, key, x: {"w": p["w"].expand(len(x))})

    def interrupted(line):
        lines = 0

        def trace(frame, event, argument):
            nonlocal lines
            lines += event == "line"
            if lines == line:
                raise KeyboardInterrupt
            return trace if frame.f_code.co_filename.endswith(("loop.py", "trainer.py", "engine/history.py")) else None

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            return sweep(make, **options), True
        except KeyboardInterrupt as error:
            return error.runs, False
        finally:
            sys.settrace(before)

    options = {"steps": 3, "grid": {"limit": [1, 9]}, "held_out": X, "keep_best": ("val/w", "max"), "memory": torch.inf}
    seen = set()
    for line in range(1, 10_000, 11):
        runs, whole = interrupted(line)
        for run in runs:
            taken = run.record["steps_taken"]
            assert run.params["w"] == run.state.carry["count"] == taken
            assert run.history["loss"].tolist() == [-step for step in range(taken)]
            assert run.evals["val/w"].tolist() == run.eval_steps.tolist()
            seen.add((run.status, taken))
        if whole:
            break
    assert seen >= {("unfinished", 0), ("unfinished", 2), ("diverged", 1), ("finished", 3)}


RAISES = {
    "cholesky": lambda x: torch.linalg.cholesky(torch.eye(2) * x).sum(),
    "a distribution": lambda x: torch.distributions.Normal(0, x.log() + 1).log_prob(x),
    "an index": lambda x: torch.ones(99).gather(0, (x - 1).long()[None])[0],
}


@pytest.mark.parametrize("options", [{}, {"chunk": 1}], ids=["together", "in chunks"])
@pytest.mark.parametrize("where", ["the step", "`evaluate`"])
@pytest.mark.parametrize("raises", RAISES.values(), ids=RAISES)
def test_an_error_ends_only_its_own_run(raises, where, options):
    def make(limit):
        if where == "the step":
            return rising(lambda w: (0 * raises(limit - w), {}), evaluate=lambda p, key, x: {"m": p["w"]})
        return rising(lambda w: (0, {}), evaluate=lambda p, key, x: {"m": raises(limit - p["w"])})

    runs = sweep(make, grid={"limit": [3, 50, 4, 60]}, held_out=X, **options)
    assert [(run.status, run.params["w"]) for run in runs] == [
        ("diverged", 3),
        ("finished", 6),
        ("diverged", 4),
        ("finished", 6),
    ]
    assert str(runs[0].failure).startswith(f"step 3: {where} raised ")
    assert "test_failures.py:" in runs[0].failure.cause
    assert_equal(runs[1].evals, sweep(make, grid={"limit": [70, 50, 80, 60]}, held_out=X, **options)[1].evals)


@pytest.mark.parametrize("kind", ["grid", "static"])
def test_failures_from_the_first_step_on_are_saved_and_resumed(kind, tmp_path):
    def make(limit):
        return rising(lambda w: (0, {}), evaluate=lambda p, key, x: {"m": RAISES["cholesky"](limit - p["w"])})

    call = functools.partial(sweep, make, held_out=X, checkpoint=tmp_path, **{kind: {"limit": [-1, 2, 50]}})
    first, longer = call(steps=3), call(steps=6)
    for runs in longer, fu.load(tmp_path):
        assert [run.failure for run in runs] == [run.failure for run in first]
        assert runs.summary("val/m").failures.tolist() == [1, 1, 0]
    assert "LinAlgError" in first[0].failure.cause
    assert longer[2].params["w"] == 6
    assert fu.plot.curves(longer, "val/m").lines


def test_an_error_that_no_run_causes_is_raised():
    calls = []

    def extra(w):
        calls.append(None)
        if len(calls) > 4:
            raise RuntimeError("the licence has run out")
        return 0, {}

    with pytest.raises(RuntimeError, match="licence") as caught:
        sweep(lambda: rising(extra), steps=9)
    assert caught.value.runs[0].status == "unfinished"


def test_a_bad_row_is_no_divergence():
    labels = torch.zeros(400, dtype=torch.int64).index_fill(0, torch.tensor(7), 9)
    algorithm = fu.descend(lambda w, key, y: (w.gather(0, y), {}), lambda key, y: torch.ones(5), fu.optim.sgd(0.1))
    with pytest.raises(RuntimeError, match="out of bounds"):
        fu.sweep(lambda: algorithm, labels, seeds=6, steps=20, batch_size=8, progress=False)


def test_the_exception_of_a_worker_process_can_be_pickled():
    with pytest.raises(ZeroDivisionError) as caught:
        sweep(static={"lr": [lambda count: 0.1]}, callback=lambda config, step, metrics: 1 / (step - 2))
    (run,) = pickle.loads(pickle.dumps(caught.value)).runs
    assert_equal(run.state, caught.value.runs[0].state)


def test_without_a_loss_no_reading_hides_a_nan():
    def step(key, state, x):
        return fu.State(state.params + 1, ()), {"nll": (3 - state.params).sqrt()}

    runs = sweep(lambda: fu.Algorithm(lambda key, x, params=None: fu.State(torch.zeros(()), ()), step), every=3)
    assert runs.summary("nll").failures.tolist() == [1]


def test_a_single_fit_shows_an_error_unless_it_is_numerical():
    with pytest.raises(RuntimeError, match="out of bounds"):
        fu.fit(KEY, rising(lambda w: (0 * RAISES["an index"](3 - w), {})), X, steps=6, progress=False)
    with pytest.warns(RuntimeWarning, match="after 3 steps: the step raised ValueError"):
        fu.fit(KEY, rising(lambda w: (0 * RAISES["a distribution"](3 - w), {})), X, steps=6, progress=False)


@pytest.fixture(params=[False, True], ids=["eager", "traced"])
def compile(request, uncompiled):
    return request.param


def test_a_logged_nan_ends_no_run(compile):
    def make():
        return rising(lambda w: (0, {"ratio": w * (w % 2) / (w % 2), "rate": 1 / (w - 2)}))

    stop = fu.plateau("val/ratio", "max", tol=0)
    (run,) = sweep(make, steps=8, every=4, held_out=X, stop=stop, compile=compile)
    assert (run.status, run.failure, run.params["w"]) == ("finished", None, 8)
    assert run.history["ratio"][::2].isnan().all()
    assert run.curve("ratio")[1].tolist() == [2, 6]


def overflowing():
    def step(key, state, x):
        return fu.State(state.params, {"sum": state.carry["sum"] * 1e10}), {}

    return fu.Algorithm(lambda key, x, params=None: fu.State(X[0], {"sum": torch.ones(())}), step)


def then_divide():
    divide = fu.map_params(lambda p, key, x: {"w": p["w"] + 0 / (4 - p["w"])})
    up = rising(lambda w: (0, {}))
    return fu.alternate(
        lambda key, x: {"w": torch.zeros(())}, up=up, divide=divide, again=fu.map_params(lambda p, *_: p)
    )


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: rising(lambda w: (0 * (3 - w).log(), {})), "the loss"),
        (lambda: rising(lambda w: (0 * torch.where(w < 3, (3 - w).sqrt(), 0), {})), "the gradient of 'w'"),
        (overflowing, "the leaf 'carry/sum'"),
        (then_divide, "the new value of 'w' in 'divide'"),
    ],
)
def test_a_diverged_run_says_what_went_first(make, cause, compile):
    cause += " was not finite"
    with pytest.warns(RuntimeWarning, match=f"diverged after 3 steps: {cause}"):
        alone = fu.fit(KEY, make(), X, steps=6, progress=False, compile=compile)
    runs = sweep(make, seeds=2, compile=compile)
    assert [run.failure for run in (alone, *runs)] == [(3, cause)] * 3
    assert runs.to_frame().failure.tolist() == [f"step 3: {cause}"] * 2
    assert cause in repr(alone)


def test_runs_that_fail_in_one_step_each_have_their_own_cause():
    def make(a, b):
        return rising(lambda w: (0 * (a - w).log() + 0 * torch.where(w < b, (b - w).sqrt(), 0), {}))

    causes = [run.failure and run.failure.cause for run in sweep(make, grid={"a": [2, 9], "b": [2, 9]})]
    assert causes == ["the loss was not finite"] * 2 + ["the gradient of 'w' was not finite", None]


def test_the_history_grows_as_needed():
    stop = fu.plateau("loss", "min", tol=1e9, after=600)
    runs = sweep(lambda: rising(lambda w: (0, {})), seeds=2, steps=10**12, every=300, held_out=X, stop=stop)
    assert [run.history["loss"].tolist() for run in runs] == [[-step for step in range(900)]] * 2


@pytest.mark.parametrize("fault", [lambda x: x.log(), lambda x: torch.linalg.cholesky(x[None, None])[0, 0]])
def test_a_run_that_would_fail_after_it_has_converged_harms_nobody(fault):
    def make(flat_from):
        def step(key, state, x):
            count = state.params + 1
            return fu.State(count + 0 * fault(flat_from + 20 - count), ()), {"gain": count.clamp(max=flat_from)}

        return fu.Algorithm(lambda key, x, params=None: fu.State(torch.zeros(()), ()), step)

    stop = fu.plateau("gain", "max", tol=0.5)
    runs = fu.sweep(make, X, seeds=1, grid={"flat_from": [30, 500]}, steps=100, stop=stop, progress=False)
    assert [(run.status, run.params) for run in runs] == [("converged", 31), ("finished", 100)]
