import torch

from fnunsup import random
from fnunsup.models import likelihood, max_entropy
from tests.helpers import normal
from tests.laws.case import Case

x = 1 + 0.5 * normal(0, 40)
features = torch.stack([x, x**2], 1)


def posterior(strength):
    return likelihood.algorithm(
        lambda p, x: torch.distributions.Normal(p["mean"], p["log_scale"].exp()).log_prob(x),
        lambda key, x: {"mean": x.mean() + random.normal(key), "log_scale": 1.0},
        log_prior=lambda p: -strength * p["log_scale"] ** 2,
    )


def entropy():
    return max_entropy.algorithm(max_entropy.continuous(lambda x: [x, x**2], -2, 5))


CASES = [
    Case("likelihood", posterior, x, {"strength": [0.5, 2]}, rises="log_posterior", offset_free="log_posterior"),
    Case("max-entropy", entropy, features, falls="entropy"),
]
