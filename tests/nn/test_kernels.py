"""The kernels and the layout that only large inputs reach, against torch's own functions on small ones."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, hessian, jacrev, jvp, vjp, vmap

import fnunsup as fu
from fnunsup.nn import _kernels
from fnunsup.train.backends import compilation, tracing
from tests.helpers import assert_close, normal

KEY = fu.random.key(0)
RUNS = tuple(normal(i, 3, *shape, dtype=torch.float64) for i, shape in enumerate([(4, 4, 3, 2), (4,), (4,)]))
ONE = fu.tree.take(RUNS, 0)
NORMS = {
    "batch": (fu.nn.batch_norm(4), lambda x, *affine: F.batch_norm(x, None, None, *affine, training=True)),
    "group": (fu.nn.group_norm(2, 4), lambda x, *affine: F.group_norm(x, 2, *affine)),
}


@pytest.fixture
def kernels_for_any_size(monkeypatch):
    """Jacobians and Hessians of inputs that are large enough would not fit in memory."""
    monkeypatch.setattr(_kernels, "_LEAST_VALUES", 0)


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


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_so_are_those_of_a_convolution_with_silu_and_pooling(transform, kernels_for_any_size):
    net = fu.nn.sequential(fu.nn.conv2d(4, 8, 2, stride=2, padding=1), fu.nn.silu, fu.nn.avg_pool(2))
    weight = normal(3, 8, 4, 2, 2, dtype=torch.float64)

    def of_x(fn):
        def scaled(x, scale, bias):
            return fn(x, weight * scale[:, None, None], bias.repeat(2)).view(4, 4, 1, 2) * x

        return scaled

    ours = of_x(lambda x, weight, bias: net.apply([{"weight": weight, "bias": bias}, {}, {}], x))
    theirs = of_x(lambda *args: F.avg_pool2d(F.silu(F.conv2d(*args, 2, 1)), 2))
    assert_close(transform(ours), transform(theirs), rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_so_are_those_of_a_transformer(transform, kernels_for_any_size, monkeypatch):
    net = fu.nn.transformer(4, 1, 2, causal=True, dtype=torch.float64)
    start = net.init(KEY)

    def f(x, scale, bias):
        params = [*start[:-1], {"scale": scale, "bias": bias}]
        return net.apply(params, x.flatten(2).mT * scale).mT.reshape(x.shape)

    found = transform(f)
    monkeypatch.setattr(_kernels, "pay", lambda *args: False)
    assert_close(found, transform(f), rtol=1e-9, atol=1e-10)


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


class Then(nn.Module):
    """A convolution, and a function of its result."""

    def __init__(self, fn):
        super().__init__()
        self.conv, self.fn = nn.Conv2d(8, 8, 3, padding=1), fn

    def forward(self, x):
        return self.fn(self.conv(x))


def written_through(reshape):
    def fn(y):
        reshape(y).mul_(2)
        return y

    return fn


def written_apart(y):
    """In the usual layout the tokens are a copy, and with the channels last a view."""
    return y + y.permute(0, 2, 3, 1).reshape(-1, 8).add_(1).mean()


def written_after_resizing(y):
    return F.interpolate(y, scale_factor=2).mean() + y.relu_()


class Square(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, slope):
        return 2 * slope * ctx.saved_tensors[0].view(len(slope), -1).view_as(slope)


def checking_its_layout(y):
    assert y[0].is_contiguous()
    return y


class Attending(nn.Module):
    """With two heads, and fewer keys than queries."""

    def __init__(self, mask):
        super().__init__()
        self.norm, self.qkv, self.mask = nn.LayerNorm(9), nn.Linear(9, 12), mask

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 2, 2)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k[:, :, :5], v[:, :, :5], self.mask(x[:, None, :, :5]))


def earlier_keys(x):
    """The first query sees none."""
    return torch.ones(8, 5, dtype=torch.bool).tril(-1)


IMAGES, SIGNALS = (12, 8, 5, 6), (12, 8, 9)
MODULES = {
    "strided": (lambda: nn.Sequential(nn.Conv2d(8, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Conv2d(8, 16, 2, 2)), IMAGES),
    "after a stride": (lambda: nn.Sequential(nn.Conv2d(8, 8, 2, 2, 1), Then(torch.sin), nn.Conv2d(8, 8, 1)), IMAGES),
    "uneven": (lambda: nn.Conv2d(8, 12, (3, 2), (1, 2), (2, 0), (2, 1), bias=False), IMAGES),
    "grey": (lambda: nn.Sequential(nn.Conv2d(1, 8, 3, 2, 1), nn.ReLU(True), nn.Conv2d(8, 3, 1)), (12, 1, 5, 6)),
    "colour": (lambda: nn.Sequential(nn.Conv2d(3, 6, 3), nn.SiLU(), nn.Conv2d(6, 10, 3, 2)), (12, 3, 5, 6)),
    "narrowing": (lambda: nn.Conv2d(8, 3, (3, 2), padding=(1, 0)), IMAGES),
    "groups": (lambda: nn.Sequential(nn.Conv2d(8, 16, 3, groups=8), nn.Conv2d(16, 2, 2, groups=2)), IMAGES),
    "same": (lambda: nn.Conv2d(8, 8, 3, padding="same"), IMAGES),
    "transposed": (lambda: nn.ConvTranspose2d(8, 4, 3, 2, 1, 1, groups=2), IMAGES),
    "wide": (lambda: nn.Conv2d(8, 64, 3), (2, 8, 3, 3)),
    "signals": (lambda: nn.Sequential(nn.Conv1d(8, 8, 3, 2), nn.GroupNorm(2, 8), nn.ConvTranspose1d(8, 2, 3)), SIGNALS),
    "volumes": (lambda: nn.Conv3d(8, 4, 2), (3, 8, 3, 4, 2)),
    "one image": (lambda: Then(nn.MaxPool2d(2)), IMAGES[1:]),
    "pools": (lambda: Then(nn.Sequential(nn.Upsample(9), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(2))), IMAGES),
    "global pool": (lambda: Then(nn.AdaptiveAvgPool2d(1)), IMAGES),
    "flattened": (lambda: Then(nn.Flatten()), IMAGES),
    "skip": (lambda: Then(lambda y: torch.cat([y, y.sin()], dim=1)), IMAGES),
    "view": (lambda: Then(lambda y: y.view(len(y), -1)), IMAGES),
    "write through a view": (lambda: Then(written_through(lambda y: y.view(len(y), -1))), IMAGES),
    "write through flatten": (lambda: Then(written_through(lambda y: y.flatten(1))), IMAGES),
    "write into a copy": (lambda: Then(written_apart), IMAGES),
    "write after resizing": (lambda: Then(written_after_resizing), IMAGES),
    "own backward": (lambda: Then(Square.apply), IMAGES),
    "warp": (lambda: Then(lambda y: F.grid_sample(y, y[:, :2].movedim(1, -1).tanh(), align_corners=True)), IMAGES),
    "attention": (lambda: Attending(lambda x: None), SIGNALS),
    "masked attention": (lambda: Attending(earlier_keys), SIGNALS),
    "biased attention": (lambda: Attending(lambda x: x.masked_fill(~earlier_keys(x), -torch.inf)), SIGNALS),
    "check of the layout": (lambda: Then(checking_its_layout), IMAGES),
}


def gradients_of_runs(name, runs):
    """Ours as a function of the runs' params and data, those, and the module."""
    build, shape = MODULES[name]
    net = fu.nn.from_module(build)
    params = fu.tree.stack([net.init(key) for key in fu.random.split(KEY, runs)])
    trained = {part: own for part, own in params.items() if part != "buffers"}

    def loss(trained, x):
        y = net.apply({**fu.tree.take(params, 0), **trained}, x, KEY)
        return (y.flatten() * torch.linspace(-1, 2, y.numel())).sin().sum()

    return vmap(grad(loss, (0, 1))), trained, normal(0, runs, *shape), build()


@pytest.mark.parametrize("runs", [1, 3])
@pytest.mark.parametrize("name", MODULES)
def test_each_run_of_a_module_gets_the_gradients_of_torch_in_float64(name, runs, kernels_for_any_size):
    ours, params, x, module = gradients_of_runs(name, runs)
    found, module = ours(params, x), module.double()
    for run in range(runs):
        own = fu.tree.paths(fu.tree.take(params, run))
        weights = {path.replace("/", "."): weight.double().requires_grad_() for path, weight in own.items()}
        y = functional_call(module, weights, rows := x[run].double().requires_grad_()).flatten()
        exact = torch.autograd.grad((y * torch.linspace(-1, 2, len(y))).sin().sum(), [*weights.values(), rows])
        assert_close([g[run].double() for g in fu.tree.leaves(found)], list(exact), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", MODULES)
def test_a_failing_run_fails_alone(name, kernels_for_any_size):
    ours, params, x, _ = gradients_of_runs(name, 3)
    broken = fu.tree.map(lambda x: x.index_fill(0, torch.tensor([1]), torch.nan), (params, x))
    others = torch.tensor([0, 2])
    assert_close(fu.tree.take(ours(*broken), others), fu.tree.take(ours(params, x), others), rtol=0, atol=0)


def test_a_modules_own_backward_gets_the_usual_layout_from_autograd_too(kernels_for_any_size):
    module, x = Then(Square.apply), normal(0, *IMAGES).requires_grad_()
    net = fu.nn.from_module(module, pretrained=True)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (net.apply(net.init(KEY), x), module(x))), atol=1e-4)


def test_one_run_of_a_narrow_convolution_can_be_viewed_as_in_torch():
    module, x = nn.Conv2d(8, 3, 3), normal(0, *IMAGES)
    net = fu.nn.from_module(module, pretrained=True, output=lambda y: y.view(-1))
    assert_close(vmap(net.apply)(fu.tree.stack([net.init(KEY)]), x[None])[0], module(x).view(-1), atol=1e-5)


def test_a_global_pool_does_not_overflow_in_half_precision(kernels_for_any_size):
    module, x = Then(lambda y: F.adaptive_avg_pool2d((y + 5000).half(), 1)), normal(0, *IMAGES)
    net = fu.nn.from_module(module, pretrained=True)
    assert_close(net.apply(net.init(KEY), x), module(x), rtol=1e-3)


def test_code_of_the_user_sees_the_usual_layout(kernels_for_any_size):
    conv = fu.nn.conv2d(8, 8, 3, padding=1)
    own = fu.nn.Net(conv.init, lambda params, x, key=None: checking_its_layout(conv.apply(params, x)))
    inner = fu.nn.residual(conv, checking_its_layout, conv)
    net = fu.nn.sequential(conv, checking_its_layout, inner, fu.nn.activation(checking_its_layout), conv, own, conv)
    assert net.apply(net.init(KEY), normal(0, *IMAGES)).is_contiguous()


@pytest.mark.slow
@pytest.mark.skipif(not compilation.has_compiler(), reason="needs a C++ compiler")
def test_compiled_gradients_are_the_eager_ones(kernels_for_any_size):
    cases = [gradients_of_runs(name, 3)[:3] for name in ("strided", "grey", "narrowing", "pools", "skip", "view")]

    def all_gradients(inputs):
        return [ours(*own) for (ours, *_), own in zip(cases, inputs, strict=True)]

    inputs = [(params, x) for _, params, x in cases]
    program = compilation.compiled(all_gradients, inputs)
    assert_close(program.rebuild(program.flat(*fu.tree.leaves(inputs))), all_gradients(inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("net", [fu.nn.cnn([8, 8], activation=fu.nn.silu), fu.nn.vit(IMAGES[1:], 1, 4, 1, 2)])
def test_a_checkpoint_knows_a_step_by_the_same_trace_at_any_size(net, monkeypatch):
    x = normal(0, *IMAGES)
    step = grad(lambda params: net.apply(params, x).sum())
    usual = tracing.trace(step, net.init(KEY)).graph.code
    monkeypatch.setattr(_kernels, "_LEAST_VALUES", 0)
    assert tracing.trace(step, net.init(KEY)).graph.code == usual


@pytest.mark.parametrize("norm", ["batch", "group"])
def test_large_runs_are_pooled_as_channels_and_keep_their_digits_at_an_offset(norm):
    layer = fu.nn.batch_norm(8) if norm == "batch" else fu.nn.group_norm(2, 8)
    net = fu.nn.sequential(fu.nn.conv2d(8, 8, 1), layer, fu.nn.max_pool(2), fu.nn.conv2d(8, 8, 1))
    params, x = fu.tree.stack([net.init(key) for key in fu.random.split(KEY, 2)]), normal(0, 2, 8, 8, 64, 64)
    params[0]["bias"] += 1000
    forward = vmap(lambda params, x: net.apply(params, x, KEY))
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        found = forward(params, x)
    assert_close(found.double(), forward(*fu.tree.map(torch.Tensor.double, (params, x))), rtol=0, atol=1e-3)
    pooled = [event.input_shapes[0] for event in profile.function_events if event.name == "aten::max_pool2d"]
    assert pooled == [[8, 2 * 8, 64, 64]]


def test_the_layer_norms_of_large_runs_keep_their_digits_at_an_offset():
    net = fu.nn.from_module(nn.LayerNorm(48))
    params, x = fu.tree.stack([net.init(KEY)] * 2), 1000 + normal(0, 2, 32, 32, 48)
    assert_close(vmap(net.apply)(params, x).double(), F.layer_norm(x.double(), [48]), rtol=0, atol=1e-5)


def test_the_layer_norms_of_large_runs_give_zeros_for_constant_rows():
    net = fu.nn.from_module(nn.LayerNorm(48))
    params, x = fu.tree.stack([net.init(KEY)] * 2), 1e4 * normal(0, 2, 32, 32, 1).repeat(1, 1, 1, 48)
    assert vmap(net.apply)(params, x).abs().max() == 0


def test_per_example_gradients_see_through_attention_and_silu_at_any_size(kernels_for_any_size):
    class Mixing(nn.Linear):
        def forward(self, x):
            y = F.silu(super().forward(x))
            return F.scaled_dot_product_attention(y, y, y)

    net, x = fu.nn.from_module(Mixing(9, 4)), normal(0, *SIGNALS)

    def norms(method):
        return fu.per_example.norms(
            lambda p, key, x: (net.apply(p, x).sum((1, 2)), {}), net.init(KEY), KEY, x, method=method
        )

    assert_close(norms("dense"), norms("general"))
