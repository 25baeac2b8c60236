import torch

import fnunsup as fu
from fnunsup.models import diffusion, latent_diffusion, noise_schedules
from tests.helpers import blobs, normal
from tests.laws.case import Case

x, y = blobs(48, 4)
ADAM, BASIS = fu.optim.adam(3e-3), normal(2, 4, 2)


def weighted(gamma, end, dropout, decay):
    model = diffusion.mlp(4, [8], schedule=noise_schedules.linear(50, end=end), target="eps", classes=3, embedding=4)
    return diffusion.algorithm(model, ADAM, min_snr=gamma, condition_dropout=dropout, average=decay)


def images():
    return diffusion.algorithm(diffusion.unet((1, 2, 2), [4, 4], embedding=4, dropout_rate=0.1), fu.optim.sgd(1e-2))


def prompted(dropout):
    model = diffusion.unet((1, 2, 2), [4], token_size=3, heads=2, embedding=4)
    return diffusion.algorithm(model, fu.optim.sgd(1e-2), condition_dropout=dropout)


def latent_flow():
    inputs = 2 + diffusion.context_size(condition_size=1)
    net = fu.nn.conditional(fu.nn.sequential(fu.nn.batch_norm(inputs), fu.nn.linear(inputs, 2)))
    prior = diffusion.Model(net, (2,), target="flow", condition_size=1)
    model = latent_diffusion.Model(lambda x: x @ BASIS.to(x), lambda z: z @ BASIS.to(z).T, prior)
    return latent_diffusion.algorithm(model, fu.optim.sgd(1e-2))


GRID = {"gamma": [5.0], "end": [0.2, 0.3], "dropout": [0.2], "decay": [0.3]}
PROMPTS = normal(3, 48, 2, 3), torch.arange(2) < y[:, None]
CASES = [
    Case("diffusion", weighted, (x, y), GRID, batch_size=16),
    Case("diffusion-unet", images, x.view(48, 1, 2, 2), batch_size=16),
    Case("diffusion-text", prompted, (x.view(48, 1, 2, 2), PROMPTS), {"dropout": [0.1, 0.5]}, batch_size=16),
    Case("latent-flow", latent_flow, (x, y[:, None].float()), batch_size=16),
]
