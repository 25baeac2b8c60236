"""An MLP VAE with a Bernoulli likelihood."""

import torch
from torch import nn

from trainers import RATE, minimise

METRIC = "loss"


def encoder_and_decoder(case):
    sizes = [(case.features, 2 * case.latent), (case.latent, case.features)]
    return [nn.Sequential(nn.Linear(a, case.hidden), nn.ReLU(), nn.Linear(case.hidden, b)) for a, b in sizes]


def algorithm(case, *, from_module=False, bf16=False):
    import fnunsup as fu

    model = fu.models.vae.mlp(case.features, [case.hidden], case.latent)
    if from_module:
        encoder, decoder = (fu.nn.from_module(lambda i=i: encoder_and_decoder(case)[i]) for i in range(2))
        model = model._replace(encoder=encoder, decoder=decoder)
    if bf16:
        model = model._replace(
            encoder=fu.nn.mixed_precision(model.encoder), decoder=fu.nn.mixed_precision(model.decoder)
        )
    return fu.models.vae.algorithm(model, fu.optim.adam(RATE))


def modules(case, adam):
    encoder, decoder = encoder_and_decoder(case)
    optimizer = adam([*encoder.parameters(), *decoder.parameters()])

    def step(batch):
        mean, log_variance = encoder(batch).chunk(2, dim=1)
        logits = decoder(mean + (0.5 * log_variance).exp() * torch.randn_like(mean))
        error = nn.functional.binary_cross_entropy_with_logits(logits, batch, reduction="sum")
        kl = 0.5 * (mean.square() + log_variance.exp() - 1 - log_variance).sum()
        return minimise(optimizer, (error + kl) / case.batch)

    return step
