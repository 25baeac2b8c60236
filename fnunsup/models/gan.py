"""The generative adversarial network (Goodfellow et al., 2014).

The critic maximises log D(x) + log(1 − D(G(z))). The generator minimises the same ("minimax"), or
−log D(G(z)) ("non_saturating"), whose gradient does not vanish when the critic is winning. Neither
loss measures the quality of samples.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fnunsup import _checks, nn, objectives, optim, random
from fnunsup.random import Key
from fnunsup.train.composition import alternate, repeat
from fnunsup.train.descent import descend
from fnunsup.train.protocol import Algorithm, Info
from fnunsup.tree import Tree


class Model(NamedTuple):
    """The generator maps `latent` standard normals to a row, and the critic maps a row to one logit."""

    generator: nn.Net
    critic: nn.Net
    latent: int


class Params(NamedTuple):
    generator: Tree
    critic: Tree


def mlp(features: int, hidden: Sequence[int], latent: int, **layers: Any) -> Model:
    """An MLP generator with a linear output, and an MLP critic. `layers` are options of `nn.mlp`."""
    latent, hidden = _checks.count("latent", latent), _checks.widths("hidden", hidden)
    layers = {"activation": nn.leaky_relu(0.2), **layers}
    return Model(nn.mlp([latent, *hidden, features], **layers), nn.mlp([features, *hidden[::-1], 1], **layers), latent)


def init(model: Model, key: Key) -> Params:
    generator_key, critic_key = random.split(key)
    return Params(model.generator.init(generator_key), model.critic.init(critic_key))


def sample(model: Model, params: Params, key: Key, n: int) -> Tensor:
    return model.generator.apply(params.generator, random.normal(key, (n, model.latent)))


def evaluate(model: Model, params: Params, key: Key, x: Tensor) -> Info:
    """The value of the game and the critic's accuracy, on each row and one sample."""
    logits = [model.critic.apply(params.critic, rows) for rows in (x, sample(model, params, key, len(x)))]
    return {"value": objectives.minimax(*logits), "accuracy": _accuracy(*logits)}


def algorithm(
    model: Model,
    optimizer: optim.Optimizer,
    *,
    critic_optimizer: optim.Optimizer | None = None,
    critic_steps: int = 1,
    loss: str = "non_saturating",
) -> Algorithm:
    """`critic_steps` steps of the critic, each on its own slice of the batch, then one of the generator."""
    _checks.choice("loss", loss, ("non_saturating", "minimax"))

    def generate(params: Params, key: Key, x: Tensor) -> tuple[Tensor, Tree]:
        _checks.one_array("data", x)
        noise_key, layer_key = random.split(key)
        return nn.forward(
            model.generator, params.generator, random.normal(noise_key, (len(x), model.latent)), layer_key
        )

    def critic_loss(params: Params, key: Key, x: Tensor) -> tuple[Tensor, Info, Tree]:
        generator_key, real_key, fake_key = random.split(key, 3)
        real, critic = nn.forward(model.critic, params.critic, x, real_key)
        fake, critic = nn.forward(model.critic, critic, generate(params, generator_key, x)[0], fake_key)
        return -objectives.minimax(real, fake), {"accuracy": _accuracy(real, fake)}, {"critic": critic}

    def generator_loss(params: Params, key: Key, x: Tensor) -> tuple[Tensor, Info, Tree]:
        generator_key, critic_key = random.split(key)
        samples, generator = generate(params, generator_key, x)
        logits = nn.forward(model.critic, params.critic, samples, critic_key)[0].reshape(len(x))
        return -F.softplus(logits) if loss == "minimax" else F.softplus(-logits), {}, {"generator": generator}

    critic = descend(critic_loss, None, critic_optimizer or optimizer, wrt="critic")
    game = alternate(
        lambda key, data: init(model, key),
        critic=repeat(critic, _checks.count("critic_steps", critic_steps), split=True),
        generator=descend(generator_loss, None, optimizer, wrt="generator"),
    )
    return game._replace(evaluate=lambda params, key, x: evaluate(model, params, key, x))


def _accuracy(real_logits: Tensor, fake_logits: Tensor) -> Tensor:
    return torch.stack([real_logits > 0, fake_logits <= 0]).float().mean(0).flatten()
