"""Diffusion time estimation (Livernoche, Jain, Hezaveh and Ravanbakhsh, 2024), in its categorical form.

Noise is added to normal rows, x_t = x + √(1 − ᾱ[t])·noise, and a classifier learns which bin of times t lies in.
A row's score is the bin that the classifier expects: the further from the normal rows, the noisier it looks.
These functions take standardised rows. The metric is "loss", which is log(bins) by chance.

>>> import fnunsup as fu
>>> key, net = fu.random.key(0), mlp(3, [16])
>>> z = fu.random.normal(key, (64, 3))
>>> run = fu.fit(key, algorithm(net, fu.optim.adam()), z, steps=3, progress=False)
>>> expected_bin(net, run.params, z).shape
torch.Size([64])
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fnunsup import _checks, nn, optim, random
from fnunsup._numerics import widen
from fnunsup.models import noise_schedules
from fnunsup.objectives.denoising import diffusion_time
from fnunsup.random import Key
from fnunsup.train.descent import descend
from fnunsup.train.protocol import Algorithm, Info
from fnunsup.tree import Tree


def mlp(features: int, hidden: Sequence[int] = (128, 128, 128), bins: int = 7) -> nn.Net:
    """A classifier of noise levels.

    Args:
        features: The number of columns.
        hidden: The widths of the hidden layers.
        bins: The number of equal stretches that the times are cut into.
    """
    return nn.mlp([features, *_checks.widths("hidden", hidden), _checks.count("bins", bins, 2)])


def algorithm(net: nn.Net, optimizer: optim.Optimizer, *, schedule: Tensor | None = None) -> Algorithm:
    """Gradient descent on `objectives.diffusion_time`, at uniformly drawn times.

    Args:
        net: From rows to a logit for each bin.
        optimizer: One of `fu.optim`.
        schedule: ᾱ for each time. By default there are 400 times, with β rising from 0.0001 to 0.01.
    """
    alpha_bar = noise_schedules.checked(
        noise_schedules.linear(400, start=1e-4, end=0.01) if schedule is None else schedule
    )

    def loss(params: Tree, key: Key, batch: Tensor) -> tuple[Tensor, Info, Tree]:
        _checks.one_array("data", batch)
        z, (time_key, noise_key, net_key) = widen(batch), random.split(key, 3)
        t, noise = random.randint(time_key, len(z), 0, len(alpha_bar)), random.normal(noise_key, z.shape, dtype=z.dtype)

        def classify(noisy: Tensor) -> Tensor:
            nonlocal params
            logits, params = nn.forward(net, params, noisy, net_key)
            return logits

        losses = diffusion_time(classify, z, t, alpha_bar.to(z.device), noise)
        return losses, {}, params

    return descend(loss, lambda key, data: net.init(key), optimizer)


def expected_bin(net: nn.Net, params: Tree, z: Tensor) -> Tensor:
    """Each row's score, from 0 to bins − 1, in float64.

    Args:
        net: The classifier that `params` belong to.
        z: Standardised rows.
    """
    shares = net.apply(params, z).double().softmax(1)
    return shares @ torch.arange(shares.shape[1], dtype=shares.dtype, device=shares.device)
