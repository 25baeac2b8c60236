"""SimCLR on 28 × 28 images with masked pixels: three strided convolutions up to `hidden` channels, and a head."""

from itertools import pairwise

import torch
from torch import nn

from trainers import HIDDEN_PIXELS, RATE, TEMPERATURE, minimise

METRIC = "loss"


def widths(case):
    return list(pairwise([1, case.hidden // 4, case.hidden // 2, case.hidden]))


def encoder_and_head(case):
    blocks = [(nn.Conv2d(a, b, 3, 2, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU()) for a, b in widths(case)]
    encoder = nn.Sequential(*(layer for block in blocks for layer in block), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return encoder, nn.Sequential(nn.Linear(case.hidden, case.hidden), nn.ReLU(), nn.Linear(case.hidden, case.latent))


def algorithm(case, *, from_module=False, augment=None):
    import fnunsup as fu

    blocks = [(fu.nn.conv2d(a, b, 3, stride=2, bias=False), fu.nn.batch_norm(b), fu.nn.relu) for a, b in widths(case)]
    encoder = fu.nn.sequential(*(layer for block in blocks for layer in block), fu.nn.global_avg_pool)
    nets = encoder, fu.nn.mlp([case.hidden, case.hidden, case.latent])
    if from_module:
        nets = (fu.nn.from_module(lambda i=i: encoder_and_head(case)[i]) for i in range(2))
    model = fu.models.simclr.Model(*nets)
    augment = augment or fu.data.augment.mask(HIDDEN_PIXELS)
    return fu.models.simclr.algorithm(model, fu.optim.adam(RATE), augment, temperature=TEMPERATURE)


def contrastive_loss(net, augment, batch):
    z = nn.functional.normalize(net(augment(batch.repeat(2, 1, 1, 1))))
    logits = (z @ z.T / TEMPERATURE).fill_diagonal_(-torch.inf)
    return nn.functional.cross_entropy(logits, torch.arange(len(z), device=z.device).roll(len(batch)))


def masked(x):
    return x * (torch.rand_like(x) >= HIDDEN_PIXELS)


def modules(case, adam):
    net = nn.Sequential(*encoder_and_head(case))
    optimizer = adam(net.parameters())
    return lambda batch: minimise(optimizer, contrastive_loss(net, masked, batch))
