import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import fnunsup as fu
from fnunsup import per_example
from fnunsup.train.backends.tracing import trace
from tests.helpers import assert_close, normal
from tests.per_example import losses
from tests.per_example.losses import ALONG, APART, KEY, NOT_PROVEN, PARAMS, N, X, as_loss, clipped_mean, flat, looped

EXACT = {"rtol": 1e-9, "atol": 1e-11}


def results(loss, params, x, max_norm, clip=True, **options):
    return (
        per_example.gradients(loss, params, KEY, x, **options),
        per_example.norms(loss, params, KEY, x, **options),
        *(per_example.clipped(max_norm, **options)(loss, params, KEY, x)[:1] if clip else ()),
    )


def couples_rows(loss, params, x):
    """By brute force: some change of one row moves the loss of another."""
    usual, own = loss(params, KEY, x)[0], torch.eye(len(x), dtype=torch.bool)
    changed = [(i, x.where(~own[i].view(-1, *[1] * (x.ndim - 1)), other)) for i in range(len(x)) for other in x]
    return any(((loss(params, KEY, rows)[0] - usual).abs() > 1e-9)[~own[i]].any() for i, rows in changed)


def check(loss, params=PARAMS, x=X, **options):
    wanted = looped(loss, params, KEY, x)
    norms = flat(wanted).norm(dim=1)
    max_norm = float(norms.mean()) + 1e-3
    assert_close(results(loss, params, x, max_norm, clip=False, **options), (wanted, norms), **EXACT)
    clipped = per_example.clipped(max_norm, **options)
    moved = fu.tree.map(lambda p: (p.detach() + 0.1).requires_grad_(), params)
    if couples_rows(loss, moved, x):
        with pytest.raises(ValueError, match="`loss` couples the rows"):
            clipped(loss, params, KEY, x)
    else:
        assert_close(clipped(loss, params, KEY, x)[0], clipped_mean(wanted, max_norm), **EXACT)


def check_refused_but_right(loss, params=PARAMS):
    check(loss, params)
    with pytest.raises(ValueError, match="'dense' does not fit this loss"):
        per_example.norms(loss, params, KEY, X, method="dense")


@pytest.mark.parametrize("method", ["dense", "general"])
@pytest.mark.parametrize("name", APART)
def test_rows_that_stay_apart_take_either_method(name, method):
    check(as_loss(APART[name]), method=method)


@pytest.mark.parametrize("name", NOT_PROVEN)
def test_any_other_loss_is_right_by_default_and_refused_as_dense(name):
    check_refused_but_right(as_loss(NOT_PROVEN[name]))


@pytest.mark.parametrize("name", ALONG)
def test_the_axis_decides(name):
    for axis in 1, -1:
        check(as_loss(lambda h, x, axis=axis, **_: ALONG[name](h, axis)), method="dense")
    for axis in 0, -2:
        check_refused_but_right(as_loss(lambda h, x, axis=axis, **_: ALONG[name](h, axis)))


def test_elementwise_operations_are_dense():
    unary = [torch.neg, torch.abs, torch.sqrt, torch.rsqrt, torch.reciprocal, torch.exp, torch.expm1, torch.log]
    unary += [torch.log1p, torch.cos, torch.erf, torch.clone]
    unary += [F.relu, F.leaky_relu, F.elu, F.gelu, F.silu, F.mish, F.hardtanh, F.logsigmoid, F.softplus]
    unary += [lambda p: 1 - p, lambda p: p.clamp(0.4, 0.6), lambda p: p.clamp_min(0.5), lambda p: p.clamp_max(0.5)]
    unary += [lambda p: p.maximum(X), lambda p: p.minimum(X), lambda p: p.masked_fill(X > 0, 1), lambda p: p**p]
    errors = F.mse_loss, F.huber_loss, F.smooth_l1_loss, F.binary_cross_entropy, F.binary_cross_entropy_with_logits
    unary += [lambda p, error=error: error(p, X.sigmoid(), reduction="none") for error in errors]
    check(as_loss(lambda h, x, **_: sum(fn(h.sigmoid()) for fn in unary)), method="dense")


@settings(max_examples=40)
@given(st.lists(st.sampled_from([*APART, *APART, *NOT_PROVEN]).filter(lambda n: n != "hook on a param"), max_size=3))
def test_any_composition_is_right(names):
    def composed(h, x, **params):
        for name in names:
            h = {**APART, **NOT_PROVEN}[name](h, x, **params).reshape(N, -1).mean(1, keepdim=True).sin() + h
        return h

    check(as_loss(composed))


def test_coupling_that_is_invisible_at_the_start_is_still_found():
    loss = as_loss(lambda h, x, s, **_: h + s * h.mean(0))
    start = {**PARAMS, "s": torch.zeros_like(PARAMS["s"])}
    check_refused_but_right(loss, start)
    graph, constants, rebuild = trace(lambda params: per_example.gradients(loss, params, KEY, X), start)
    assert_close(rebuild(graph(*constants, *PARAMS.values())), looped(loss, PARAMS, KEY, X), **EXACT)


@pytest.mark.parametrize("name", ["tied by F.linear", "3-D input", "batch norm by hand", "cdist"])
def test_under_vmap_and_tracing(name):
    loss, method = as_loss({**APART, **NOT_PROVEN}[name]), "dense" if name in APART else "auto"
    clip = name != "batch norm by hand"
    batched = torch.func.vmap(lambda params, limit: results(loss, params, X, limit, clip, method=method, chunk=3))
    runs, limits = [fu.tree.map(lambda p, i=i: p * (0.3 + i / 4), PARAMS) for i in range(N)], torch.arange(1.0, N + 1)
    arguments = fu.tree.stack(runs), limits
    each = [looped(loss, params, KEY, X) for params in runs]
    wanted = fu.tree.stack([(g, flat(g).norm(dim=1), clipped_mean(g, c)) for g, c in zip(each, limits, strict=True)])
    wanted = wanted if clip else wanted[:2]
    assert_close(batched(*arguments), wanted, **EXACT)
    graph, constants, rebuild = trace(batched, *fu.tree.map(torch.ones_like, arguments))
    assert_close(rebuild(graph(*constants, *fu.tree.leaves(arguments))), wanted, **EXACT)


@pytest.mark.parametrize("make", [losses.regularized_vae, losses.noise_prediction])
@pytest.mark.parametrize("options", [{"method": "dense"}, *({"method": "general", "chunk": n} for n in (1, 3, 99))])
def test_each_row_keeps_its_noise_and_the_mean_is_the_ordinary_gradient(make, options):
    (loss, params), x = make(), normal(0, 1, 6, dtype=torch.float64).expand(7, 6)
    check(loss, params, x, **options)
    gradients, norms, unclipped = results(loss, params, x, torch.inf, **options)
    assert len(norms.unique()) == 7  # of equal rows
    ordinary = fu.mean_gradient(loss, params, KEY, x)[0]
    assert_close(fu.tree.map(lambda g: g.mean(0), gradients), ordinary, **EXACT)
    assert_close(unclipped, ordinary, **EXACT)


def test_cdist_where_only_the_limit_is_batched():
    loss, limits = as_loss(NOT_PROVEN["cdist"]), torch.tensor([0.5, 2.0])
    got = torch.func.vmap(lambda limit: per_example.clipped(limit)(loss, PARAMS, KEY, X)[0])(limits)
    assert_close(got, fu.tree.stack([clipped_mean(looped(loss, PARAMS, KEY, X), c) for c in limits]), **EXACT)


def test_a_gradient_penalty():
    def loss(params, key, x):
        def critic(x):
            return ((x @ params["w"] + params["b"]).tanh() @ params["v"]).sum(1)

        return critic(x) + fu.objectives.gradient_penalty(critic, x, x.sin(), fu.random.uniform(key, N)), {}

    check(loss)


@pytest.mark.parametrize("uses", [1, 2, 30])
@pytest.mark.parametrize("rows", [1, 5])
def test_sequences_short_and_long(rows, uses):
    net = fu.nn.mlp([9, 12, 7], norm=True, dtype=torch.float64)
    x = normal(0, rows, uses, 9, dtype=torch.float64)
    check(lambda params, key, x: (net.apply(params, x).square().sum((1, 2)), {}), net.init(KEY), x, method="dense")


def test_uses_that_nearly_cancel_keep_their_float32_norm():
    def loss(w, key, x):
        return (x @ w - (x + 2**-10) @ w).sum(1), {}

    norms = per_example.norms(loss, torch.ones(9, 9), KEY, normal(0, 3, 9).mul(100).round(), method="dense")
    assert_close(norms, torch.full((3,), 9 * 2**-10), atol=0)


def test_tied_scalar_weights():
    gradients = per_example.gradients(lambda w, key, x: (w * w * x, {}), torch.tensor(3.0), KEY, torch.tensor([1.0, 2]))
    assert gradients.tolist() == [6, 12]


def test_untrained_leaves_get_zeros_and_add_nothing_to_the_norm():
    def loss(params, key, x):
        return as_loss(APART["two layers"])(params["net"], key, x * params["buffers"]["scale"])

    params = {"net": PARAMS, "buffers": {"scale": torch.tensor(1.0)}, "count": torch.tensor(3)}
    wanted = looped(as_loss(APART["two layers"]), PARAMS, KEY, X)
    gradients = per_example.gradients(loss, params, KEY, X, wrt="net/v")
    assert_close(gradients["net"]["v"], wanted["v"])
    assert not any(g.any() for path, g in fu.tree.paths(gradients).items() if path != "net/v")
    assert_close(per_example.norms(loss, params, KEY, X), flat(wanted).norm(dim=1))


def test_arrays_and_frames():
    loss = as_loss(APART["two layers"])
    for data in X.numpy(), pd.DataFrame(X.numpy()):
        assert_close(per_example.norms(loss, PARAMS, KEY, data), per_example.norms(loss, PARAMS, KEY, X))
    with pytest.raises(ValueError, match="`batch` has NaN"):
        per_example.norms(loss, PARAMS, KEY, np.full((N, N), np.nan))


@pytest.mark.parametrize("reduce", [torch.mean, lambda losses: losses.mean()[None], lambda losses: losses[1:]])
@pytest.mark.parametrize(
    "tool", [per_example.gradients, per_example.norms, per_example.noise_scale, per_example.clipped(1.0)]
)
def test_a_loss_of_the_whole_batch_is_refused(tool, reduce):
    def call(w):
        return tool(lambda w, key, x: (reduce((x @ w).sum(1)), {}), w, KEY, X)

    with pytest.raises(ValueError, match="one loss for each of the 4 rows"):
        torch.func.vmap(call)(torch.ones(2, N, N, dtype=X.dtype))


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.elements = max([self.elements, *(x.numel() for x in fu.tree.leaves(result) if torch.is_tensor(x))])
        return result


@pytest.mark.parametrize(("options", "copies"), [({}, 1), ({"method": "general", "chunk": 4}, 4)])
def test_no_tensor_grows_with_rows_times_params(options, copies):
    def loss(w, key, x):
        return (x @ w).tanh().sum(1), {}

    arguments = torch.eye(100), KEY, normal(0, 50, 100)
    with Largest() as largest:
        per_example.norms(loss, *arguments, **options)
        per_example.noise_scale(loss, *arguments, **options)
        per_example.clipped(1.0, **options)(loss, *arguments)
        per_example.self_influence(loss, [arguments[0]], *arguments[1:], **options)
    assert largest.elements == copies * 100 * 100
