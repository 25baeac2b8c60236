import gc
import os
import re
import subprocess
import sys
import sysconfig
import warnings
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import platformdirs
import pytest
import torch
import tqdm

import fnunsup as fu
from fnunsup import _operators
from fnunsup.models import umap
from fnunsup.train.backends import compilation, cpu, hints, inductor, rewrites, tracing
from fnunsup.train.engine import progress
from tests.helpers import ROOT, assert_close, mean_finder, normal

X = normal(0, 40, 2)


def sweep(make=mean_finder, data=X, **options):
    return fu.sweep(make, data, **{"seeds": 2, "steps": 4, "progress": False, **options})


def assert_compiled_equals_eager(**options):
    runs = sweep(compile=True, **options), sweep(**options)
    assert [group[0].record["compile"] for group in runs] == [True, False]
    assert_close(*(group.map(lambda run: (run.state, run.history)) for group in runs))
    assert [run.status for run in runs[0]] == [run.status for run in runs[1]]


@pytest.fixture
def graphs(monkeypatch):
    """Every graph that is handed to the compiler. They are run as they are, which is quick."""
    handed = []
    monkeypatch.setattr(compilation, "_programs", {})
    monkeypatch.setattr(compilation, "_compile", lambda graph, *_: handed.append(graph) or graph)
    return handed


def pulled_towards(target):
    def loss(params, key, x):
        return (x + target - params).square().sum(1), {}

    return fu.descend(loss, lambda key, x: torch.zeros(2), fu.optim.sgd(0.1))


def test_other_seeds_grid_values_data_and_closed_over_tensors_reuse_the_program(graphs):
    def check(i):
        target, options = torch.full((2,), float(i)), {"seeds": [i, 5], "grid": {"scale": [i + 0.5]}, "steps": 3 + i}
        assert_compiled_equals_eager(make=lambda scale: pulled_towards(scale * target), data=X + i, **options)

    check(0)
    check(1)
    assert len(graphs) == 1


def test_another_constant_batch_size_or_dtype_is_another_program(graphs):
    for target, batch_size, data in (1.0, 8, X), (2.0, 8, X), (2.0, 9, X), (2.0, 9, X.double()):
        assert_compiled_equals_eager(make=pulled_towards, static={"target": [target]}, batch_size=batch_size, data=data)
    assert len(graphs) == 4


@pytest.mark.slow
def test_another_branch_is_another_program(graphs):
    def scaled(factor):
        return lambda x: torch.cond(x.sum() > 0, lambda x: x * factor, torch.neg, (x,))

    x = torch.ones(1)
    assert [compilation.compiled(scaled(factor), x).flat(x)[0].item() for factor in (2, 3)] == [2, 3]


@pytest.mark.slow
def test_another_default_dtype_is_another_program():
    def thirds(x):
        return x / 3 + x.double()

    x = torch.arange(100)
    try:
        for dtype in torch.float32, torch.float64:
            torch.set_default_dtype(dtype)
            assert (compilation.compiled(thirds, x).flat(x)[0] - thirds(x)).abs().max() < 1e-12
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.slow
def test_a_failed_factorisation_ends_its_run_in_a_compiled_sweep():
    def make(drop):
        return fu.map_params(lambda params, key, x: torch.linalg.cholesky(params) - drop)

    runs = sweep(make, params=torch.eye(1), grid={"drop": [0.0, 2.0]}, seeds=1, compile=True)
    assert [(run.status, run.record["steps_taken"]) for run in runs] == [("finished", 4), ("diverged", 1)]


def test_a_step_may_reorder_a_dict(graphs):
    average = fu.map_params(
        lambda p, key, x: {"target": 0.9 * p["target"] + 0.1 * p["online"], "online": p["online"] + 1}
    )
    assert_compiled_equals_eager(make=lambda: average, params={"online": X[0], "target": X[1]})


@pytest.mark.parametrize("read", [torch.Tensor.numpy, torch.Tensor.tolist, np.asarray, float, bool])
def test_a_value_that_tracing_would_freeze_is_refused(read):
    algorithm = fu.map_params(lambda p, key, x: torch.tensor(np.cos(read(p))).float())
    with pytest.raises(ValueError, match="cannot read a tensor's value"):
        fu.fit(fu.random.key(0), algorithm, X, params=X[0, 0], steps=2, compile=True, progress=False)


def test_a_shape_that_tracing_would_freeze_is_refused():
    algorithm = fu.descend(lambda p, key, x: ((x[x > 0] - p).square().mean(), {}), None, fu.optim.sgd(0.1))
    with pytest.raises(ValueError, match="shape that depends on values"):
        fu.fit(fu.random.key(0), algorithm, X, params=X[0, 0], steps=5, batch_size=8, compile=True, progress=False)


def test_one_tensor_in_two_places_stays_two_inputs():
    x = torch.ones(2)
    graph, constants, _ = tracing.trace(lambda a, b: a - 3 * b, x, x)
    assert graph(*constants, x, 2 * x)[0].tolist() == [-5, -5]


def test_runs_end_one_by_one_in_a_compiled_sweep():
    def rows_of(config):
        return X[: 30 + config["seed"]]

    stop = fu.plateau("loss", "min", tol=0.05)
    assert_compiled_equals_eager(
        data=rows_of, grid={"lr": [1e12, 0.9, 0.2]}, batch_size=30, steps=9, every=1, stop=stop
    )


@pytest.mark.slow
def test_groups_of_runs_on_two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert_compiled_equals_eager(seeds=3, grid={"lr": [1e12, 0.9, 0.2]}, batch_size=8, steps=20, every=7)
    finally:
        torch.set_num_threads(before)


@pytest.mark.slow
def test_twenty_different_sweeps_in_one_process():
    before = len(compilation._programs)
    for i in range(20):
        assert_compiled_equals_eager(make=pulled_towards, static={"target": [i / 7]}, seeds=2 + i % 3)
    assert len(compilation._programs) == before + 20


def test_without_a_compiler_it_says_so_once_and_runs_eagerly():
    program = """
import warnings
from tests.train.backends.test_compilation import sweep
warnings.simplefilter("always")
runs = [sweep(compile=flag)[0] for flag in (True, True, False)]
print([run.record["compile"] for run in runs], len({run.final("loss") for run in runs}))
"""
    environment = {**os.environ, "CXX": "/no/such/compiler"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "[False, False, False] 1\n", done.stderr
    assert done.stderr.count("needs a C++ compiler") == 1


@pytest.fixture
def no_headers(tmp_path, monkeypatch):
    real = sysconfig.get_path
    monkeypatch.setattr(
        sysconfig, "get_path", lambda name, **options: str(tmp_path) if name == "include" else real(name, **options)
    )
    for variable in "CPATH", "CPLUS_INCLUDE_PATH":
        monkeypatch.delenv(variable, raising=False)
    compilation.missing_tool.cache_clear()
    hints.say_once.cache_clear()
    yield
    compilation.missing_tool.cache_clear()


def test_without_pythons_headers_it_names_them_and_runs_eagerly(no_headers):
    with pytest.warns(hints.PerformanceWarning, match=r"Python\.h.*running eagerly"):
        assert not sweep(compile=True)[0].record["compile"]


def test_headers_on_the_compilers_own_path_will_do(no_headers, tmp_path, monkeypatch):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/Python.h").touch()
    monkeypatch.setenv("CPATH", str(tmp_path / "own"))
    assert compilation.has_compiler()


@pytest.mark.parametrize("device", ["mps", "mps:0", torch.device("mps")])
def test_apples_gpu_is_refused_by_name(device):
    with pytest.raises(ValueError, match=r"`device`.*'mps'.*no float64.*device='cpu'"):
        sweep(device=device)


def test_data_on_apples_gpu_is_refused_by_name():
    class OnMps(torch.Tensor):
        device = torch.device("mps")

    with pytest.raises(ValueError, match=r"`data`.*'mps'.*device='cpu'"):
        sweep(data=X.as_subclass(OnMps))


@pytest.mark.parametrize(("seconds_per_step", "compile", "count"), [(0.01, False, 0), (60, False, 1), (60, True, 0)])
def test_a_long_eager_run_says_once_that_compiling_would_pay(seconds_per_step, compile, count, monkeypatch, graphs):
    ticks = iter(range(10**6))
    monkeypatch.setattr(progress, "monotonic", lambda: seconds_per_step * next(ticks))
    hints.say_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sweep(compile=compile, steps=8)
        sweep(compile=compile, steps=8)
    assert sum("`compile=True`" in str(warning.message) for warning in caught) == count


def test_no_hint_to_compile_a_step_that_spends_its_time_inside_an_operator(monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr(_operators, "monotonic", lambda: 60 * next(ticks))
    monkeypatch.setattr(progress, "monotonic", lambda: 1.1 * _operators.per_run_seconds)
    monkeypatch.setattr(hints, "say_once", pytest.fail)
    before = _operators.per_run_seconds
    sweep(umap.algorithm, steps=8)
    assert _operators.per_run_seconds - before > 2 * 8 * 60


def test_slow_first_steps_do_not_make_a_run_seem_long(monkeypatch):
    clock = iter([0, 2, 4, *(4 + i / 10 for i in range(1, 100))])
    monkeypatch.setattr(progress, "monotonic", lambda: next(clock))
    monkeypatch.setattr(hints, "say_once", pytest.fail)
    bar = progress.Progress(1, SimpleNamespace(steps=10**5, compile=False, shares_batches=0, progress=0, stop=None))
    for steps in 1, 1, *[1000] * 99:
        bar.add(steps)


def test_the_bar_says_that_it_compiles_and_leaves_that_time_out(monkeypatch, graphs, capsys):
    seconds = [0]

    def slowly(graph, *_):
        assert capsys.readouterr().err.rstrip().endswith("compiling]")
        seconds[0] += 3600
        return graph

    def time():
        seconds[0] += 1
        return seconds[0]

    monkeypatch.setattr(compilation, "_compile", slowly)
    monkeypatch.setattr(tqdm.std, "time", time)
    sweep(compile=True, progress=True, steps=20)
    later = capsys.readouterr().err
    assert seconds[0] > 3600 and "20/20" in later and "compiling" not in later
    assert all(re.search(r"\[00:\d\d<(0\d:\d\d|\?),", line) for line in later.strip().split("\r") if line.strip())


@pytest.fixture
def cache_home(tmp_path, monkeypatch):
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name, **_: tmp_path / "home" / name)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", default_cache_dir())  # as importing torch's compiler does
    return tmp_path / "home"


def test_the_cache_is_in_the_users_folder_only_while_a_step_compiles(cache_home, monkeypatch):
    from torch._inductor import codecache

    def places(*_, **__):
        return codecache.cache_dir(), codecache._HEADER_DIR

    monkeypatch.setattr(torch._inductor, "standalone_compile", places)
    before = places()
    during = inductor.build(tracing.trace(torch.neg, X).graph, [X], {})
    (folder,) = (cache_home / "fnunsup/compiled").iterdir()
    assert during == (str(folder), f"{folder}/headers")
    assert places() == before


def test_a_failed_build_undoes_its_patches(cache_home, monkeypatch):
    import sympy
    from torch._inductor import codecache

    def settings():
        return (
            dict(os.environ),
            gc.isenabled(),
            sympy.simplify,
            codecache._HEADER_DIR,
            codecache._get_cpp_wrapper_header,
        )

    monkeypatch.setattr(torch._inductor, "standalone_compile", lambda *_, **__: 1 / 0)
    before = settings()
    with pytest.raises(ZeroDivisionError):
        inductor.build(tracing.trace(torch.neg, X).graph, [X], {})
    assert settings() == before


def test_cpus_that_share_a_home_folder_do_not_share_code(cache_home, monkeypatch):
    here, features = inductor.cache_folder(), dict(torch.cpu.get_capabilities())
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features | {"num_logical_cores": 999})
    assert inductor.cache_folder() == here
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features | {"newer": True})
    assert inductor.cache_folder() != here


@pytest.mark.parametrize("home", ["{}/Ada Lovelace", "{}/o'brien", "~"])
def test_a_folder_that_inductor_cannot_use_is_left_alone(home, cache_home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name, **_: Path(home.format(tmp_path), name))
    assert inductor.cache_folder() is None and not list(tmp_path.iterdir())


def test_a_cache_that_the_user_has_chosen_is_kept(cache_home, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    assert inductor.cache_folder() is None and not cache_home.exists()


def test_without_a_cache_folder_inductor_chooses(cache_home):
    cache_home.write_text("a file")
    assert inductor.cache_folder() is None


def test_repeated_work_is_done_once_unless_something_is_written_in_between():
    def fn(x, y):
        before, again, own = x.exp(), x.exp(), y.sin()
        x[0] += 1
        own.T.mul_(2)
        return before + again + x.exp() + own + y.sin() + y[1].cos() * y[1].cos()

    graph = rewrites.tidied(tracing.trace(fn, X.clone(), X).graph)
    assert_close(graph(X.clone(), X)[0], fn(X.clone(), X))
    counts = Counter(node.target for node in graph.graph.nodes)
    assert [counts[getattr(torch.ops.aten, name).default] for name in ("exp", "sin", "cos")] == [2, 2, 1]


def assert_tidied_equals_eager(fn, *args):
    expected = fn(*fu.tree.map(torch.clone, args))
    graph, constants, rebuild = tracing.trace(fn, *fu.tree.map(torch.clone, args))
    assert_close(rebuild(rewrites.tidied(graph)(*constants, *fu.tree.leaves(args))), expected)


def test_two_calls_of_a_recurrent_cell_do_not_share_the_gates_that_it_writes_into():
    net = fu.nn.from_module(torch.nn.GRUCell(2, 4))
    params = fu.tree.stack([net.init(fu.random.key(seed)) for seed in range(2)])
    gradient = torch.func.grad(lambda params: (net.apply(params, X) * net.apply(params, X.sin())).sum())
    assert_tidied_equals_eager(torch.func.vmap(gradient), params)


def test_a_value_keeps_its_shape_and_dtype_when_it_is_copied_into_an_input():
    constant = X.clone()

    def fn(wide, double, x):
        row, single = x[0].sin(), x.cos()
        return row, single, wide.copy_(row), double.copy_(single), constant.copy_(x.exp())

    assert_tidied_equals_eager(fn, X.clone(), X.double(), X)


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [1, 2])
def test_a_compiled_convolutional_net_takes_the_eager_steps(seeds):
    layers = (
        fu.nn.conv2d(1, 4, 3, stride=2),
        fu.nn.group_norm(2, 4),
        torch.tanh,
        fu.nn.conv_transpose2d(4, 1, 4, stride=2),
    )
    net = fu.nn.sequential(*layers)

    def loss(params, key, x):
        return (net.apply(params, x)[..., :6, :6] - x[..., :6, :6]).flatten(1).square().sum(1), {}

    algorithm = fu.descend(loss, lambda key, x: net.init(key), fu.optim.adam(1e-2))
    assert_compiled_equals_eager(make=lambda: algorithm, data=normal(0, 5, 1, 8, 8).double(), seeds=seeds)


@pytest.mark.parametrize("affine", [False, True])
def test_group_norm_is_rewritten_with_the_same_gradients(affine):
    def fn(x, *weights):
        def loss(x, *weights):
            return torch.nn.functional.group_norm(x, 2, *weights).sin().sum()

        return torch.func.grad_and_value(loss, tuple(range(1 + len(weights))))(x, *weights)

    args = normal(0, 3, 6, 4, 5).double() + 9, *normal(1, 2 * affine, 6).double()
    graph, constants, rebuild = tracing.trace(fn, *args, rewrites=rewrites.OPERATORS)
    assert "group_norm" not in graph.code
    assert_close(rebuild(graph(*constants, *args)), fn(*args))


def test_a_narrow_product_is_turned_round(graphs):
    a, b = normal(0, 2, 9, 5), normal(1, 2, 5, 3)
    assert_close(compilation.compiled(torch.bmm, a, b).flat(a, b)[0], a @ b)
    (product,) = graphs[0].graph.find_nodes(op="call_function", target=torch.ops.aten.bmm.default)
    assert product.meta["val"].shape == (2, 3, 9)


@pytest.mark.slow
def test_expm1_keeps_its_digits_near_zero():
    x = torch.cat([torch.logspace(-30, 1.9, 32), -torch.logspace(-30, 3, 32)])
    assert (compilation.compiled(torch.expm1, x).flat(x)[0] / x.double().expm1() - 1).abs().max() < 1e-6


@pytest.mark.slow
def test_onednn_gets_a_kernel_with_a_side_of_one_in_the_strides_that_it_needs():
    """With the channels last and an unusual stride for that side, torch reads grouped weights in the wrong order."""

    def fn(x, weight):
        y, pull_back = torch.func.vjp(lambda x: torch.conv2d(x, weight.transpose(1, 3), groups=2), x)
        return [y, *pull_back(y)]

    x, weight = normal(0, 8, 16, 9, 9), normal(1, 32, 1, 3, 8) / 20
    got = compilation.compiled(fn, x, weight).flat(x, weight)
    assert_close([y.double() for y in got], fn(x.double(), weight.double()), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_another_process_reuses_the_generated_code():
    program = """
from torch._dynamo.utils import counters
from tests.train.backends.test_compilation import assert_compiled_equals_eager
assert_compiled_equals_eager()
print(counters["inductor"]["fxgraph_cache_hit"], counters["inductor"]["fxgraph_cache_miss"])
"""
    assert_compiled_equals_eager()
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "1 0\n", done.stderr


@pytest.mark.slow
def test_code_for_wider_vectors_is_not_reused():
    program = (
        "from tests.train.backends.test_compilation import *; assert_compiled_equals_eager(data=normal(0, 40, 32))"
    )
    assert_compiled_equals_eager(data=normal(0, 40, 32))
    environment = {**os.environ, "ATEN_CPU_CAPABILITY": "default"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("shape", [(3, 64, 784), (1, 300, 300), (40, 17, 33)])
def test_fast_products_keep_float32_and_restore_the_setting(shape):
    x, before = normal(0, *shape), torch.backends.mkldnn.matmul.fp32_precision
    with pytest.raises(KeyError), cpu.fast_products():
        product = x @ x.mT
        raise KeyError
    assert torch.backends.mkldnn.matmul.fp32_precision == before
    assert (product - x.double() @ x.double().mT).abs().max() < 1e-5 * shape[-1]


class Residual(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = torch.nn.Conv2d(1, 8, 3, padding=1), torch.nn.GroupNorm(2, 8)
        self.down, self.up = torch.nn.Conv2d(8, 16, 3, padding=1, groups=2), torch.nn.ConvTranspose2d(16, 8, 2, 2)

    def forward(self, x):
        x = self.norm(self.first(x)).tanh()
        return (x + self.up(self.down(torch.nn.functional.avg_pool2d(x, 2)).tanh())).mean(3).flatten(1)


def strided():
    blocks = [
        (fu.nn.conv2d(a, b, 3, stride=2, bias=False), fu.nn.batch_norm(b), torch.tanh) for a, b in [(1, 8), (8, 16)]
    ]
    return fu.nn.sequential(*blocks[0], *blocks[1], fu.nn.global_avg_pool)


@pytest.mark.slow
@pytest.mark.parametrize("make", [strided, lambda: fu.nn.from_module(Residual)], ids=["strided", "residual"])
def test_convolutions_of_large_batches_compile_to_the_same_gradients(make):
    """Layouts and kernels depend on the size, so small cases do not show this."""
    net = make()

    def loss(params, key, x):
        y, params = fu.nn.forward(net, params, x, key)
        return (y - x[:, 0, 9, 9, None]).square().sum(1), {}, params

    algorithm = fu.descend(loss, lambda key, x: net.init(key), fu.optim.sgd(1e-3, momentum=0.5))
    eager, compiled = (
        sweep(lambda: algorithm, normal(0, 128, 1, 28, 28), seeds=4, steps=2, compile=flag) for flag in (False, True)
    )
    assert_close(*([(run.state, run.history) for run in runs] for runs in (compiled, eager)), rtol=1e-3, atol=1e-4)
