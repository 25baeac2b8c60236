"""A causal transformer, `hidden` wide with `latent` heads, that predicts each pixel of a digit from those before."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from trainers import DEPTH, LEVELS, RATE, minimise

METRIC = "loss"


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.out = heads, nn.Linear(width, width)
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, case):
        super().__init__()
        time, feature = torch.arange(case.features)[:, None], torch.arange(case.hidden)
        angles = time * 10_000 ** (-(feature - feature % 2) / case.hidden) + feature % 2 * (math.pi / 2)
        self.embedding, self.positions = nn.Embedding(LEVELS, case.hidden), nn.Parameter(angles.sin())
        blocks = (Block(case.hidden, case.latent) for _ in range(DEPTH))
        self.layers = nn.Sequential(*blocks, nn.LayerNorm(case.hidden), nn.Linear(case.hidden, LEVELS))

    def forward(self, tokens):
        return self.layers(self.embedding(tokens) + self.positions)


def surprise(predict, tokens):
    """The mean cross-entropy of each row. The first pixel is predicted from a blank one."""
    logits = predict(F.pad(tokens[:, :-1], (1, 0)))
    return F.cross_entropy(logits.flatten(0, 1), tokens.flatten(), reduction="none").view_as(tokens).mean(1)


def algorithm(case, *, from_module=False):
    import fnunsup as fu

    net = fu.nn.sequential(
        fu.nn.embedding(LEVELS, case.hidden),
        fu.nn.positions(case.features, case.hidden),
        fu.nn.transformer(case.hidden, DEPTH, case.latent, causal=True),
        fu.nn.linear(case.hidden, LEVELS),
    )
    if from_module:
        net = fu.nn.from_module(lambda: Transformer(case))

    def loss(params, key, tokens):
        return surprise(lambda x: net.apply(params, x, key), tokens), {}

    return fu.descend(loss, lambda key, x: net.init(key), fu.optim.adam(RATE))


def modules(case, adam):
    net = Transformer(case)
    optimizer = adam(net.parameters())
    return lambda batch: minimise(optimizer, surprise(net, batch).mean())
