"""Each check passes sound code, and names the bug that is planted for it."""

import random

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import fnunsup as fu
from fnunsup.models import vae
from fnunsup.testing import check_objective
from tests.helpers import assert_equal, normal

X, Y, KEY = normal(0, 6, 4), normal(1, 6, 4), fu.random.key(0)


def distance(x, y):
    return (x - y).square().sum(1)


def kl(x, y):
    return 0.5 * (x.square() + y.exp() - 1 - y).sum(1)


def fails(message, objective, *inputs, **options):
    with pytest.raises(AssertionError, match=message):
        check_objective(objective, *(inputs or (X, Y)), **options)


def test_sound_objectives_pass():
    check_objective(distance, X, Y, reference=distance, invariant={"swapping": lambda x, y: (y, x)})
    check_objective(kl, X, Y)  # exp(200) overflows, but so does the right answer
    check_objective(lambda x: x.logsumexp(1), X.half(), invariant={"reordering": lambda x: x.flip(1)})
    check_objective(distance, X.numpy(), pd.DataFrame(Y.numpy()))
    check_objective(distance, X + 3e4, Y + 3e4)
    check_objective(distance, X * 1e-9, Y * 1e-9)
    check_objective(torch.sin, X[:, 0])
    check_objective(lambda x, y: (x.mean(0) - y.mean(0)).square().sum(), X, Y, scalar=True)


def test_a_loss_of_params_key_and_batch_passes():
    model = vae.mlp(4, [5], 2, dropout_rate=0.2, activation=torch.tanh)
    check_objective(lambda params, key, x: vae.loss(model, params, key, x), vae.init(model, KEY), KEY, X.sigmoid())


@pytest.mark.parametrize(
    ("objective", "reference", "message"),
    [
        (lambda x, y: -kl(x, y), kl, "its sign is flipped"),
        (lambda x, y: -distance(x, y) + kl(x, y), lambda x, y: -distance(x, y) - kl(x, y), "too high.*wrong sign"),
        (lambda x, y: (x - y).square().mean(1), distance, "4 times too small, as from a mean in place of a sum"),
        (distance, lambda x, y: (x - y).square().mean(1), "4 times too large"),
        (lambda x, y: 2 * kl(x, y), kl, "by a factor of 2"),
        (lambda x, y: kl(x, y) + 2, kl, "by a constant, 2"),
        (lambda x, y: kl(x, y) + 1e-3 * x[:, 0], kl, r"\.\nThe value at \[0\] is"),
        (kl, lambda x, y: kl(x, y).mean(), r"\.\n.*shape"),
    ],
)
def test_a_slip_against_the_reference(objective, reference, message):
    fails(rf"^\[reference\].*{message}", objective, reference=reference)


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (lambda x, y: distance(x, y).mean(), r"^\[shape\].*Leave the mean over examples"),
        (lambda x, y: (x - y).square().sum(0), r"^\[shape\].*not over the examples"),
        (lambda x, y: x[:, :1] - y[:, 0], r"^\[shape\].*\(6, 6\).*broadcasting"),
        (lambda x, y: x.argmax(1), r"^\[shape\].*floating-point"),
        (lambda x, y: x.log().sum(1), r"^\[shape\].*NaN"),
        (lambda x, y: (x[:, :1] - y[:, 0]).square().mean(1), r"^\[examples\].*broadcasting"),
        (lambda x, y: distance(x, y) / len(x), r"^\[examples\].*rest of the batch"),
        (lambda x, y: distance(x, y).squeeze(), r"^\[examples\].*squeeze"),
        (lambda x, y: distance(x, y) * torch.arange(len(x)), r"^\[examples\].*position"),
        (lambda x, y: distance(x, y) + x.view(6, 4)[:, 0], r"^\[examples\].*fails on a batch of 1"),
        (lambda x, y: distance(x, y) if x.sum() < 99 else x[:, 0], r"^\[vmap\].*does not batch"),
        (lambda x, y: distance(x, y) + 0 * torch.pdist(x).sum(), r"(?s)^\[vmap\].*performance drop"),
        (lambda x, y: distance(x, y) + x.sum(1).detach(), r"^\[gradients\].*`x` is wrong"),
        (lambda x, y: distance(x, y).half(), r"^\[precision\].*does not compute in float64"),
        (lambda x, y: x.sigmoid().log().sum(1), r"^\[extremes\] The value .*`x` is scaled"),
        (lambda x, y: y.exp().sum(1).log(), r"^\[extremes\] The value .*`y` is scaled"),
        (lambda x, y: distance(x, y).sqrt(), r"^\[extremes\] The gradient .*all zero"),
    ],
)
def test_planted_bug(objective, message):
    fails(message, objective)


def test_closed_over_float32_is_widened():
    module, net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4)), fu.nn.linear(4, 4)
    params, swap, mix = net.init(KEY), torch.eye(4).flip(0), torch.linspace(0.1, 0.9, 6)

    def accumulated(x):
        total = torch.zeros(len(x), dtype=torch.float32) + 0 * x[:, 0]
        total += distance(x.float(), x.to(torch.float32).tanh())
        return total

    check_objective(lambda x: distance(module(x), x), X, reference=lambda x: (module(x) - x).norm(dim=1) ** 2)
    check_objective(lambda x: distance(net.apply(params, x), x), X)
    check_objective(lambda x, y, mix: fu.objectives.gradient_penalty(lambda x: module(x)[:, 0], x, y, mix), X, Y, mix)
    check_objective(accumulated, X, invariant={"reordering": lambda x: x @ swap})
    fails(r"^\[gradients\]", lambda x: distance(module(x).detach(), x), X)
    assert all(p.dtype == torch.float32 and p.grad is None for p in module.parameters())


def test_tiny_units_excuse_no_bug():
    fails(r"^\[reference\].*4 times", lambda x, y: distance(x, y) / 4, X * 1e-7, Y * 1e-7, reference=distance)
    fails(r"^\[examples\]", lambda x, y: distance(x, y.mean(0)), X * 1e-4, Y * 1e-4)


def test_zero_times_log_zero():
    fails(r"^\[extremes\].*`q` is rounded to 0 and 1", lambda q: (q * q.log()).sum(1), X.softmax(1))


def test_a_batch_with_no_spread():
    def standardized(x):
        return ((x - x.mean(0)) / (x.amax(0) - x.amin(0))).square().sum(1)

    fails(r"^\[extremes\].*all examples are the same", standardized, X.abs() + 1, coupled=True)


def test_cancellation_at_an_offset():
    def expanded(x, y):
        return (x * x - 2 * x * y + y * y).sum(1)

    check_objective(expanded, X, Y)
    fails(r"^\[precision\].*loses digits", expanded, X + 3e3, Y + 3e3)


def test_a_false_invariance():
    fails(r"^\[invariances\].*scaling", distance, invariant={"scaling": lambda x, y: (2 * x, 2 * y)})


@pytest.mark.parametrize(
    ("slope", "batched_factor", "message"), [(1, 1, r"^\[gradients\]"), (2, 3, r"^\[vmap\].*other values")]
)
def test_wrong_rules_of_a_custom_function(slope, batched_factor, message):
    class Square(torch.autograd.Function):
        forward = staticmethod(lambda x: x * x)
        setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
        backward = staticmethod(lambda ctx, grad: slope * grad * ctx.saved_tensors[0])
        vmap = staticmethod(lambda info, dims, x: (batched_factor * x * x, dims[0]))

    fails(message, lambda x: Square.apply(x).sum(1), X)


def test_one_wrong_entry_of_a_large_gradient():
    def objective(x):
        return torch.cat([x[:, :1].detach(), x[:, 1:]], 1).square().sum(1)

    fails(r"^\[gradients\]", objective, normal(0, 4, 5000))


def test_a_reused_key():
    def views(first, second, x):
        return distance(x + fu.random.normal(first, x.shape), x * fu.random.uniform(second, x.shape))

    check_objective(lambda key, x: views(*fu.random.split(key), x), KEY, X)
    message = r"^\[keys\].*twice, at test_objective.py:\d+ in views"
    fails(message, lambda key, x: views(key, key, x), KEY, X)
    fails(message, lambda key, x: views(fu.random.split(key)[0], fu.random.split(key)[0], x), KEY, X)


def test_a_key_that_both_shuffles_and_gives_noise():
    def shuffled(key, x):
        return distance(x[:, fu.random.permutation(key, x.shape[1])], fu.random.normal(key, x.shape))

    fails(r"^\[keys\].*twice", shuffled, KEY, X)


def test_coupled_rows_are_found_under_a_key_too():
    fails(r"^\[examples\]", lambda key, x: distance(x - x.mean(0), fu.random.normal(key, x.shape)), KEY, X)
    fails(r"^\[examples\]", lambda key, x: distance(x - x[0], fu.random.normal(key, x.shape)), KEY, X)


@pytest.mark.parametrize(
    ("draw", "library"),
    [
        (lambda: F.dropout(torch.ones(9)).sum(), "torch"),
        (lambda: torch.rand((), generator=torch.manual_seed(0)), "torch"),
        (np.random.rand, "NumPy"),
        (random.random, "Python"),
    ],
)
def test_global_randomness(draw, library):
    draw()
    before = torch.get_rng_state()
    fails(rf"^\[pure\].*{library}'s global random numbers", lambda x, y: distance(x, y) + draw())
    assert torch.equal(torch.get_rng_state(), before)


def test_a_generator_of_its_own():
    generator = np.random.default_rng(0)
    fails(r"^\[pure\].*called again", lambda x, y: distance(x, y) + generator.normal())


def test_a_changed_setting():
    with torch.enable_grad():
        fails(r"^\[pure\].*gradient mode", lambda x, y: torch.set_grad_enabled(False) and distance(x, y))


@pytest.mark.parametrize("write", [torch.Tensor.neg_, lambda y: y.clamp_(max=99), lambda y: y.numpy().fill(0)])
def test_an_in_place_write(write):
    def objective(x, y):
        write(y)
        return distance(x, y)

    y = Y.clone()
    fails(r"(?s)^\[pure\].*`y`", objective, X, y)
    assert_equal(y, Y)


def test_a_module_that_updates_its_buffers():
    norm = torch.nn.BatchNorm1d(4)
    fails(r"^\[pure\].*`net/", lambda net, x: net(x).square().sum(1), norm, X)
    check_objective(lambda net, x: net(x).square().sum(1), norm.eval(), X)


def test_declarations_excuse_what_is_meant():
    def contrast(x, y):
        return (x @ y.T).logsumexp(1)

    def to_target(x, y):
        return distance(x, y.detach())

    for objective, options in (contrast, {"coupled": True}), (contrast, {"shared": "y"}), (to_target, {"fixed": "y"}):
        fails(next(iter(options)), objective)
        check_objective(objective, X, Y, **options)
    check_objective(to_target, X, Y, skip="gradients")
    fails(r"^\[shape\].*declared `scalar`", distance, scalar=True)


def test_part_of_a_tree_is_exempt_and_the_rest_is_still_checked():
    params = {"encoder": [{"weight": normal(2, 4, 3)}], "encoder_scale": normal(3, 3)}

    def quantized(bend=lambda z: z, leak=lambda scale: scale):
        def objective(params, x):
            z = bend(x @ params["encoder"][0]["weight"])
            return ((z + (z.round() - z).detach()) * leak(params["encoder_scale"])).square().sum(1)

        return objective

    before_rounding = ["x", "params/encoder"]
    fails(r"`params/encoder/0/weight` is wrong(?s:.*)`surrogate`", quantized(), params, X)
    for option in "surrogate", "fixed":
        check_objective(quantized(), params, X, **{option: before_rounding})
        fails("`params/encoder_scale` is wrong", quantized(leak=torch.detach), params, X, **{option: before_rounding})
    fails(r"^\[extremes\] The gradient", quantized(lambda z: z.abs().sqrt()), params, X, surrogate=before_rounding)
    with pytest.raises(ValueError, match=r"`surrogate` must be one of .*'params/encoder/0'"):
        check_objective(quantized(), params, X, surrogate="params/enc")


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ((), {}, "has no array"),
        ((X[:2], Y[:2]), {}, "at least 3"),
        ((X, Y), {"skip": "gradient"}, "`skip` must be one of"),
        ((X, Y), {"fixed": ["z"]}, r"`fixed` must be one of \['x', 'y'\]"),
        ((X, Y), {"invariant": torch.neg}, "`invariant` must be a dict"),
    ],
)
def test_misuse_is_not_a_failed_check(inputs, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        check_objective(distance, *inputs, **options)
