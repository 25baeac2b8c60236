"""SimCLR on 28 × 28 images with masked pixels: three strided convolutions up to `hidden` channels, and a head."""

from itertools import pairwise

import torch
from torch import nn

from trainers import RATE, minimise

METRIC = "loss"
TEMPERATURE, HIDDEN_PIXELS = 0.2, 0.3


def widths(case):
    return list(pairwise([1, case.hidden // 4, case.hidden // 2, case.hidden]))


def algorithm(case):
    import fnunsup as fu

    blocks = [(fu.nn.conv2d(a, b, 3, stride=2, bias=False), fu.nn.batch_norm(b), fu.nn.relu) for a, b in widths(case)]
    layers = [layer for block in blocks for layer in block]
    encoder = fu.nn.sequential(fu.nn.unflatten(1, 28, 28), *layers, fu.nn.global_avg_pool)
    model = fu.models.simclr.Model(encoder, fu.nn.mlp([case.hidden, case.hidden, case.latent]))
    augment = fu.data.augment.mask(HIDDEN_PIXELS)
    return fu.models.simclr.algorithm(model, fu.optim.adam(RATE), augment, temperature=TEMPERATURE)


def modules(case, adam):
    blocks = [(nn.Conv2d(a, b, 3, 2, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU()) for a, b in widths(case)]
    head = nn.Linear(case.hidden, case.hidden), nn.ReLU(), nn.Linear(case.hidden, case.latent)
    net = nn.Sequential(*(layer for block in blocks for layer in block), nn.AdaptiveAvgPool2d(1), nn.Flatten(), *head)
    optimizer, partners = adam(net.parameters()), torch.arange(2 * case.batch).roll(case.batch)

    def step(batch):
        views = batch.repeat(2, 1).view(-1, 1, 28, 28)
        z = nn.functional.normalize(net(views * (torch.rand_like(views) >= HIDDEN_PIXELS)))
        logits = (z @ z.T / TEMPERATURE).fill_diagonal_(-torch.inf)
        return minimise(optimizer, nn.functional.cross_entropy(logits, partners))

    return step
