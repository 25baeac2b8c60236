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


@pytest.fixture
def kernels_for_any_size(monkeypatch):
    """Jacobians and Hessians of inputs that are large enough would not fit in memory."""
    monkeypatch.setattr(_standardize, "_VALUES_PER_THREAD", 0)


def gradients(f):
    return grad(lambda *args: f(*args).sin().sum(), (0, 1, 2))


def twice_by_autograd(f):
    args = [x.clone().requires_grad_() for x in ONE]
    (slope,) = torch.autograd.grad(f(*args).sin().sum(), args[0], create_graph=True)
    return torch.autograd.grad(slope.square().sum(), args)


TRANSFORMS = {
    "one run": lambda f: gradients(f)(*ONE),
    "runs": lambda f: vmap(gradients(f))(*RUNS),
    "shared data": lambda f: vmap(gradients(f), (None, 0, 0))(ONE[0], *RUNS[1:]),
    "shared params": lambda f: gradients(vmap(f, (0, None, None)))(RUNS[0], *ONE[1:]),
    "rows of runs": lambda f: vmap(jacrev(lambda *args: f(*args).sin().sum((1, 2, 3)), (0, 1, 2)))(*RUNS),
    "in place": lambda f: vmap(gradients(lambda *args: f(*args).relu_()))(*RUNS),
    "twice by autograd": twice_by_autograd,
    "of a pull-back": lambda f: jacrev(vjp(f, *ONE)[1])(ONE[0]),
    "penalty": lambda f: vmap(gradients(lambda *args: gradients(f)(*args)[0]))(*RUNS),
    "forward": lambda f: jvp(f, ONE, fu.tree.take(RUNS, 1)),
    "forward of a pull-back": lambda f: jvp(vjp(f, *ONE)[1], ONE[:1], (RUNS[0][1],)),
    "hessian": lambda f: hessian(lambda scale: f(ONE[0], scale, ONE[2]).sin().sum())(ONE[1]),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_derivatives_are_torchs(name, transform, kernels_for_any_size):
    net, theirs = NORMS[name]
    start = net.init(KEY)
    found = transform(lambda x, scale, bias: net.apply({**start, "scale": scale, "bias": bias}, x, KEY))
    assert_close(found, transform(theirs), rtol=1e-9, atol=1e-10)


def test_statistics_and_their_derivatives(kernels_for_any_size):
    net = fu.nn.batch_norm(4, momentum=1, dtype=torch.float64)

    def ours(x):
        return net.update(net.init(KEY), x, KEY)[1]["buffers"]

    def exact(x):
        return {"mean": x.mean((0, 2, 3)), "variance": x.var((0, 2, 3))}

    assert_close(vmap(ours)(RUNS[0]), vmap(exact)(RUNS[0]))
    assert_close(vmap(jacrev(ours))(RUNS[0]), vmap(jacrev(exact))(RUNS[0]))


def test_a_modules_norms_take_them_too(kernels_for_any_size):
    module = torch.nn.Sequential(torch.nn.GroupNorm(2, 4), torch.nn.Tanh(), torch.nn.BatchNorm2d(4, affine=False))
    net, x = fu.nn.from_module(module.double()), ONE[0].clone().requires_grad_()
    found = gradients(lambda x, *_: net.apply(net.init(KEY), x, KEY))(*ONE)[0]
    assert_close(found, torch.autograd.grad(module(x).sin().sum(), x)[0])


@pytest.mark.parametrize("name", NORMS)
def test_large_runs_share_one_kernel(name):
    net, theirs = NORMS[name]
    runs, start = (
        (normal(0, 3, 2 * torch.get_num_threads(), 4, 110, 110, dtype=torch.float64), *RUNS[1:]),
        net.init(KEY),
    )
    ours = gradients(lambda x, scale, bias: net.apply({**start, "scale": scale, "bias": bias}, x, KEY))
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        found = vmap(ours)(*runs)
    assert_close(found, vmap(gradients(theirs))(*runs), rtol=1e-8, atol=1e-8)
    kernel = f"aten::native_{name}_norm_backward"
    assert {event.input_shapes[0][1] for event in profile.function_events if event.name == kernel} == {3 * 4}
