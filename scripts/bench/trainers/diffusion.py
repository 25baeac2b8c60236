"""Noise prediction by an MLP with two hidden layers, which sees the time as `latent` cosines."""

import torch
from torch import nn

from trainers import RATE, minimise

METRIC = "loss"
ALPHA_BAR = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)


def with_time(case, x, t):
    return torch.cat([x, (t[:, None] / 1000 * torch.arange(1, case.latent + 1, device=x.device)).cos()], 1)


def algorithm(case):
    import fnunsup as fu

    net = fu.nn.mlp([case.features + case.latent, case.hidden, case.hidden, case.features])

    def loss(params, key, x):
        time_key, noise_key = fu.random.split(key)
        t, noise = fu.random.randint(time_key, len(x), 0, 1000), fu.random.normal(noise_key, x.shape)
        denoise = lambda x_t, t: net.apply(params, with_time(case, x_t, t))  # noqa: E731
        return fu.objectives.noise_prediction(denoise, x, t, ALPHA_BAR.to(x.device), noise), {}

    return fu.descend(loss, lambda key, x: net.init(key), fu.optim.adam(RATE))


def modules(case, adam):
    hidden = nn.Linear(case.features + case.latent, case.hidden), nn.ReLU(), nn.Linear(case.hidden, case.hidden)
    net = nn.Sequential(*hidden, nn.ReLU(), nn.Linear(case.hidden, case.features))
    optimizer, alpha_bar = adam(net.parameters()), ALPHA_BAR.to(torch.get_default_device())

    def step(batch):
        t, noise = torch.randint(1000, (len(batch),), device=batch.device), torch.randn_like(batch)
        signal = alpha_bar[t, None]
        x_t = signal.sqrt() * batch + (1 - signal).sqrt() * noise
        return minimise(optimizer, (net(with_time(case, x_t, t)) - noise).square().sum(1).mean())

    return step
