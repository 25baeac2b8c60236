"""Noise prediction on 28 × 28 images by `fu.nn.unet` with two levels, of `hidden` channels and twice as many."""

import math

import torch.nn.functional as F
from torch import nn

from trainers import EMBEDDING
from trainers.diffusion import denoising_algorithm, denoising_step

METRIC = "loss"


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.norm, self.film = nn.GroupNorm(math.gcd(width // 4, 8), width), nn.Linear(EMBEDDING, 2 * width)

    def forward(self, h, embedded):
        scale, shift = self.film(embedded)[:, :, None, None].chunk(2, dim=1)
        return h + self.second(F.silu(self.norm(self.first(F.silu(h))) * (1 + scale) + shift))


class UNet(nn.Module):
    def __init__(self, case):
        super().__init__()
        fine, coarse = case.hidden, 2 * case.hidden
        self.embed, self.gate = nn.Linear(case.latent, EMBEDDING), nn.Linear(EMBEDDING, 1)
        self.input, self.output = nn.Conv2d(1, fine, 3, padding=1), nn.Conv2d(fine, 1, 3, padding=1)
        self.halve, self.narrow = nn.Conv2d(fine, coarse, 3, 2, 1), nn.Conv2d(coarse, fine, 1)
        self.down, self.middle, self.up = Block(fine), Block(coarse), Block(fine)
        for weight in (*self.gate.parameters(), *self.output.parameters()):
            nn.init.zeros_(weight)

    def forward(self, x, vector):
        embedded = F.silu(self.embed(vector))
        skip = self.down(self.input(x), embedded)
        h = self.middle(self.halve(skip), embedded)
        h = self.up(skip + F.interpolate(self.narrow(h), skip.shape[2:]), embedded)
        return self.output(F.silu(h)) + self.gate(embedded)[:, :, None, None] * x


def algorithm(case, *, from_module=False):
    import fnunsup as fu

    if from_module:
        return denoising_algorithm(case, fu.nn.from_module(lambda: UNet(case)))
    return denoising_algorithm(case, fu.nn.unet(1, [case.hidden, 2 * case.hidden], case.latent, embedding=EMBEDDING))


def modules(case, adam):
    net = UNet(case)
    return denoising_step(case, net, adam(net.parameters()))
