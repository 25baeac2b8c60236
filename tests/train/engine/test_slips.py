"""Ordinary slips that would give a wrong number are refused before training, and sound look-alikes are not."""

import itertools
import random
import types

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fnunsup as fu
from fnunsup.train.engine import configs
from tests.helpers import assert_close, assert_equal, mean_finder, normal

KEY = fu.random.key(0)
X = normal(0, 40, 2) + 5


def fit(algorithm, data=X, **options):
    return fu.fit(KEY, algorithm, data, **{"steps": 3, "progress": False, **options})


def sweep(make=mean_finder, data=X, **options):
    return fu.sweep(make, data, **{"seeds": 2, "steps": 3, "progress": False, **options})


CALLS = {
    "fit": fit,
    "sweep": lambda algorithm: sweep(lambda: algorithm),
    "unroll": lambda algorithm: fu.unroll(KEY, algorithm, X, steps=2),
}
calls = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
STATEFUL = {
    "batch norm": lambda: fu.nn.sequential(fu.nn.linear(2, 2), fu.nn.batch_norm(2)),
    "module": lambda: fu.nn.from_module(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))),
    "spectral norm": lambda: fu.nn.spectral_norm(fu.nn.mlp([2, 16, 16, 2])),
}


def descent(loss, init, **options):
    return fu.descend(loss, lambda key, data: init(key), fu.optim.sgd(0.01), **options)


@calls
@pytest.mark.parametrize("make_net", STATEFUL.values(), ids=STATEFUL)
def test_state_that_a_loss_forgets_is_refused(call, make_net):
    net = make_net()
    with pytest.raises(ValueError, match=r"dropped its new state.*buffers.*fu\.nn\.forward"):
        call(descent(lambda params, key, x: (net.apply(params, x, key).square().sum(1), {}), net.init))


def two_nets(returned, **options):
    net = STATEFUL["batch norm"]()

    def loss(params, key, x):
        y, first = fu.nn.forward(net, params["first"], x, key)
        y, second = fu.nn.forward(net, params["second"], y, key)
        return y.square().sum(1), {}, returned(params, {"first": first, "second": second})

    return descent(loss, lambda key: {"first": net.init(key), "second": net.init(key)}, **options)


@pytest.mark.parametrize(
    "algorithm",
    [
        two_nets(lambda old, new: {"first": new["first"]}),
        two_nets(lambda old, new: {"first": new["first"]}, wrt="first"),
        two_nets(lambda old, new: {**new, "second": old["second"]}),
        fu.repeat(two_nets(lambda old, new: {"first": new["first"]}), 2),
    ],
    ids=["left out", "frozen", "the old params", "repeated"],
)
def test_one_forgotten_net_of_two_is_named(algorithm):
    with pytest.raises(ValueError, match=r"\['second/1/buffers/mean', 'second/1/buffers/variance'\]"):
        fit(algorithm)


def test_a_projection_of_all_leaves_does_not_hide_forgotten_state():
    forgetful = two_nets(lambda old, new: {})
    clip = fu.map_params(lambda params, key, x: fu.tree.map(lambda leaf: leaf.clamp(-9, 9), params))
    with pytest.raises(ValueError, match="dropped its new state"):
        fit(fu.alternate(lambda key, data: forgetful.init(key, data).params, clip=clip, descent=forgetful))


def test_a_step_of_ones_own_cannot_forget_state_either():
    net = STATEFUL["batch norm"]()

    def step(key, state, x):
        grads = torch.func.grad(lambda params: net.apply(params, x, key).square().mean())(state.params)
        return fu.State(fu.tree.map(lambda p, g: p - 0.1 * g, state.params, grads), ()), {}

    with pytest.raises(ValueError, match="dropped its new state"):
        fit(fu.Algorithm(lambda key, data, params=None: fu.State(net.init(key), ()), step))


def test_a_target_net_may_drop_its_statistics():
    def follow(params, key, x):
        weights = {path: leaf for path, leaf in fu.tree.paths(params["first"]).items() if "buffers" not in path}
        moved = {path: 0.5 * (fu.tree.paths(params["second"])[path] + leaf) for path, leaf in weights.items()}
        return {**params, "second": fu.tree.replace(params["second"], moved)}

    online = two_nets(lambda old, new: {"first": new["first"]}, wrt="first")
    both = fu.alternate(lambda key, data: online.init(key, data).params, online=online, target=fu.map_params(follow))
    assert fit(both).params["first"][1]["buffers"]["mean"].abs().min() > 0


@calls
def test_constant_buffers_and_inference_need_no_third_result(call):
    module = torch.nn.Linear(2, 2)
    module.register_buffer("table", torch.ones(3))
    constant, norm = fu.nn.from_module(module), fu.nn.batch_norm(2)

    def loss(params, key, x):
        return norm.apply(params[1], constant.apply(params[0], x, key)).square().sum(1), {}

    assert call(descent(loss, lambda key: [constant.init(key), norm.init(key)]))


def test_copies_hide_no_forgotten_state_and_are_no_new_values():
    net = STATEFUL["batch norm"]()

    def loss(params, key, x, returns):
        masked = [fu.tree.map(lambda w: w * torch.tensor([1, 0.5]), params[0]), fu.tree.map(torch.clone, params[1])]
        y, new = fu.nn.forward(net, masked, x, key)
        return (y.square().sum(1), {}, new)[:returns]

    assert fit(descent(lambda *args: loss(*args, 3), net.init)).params[1]["buffers"]["mean"].abs().min() > 0
    with pytest.raises(ValueError, match="dropped its new state"):
        fit(descent(lambda *args: loss(*args, 2), net.init))


def with_average(new, **options):
    def loss(params, key, x):
        return (x - params["w"]).square().sum(1), {}, new(params)

    return descent(loss, lambda key: {"w": torch.zeros(()), "ema": torch.zeros(())}, **options)


@calls
@pytest.mark.parametrize(
    "new",
    [lambda p: {"ema": p["ema"] + 1}, lambda p: {"ema": 0.9 * p["ema"] + 0.1 * p["w"]}, lambda p: {"ema": p["w"]}],
    ids=["a counter", "an average that starts at its target", "a copy"],
)
def test_a_new_value_for_a_trained_leaf_is_refused(call, new):
    with pytest.raises(ValueError, match=r"new values for \['ema'\].*'buffers'.*`wrt`"):
        call(with_average(new))


def test_a_new_value_outside_wrt_is_stored_and_a_mere_copy_passes():
    assert fit(with_average(lambda p: {"w": p["w"].clone(), "ema": p["ema"] + 1}, wrt="w")).params["ema"] == 3


def test_an_assignment_to_the_params_is_refused():
    with pytest.raises(ValueError, match=r"assigns to \['ema'\]"):
        fit(with_average(lambda p: p.update(ema=0.9 * p["ema"] + 0.1 * p["w"]) or {}, wrt="w"))


def test_complex_weights_are_refused_and_not_left_untrained():
    params = {"w": torch.zeros(()), "gain": torch.ones((), dtype=torch.complex64)}
    with pytest.raises(TypeError, match=r"\['gain'\] are complex.*view_as_real"):
        fit(descent(lambda p, key, x: ((x[:, 0] * p["gain"] - p["w"]).abs(), {}), lambda key: params))


DRAWS = {
    "NumPy": lambda: np.random.default_rng(0).random,
    "legacy NumPy": lambda: np.random.RandomState(0).rand,
    "Python": lambda: random.Random(0).random,
    "unseeded": lambda: lambda: np.random.default_rng().random(),
    "a coin": lambda: lambda: random.SystemRandom().choice([0.1, 0.2, 0.3]),
    "a list": lambda: itertools.cycle([0.1, 0.2, 0.3]).__next__,
    "a tensor": lambda: lambda: torch.from_numpy(np.random.default_rng().random(1))[0],
}


@pytest.mark.parametrize("source", DRAWS.values(), ids=DRAWS)
def test_a_make_that_draws_its_settings_is_refused(source):
    draw = source()
    with pytest.raises(ValueError, match="not pure"):
        sweep(lambda trial: mean_finder(0.1 * draw() + 0 * trial), grid={"trial": range(4)})


def test_a_make_that_draws_only_for_the_start_is_refused():
    def make(lr):
        scale = np.random.default_rng().random()
        return fu.descend(lambda w, key, x: (w * w, {}), lambda key, x: scale * torch.ones(()), fu.optim.sgd(lr))

    with pytest.raises(ValueError, match="`make` is not pure"):
        sweep(make, grid={"lr": [0.1, 0.2]})


def test_noise_that_all_seeds_would_share_is_refused():
    rng = np.random.default_rng(0)
    noisy = descent(lambda w, key, x: ((w - rng.normal()) ** 2, {}), lambda key: torch.zeros(()))
    with pytest.raises(ValueError, match="generator 'rng', once for all runs"):
        sweep(lambda: noisy)


def counting(weight):
    """Its metric "weight" is that function of the number of times that the loss has run."""
    calls = 0

    def loss(w, key, x):
        nonlocal calls
        calls += 1
        return w * w, {"weight": weight(calls)}

    return descent(loss, lambda key: torch.ones(()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compile": True}, "`compile` would freeze"),
        ({"checkpoint": "runs"}, "`checkpoint` would not hold"),
        ({"chunk": 1}, "train later"),
    ],
)
def test_a_python_counter_is_refused_where_it_would_be_misread(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=rf"not pure.*\['calls'\].*{message}"):
        sweep(lambda: counting(float), **options)
    assert (fit(counting(float)).history["weight"].diff() == 1).all()


def test_a_counter_that_acts_only_later_misleads_no_other_run(tmp_path):
    def late():
        return counting(lambda calls: float(calls > 20))

    with pytest.raises(ValueError, match=r"\['calls'\], and with a `grid`"):
        sweep(lambda scale: counting(lambda calls: scale * (calls > 20)), grid={"scale": [1, 2]})
    with pytest.raises(ValueError, match="train later") as caught:
        sweep(late, steps=30, chunk=1)
    assert [run.status for run in caught.value.runs] == ["finished"]
    fit(late(), steps=10, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="from which this call resumed"):
        fit(late(), steps=40, checkpoint=tmp_path)


def test_a_variable_that_a_callback_sets_misleads_no_later_run():
    settings = {"weight": 0}

    def make(lr):
        return descent(lambda w, key, x: (lr * settings["weight"] * w, {}), lambda key: torch.ones(()))

    with pytest.raises(ValueError, match=r"settings\['weight'\].*train later"):
        sweep(make, static={"lr": [1, 2]}, callback=lambda config, step, metrics: settings.update(weight=step))


def test_a_tally_that_the_step_does_not_read_is_allowed(tmp_path):
    for steps in 2, 4:
        assert len(sweep(lambda: counting(lambda calls: 0.0), steps=steps, chunk=1, checkpoint=tmp_path)) == 2


def test_a_loss_may_read_the_data_attribute_of_a_tensor():
    def make(lr):
        return fu.descend(lambda w, key, x: ((x.data - w).square().mean(), {}), lambda *_: X[0, 0], fu.optim.sgd(lr))

    assert sweep(make, grid={"lr": [0.5]})[0].params == pytest.approx(X.mean())


def test_a_cache_that_the_first_step_fills_is_no_impurity():
    def make(lr):
        cache = {}

        def loss(w, key, x):
            if not cache:
                cache["table"] = torch.arange(3.0)
            return (w - cache["table"]).square().mean(), {}

        return fu.descend(loss, lambda key, x: torch.zeros(()), fu.optim.sgd(lr))

    assert sweep(make, grid={"lr": [0.5]})[0].params == 1


def test_a_counter_that_make_would_reset_at_every_step_is_refused():
    with pytest.raises(ValueError, match=r"\['calls'\], and with a `grid`"):
        sweep(lambda scale: counting(lambda calls: scale * calls), grid={"scale": [1, 2]})


def test_a_counter_that_acts_only_later_is_not_frozen(uncompiled):
    with pytest.warns(fu.PerformanceWarning, match=r"\['calls'\].*uncompiled"):
        run = fit(counting(lambda calls: float(calls > 20)), steps=40, compile=True)
    assert (run.history["weight"][0], run.history["weight"][-1]) == (0, 1)


def test_a_variable_that_a_callback_sets_is_not_frozen(uncompiled):
    settings = types.SimpleNamespace(weight=0.0, log=[])

    def callback(config, step, metrics):
        settings.log.append(step)
        settings.weight = float(step >= 4)

    algorithm = descent(lambda w, key, x: (w * w, {"weight": settings.weight}), lambda key: torch.ones(()))
    with pytest.warns(fu.PerformanceWarning, match=r"`callback` sets.*settings\.weight"):
        run = fit(algorithm, steps=8, every=2, compile=True, callback=callback)
    assert run.history["weight"].tolist() == [0] * 4 + [1] * 4


@pytest.mark.parametrize("kind", ["grid", "static"])
@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("steps", lambda steps: mean_finder()),
        ("steps", lambda steps: mean_finder(1 / steps)),
        ("batch_size", lambda batch_size: mean_finder(batch_size / 100)),
        ("epochs", lambda epochs: mean_finder()),
        ("every", lambda **setting: mean_finder()),
    ],
)
def test_an_axis_that_only_labels_is_refused(kind, name, make):
    with pytest.raises(ValueError, match=f"'{name}'.*label the runs.*one sweep for each"):
        sweep(make, **{kind: {name: [3, 30]}})


@pytest.mark.filterwarnings("error")
def test_an_axis_may_agree_with_the_call_or_feed_the_data():
    assert len(sweep(lambda steps: mean_finder(1 / steps), static={"steps": [3]})) == 2
    assert len(sweep(lambda fold: mean_finder(), lambda config: X[config["fold"] :], static={"fold": [0, 1]})) == 4
    with pytest.warns(UserWarning, match="never reads 'beta'"):
        sweep(lambda lr, beta: mean_finder(lr), grid={"lr": [0.1], "beta": [1, 4]})


@pytest.mark.parametrize("chunk", [None, 2])
@pytest.mark.parametrize("wrap", [torch.from_numpy, np.asarray, lambda x: pd.DataFrame(x, copy=False)])
def test_inputs_from_one_reused_buffer_stay_apart(wrap, chunk):
    buffer = np.zeros((8, 2), "f4")

    def filled(config, offset=0):
        buffer[:] = config["seed"] % 2 + offset
        return wrap(buffer)

    def params(config):
        buffer[:] = -config["seed"]
        return {"mean": torch.from_numpy(buffer[0])}

    own = {"held_out": lambda config: filled(config, 10), "params": params}
    runs = sweep(lambda: mean_finder(1.0), filled, seeds=3, chunk=chunk, **own)
    assert [run.params["mean"][0] for run in runs] == [0, 1, 0]
    assert [run.history["loss"][0] for run in runs] == [0, 4, 4]
    assert runs.scores("val/loss") == [100] * 3


def test_a_file_that_is_written_over_for_each_run_is_refused(tmp_path):
    def mapped(config):
        np.save(tmp_path / "rows.npy", np.full((8, 2), config["seed"], "f4"))
        return np.load(tmp_path / "rows.npy", mmap_mode="r")

    with pytest.raises(ValueError, match="its own file"):
        sweep(data=mapped)


def test_the_tables_of_a_dict_are_matched_by_path():
    table = pd.DataFrame(X.numpy(), columns=["a", "b"])
    gap = descent(lambda w, key, b: (0 * w + (b["u"] - b["v"]).square().sum(1), {}), lambda key: torch.zeros(()))
    for v in table, table.set_axis(["c", "d"], axis=1):
        run = fit(gap, {"u": table, "v": v}, held_out={"v": v, "u": table[["b", "a"]]})
        assert run.final("val/loss") == 0
    numbered = pd.DataFrame(normal(0, 9, 3).numpy())
    with pytest.raises(ValueError, match=r"lacks \[0\]"):
        fit(mean_finder(), numbered[[0, 1]], held_out=numbered[[1, 2]])


def test_a_grid_may_miss_one_by_a_last_digit():
    assert len(sweep(grid={"lr": np.linspace(0.1, 1.9, 19)})) == 38


def test_a_large_grid_value_leaves_the_others_as_they_were():
    few, more = (sweep(lambda n: mean_finder(10**-n), grid={"n": n}) for n in ([1, 2], [1, 2, 2**25, 10**12]))
    assert_close([run.params for run in more[:4]], [run.params for run in few])


NUMBERS = st.one_of(st.integers(-(2**70), 2**70), st.floats(allow_nan=False), st.floats(0.999, 1.001))


@given(st.lists(NUMBERS, min_size=1, max_size=4, unique=True))
def test_grid_values_stay_distinct_and_independent_or_are_refused(values):
    try:
        configs.settings({"x": values}, None)
        together = configs.grid_tensor("x", values)
    except ValueError as error:
        assert "`static`" in str(error)
        return
    assert_equal(list(together), [configs.grid_tensor("x", [value])[0] for value in values])
    assert len(together.unique()) == len(values)
    assert together.tolist() == pytest.approx(values, rel=0.1, abs=0)


@pytest.mark.parametrize(
    "values",
    [[1 - 1e-8, 1 - 1e-9], [0.9, 1 - 1e-8], [0.1, 0.1 + 1e-10], [1e-50], [1e40], [2**24 + 1], [[0.9, 1 - 1e-9]]],
)
def test_grid_values_that_float32_cannot_hold_are_refused(values):
    with pytest.raises(ValueError, match=r"`grid\['lr'\]`.*float32.*`static`"):
        sweep(grid={"lr": values})


def test_static_values_may_be_nan_or_hold_tensors(tmp_path):
    values = [{"w": torch.zeros(2)}, {"w": torch.ones(2)}, float("nan"), [float("nan")]]
    runs = sweep(lambda extra: mean_finder(0.1 + 0 * bool(extra)), static={"extra": values})
    fu.save(tmp_path / "runs", runs)
    for own in runs, fu.load(tmp_path / "runs"):
        assert own.summary("loss").runs.tolist() == [2] * 4
        assert [len(own.select(extra=value)) for value in values] == [2] * 4


@pytest.fixture
def job_of_one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def test_a_collective_under_vmap_or_grad_is_refused(job_of_one_rank):
    def loss(w, key, x):
        losses = (x - w).square().sum(1)
        torch.distributed.all_reduce(losses)
        return losses, {}

    for name in "fit", "sweep":
        with pytest.raises(ValueError, match=r"torch\.distributed\.all_reduce under vmap or grad.*distribute="):
            CALLS[name](descent(loss, lambda key: torch.zeros(())))
    assert fit(mean_finder()).status == "finished"
