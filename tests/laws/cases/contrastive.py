import torch

import fnunsup as fu
from fnunsup.data import augment
from fnunsup.models import barlow_twins, byol, moco, simclr, vicreg
from tests.helpers import blobs
from tests.laws.case import Case

x = blobs(32, 6)[0]
groups = torch.arange(32) // 2
encoder, sizes = fu.nn.linear(6, 5, bias=False), {"hidden": 12, "width": 4}
sgd, noise = fu.optim.sgd(0.01), augment.jitter(0.5)


def swept_views(std, temperature):
    return simclr.algorithm(simclr.with_head(encoder, 5, **sizes), sgd, augment.scale(std), temperature=temperature)


def queued(decay, splits=2):
    return moco.algorithm(moco.with_head(encoder, 5, queue=20, **sizes), sgd, noise, decay=decay, splits=splits)


def predicted(decay):
    return byol.algorithm(byol.with_head(encoder, 5, **sizes), sgd, noise, decay=fu.optim.cosine(decay, 8, end=1))


def regularized(variance):
    return vicreg.algorithm(vicreg.with_head(encoder, 5, **sizes), sgd, noise, variance=variance)


def decorrelated(redundancy):
    return barlow_twins.algorithm(barlow_twins.with_head(encoder, 5, **sizes), sgd, noise, redundancy=redundancy)


CASES = [
    Case("simclr", swept_views, (x, groups), {"std": [0.1, 0.3], "temperature": [0.5]}, batch_size=16),
    Case("moco", queued, (x, groups), {"decay": [0.5, 0.9]}, batch_size=16),
    Case("moco-by-default", lambda: queued(0.9, splits=1), x, batch_size=16),
    Case("byol", predicted, x, {"decay": [0.5, 0.9]}, batch_size=16),
    Case("vicreg", regularized, x, {"variance": [10, 25]}, batch_size=16),
    Case("barlow-twins", decorrelated, x, {"redundancy": [0.005, 0.1]}, batch_size=16),
]
