import pytest
import torch

import fnunsup as fu
from fnunsup import nn, optim
from fnunsup.train.backends import tracing
from fnunsup.train.backends.meter import Meter
from tests.helpers import assert_close, normal

KEY, X = fu.random.key(0), normal(0, 11, 4)
NET = nn.mlp([4, 8, 4])


def loss(params, key, x):
    errors = (NET.apply(params, x) - x).square()
    return errors.sum(1), {"errors": errors, "first": x[:, 0].mean()}


def unrolled(gradient, loss=loss, net=NET, steps=3):
    algorithm = fu.descend(loss, lambda key, x: net.init(key), optim.sgd(0.1), gradient=gradient)
    return fu.unroll(KEY, algorithm, X, steps=steps)


@pytest.mark.parametrize("size", [1, 4, 11, 50])
def test_training_and_its_metrics_are_those_of_the_whole_batch(size):
    assert_close(unrolled(fu.accumulated(size)), unrolled(fu.mean_gradient))


def test_a_loss_of_the_whole_batch_is_weighted_by_rows():
    def mean(params, key, x):
        return loss(params, key, x)[0].mean(), {}

    assert_close(unrolled(fu.accumulated(4), mean), unrolled(fu.mean_gradient, mean))


def test_memory_is_that_of_one_part():
    net, x, peaks = nn.mlp([4, 64, 64, 4]), normal(0, 4096, 4), []

    def errors(params, key, x):
        return (net.apply(params, x) - x).square().sum(1), {}

    for gradient in fu.mean_gradient, fu.accumulated(512):
        with Meter() as meter:
            gradient(errors, net.init(KEY), KEY, x)
        peaks.append(meter.peak)
    assert peaks[1] < peaks[0] / 6


def test_traced_parts_wait_for_each_other_and_give_the_same_gradient():
    gradient = torch.func.vmap(lambda params: fu.accumulated(4)(loss, params, KEY, X)[0])
    params = torch.func.vmap(NET.init)(fu.random.split(KEY, 2))
    graph, constants, rebuild = tracing.trace(gradient, params)
    assert "zero_after" in graph.code
    assert_close(rebuild(graph(*constants, *fu.tree.leaves(params))), gradient(params))


def test_clipping_adds_its_noise_once():
    clipped = fu.per_example.clipped(2.0, noise=1.0)
    assert_close(unrolled(fu.accumulated(4, clipped)), unrolled(clipped))


def test_parts_draw_other_noise():
    def noise(w, key, x):
        return w * fu.random.normal(key, len(x)), {}

    assert len(fu.accumulated(4)(noise, torch.ones(()), KEY, X)[1][0].unique()) == len(X)


def test_buffers_pass_from_part_to_part_as_in_torch():
    net, peer = nn.batch_norm(4), torch.nn.BatchNorm1d(4)

    def cubes(params, key, x):
        y, params = nn.forward(net, params, x, key)
        return y.pow(3).sum(1), {}, params

    for part in X.split(4):
        (peer(part).pow(3).sum() / len(X)).backward()
    buffers = {"mean": peer.running_mean, "variance": peer.running_var}
    wanted = {"scale": 1 - 0.1 * peer.weight.grad, "bias": -0.1 * peer.bias.grad, "buffers": buffers}
    assert_close(unrolled(fu.accumulated(4), cubes, net, steps=1)[0].params, wanted)
    assert_close(fu.accumulated(4)(cubes, net.init(KEY), KEY, X)[1][2]["buffers"], buffers)


@pytest.mark.parametrize(
    ("arguments", "message"), [((torch.tensor(4),), "put it in `static`"), ((4, 2), "`gradient` must be a function")]
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(TypeError, match=message):
        fu.accumulated(*arguments)
