"""The kernel for products, and convolutions in its terms, against torch in float64."""

import random

import pytest
import torch

from fnunsup.train.backends import compilation, contraction, convolution
from tests.helpers import normal

pytestmark = pytest.mark.skipif(not contraction._has_vectors(), reason="the kernel is for AVX2 and AVX-512")


def by_kernel(equation, a, b, windows=()):
    shape = contraction.contract(equation, a, b, windows).shape
    fenced = torch.full((shape.numel() + 64,), torch.nan)
    out = fenced[32:-32].view(shape)
    plan = contraction.plan(equation, windows, *((x.shape, x.stride()) for x in (a, b, out)))
    contraction.call(out.data_ptr(), a.data_ptr(), b.data_ptr(), plan)
    assert fenced[:32].isnan().all() and fenced[-32:].isnan().all()
    return out


def assert_near(got, exact):
    assert got.shape == exact.shape and (got - exact).abs().max() <= 1e-5 * exact.abs().max()


def test_products_of_any_size_and_strides():
    draw = random.Random(0)

    def matrices(seed, *shape):
        order = draw.sample(range(3), 3)
        x = torch.randn([2 * shape[axis] for axis in order], generator=torch.Generator().manual_seed(seed))
        x = x.permute([order.index(axis) for axis in range(3)])
        steps = [draw.choice([1, 1, 1, 2]) for _ in shape]
        return x[tuple(slice(None, size * step, step) for size, step in zip(shape, steps, strict=True))]

    for _ in range(100):
        batch, rows = draw.choice([1, 3]), draw.choice([1, 7, 20, 64, 611])
        terms, columns = draw.choice([1, 9, 16, 50, 161]), draw.choice([1, 5, 8, 13, 16, 27, 32, 48, 70])
        a, b = matrices(0, batch, rows, terms), matrices(1, batch, terms, columns)
        assert_near(by_kernel("bmk,bkn->bmn", a, b), a.double() @ b.double())


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_convolutions_and_their_gradients(axes, transposed, monkeypatch):
    monkeypatch.setattr(convolution, "contract", by_kernel)
    monkeypatch.setattr(contraction, "_SHARED_WORK", 1 << 60)
    draw = random.Random(axes)
    for _ in range(25):
        kernel, stride = ([draw.choice(own) for _ in range(axes)] for own in ([1, 2, 3, 4, 5], [1, 1, 2, 3]))
        dilation = [draw.choice([1, 2]) if step == 1 else 1 for step in stride]
        padding, more = ([draw.randrange(n) for n in own] for own in ([4] * axes, stride if transposed else [1] * axes))
        groups, (a, b) = draw.choice([1, 3]), draw.choice([(1, 8), (5, 2), (4, 17)])
        x = normal(0, 2, a * groups, *(draw.randrange(9, 12) for _ in range(axes)))
        weight, bias = normal(1, *((a * groups, b) if transposed else (b * groups, a)), *kernel), normal(2, b * groups)
        options = stride, padding, dilation, transposed, more, groups
        exact = torch.convolution(x.double(), weight.double(), bias.double(), *options)
        assert_near(convolution.convolution(x, weight, bias, *options), exact)
        tensors, rest = (normal(3, *exact.shape), x, weight), (bias.shape, *options, [True] * 3)
        exact = torch.ops.aten.convolution_backward(*(x.double() for x in tensors), *rest)
        for pair in zip(convolution.convolution_backward(*tensors, *rest), exact, strict=True):
            assert_near(*pair)


@pytest.mark.slow
def test_a_program_that_python_drives_calls_the_kernel():
    def fn(a, b):
        return torch.linalg.cholesky(a[1:].T @ b[1:] + 100 * torch.eye(9))

    a, b = normal(0, 20, 9), normal(0, 20, 9)
    assert_near(compilation.compiled(fn, a, b).flat(a, b)[0], fn(a.double(), b.double()))
