"""The generative adversarial network (Goodfellow et al., 2014).

The critic maximises log D(x) + log(1 − D(G(z))). The generator minimises the same ("minimax"), or
−log D(G(z)) ("non_saturating"), whose gradient does not vanish when the critic is winning. For
"hinge" and "wasserstein", see `objectives.critic_loss`. No loss measures the quality of samples.
A conditional model (Mirza and Osindero, 2014) gives the condition to both networks.

>>> import fnunsup as fu
>>> key = fu.random.key(0)
>>> x, model = fu.random.normal(key, (64, 2)), mlp(2, [16], latent=4)
>>> run = fu.fit(key, algorithm(model, fu.optim.adam(b1=0.5)), x, steps=3, progress=False)
>>> sample(model, run.params, key, 5).shape
torch.Size([5, 2])
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from fnunsup import _checks, _columns, _describe, nn, objectives, optim, random
from fnunsup._numerics import Scalar, cast
from fnunsup.data._features import in_fitted_order
from fnunsup.models._shared import conditioning, convnets
from fnunsup.models._shared.inputs import blockwise, scaled
from fnunsup.nn.net import Layer
from fnunsup.objectives.adversarial import LOSSES
from fnunsup.random import Key
from fnunsup.train.composition import alternate, map_params, repeat
from fnunsup.train.descent import descend
from fnunsup.train.engine.step import on_device_of
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.tree import Tree, summarized

Loss: TypeAlias = str | tuple[Callable[[Tensor, Tensor], Tensor], Callable[[Tensor], Tensor]]
Judge: TypeAlias = Callable[[Tensor, Tensor], Info]

_LEAKY = nn.leaky_relu(0.2)


class Model(NamedTuple):
    """The generator maps `latent` standard normals to a row, and the critic maps a row to one logit.

    Attributes:
        divide_by: Each batch is divided by it, so that uint8 images need no float copy: use 255.
        classes, condition_size: With either, data is `(x, condition)`, and each net gets `(input, vector)`.
    """

    generator: nn.Net
    critic: nn.Net
    latent: int
    divide_by: float = 1
    classes: int = 0
    condition_size: int = 0


@summarized
class Params(NamedTuple):
    """If training averages the generator, `average` holds that "generator" and the number of "steps" in it."""

    generator: Tree
    critic: Tree
    average: Tree = ()


def mlp(
    features: int,
    hidden: Sequence[int],
    latent: int,
    *,
    output: Layer | None = None,
    spectral_norm: bool = False,
    **options: Any,
) -> Model:
    """An MLP generator and its mirror image as the critic.

    Args:
        features: The width of a row.
        hidden: The widths of the generator's hidden layers.
        latent: The number of noise dimensions.
        output: A last layer for the generator, such as `nn.sigmoid` for data in [0, 1].
        spectral_norm: Apply spectral normalisation to the critic.
        **options: Fields of `Model`, and options of `nn.mlp`.
    """
    layers = {name: options.pop(name) for name in list(options) if name not in Model._fields}
    layers.setdefault("activation", _LEAKY)
    model, extra = _without_nets(latent, options)
    features, hidden = _checks.count("features", features), _checks.widths("hidden", hidden)
    generator = nn.mlp([latent + extra, *hidden, features], **layers)
    return _with_nets(model, generator, nn.mlp([features + extra, *hidden[::-1], 1], **layers), output, spectral_norm)


def cnn(
    shape: Sequence[int],
    channels: Sequence[int],
    latent: int,
    *,
    output: Layer | None = None,
    spectral_norm: bool = False,
    activation: Layer = _LEAKY,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> Model:
    """A convolutional critic, and its mirror image as the generator.

    Args:
        shape: That of one example, (channels, height, width) or (channels, time).
        channels: The widths of the critic's convolutions, each of which halves the size.
        latent, output, spectral_norm: As in `mlp`.
        activation, dtype: Those of the layers.
        **options: Fields of `Model`.
    """
    model, extra = _without_nets(latent, options)
    own, *size = convnets.row_shape(shape)
    critic = convnets.down([own + extra, *size], channels, 1, activation, dtype)
    generator = convnets.up(latent + extra, channels, shape, activation, dtype)
    return _with_nets(model, generator, critic, output, spectral_norm)


def dcgan(
    shape: Sequence[int],
    channels: Sequence[int],
    latent: int,
    *,
    hidden: int = 64,
    output: Layer | None = None,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> Model:
    """The pair to try first on images: as `cnn`, but with batch norm in the generator (Radford et al., 2016).

    The critic has a hidden layer after its convolutions, and meets any condition only there.

    Args:
        shape, channels, latent, output, dtype: As in `cnn`.
        hidden: The width of the critic's hidden layer.
        **options: Fields of `Model`.

    >>> model, key = dcgan((1, 8, 8), [4, 8], 2, classes=3, output=nn.sigmoid), random.key(0)
    >>> sample(model, init(model, key), key, 5, condition=2).shape
    torch.Size([5, 1, 8, 8])
    """
    model, extra = _without_nets(latent, options)
    layers, width = convnets.halving(convnets.row_shape(shape), channels, _LEAKY, dtype)
    head = nn.mlp([width + extra, _checks.count("hidden", hidden), 1], activation=_LEAKY, dtype=dtype)
    generator = convnets.up(latent + extra, channels, shape, nn.relu, dtype, batch_norm=True)
    generator = generator if output is None else nn.sequential(generator, output)
    if not extra:
        return model._replace(generator=generator, critic=nn.sequential(*layers, head))
    nets = nn.conditional(generator), nn.conditional(head, before=nn.sequential(*layers))
    generator, critic = (conditioning.amplified(model, net, 3) for net in nets)
    return model._replace(generator=generator, critic=critic)


def init(model: Model, key: Key) -> Params:
    """Fresh params of both networks."""
    generator_key, critic_key = random.split(key)
    return Params(model.generator.init(generator_key), model.critic.init(critic_key))


def loss(
    model: Model,
    params: Params,
    key: Key,
    batch: Tree,
    *,
    player: str = "critic",
    loss: Loss = "non_saturating",
    gradient_penalty: Scalar | None = None,
    r1: Scalar | None = None,
) -> tuple[Tensor, Info, Tree]:
    """One player's training loss for each row and one sample, its parts, and that network's new state.

    Args:
        batch: The examples, or `(x, condition)` for a conditional model.
        player: "critic" or "generator". To train on this loss, give `descend` the same name as `wrt`.
        loss, gradient_penalty, r1: As in `algorithm`. The penalties are part of the critic's loss alone.
    """
    _checks.choice("player", player, ("critic", "generator"))
    of_critic, of_generator = _objectives(loss)
    x, vector = _rows(model, in_fitted_order(batch, params, "batch"))
    key = on_device_of(key, x)

    if player == "generator":
        generator_key, critic_key = random.split(key)
        samples, generator = _fakes(model, params.generator, generator_key, x, vector)
        fake = _scores(model.critic, params.critic, samples, vector, critic_key)[0]
        return of_generator(fake), {}, {"generator": generator}

    generator_key, real_key, fake_key, mix_key = random.split(key, 4)
    samples = _fakes(model, params.generator, generator_key, x, vector)[0]
    real, critic = _scores(model.critic, params.critic, x, vector, real_key)
    fake, critic = _scores(model.critic, critic, samples, vector, fake_key)
    losses, info = of_critic(real, fake), {"accuracy": _accuracy(real, fake, loss)}

    def score(rows: Tensor) -> Tensor:
        return _scores(model.critic, params.critic, rows, vector)[0]

    if gradient_penalty is not None:
        info["gradient_penalty"] = objectives.gradient_penalty(score, x, samples, random.uniform(mix_key, len(x)))
        losses = losses + cast(gradient_penalty, losses) * info["gradient_penalty"]
    if r1 is not None:
        info["r1"] = objectives.r1_penalty(score, x)
        losses = losses + cast(r1, losses) * info["r1"]
    return losses, info, {"critic": critic}


def evaluate(
    model: Model, params: Params, key: Key, data: Tree, *, loss: Loss = "non_saturating", judge: Judge | None = None
) -> Info:
    """The "value" of the game and the critic's "accuracy", on each row and one sample, in inference mode.

    Args:
        data: The examples, or `(x, condition)` for a conditional model.
        loss, judge: As in `algorithm`.
    """
    data = in_fitted_order(data, params, "data")
    conditioning.check(model, data, "held_out")
    x, vector = _rows(model, data)
    game_key, judge_key = random.split(on_device_of(key, x))
    samples = _generate(model, params.generator, game_key, len(x), vector)
    real, fake = (_scores(model.critic, params.critic, rows, vector)[0] for rows in (x, samples))
    info = {"value": -_objectives(loss)[0](real, fake), "accuracy": _accuracy(real, fake, loss)}
    if judge is not None:
        info |= judge(_generate(model, _averaged_generator(params), judge_key, len(x), vector), x)
    return info


@_columns.matched("params", "condition")
def sample(model: Model, params: Params, key: Key, n: int, condition: Any = None, *, averaged: bool = True) -> Tensor:
    """New rows from the generator.

    Args:
        n: How many.
        condition: For a conditional model, a class or vector for each sample, or one for all.
        averaged: Use the moving average of the generator, if training kept one.
    """
    key = on_device_of(key, params)
    vector = conditioning.for_rows(model, condition, _checks.count("n", n), key.device)
    return _generate(model, _averaged_generator(params) if averaged else params.generator, key, n, vector)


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
        optimizer: One of `fu.optim`, for the generator and by default for the critic too.
        loss: "non_saturating", "minimax", "hinge" or "wasserstein". The last needs a penalty or spectral norm.
            Or a pair of your own, `(fn(real_scores, fake_scores), fn(fake_scores))`, for critic and generator.
        critic_optimizer: Another optimizer for the critic.
        critic_steps: The number of the critic's steps for each of the generator's.
        gradient_penalty, r1: The weights of those penalties, which see the critic in inference mode.
        average: The decay of a moving average of the generator, which `sample` then uses.
        judge: `fn(samples, held_out_x)` gives a dict of further held-out metrics, such as mode coverage.

    >>> import fnunsup as fu
    >>> training = algorithm(mlp(4, [8], 2), fu.optim.adam(), loss="hinge", r1=1.0)
    >>> sorted(fu.unroll(fu.random.key(0), training, torch.eye(4), steps=1)[1])
    ['critic/accuracy', 'critic/loss', 'critic/r1', 'generator/loss']
    """
    _checks.count("latent", model.latent)
    _objectives(loss)  # refuses an unknown one before training
    weights = {name: w for name, w in {"gradient_penalty": gradient_penalty, "r1": r1}.items() if w is not None}
    for name, weight in weights.items():
        _checks.within(name, weight, 0)

    critic = _descent(model, critic_optimizer or optimizer, "critic", loss=loss, **weights)
    game = alternate(
        lambda key, data: init(model, key),
        critic=repeat(critic, _checks.count("critic_steps", critic_steps), split=True),
        generator=_descent(model, optimizer, "generator", loss=loss),
        **({} if average is None else {"average": _averaging(average)}),
        prefix=True,
        evaluate=partial(evaluate, model, loss=loss, judge=judge),
    )

    def start(key: Key, data: Tree, params: Params | None = None) -> State:
        conditioning.check(model, data)
        state = game.init(key, data, params)
        generator, critic, old = Params(*state.params)
        steps = torch.zeros((), dtype=torch.int64, device=key.device)
        # An average that is no longer updated is dropped, or `sample` would go on using it.
        kept = () if average is None else old or {"generator": optim.start_average(generator), "steps": steps}
        return state._replace(params=Params(generator, critic, kept))

    description = _describe.call(
        "gan", game, loss=loss if isinstance(loss, str) else "custom", **weights, average=average
    )
    return game._replace(init=start, description=description)


def _descent(model: Model, optimizer: optim.Optimizer, player: str, **options: Any) -> Algorithm:
    """Gradient descent on one player's loss, with the other player held fixed."""

    def objective(params: Params, key: Key, batch: Tree) -> tuple[Tensor, Info, Tree]:
        return loss(model, params, key, batch, player=player, **options)

    objective.__name__ = f"{player}_loss"  # for the run's record
    return descend(objective, None, optimizer, wrt=player)


def _averaging(decay: Scalar) -> Algorithm:
    """A moving average with bias correction, so that the untrained generator has no share in it."""
    _checks.within("average", decay, 0, 1)

    def average(params: Params, key: Key, batch: Tree) -> Params:
        steps = params.average["steps"] + 1
        rate = cast(decay, steps.double())
        corrected = (1 - (1 - rate) / (1 - rate ** steps.double())).clamp(min=0)
        generator = optim.moving_average(params.average["generator"], params.generator, corrected)
        return params._replace(average={"generator": generator, "steps": steps})

    return map_params(average)


def _objectives(loss: Loss) -> tuple[Callable[[Tensor, Tensor], Tensor], Callable[[Tensor], Tensor]]:
    """The critic's objective and the generator's."""
    if isinstance(loss, tuple) and len(loss) == 2 and all(map(callable, loss)):
        return loss
    _checks.choice("loss", loss, LOSSES)
    return partial(objectives.critic_loss, loss=str(loss)), partial(objectives.generator_loss, loss=str(loss))


def _fakes(model: Model, generator: Tree, key: Key, x: Tensor, vector: Tensor | None) -> tuple[Tensor, Tree]:
    """A sample for each row of `x` in training mode, and the generator's new state."""
    noise_key, layer_key = random.split(key)
    noise = random.normal(noise_key, (len(x), model.latent))
    samples, generator = conditioning.forward(model.generator, generator, noise, vector, layer_key)
    _checks.same_shape(data=x, samples=samples)
    return samples, generator


def _generate(model: Model, generator: Tree, key: Key, n: int, vector: Tensor | None) -> Tensor:
    noise = random.normal(key, (n, model.latent))
    return blockwise(lambda *own: conditioning.forward(model.generator, generator, *own)[0], noise, vector)


def _averaged_generator(params: Params) -> Tree:
    """The generator itself if training kept no average."""
    return params.average["generator"] if params.average else params.generator


def _scores(
    critic: nn.Net, params: Tree, x: Tensor, vector: Tensor | None, key: Key | None = None
) -> tuple[Tensor, Tree]:
    scores, params = conditioning.forward(critic, params, x, vector, key)
    if scores.shape not in ((len(x),), (len(x), 1)):
        raise ValueError(f"the critic must give one score for each of {len(x)} rows, not shape {tuple(scores.shape)}")
    return scores.flatten(), params


def _accuracy(real: Tensor, fake: Tensor, loss: Loss) -> Tensor:
    if loss == "wasserstein":  # its scores have no zero point, so each pair is ranked
        return (((real - fake).sign() + 1) / 2).float()
    return torch.stack([real > 0, fake <= 0]).float().mean(0)


def _rows(model: Model, data: Tree) -> tuple[Tensor, Tensor | None]:
    x, vector = conditioning.split(model, data)
    return scaled(model, x), vector


def _without_nets(latent: int, fields: dict[str, Any]) -> tuple[Model, int]:
    """The checked settings, and the length of the condition's vector."""
    model = Model(nn.sequential(), nn.sequential(), _checks.count("latent", latent), **fields)
    return model, conditioning.width(model.classes, model.condition_size)


def _with_nets(model: Model, generator: nn.Net, critic: nn.Net, output: Layer | None, spectral_norm: bool) -> Model:
    generator = generator if output is None else nn.sequential(generator, output)
    critic = nn.spectral_norm(critic) if spectral_norm else critic
    if model.classes or model.condition_size:
        generator, critic = nn.conditional(generator), nn.conditional(critic)
    return model._replace(generator=generator, critic=critic)
