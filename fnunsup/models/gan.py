"""The generative adversarial network (Goodfellow et al., 2014).

The critic maximises log D(x) + log(1 − D(G(z))). The generator minimises the same ("minimax"), or
−log D(G(z)) ("non_saturating"), whose gradient does not vanish when the critic is winning. For
"hinge" and "wasserstein", see `objectives.critic_loss`. No loss measures the quality of samples.
A conditional model (Mirza and Osindero, 2014) gives the condition to both networks.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from fnunsup import _checks, _describe, nn, objectives, optim, random
from fnunsup._numerics import Scalar, cast
from fnunsup.data._features import in_fitted_order
from fnunsup.models import _conditioning
from fnunsup.models._gan_nets import Model, Params, averaged_generator, cnn, generate, init, mlp, sample
from fnunsup.models._inputs import (
    scaled,
)
from fnunsup.objectives.adversarial import LOSSES
from fnunsup.random import Key
from fnunsup.train.composition import alternate, map_params, repeat
from fnunsup.train.descent import descend
from fnunsup.train.engine.step import on_device_of
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.tree import Tree

__all__ = ["Model", "Params", "algorithm", "cnn", "evaluate", "init", "mlp", "sample"]

Loss: TypeAlias = str | tuple[Callable[[Tensor, Tensor], Tensor], Callable[[Tensor], Tensor]]
Judge: TypeAlias = Callable[[Tensor, Tensor], Info]


def evaluate(
    model: Model, params: Params, key: Key, data: Tree, *, loss: Loss = "non_saturating", judge: Judge | None = None
) -> Info:
    """The value of the game and the critic's accuracy, on each row and one sample, and what `judge` gives."""
    data = in_fitted_order(data, params, "data")
    _conditioning.check(model, data, "held_out")
    x, vector = _rows(model, data)
    game_key, judge_key = random.split(on_device_of(key, x))
    samples = generate(model, params.generator, game_key, len(x), vector)
    real, fake = (_scores(model.critic, params.critic, rows, vector)[0] for rows in (x, samples))
    info = {"value": -_losses(loss)[0](real, fake), "accuracy": _accuracy(real, fake, loss)}
    if judge is not None:
        info |= judge(generate(model, averaged_generator(params), judge_key, len(x), vector), x)
    return info


def algorithm(
    model: Model,
    optimizer: optim.Optimizer,
    *,
    loss: Loss = "non_saturating",
    critic_optimizer: optim.Optimizer | None = None,
    critic_steps: int = 1,
    gradient_penalty: Scalar | None = None,
    r1: Scalar | None = None,
    average: Scalar | None = None,
    judge: Judge | None = None,
) -> Algorithm:
    """`critic_steps` steps of the critic, each on its own slice of the batch, then one of the generator.

    Args:
        loss: "non_saturating", "minimax", "hinge" or "wasserstein". The last needs a penalty or spectral norm.
            Or a pair of your own, `(fn(real_scores, fake_scores), fn(fake_scores))`, for critic and generator.
        gradient_penalty, r1: The weights of those penalties, which see the critic in inference mode.
        average: The decay of a moving average of the generator, which `sample` then uses.
        judge: `fn(samples, held_out_x)` gives a dict of further held-out metrics, such as mode coverage.
    """
    _checks.count("latent", model.latent)
    of_critic, of_generator = _losses(loss)
    weights = {name: w for name, w in {"gradient_penalty": gradient_penalty, "r1": r1}.items() if w is not None}
    for name, weight in weights.items():
        _checks.within(name, weight, 0)

    def fakes(params: Params, key: Key, x: Tensor, vector: Tensor | None) -> tuple[Tensor, Tree]:
        noise_key, layer_key = random.split(key)
        noise = random.normal(noise_key, (len(x), model.latent))
        samples, generator = _conditioning.forward(model.generator, params.generator, noise, vector, layer_key)
        _checks.same_shape(data=x, samples=samples)
        return samples, generator

    def critic_loss(params: Params, key: Key, batch: Tree) -> tuple[Tensor, Info, Tree]:
        x, vector = _rows(model, batch)
        generator_key, real_key, fake_key, mix_key = random.split(key, 4)
        samples = fakes(params, generator_key, x, vector)[0]
        real, critic = _scores(model.critic, params.critic, x, vector, real_key)
        fake, critic = _scores(model.critic, critic, samples, vector, fake_key)
        losses, info = of_critic(real, fake), {"accuracy": _accuracy(real, fake, loss)}
        for name, weight in weights.items():
            info[name] = _penalty(name, model.critic, params.critic, x, samples, vector, mix_key)
            losses = losses + cast(weight, losses) * info[name]
        return losses, info, {"critic": critic}

    def generator_loss(params: Params, key: Key, batch: Tree) -> tuple[Tensor, Info, Tree]:
        x, vector = _rows(model, batch)
        generator_key, critic_key = random.split(key)
        samples, generator = fakes(params, generator_key, x, vector)
        logits = _scores(model.critic, params.critic, samples, vector, critic_key)[0]
        return of_generator(logits), {}, {"generator": generator}

    critic = descend(critic_loss, None, critic_optimizer or optimizer, wrt="critic")
    game = alternate(
        lambda key, data: init(model, key),
        critic=repeat(critic, _checks.count("critic_steps", critic_steps), split=True),
        generator=descend(generator_loss, None, optimizer, wrt="generator"),
        **({} if average is None else {"average": _averaging(average)}),
    )

    def start(key: Key, data: Tree, params: Params | None = None) -> State:
        _conditioning.check(model, data)
        state = game.init(key, data, params)
        generator, critic, old = Params(*state.params)
        steps = torch.zeros((), dtype=torch.int64, device=key.device)
        # An average that is no longer updated is dropped, or `sample` would go on using it.
        kept = () if average is None else old or {"generator": optim.start_average(generator), "steps": steps}
        return state._replace(params=Params(generator, critic, kept))

    return Algorithm(
        start,
        game.step,
        lambda params, key, data: evaluate(model, params, key, data, loss=loss, judge=judge),
        _describe.call("gan", game, loss=loss if isinstance(loss, str) else "custom", **weights, average=average),
    )


def _losses(loss: Loss) -> tuple[Callable[[Tensor, Tensor], Tensor], Callable[[Tensor], Tensor]]:
    if isinstance(loss, tuple) and len(loss) == 2 and all(map(callable, loss)):
        return loss
    _checks.choice("loss", loss, LOSSES)
    return partial(objectives.critic_loss, loss=str(loss)), partial(objectives.generator_loss, loss=str(loss))


def _averaging(decay: Scalar) -> Algorithm:
    """The weights of the steps so far sum to 1, so the untrained generator has no share in the average."""
    _checks.within("average", decay, 0, 1)

    def average(params: Params, key: Key, batch: Tree) -> Params:
        steps = params.average["steps"] + 1
        rate = cast(decay, steps.double())
        corrected = (1 - (1 - rate) / (1 - rate ** steps.double())).clamp(min=0)
        generator = optim.moving_average(params.average["generator"], params.generator, corrected)
        return params._replace(average={"generator": generator, "steps": steps})

    return map_params(average)


def _penalty(
    name: str, critic: nn.Net, params: Tree, x: Tensor, samples: Tensor, vector: Tensor | None, key: Key
) -> Tensor:
    def score(rows: Tensor) -> Tensor:
        return _scores(critic, params, rows, vector)[0]

    if name == "r1":
        return objectives.r1_penalty(score, x)
    return objectives.gradient_penalty(score, x, samples, random.uniform(key, len(x)))


def _scores(
    critic: nn.Net, params: Tree, x: Tensor, vector: Tensor | None, key: Key | None = None
) -> tuple[Tensor, Tree]:
    scores, params = _conditioning.forward(critic, params, x, vector, key)
    if scores.shape not in ((len(x),), (len(x), 1)):
        raise ValueError(f"the critic must give one score for each of {len(x)} rows, not shape {tuple(scores.shape)}")
    return scores.flatten(), params


def _rows(model: Model, data: Tree) -> tuple[Tensor, Tensor | None]:
    x, vector = _conditioning.split(model, data)
    return scaled(model, x), vector


def _accuracy(real: Tensor, fake: Tensor, loss: Loss) -> Tensor:
    if loss == "wasserstein":  # its scores have no zero point, so each pair is ranked
        return (((real - fake).sign() + 1) / 2).float()
    return torch.stack([real > 0, fake <= 0]).float().mean(0)
