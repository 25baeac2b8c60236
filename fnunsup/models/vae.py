"""The variational autoencoder (Kingma and Welling, 2014), with the β of Higgins et al. (2017).

It minimises −E_q[log p(x|z)] + β·KL(q(z|x) ‖ N(0, I)). The metrics are "reconstruction", "kl" and
their difference "elbo", in nats per row; "loss" alone depends on β, free bits and importance weights.
A conditional model (Sohn et al., 2015) gives the condition to both networks, and keeps the same prior.

>>> import fnunsup as fu
>>> key = fu.random.key(0)
>>> x, model = fu.random.uniform(key, (64, 10)), mlp(10, [16], latent=2)
>>> run = fu.fit(key, algorithm(model, fu.optim.adam()), x, steps=3, progress=False)
>>> mean, log_variance = encode(model, run.params, x)
>>> mean.shape, sample(model, run.params, key, 5).shape
(torch.Size([64, 2]), torch.Size([5, 10]))
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnunsup import _checks, _columns, _describe, nn, objectives, optim, random
from fnunsup._numerics import Scalar, cast, row_blocks, value_range, widen
from fnunsup.data import as_tensors
from fnunsup.data._features import in_fitted_order
from fnunsup.data.augment import Augmentation
from fnunsup.models._shared import conditioning, convnets
from fnunsup.models._shared.inputs import (
    augmented,
    blockwise,
    check_augmentations,
    check_unit_range,
    scaled,
    with_check,
)
from fnunsup.nn.net import Layer
from fnunsup.objectives.variational import LIKELIHOODS, Likelihood
from fnunsup.optim.schedules import Rate
from fnunsup.random import Key
from fnunsup.train.descent import Gradient, descend, mean_gradient
from fnunsup.train.engine.step import on_device_of
from fnunsup.train.protocol import Algorithm, Info
from fnunsup.tree import Tree, summarized


class Model(NamedTuple):
    """The encoder gives 2·`latent` numbers per row: the means, then the log-variances.

    Attributes:
        likelihood: "bernoulli", "gaussian", "categorical" or a function; see `objectives.log_likelihood`.
        divide_by: Each batch is divided by it, so that uint8 images need no float copy: use 255.
        std: The standard deviation of a Gaussian likelihood.
        categories: How many values a feature has under a categorical likelihood.
        classes, condition_size: With either, data is `(x, condition)`, and each net gets `(input, vector)`.
    """

    encoder: nn.Net
    decoder: nn.Net
    latent: int
    likelihood: Likelihood = "bernoulli"
    divide_by: float = 1
    std: Scalar = 1
    categories: int = 0
    classes: int = 0
    condition_size: int = 0


@summarized
class Params(NamedTuple):
    """The weights and state of the two networks."""

    encoder: Tree
    decoder: Tree


def mlp(features: int, hidden: Sequence[int], latent: int, **options: Any) -> Model:
    """An MLP encoder and its mirror image.

    Args:
        features: The width of a row.
        hidden: The widths of the encoder's hidden layers.
        latent: The number of latent dimensions.
        **options: Fields of `Model`, and options of `nn.mlp`.
    """
    layers = {name: options.pop(name) for name in list(options) if name not in Model._fields}
    model, extra = _without_nets(latent, options)
    hidden, outputs = _checks.widths("hidden", hidden), _checks.count("features", features) * (model.categories or 1)
    encoder = nn.mlp([outputs + extra, *hidden, 2 * latent], **layers)
    return _with_nets(model, encoder, nn.mlp([latent + extra, *reversed(hidden), outputs], **layers))


def cnn(
    shape: Sequence[int],
    channels: Sequence[int],
    latent: int,
    *,
    activation: Layer = nn.relu,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> Model:
    """A convolutional encoder and its mirror image.

    Args:
        shape: That of one example, (channels, height, width) or (channels, time).
        channels: The widths of the encoder's convolutions, each of which halves the size.
        latent: The number of latent dimensions.
        activation, dtype: Those of the layers.
        **options: Fields of `Model`.
    """
    model, extra = _without_nets(latent, options)
    own, *size = convnets.row_shape(shape)
    own *= model.categories or 1
    encoder = convnets.down([own + extra, *size], channels, 2 * latent, activation, dtype)
    return _with_nets(model, encoder, convnets.up(latent + extra, channels, [own, *size], activation, dtype))


def subpixel(
    shape: Sequence[int], width: int, latent: int, *, patch: int = 4, dtype: torch.dtype | None = None, **options: Any
) -> Model:
    """The pair to try first on small images: residual MLPs, with convolutions at the decoder's end.

    Those work on the grid of patches, where they are cheap, and each place then gives the pixels of its patch.

    Args:
        shape: That of one image, (channels, height, width).
        width: That of the MLPs. The convolutions have a quarter as many channels.
        latent: The number of latent dimensions.
        patch: The side of a patch, which must divide the height and the width.
        dtype: That of the layers.
        **options: Fields of `Model`.

    >>> model, key = subpixel((1, 8, 8), 16, 2, classes=3), random.key(0)
    >>> sample(model, init(model, key), key, 5, condition=2).shape
    torch.Size([5, 1, 8, 8])
    """
    model, extra = _without_nets(latent, options)
    grid, width = convnets.patch_grid(shape, patch), _checks.count("width", width, 4)
    channels = shape[0] * (model.categories or 1)
    block = nn.residual(nn.layer_norm(width, dtype=dtype), nn.mlp([width] * 3, activation=nn.silu, dtype=dtype))

    def dense(inputs: int, outputs: int) -> nn.Net:
        first, last = nn.linear(inputs + extra, width, dtype=dtype), nn.linear(width, outputs, dtype=dtype)
        return nn.sequential(first, block, block, nn.silu, last)

    coarse = [nn.silu, nn.unflatten(16, *grid), nn.conv2d(16, width // 4, 3, dtype=dtype), nn.silu]
    pixels = convnets.to_pixels(width // 4, channels, patch, dtype)
    decoder = nn.sequential(dense(latent, 16 * math.prod(grid)), *coarse, *pixels)
    model = _with_nets(model, dense(channels * math.prod(shape[1:]), 2 * latent), decoder, flatten=True)
    # A faint class is stored in the latents instead, and then samples ignore their labels.
    encoder, decoder = (conditioning.amplified(model, net, 8) for net in (model.encoder, model.decoder))
    return model._replace(encoder=encoder, decoder=decoder)


def with_encoder(model: Model, net: nn.Net, params: Tree, width: int) -> Model:
    """`model` with an encoder that starts as a trained net, followed by a new linear layer.

    Args:
        net: A net from `x` to [rows, width].
        params: Its trained params. They become "encoder/0" of the VAE's, and the new layer's are "encoder/1".
        width: The width of its output.
    """
    extra = conditioning.width(model.classes, model.condition_size)
    trained, head = net._replace(init=lambda key: params), nn.linear(width + extra, 2 * model.latent)
    return model._replace(encoder=nn.conditional(head, before=trained) if extra else nn.sequential(trained, head))


def init(model: Model, key: Key) -> Params:
    """Fresh params of both networks."""
    encoder_key, decoder_key = random.split(key)
    return Params(model.encoder.init(encoder_key), model.decoder.init(decoder_key))


def loss(
    model: Model,
    params: Params,
    key: Key,
    batch: Tree,
    *,
    beta: Scalar = 1.0,
    samples: int = 1,
    free_bits: Scalar | None = None,
    augment: Augmentation | None = None,
) -> tuple[Tensor, Info, Params]:
    """The training loss of each row, its parts, and the networks' new state.

    Args:
        batch: The examples, or `(x, condition)` for a conditional model.
        beta, samples, free_bits, augment: As in `algorithm`, but `beta` is a number.
    """
    x, vector = conditioning.split(model, in_fitted_order(batch, params, "batch"))
    noise_key, encoder_key, decoder_key, augment_key = random.split(on_device_of(key, x), 4)
    x = augmented(augment, augment_key, scaled(model, x))
    x = widen(x) if x.dtype == torch.bool else x
    layer_keys = encoder_key, decoder_key
    return _bound(model, params, x, vector, noise_key, layer_keys, beta=beta, samples=samples, free_bits=free_bits)


def evaluate(
    model: Model, params: Params, key: Key, data: Tree, *, samples: int = 1, active_units: bool = False
) -> Info:
    """The ELBO of each row and its parts, with the networks in inference mode.

    Args:
        data: The examples, or `(x, condition)` for a conditional model.
        samples: More than one adds the importance-weighted "bound" with that many draws.
        active_units: Add "active_units", which is one number for all the rows; see `usage`.
    """
    data = in_fitted_order(data, params, "data")
    _check_data(model, data, "held_out")
    x, vector = conditioning.split(model, data)
    losses, info, _ = _bound(model, params, scaled(model, x), vector, on_device_of(key, x), samples=samples)
    if samples > 1:
        info["bound"] = -losses
    if active_units:
        info["active_units"] = _usage_of(*_posterior(model, params, x, vector)).active
    return info


def _bound(
    model: Model,
    params: Params,
    x: Tensor,
    vector: Tensor | None,
    key: Key,
    layer_keys: tuple[Key | None, Key | None] = (None, None),
    *,
    beta: Scalar = 1.0,
    samples: int = 1,
    free_bits: Scalar | None = None,
) -> tuple[Tensor, Info, Params]:
    """The negative bound of scaled rows, as `loss` gives it. Without `layer_keys` it is in inference mode."""
    if samples > 1 and free_bits is not None:
        raise ValueError("`free_bits` needs samples=1: the importance-weighted bound has no KL term to put a floor on")
    encoded, encoder = conditioning.forward(model.encoder, params.encoder, x, vector, layer_keys[0])
    posterior, decoder = _mean_and_log_variance(model, encoded), params.decoder

    def decode(z: Tensor) -> Tensor:
        nonlocal decoder
        vectors = _repeated(vector, samples)
        output, decoder = conditioning.forward(model.decoder, params.decoder, z, vectors, layer_keys[1])
        return output

    objective = objectives.elbo if samples == 1 else objectives.importance_weighted_bound
    shape = (len(x), model.latent) if samples == 1 else (len(x), samples, model.latent)
    noise = random.normal(key, shape, dtype=encoded.dtype)
    value, reconstruction, kl = objective(
        lambda x: posterior, decode, x, noise, likelihood=_likelihood(model), beta=beta
    )
    if free_bits is not None:
        value = reconstruction - cast(beta, kl) * objectives.free_bits_kl(*posterior, free_bits)
    return -value, {"elbo": reconstruction - kl, "reconstruction": reconstruction, "kl": kl}, Params(encoder, decoder)


def _likelihood(model: Model) -> Likelihood:
    """The model's likelihood in the form that the objectives take."""
    if _has_unit_std(model):
        return model.likelihood

    def gaussian(output: Tensor, x: Tensor) -> Tensor:
        _checks.same_shape(output=output, x=x)
        output = widen(output)
        std = cast(model.std, output)
        log_std = std.log() if isinstance(std, Tensor) else math.log(std)
        return -0.5 * (((x.to(output.dtype) - output) / std).square() + math.log(2 * math.pi)) - log_std

    return gaussian


@_columns.matched("params", "x", "condition")
def encode(model: Model, params: Params, x: Any, condition: Any = None) -> tuple[Tensor, Tensor]:
    """The mean and log-variance of q(z|x).

    Args:
        x: The examples.
        condition: For a conditional model, a class or vector for each row, or one for all.
    """
    return _posterior(model, params, *_rows(model, x, condition, "x"))


@_columns.matched("params", "condition")
def decode(model: Model, params: Params, z: Any, condition: Any = None) -> Tensor:
    """The mean of p(x|z), or each category's probability; with a likelihood of your own, the decoder's output.

    Args:
        z: The latents, [rows, latent].
        condition: As in `encode`.
    """
    return _mean(model, _output(model, params, *_rows(model, z, condition, "z")))


@_columns.matched("params", "condition")
def sample(model: Model, params: Params, key: Key, n: int, condition: Any = None, *, draw: bool = False) -> Tensor:
    """New rows, decoded from draws of the prior.

    Args:
        n: How many.
        condition: As in `encode`.
        draw: Draw from p(x|z), and do not give its mean. Categories are always drawn.
    """
    if draw and callable(model.likelihood):
        raise ValueError("`draw` needs a built-in likelihood; without it you get the decoder's output to draw from")
    key, n = on_device_of(key, params), _checks.count("n", n)
    draw = draw or model.likelihood == "categorical"
    prior_key, draw_key = random.split(key) if draw else (key, key)
    z = random.normal(prior_key, (n, model.latent))
    output = _output(model, params, z, conditioning.for_rows(model, condition, n, z.device))
    if not draw:
        return _mean(model, output)
    if model.likelihood == "categorical":
        return random.categorical(draw_key, output)
    if model.likelihood == "bernoulli":
        return random.bernoulli(draw_key, output.sigmoid()).to(output.dtype)
    return output + cast(model.std, output) * random.normal(draw_key, output.shape, dtype=output.dtype)


@_columns.matched("params", "x", "condition")
def log_prob(
    model: Model, params: Params, key: Key, x: Any, condition: Any = None, *, samples: int = 1000, chunk: int = 2048
) -> Tensor:
    """log p(x) of each row in float64, by importance sampling from q(z|x). In expectation it is a lower bound.

    Args:
        x, condition: As in `encode`.
        samples: The number of draws for each row.
        chunk: The most latents that the decoder gets at once. Each draw has its own key, so this changes no result.
    """
    samples, chunk = _checks.count("samples", samples), _checks.count("chunk", chunk)
    x, vector = _rows(model, x, condition, "x")
    _check_values(model, x, "x")
    key = random.checked(key).to(x.device)

    def log_total(x: Tensor, vector: Tensor | None, posterior: tuple[Tensor, Tensor], numbers: Tensor) -> Tensor:
        """The log of the summed importance weights of the draws `numbers`, [rows, draws]."""
        keys = random.fold_in(key, numbers.flatten())
        noise = torch.func.vmap(lambda key: random.normal(key, model.latent, dtype=posterior[0].dtype))(keys)
        draws = numbers.shape[1]
        value, _, _ = objectives.importance_weighted_bound(
            lambda x: posterior,
            lambda z: _output(model, params, z, _repeated(vector, draws), chunk),
            scaled(model, x),
            noise.unflatten(0, numbers.shape),
            likelihood=_likelihood(model),
        )
        return value.double() + math.log(draws)

    def log_totals(x: Tensor, vector: Tensor | None, row_numbers: Tensor) -> Tensor:
        posterior, firsts = _posterior(model, params, x, vector), samples * row_numbers[:, None]
        blocks = torch.arange(samples, device=x.device).split(chunk)
        return reduce(torch.logaddexp, (log_total(x, vector, posterior, firsts + block) for block in blocks))

    totals = blockwise(log_totals, x, vector, torch.arange(len(x), device=x.device), rows=max(1, chunk // samples))
    return totals - math.log(samples)


@_columns.matched("params", "start", "end", "condition")
def interpolate(
    model: Model, params: Params, start: Any, end: Any, condition: Any = None, *, steps: int = 10
) -> Tensor:
    """[rows, steps, ...]: `decode` along a straight line between two posterior means.

    Args:
        start, end: The examples at the two ends of each line.
        condition: As in `encode`.
        steps: The number of points on a line, with both ends.
    """
    (start, vector), end = _rows(model, start, condition, "start"), as_tensors(end, "end")
    _checks.same_shape(start=start, end=end)
    first, last = (_posterior(model, params, x, vector)[0][:, None] for x in (start, end))
    shares = torch.linspace(0, 1, _checks.count("steps", steps, 2), dtype=first.dtype, device=first.device)
    return _decode_paths(model, params, first.lerp(last, shares[:, None]), vector)


@_columns.matched("params", "x", "condition")
def traverse(
    model: Model,
    params: Params,
    x: Any,
    condition: Any = None,
    *,
    dimensions: Sequence[int] | Tensor | None = None,
    values: Sequence[float] | Tensor = (-3, -2, -1, 0, 1, 2, 3),
) -> Tensor:
    """[rows, dimensions, values, ...]: `decode` of each posterior mean with one dimension set to each value.

    Args:
        x, condition: As in `encode`.
        dimensions: The latent dimensions to vary, by default all.
        values: The values that each of them takes.
    """
    x, vector = _rows(model, x, condition, "x")
    mean = _posterior(model, params, x, vector)[0]
    chosen = list(range(model.latent)) if dimensions is None else torch.as_tensor(dimensions).flatten().tolist()
    if not chosen or not set(chosen) <= set(range(model.latent)):
        raise ValueError(f"`dimensions` must list some of 0 to {model.latent - 1}, not {chosen}")
    changed = torch.tensor(chosen, device=x.device)[:, None, None] == torch.arange(model.latent, device=x.device)
    settings = torch.as_tensor(values, dtype=mean.dtype, device=x.device).reshape(-1, 1)
    return _decode_paths(model, params, torch.where(changed, settings, mean[:, None, None]), vector)


class Usage(NamedTuple):
    """What `usage` gives."""

    kl: Tensor  # [latent]: the mean KL of each dimension, in nats
    variance: Tensor  # [latent]: the variance of each posterior mean over the rows
    active: Tensor  # the number of dimensions whose variance is above the threshold


def usage(model: Model, params: Params, x: Any, condition: Any = None, *, threshold: float = 0.01) -> Usage:
    """How much each latent dimension is used on all of `x`.

    Args:
        x, condition: As in `encode`.
        threshold: A unit is active if the variance of its posterior mean is above this (Burda et al., 2016).
    """
    return _usage_of(*encode(model, params, x, condition), threshold)


def algorithm(
    model: Model,
    optimizer: optim.Optimizer,
    *,
    beta: Rate = 1.0,
    anneal: Scalar = 0,
    free_bits: Scalar | None = None,
    samples: int = 1,
    augment: Augmentation | None = None,
    active_units: bool = False,
    wrt: str | Sequence[str] | None = None,
    gradient: Gradient = mean_gradient,
) -> Algorithm:
    """Train on the β-ELBO, or on the importance-weighted bound.

    Args:
        optimizer: One of `fu.optim`.
        beta: The weight of the KL, a number or a schedule.
        anneal: The number of steps over which that weight rises from 0.
        free_bits: The nats that each latent dimension may use at no cost, on average over the batch.
        samples: The number of latents drawn for each row. With more than one, the bound is importance-weighted.
        augment: `fn(key, x)` changes each training batch; `fu.random.bernoulli` binarises it anew.
        active_units: Report "val/active_units". Each evaluation then takes all held-out rows at once.
        wrt, gradient: As in `descend`.

    >>> import fnunsup as fu
    >>> training = algorithm(mlp(4, [8], 2), fu.optim.adam(), beta=4.0, anneal=100)
    >>> sorted(fu.unroll(fu.random.key(0), training, torch.eye(4), steps=1)[1])
    ['elbo', 'kl', 'loss', 'reconstruction']
    """
    _check_settings(model)
    if not callable(beta):
        _checks.within("beta", beta, 0)
    _checks.within("anneal", anneal, 0)
    _checks.within("free_bits", 0 if free_bits is None else free_bits, 0)
    samples = _checks.count("samples", samples)
    check_augmentations(augment=augment)

    def negative_elbo(params: Params, key: Key, batch: Tree, beta: Scalar) -> tuple[Tensor, Info, Params]:
        return loss(model, params, key, batch, beta=beta, samples=samples, free_bits=free_bits, augment=augment)

    descent = descend(
        negative_elbo,
        lambda key, data: init(model, key),
        optimizer,
        wrt=wrt,
        gradient=gradient,
        schedules={"beta": optim.warmup(beta, anneal)},
        evaluate=lambda params, key, x: evaluate(model, params, key, x, samples=samples, active_units=active_units),
    )
    options = {"free_bits": free_bits, "samples": samples if samples > 1 else None, "augment": augment}
    plain = all(option is None for option in options.values())
    description = descent.description if plain else _describe.call("vae", descent, **options)
    return with_check(descent, lambda data: _check_data(model, data, "data"))._replace(description=description)


# Calling the networks


def _posterior(model: Model, params: Params, x: Tensor, vector: Tensor | None) -> tuple[Tensor, Tensor]:
    def encoded(x: Tensor, vector: Tensor | None) -> Tensor:
        return conditioning.forward(model.encoder, params.encoder, scaled(model, x), vector)[0]

    return _mean_and_log_variance(model, blockwise(encoded, x, vector))


def _mean_and_log_variance(model: Model, encoded: Tensor) -> tuple[Tensor, Tensor]:
    if encoded.shape[1:] != (2 * model.latent,):
        raise ValueError(
            f"the encoder must give [rows, {2 * model.latent}], the means and then the log-variances of "
            f"`latent`={model.latent} dimensions, not {tuple(encoded.shape)}"
        )
    mean, log_variance = encoded.chunk(2, dim=-1)
    return mean, log_variance


def _output(model: Model, params: Params, z: Tensor, vector: Tensor | None, rows: int | None = None) -> Tensor:
    return blockwise(lambda *own: conditioning.forward(model.decoder, params.decoder, *own)[0], z, vector, rows=rows)


def _mean(model: Model, output: Tensor) -> Tensor:
    if model.likelihood == "categorical":
        return output.softmax(-1)
    return output.sigmoid() if model.likelihood == "bernoulli" else output


def _decode_paths(model: Model, params: Params, z: Tensor, vector: Tensor | None) -> Tensor:
    output = _output(model, params, z.flatten(0, -2), _repeated(vector, math.prod(z.shape[1:-1])))
    return _mean(model, output).unflatten(0, z.shape[:-1])


def _usage_of(mean: Tensor, log_variance: Tensor, threshold: float = 0.01) -> Usage:
    _checks.within("threshold", threshold, 0)
    variance = mean.double().var(0, correction=0)
    kl = objectives.kl_per_dimension(mean, log_variance).double().mean(0)
    return Usage(kl, variance, (variance > threshold).sum())


def _repeated(vector: Tensor | None, times: int) -> Tensor | None:
    return vector if vector is None or times == 1 else vector.repeat_interleave(times, 0)


# Building the networks


def _without_nets(latent: int, fields: dict[str, Any]) -> tuple[Model, int]:
    """The checked settings, and the length of the condition's vector."""
    model = Model(nn.sequential(), nn.sequential(), latent, **fields)
    _check_settings(model)
    return model, conditioning.width(model.classes, model.condition_size)


def _with_nets(model: Model, encoder: nn.Net, decoder: nn.Net, *, flatten: bool = False) -> Model:
    """`model` with these nets, wrapped for any condition. Categories enter one-hot and leave as logits, on axis 1."""

    def one_hot(x: Tensor) -> Tensor:
        return (x[..., None] == torch.arange(model.categories, device=x.device)).movedim(-1, 2).flatten(1, 2)

    before = nn.activation(one_hot) if model.categories else None
    if flatten:
        before = nn.sequential(before, nn.flatten) if before else nn.flatten
    if model.categories:
        decoder = nn.sequential(decoder, lambda y: y.unflatten(1, (-1, model.categories)).movedim(2, -1))
    if model.classes or model.condition_size:
        return model._replace(encoder=nn.conditional(encoder, before=before), decoder=nn.conditional(decoder))
    return model._replace(encoder=nn.sequential(before, encoder) if before else encoder, decoder=decoder)


# Checking the arguments


def _check_settings(model: Model) -> None:
    _checks.count("latent", model.latent)
    _checks.within("std", model.std, 0, open_low=True)
    if not callable(model.likelihood):
        _checks.choice("likelihood", model.likelihood, LIKELIHOODS)
    if model.likelihood == "categorical":
        _checks.count("categories", model.categories, 2)
    elif model.categories:
        raise ValueError("`categories` needs likelihood='categorical'; to condition on labels, give `classes`")
    if model.likelihood != "gaussian" and not _has_unit_std(model):
        raise ValueError("`std` needs likelihood='gaussian'")


def _has_unit_std(model: Model) -> bool:
    return not isinstance(model.std, Tensor) and model.std == 1


def _check_data(model: Model, data: Tree, name: str) -> None:
    _check_values(model, conditioning.check(model, data, name), name)


def _check_values(model: Model, x: Tensor, name: str) -> None:
    """Refuse values to which the likelihood gives no probability."""
    if model.likelihood == "bernoulli":
        check_unit_range(model, x, name, "a Bernoulli likelihood", "likelihood='gaussian'")
    if model.likelihood == "categorical" and _checks.readable():
        values = _checks.plain(x.detach())
        fractions = any(widen(scaled(model, block)).frac().any() for block in row_blocks(values))
        low, high = (end / model.divide_by for end in value_range(values))
        if fractions or low < 0 or high >= model.categories:
            raise ValueError(
                f"a likelihood of {model.categories} `categories` needs whole numbers from 0 to "
                f"{model.categories - 1}, but `{name}` has others; its values are from {low:g} to {high:g}"
            )


def _rows(model: Model, x: Any, condition: Any, name: str) -> tuple[Tensor, Tensor | None]:
    """A user's array as a tensor, and the condition's vector for each of its rows."""
    x = as_tensors(x, name)
    if not isinstance(x, Tensor):
        raise TypeError(f"`{name}` must be one array, not a {type(x).__name__}; pass any condition as `condition`")
    return x, conditioning.for_rows(model, condition, len(x), x.device)
