"""The one-kernel norms, which only large inputs reach, against torch's own on small ones."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, hessian, jacrev, jvp, vjp, vmap

import fnunsup as fu
from fnunsup.nn import _standardize
from tests.helpers import assert_close, normal

KEY = fu.random.key(0)
RUNS = tuple(normal(i, 3, *shape, dtype=torch.float64) for i, shape in enumerate([(2, 4, 3, 2), (4,), (4,)]))
ONE = fu.tree.take(RUNS, 0)
NORMS = {
    "batch": (fu.nn.batch_norm(4), lambda x, *affine: F.batch_norm(x, None, None, *affine, training=True)),
    "group": (fu.nn.group_norm(2, 4), lambda x, *affine: F.group_norm(x, 2, *affine)),
}


@pytest.fixture(autouse=True)
def kernel_calls(monkeypatch):
    """The shapes that the backward kernels get."""
    monkeypatch.setattr(_standardize, "_VALUES_PER_THREAD", 0)
    calls = []
    for norm in _standardize.OverBatch, _standardize.OverGroups:

        def counted(self, slope, *args, kernel=norm.backward_kernel):
            calls.append(slope.shape)
            return kernel(self, slope, *args)

        monkeypatch.setattr(norm, "backward_kernel", counted)
    return calls


def gradients(f):
    return grad(lambda *args: f(*args).sin().sum(), (0, 1, 2))


def twice_by_autograd(f):
    args = [x.clone().requires_grad_() for x in ONE]
    (slope,) = torch.autograd.grad(f(*args).sin().sum(), args[0], create_graph=True)
    return torch.autograd.grad(slope.square().sum(), args)


# Each with the channels of its first call of a backward kernel, if it makes one.
TRANSFORMS = {
    "one run": (lambda f: gradients(f)(*ONE), 4),
    "runs": (lambda f: vmap(gradients(f))(*RUNS), 12),
    "shared data": (lambda f: vmap(gradients(f), (None, 0, 0))(ONE[0], *RUNS[1:]), 12),
    "shared params": (lambda f: gradients(vmap(f, (0, None, None)))(RUNS[0], *ONE[1:]), 12),
    "rows of runs": (lambda f: vmap(jacrev(lambda *args: f(*args).sin().sum((1, 2, 3)), (0, 1, 2)))(*RUNS), 24),
    "in place": (lambda f: vmap(gradients(lambda *args: f(*args).relu_()))(*RUNS), 12),
    "twice by autograd": (twice_by_autograd, 4),
    "of a pull-back": (lambda f: jacrev(vjp(f, *ONE)[1])(ONE[0]), 4),
    "penalty": (lambda f: vmap(gradients(lambda *args: gradients(f)(*args)[0]))(*RUNS), None),
    "forward": (lambda f: jvp(f, ONE, fu.tree.take(RUNS, 1)), None),
    "forward of a pull-back": (lambda f: jvp(vjp(f, *ONE)[1], ONE[:1], (RUNS[0][1],)), None),
    "hessian": (lambda f: hessian(lambda scale: f(ONE[0], scale, ONE[2]).sin().sum())(ONE[1]), None),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(("transform", "channels"), TRANSFORMS.values(), ids=TRANSFORMS)
def test_derivatives_are_torchs(name, transform, channels, kernel_calls):
    net, theirs = NORMS[name]
    start = net.init(KEY)
    found = transform(lambda x, scale, bias: net.apply({**start, "scale": scale, "bias": bias}, x, KEY))
    assert_close(found, transform(theirs), rtol=1e-9, atol=1e-10)
    assert (kernel_calls[0][1] if kernel_calls else None) == channels


def test_statistics_and_their_derivatives():
    net = fu.nn.batch_norm(4, momentum=1, dtype=torch.float64)

    def ours(x):
        return net.update(net.init(KEY), x, KEY)[1]["buffers"]

    def exact(x):
        return {"mean": x.mean((0, 2, 3)), "variance": x.var((0, 2, 3))}

    assert_close(vmap(ours)(RUNS[0]), vmap(exact)(RUNS[0]))
    assert_close(vmap(jacrev(ours))(RUNS[0]), vmap(jacrev(exact))(RUNS[0]))


def test_a_modules_norms_take_them_too(kernel_calls):
    module = torch.nn.Sequential(torch.nn.GroupNorm(2, 4), torch.nn.Tanh(), torch.nn.BatchNorm2d(4, affine=False))
    net, x = fu.nn.from_module(module.double()), ONE[0].clone().requires_grad_()
    found = gradients(lambda x, *_: net.apply(net.init(KEY), x, KEY))(*ONE)[0]
    assert_close(found, torch.autograd.grad(module(x).sin().sum(), x)[0])
    assert len(kernel_calls) == 2
