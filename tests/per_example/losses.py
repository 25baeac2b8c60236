"""Losses for the tests, and their Jacobians by a loop of ordinary backward passes."""

import functools

import torch
import torch.nn.functional as F

import fnunsup as fu
from fnunsup.models import vae
from tests.helpers import normal

KEY = fu.random.key(5)
# One size for every axis, so that no mistake about axes is caught by a shape.
N = 4
X = normal(0, N, N, dtype=torch.float64)
PARAMS = {
    name: normal(seed, *shape, dtype=torch.float64)
    for seed, (name, shape) in enumerate({"w": (N, N), "v": (N, N), "b": (N,), "s": ()}.items(), 1)
}


def looped(loss, params, key, batch):
    leaves = {path: x.clone().requires_grad_() for path, x in fu.tree.paths(params).items()}
    losses = loss(fu.tree.replace(params, leaves), key, batch)[0]
    rows = [torch.autograd.grad(one, [*leaves.values()], retain_graph=True, materialize_grads=True) for one in losses]
    return fu.tree.replace(params, dict(zip(leaves, fu.tree.stack(rows), strict=True)))


def flat(gradients):
    return torch.cat([g.reshape(len(g), -1) for g in fu.tree.leaves(gradients)], 1)


def clipped_mean(gradients, max_norm):
    factors = (max_norm / flat(gradients).norm(dim=1)).clamp(max=1)
    return fu.tree.map(lambda g: torch.tensordot(factors, g, 1) / len(g), gradients)


def as_loss(fn):
    """A loss from `fn(h, x, **params)`, where h is a dense layer's output."""

    def loss(params, key, x):
        values = fn((x @ params["w"] + params["b"]).tanh(), x, **params)
        return values.sin().reshape(len(x), -1).sum(1), {}

    return loss


def regularized_vae(features=6):
    model = vae.mlp(features, [8], 2, likelihood="gaussian", norm=True, dropout_rate=0.3, dtype=torch.float64)
    return functools.partial(vae.loss, model), vae.init(model, KEY)


def noise_prediction(features=6):
    net = fu.nn.mlp([features + 1, 8, features], activation=fu.nn.silu, dropout_rate=0.2, dtype=torch.float64)

    def loss(params, key, x):
        time_key, noise_key, net_key = fu.random.split(key, 3)
        t, noise = fu.random.randint(time_key, len(x), 0, 10), fu.random.normal(noise_key, x.shape, dtype=x.dtype)

        def denoise(x, t):
            return net.apply(params, torch.cat([x, t[:, None] / 10], 1), net_key)

        return fu.objectives.noise_prediction(denoise, x, t, torch.linspace(0.99, 0.01, 10), noise), {}

    return loss, net.init(KEY)


class Relu(torch.autograd.Function):
    """It has the name of an elementwise operation, but mixes rows."""

    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.flip(0))
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, g: g.flip(0))


def reversed_gradient(x):
    x.register_hook(torch.neg)
    return x


def attention(h, v):
    tokens = (h[:, :, None] * h[:, None, :]) @ v
    return (tokens @ tokens.mT).softmax(-1) @ tokens


APART = {
    "two layers": lambda h, x, v, **_: h @ v,
    "reused weight": lambda h, x, w, b, **_: h @ w + b,
    "tied by .T": lambda h, x, w, **_: h @ w.T,
    "tied by .mT": lambda h, x, w, **_: h @ w.mT,
    "tied by F.linear": lambda h, x, w, b, **_: F.linear(h, w, b),
    "3-D input": lambda h, x, v, b, **_: (h[:, :, None] * x[:, None, :]) @ v + b,
    "attention": lambda h, x, v, **_: attention(h, v),
    "scales": lambda h, x, b, s, **_: s * (b - h) / b + torch.add(h, b, alpha=3) + s / h.exp(),
    "weight broadcast alone": lambda h, x, v, **_: h[:, :, None] * v,
    "detached batch mean": lambda h, x, **_: h - h.detach().mean(0),
    "detached negatives": lambda h, x, **_: (h @ h.detach().T).logsumexp(1),
    "in place": lambda h, x, v, **_: (h @ v).mul_(2).relu_(),
    "hook": lambda h, x, v, b, **_: reversed_gradient(reversed_gradient(h @ v).exp() + b),
    "pieces": lambda h, x, **_: torch.cat([h[:, 1:], *h.chunk(2, -1), *h.split([1, 3], 1), h[:, 0, None]], 1),
}
NOT_PROVEN = {
    "nt_xent": lambda h, x, v, **_: fu.objectives.nt_xent(h, h @ v, 0.5),
    "batch norm": lambda h, x, b, **_: F.batch_norm(h, None, None, b, b, training=True),
    "batch norm by hand": lambda h, x, **_: (h - h.mean(0)) / h.std(0),
    "penalty": lambda h, x, w, **_: h + 0.1 * w.square().sum(),
    "penalty by row": lambda h, x, w, **_: h + w.square().sum(1, keepdim=True),
    "weight also broadcast": lambda h, x, w, **_: h[:, :, None] * w,
    "normalised weight": lambda h, x, v, **_: h @ (v / v.norm()),
    "weight transposed onto itself": lambda h, x, w, **_: h @ w.transpose(1, -1),
    "weight permuted onto itself": lambda h, x, w, **_: h @ w.permute(0, 1),
    "weight on the left": lambda h, x, v, **_: v @ h,
    "params by row": lambda h, x, v, **_: h + v,
    "rows as a bias": lambda h, x, **_: x + h.sum(1),
    "rows as a weight": lambda h, x, **_: x @ h,
    "rows on the second axis": lambda h, x, **_: x[:, :, None] * h[None],
    "pairs": lambda h, x, **_: h[:, None] - h,
    "transposed rows": lambda h, x, **_: h.T,
    "halves": lambda h, x, **_: torch.cat([h, x]).tanh().reshape(N, -1),
    "first row": lambda h, x, **_: h[:1].expand(N, N),
    "rolled": lambda h, x, **_: h.roll(1, 0),
    "indexed": lambda h, x, **_: h[torch.tensor([1, 1, 0, 2])],
    "cdist": lambda h, x, v, **_: torch.cdist(h, v[:3]),
    "cdist, broadcast": lambda h, x, v, **_: torch.cdist(x[:, None], v * h.mean(0), p=1),
    "convolution": lambda h, x, v, **_: F.conv2d(h.view(N, 1, 2, 2), v.view(N, 1, 2, 2), padding=1),
    "embedding": lambda h, x, v, **_: h + F.embedding(torch.tensor([1, 1, 0, 2]), v),
    "custom function": lambda h, x, **_: Relu.apply(h),
    "inner vmap": lambda h, x, **_: torch.func.vmap(torch.sum, 1)(h),
    "scaled addmm": lambda h, x, v, b, **_: torch.addmm(b, h, v, beta=2, alpha=3),
    "write into a view": lambda h, x, **_: (y := h.clone(), y[0].add_(h[1]))[0],
    "hook on a param": lambda h, x, v, **_: h @ reversed_gradient(v),
}
# Each keeps the rows apart along axis 1 and mixes them along axis 0.
ALONG = {
    **{fn.__name__: fn for fn in (torch.sum, torch.mean, torch.var, torch.std, torch.amax, torch.amin)},
    **{fn.__name__: fn for fn in (torch.logsumexp, torch.softmax, torch.log_softmax, torch.cumsum)},
    "max": lambda h, axis: h.max(axis).values,
    "min": lambda h, axis: h.min(axis).values,
    "norm": lambda h, axis: torch.linalg.vector_norm(h, dim=axis),
    "select": lambda h, axis: h.select(axis, 1),
    "unbind": lambda h, axis: h.unbind(axis)[2],
    "gather": lambda h, axis: h.gather(axis, X.argsort(0)),
    "stack": lambda h, axis: torch.stack([h.sum(1) * i for i in range(N)], axis),
    "transpose": lambda h, axis: h.transpose(axis, 1),
    "split": lambda h, axis: torch.cat(h.chunk(2, axis)[::-1], axis),
}
