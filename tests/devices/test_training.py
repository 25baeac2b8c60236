"""Training on a second device gives what the CPU gives, and leaves its results there."""

import contextlib

import pytest
import torch

import fnunsup as fu
from fnunsup import tree
from fnunsup.models import vae
from fnunsup.train.backends import cuda, hints, tracing
from fnunsup.train.engine import configs
from tests.laws.test_laws import CASES
from tests.train.job import finish

X = fu.random.uniform(fu.random.key(0), (48, 6))
OPTIONS = {"seeds": 2, "steps": 6, "every": 2, "batch_size": 16, "held_out": X[:20], "progress": False}
CLOSE = {"rtol": 1e-3, "atol": 1e-4, "check_device": False}
FAST = {"kmeans", "vae"}
REPLAYED = {"vae", "gan", "diffusion", "simclr"}  # others may wait for the host, as k-means does
each_case = pytest.mark.parametrize(
    "case", [pytest.param(case, id=case.name, marks=() if case.name in FAST else pytest.mark.slow) for case in CASES]
)


def make(lr):
    return vae.algorithm(vae.mlp(6, [8], 2), fu.optim.sgd(lr))


def outcomes(runs):
    return [{"state": run.state, "history": run.history, "evals": run.evals} for run in runs]


def devices(values):
    return {x.device for x in tree.leaves(values)}


def test_keys_give_the_same_bits(second_device):
    def draws(key):
        keys = fu.random.split(fu.random.fold_in(key, 7), 4)
        exact = fu.random.bits(keys[0], (50, 20)), fu.random.uniform(keys[1], 1000), fu.random.permutation(keys[2], 99)
        return keys, *exact, fu.random.randint(keys[3], 1000, -5, 2**40), fu.random.normal(key, 1000)

    there = draws(fu.random.key(3, device=second_device))
    assert devices(there) == {second_device}
    torch.testing.assert_close(there, draws(fu.random.key(3)), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_sweep_matches_the_cpu_also_where_runs_diverge(second_device, compile):
    if compile and second_device.type == "cpu":
        pytest.skip("the compiler needs a real device; pass --device")
    options = {"grid": {"lr": [0.01, 1e30]}, "keep_best": ("val/elbo", "max"), **OPTIONS}
    here, there = fu.sweep(make, X, **options), fu.sweep(make, X, device=second_device, compile=compile, **options)
    assert [run.status for run in there] == ["finished", "finished", "diverged", "diverged"]
    assert [run.record["steps_taken"] for run in there] == [run.record["steps_taken"] for run in here]
    assert devices([(run.state, run.best_params) for run in there[:2]]) == {second_device}
    torch.testing.assert_close(outcomes(there[:2]), outcomes(here[:2]), **CLOSE)


def test_a_sweep_resumes(second_device, tmp_path):
    options = {"grid": {"lr": [0.01]}, "device": second_device, **OPTIONS}
    fu.sweep(make, X, checkpoint=tmp_path, **options | {"steps": 4})
    read = set()
    resumed = fu.sweep(make, X, checkpoint=tmp_path, callback=lambda config, step, metrics: read.add(step), **options)
    assert read == {6}
    assert devices([run.state for run in resumed]) == {second_device}
    torch.testing.assert_close(outcomes(resumed), outcomes(fu.sweep(make, X, **options)), rtol=0, atol=0)


@each_case
def test_every_algorithm_trains_and_evaluates_there(case, second_device):
    evaluates = case.make(**{name: values[0] for name, values in case.grid.items()}).evaluate is not None
    options = {"grid": case.grid, "batch_size": case.batch_size, "held_out": case.data if evaluates else None}
    runs = fu.sweep(case.make, case.data, seeds=1, steps=1, device=second_device, progress=False, **options)
    assert {run.status for run in runs} == {"finished"}
    assert devices([run.state for run in runs]) == {second_device}


@each_case
def test_every_algorithm_matches_the_cpu_and_networks_are_replayed(case, gpu, recwarn):
    hints.say_once.cache_clear()
    options = {"grid": case.grid, "batch_size": case.batch_size, "seeds": 2, "steps": 3, "progress": False}
    here, there = (fu.sweep(case.make, case.data, device=device, **options) for device in ("cpu", gpu))
    torch.testing.assert_close(*([run.history for run in runs] for runs in (there, here)), **CLOSE)
    assert case.name not in REPLAYED or fu.PerformanceWarning not in {warning.category for warning in recwarn}


@each_case
def test_no_step_needs_values_or_the_host(case, monkeypatch):
    """Tensors on the meta device have no values. A CUDA graph can neither wait for one nor fetch one from the host."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())  # it knows no meta device
    data, key = fu.data.as_tensors(case.data), fu.random.key(0)
    state = case.make(**{name: values[0] for name, values in case.grid.items()}).init(key, data)
    grid = {name: configs.grid_tensor(name, values)[0] for name, values in case.grid.items()}
    arguments = tree.map(lambda x: x.to("meta"), (grid, key, state, tree.take(data, slice(case.batch_size))))
    graph = tracing.trace(lambda grid, *others: case.make(**grid).step(*others), *arguments).graph.graph
    copies = [node.args[0] for node in graph.find_nodes(op="call_function", target=torch.ops.aten._to_copy.default)]
    made = [node for node in (*copies, *graph.output_node().args[0]) if getattr(node, "op", None) == "call_function"]
    assert [node.format_node() for node in made if not node.meta["val"].is_meta] == []


def test_params_and_constant_metrics_follow_the_data(second_device):
    algorithm = fu.descend(lambda w, key, x: ((x @ w).square(), {"constant": 1.0}), None, fu.optim.sgd(0.1))
    runs = fu.sweep(lambda: algorithm, X, params=torch.ones(6), device=second_device, **OPTIONS)
    assert devices(outcomes(runs)) == {second_device}


def test_a_state_that_starts_on_the_host_follows_the_data(second_device):
    def step(key, state, x):
        return fu.State(state.params + x.mean(0), state.carry + 1), {}

    algorithm = fu.Algorithm(lambda key, x, params: fu.State(torch.zeros(6), torch.tensor(0)), step)
    run = fu.fit(fu.random.key(0), algorithm, X, steps=5, device=second_device, progress=False)
    assert (devices(run.state), run.state.carry.item()) == ({second_device}, 5)


def fail_to_capture():
    def fn():
        if torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream().synchronize()

    assert cuda.capture(fn) is None
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    x = torch.rand(3, device="cuda")
    assert cuda.capture(lambda: 2 * x)().equal(2 * x)


def test_a_failed_capture_leaves_the_gpu_usable(gpu):
    finish(1, fail_to_capture)


def test_a_factorisation_that_fails_while_a_graph_is_captured_ends_only_its_run(gpu):
    def make(drop):
        return fu.map_params(lambda params, key, x: torch.linalg.cholesky(params) - drop)

    options = {"params": torch.eye(1), "grid": {"drop": [0.0, 2.0]}, "seeds": 1, "steps": 4, "device": gpu}
    runs = fu.sweep(make, torch.zeros(4, 2), **options)
    assert [(run.status, run.record["steps_taken"]) for run in runs] == [("finished", 4), ("diverged", 1)]


def test_a_step_that_prints_is_not_captured(gpu, capsys):
    algorithm = fu.map_params(lambda params, key, x: print("here") or params + 1)
    with pytest.warns(fu.PerformanceWarning, match="print"):
        fu.fit(fu.random.key(0), algorithm, torch.zeros(4), params=torch.zeros(()), steps=30, device=gpu)
    assert capsys.readouterr().out.count("here") >= 30
