"""What a trained VAE is used for: codes, samples, paths in the latent space and log-likelihoods."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnunsup import _checks, _columns, objectives, random
from fnunsup._numerics import cast
from fnunsup.data import as_tensors
from fnunsup.models import _conditioning
from fnunsup.models._inputs import (
    blockwise,
    scaled,
)
from fnunsup.models._vae_loss import check_values, density, halves, repeated
from fnunsup.models._vae_nets import Model, Params
from fnunsup.random import Key
from fnunsup.train.engine.step import on_device_of


class Usage(NamedTuple):
    kl: Tensor  # [latent]: the mean KL of each dimension, in nats
    variance: Tensor  # [latent]: the variance of each posterior mean over the rows
    active: Tensor  # the number of dimensions whose variance is above the threshold


@_columns.matched("params", "x", "condition")
def encode(model: Model, params: Params, x: Any, condition: Any = None) -> tuple[Tensor, Tensor]:
    """The mean and log-variance of q(z|x)."""
    return posterior(model, params, *_rows(model, x, condition, "x"))


@_columns.matched("params", "condition")
def decode(model: Model, params: Params, z: Any, condition: Any = None) -> Tensor:
    """The mean of p(x|z), or each category's probability; with a likelihood of your own, the decoder's output."""
    return _mean(model, _output(model, params, *_rows(model, z, condition, "z")))


@_columns.matched("params", "condition")
def sample(model: Model, params: Params, key: Key, n: int, condition: Any = None, *, draw: bool = False) -> Tensor:
    """The decoded means of `n` draws from the prior or, with `draw`, draws from p(x|z). Categories are always drawn.

    `condition` is a class or vector for each sample, or one for all.
    """
    if draw and callable(model.likelihood):
        raise ValueError("`draw` needs a built-in likelihood; without it you get the decoder's output to draw from")
    key, n = on_device_of(key, params), _checks.count("n", n)
    draw = draw or model.likelihood == "categorical"
    prior_key, draw_key = random.split(key) if draw else (key, key)
    z = random.normal(prior_key, (n, model.latent))
    output = _output(model, params, z, _conditioning.for_rows(model, condition, n, z.device))
    if not draw:
        return _mean(model, output)
    if model.likelihood == "categorical":
        return random.categorical(draw_key, output)
    if model.likelihood == "bernoulli":
        return random.bernoulli(draw_key, output.sigmoid()).to(output.dtype)
    return output + cast(model.std, output) * random.normal(draw_key, output.shape, dtype=output.dtype)


@_columns.matched("params", "start", "end", "condition")
def interpolate(
    model: Model, params: Params, start: Any, end: Any, condition: Any = None, *, steps: int = 10
) -> Tensor:
    """[rows, steps, ...]: `decode` along the line from each row's posterior mean in `start` to that in `end`."""
    (start, vector), end = _rows(model, start, condition, "start"), as_tensors(end, "end")
    _checks.same_shape(start=start, end=end)
    first, last = (posterior(model, params, x, vector)[0][:, None] for x in (start, end))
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
    """[rows, dimensions, values, ...]: `decode` of each posterior mean with one dimension set to each value."""
    x, vector = _rows(model, x, condition, "x")
    mean = posterior(model, params, x, vector)[0]
    chosen = list(range(model.latent)) if dimensions is None else torch.as_tensor(dimensions).flatten().tolist()
    if not chosen or not set(chosen) <= set(range(model.latent)):
        raise ValueError(f"`dimensions` must list some of 0 to {model.latent - 1}, not {chosen}")
    changed = torch.tensor(chosen, device=x.device)[:, None, None] == torch.arange(model.latent, device=x.device)
    settings = torch.as_tensor(values, dtype=mean.dtype, device=x.device).reshape(-1, 1)
    return _decode_paths(model, params, torch.where(changed, settings, mean[:, None, None]), vector)


def usage(model: Model, params: Params, x: Any, condition: Any = None, *, threshold: float = 0.01) -> Usage:
    """How much each latent dimension is used on all of `x`. The active units are those of Burda et al. (2016)."""
    return usage_of(*encode(model, params, x, condition), threshold)


def usage_of(mean: Tensor, log_variance: Tensor, threshold: float = 0.01) -> Usage:
    _checks.within("threshold", threshold, 0)
    variance = mean.double().var(0, correction=0)
    kl = objectives.kl_per_dimension(mean, log_variance).double().mean(0)
    return Usage(kl, variance, (variance > threshold).sum())


@_columns.matched("params", "x", "condition")
def log_prob(
    model: Model, params: Params, key: Key, x: Any, condition: Any = None, *, samples: int = 1000, chunk: int = 2048
) -> Tensor:
    """log p(x) of each row in float64, by importance sampling from q(z|x). In expectation it is a lower bound.

    The decoder gets at most `chunk` codes at once. Each draw has its own key, so `chunk` changes no result.
    """
    samples, chunk = _checks.count("samples", samples), _checks.count("chunk", chunk)
    x, vector = _rows(model, x, condition, "x")
    check_values(model, x, "x")
    key = random.checked(key).to(x.device)

    def log_total(x: Tensor, vector: Tensor | None, code: tuple[Tensor, Tensor], numbers: Tensor) -> Tensor:
        keys = random.fold_in(key, numbers.flatten())
        noise = torch.func.vmap(lambda key: random.normal(key, model.latent, dtype=code[0].dtype))(keys)
        draws = numbers.shape[1]
        value, _, _ = objectives.importance_weighted_bound(
            lambda x: code,
            lambda z: _output(model, params, z, repeated(vector, draws), chunk),
            scaled(model, x),
            noise.unflatten(0, numbers.shape),
            likelihood=density(model),
        )
        return value.double() + math.log(draws)

    def log_totals(x: Tensor, vector: Tensor | None, row_numbers: Tensor) -> Tensor:
        code, firsts = posterior(model, params, x, vector), samples * row_numbers[:, None]
        stretches = torch.arange(samples, device=x.device).split(chunk)
        return reduce(torch.logaddexp, (log_total(x, vector, code, firsts + stretch) for stretch in stretches))

    totals = blockwise(log_totals, x, vector, torch.arange(len(x), device=x.device), rows=max(1, chunk // samples))
    return totals - math.log(samples)


def posterior(model: Model, params: Params, x: Tensor, vector: Tensor | None) -> tuple[Tensor, Tensor]:
    def code(x: Tensor, vector: Tensor | None) -> Tensor:
        return _conditioning.forward(model.encoder, params.encoder, scaled(model, x), vector)[0]

    return halves(model, blockwise(code, x, vector))


def _output(model: Model, params: Params, z: Tensor, vector: Tensor | None, rows: int | None = None) -> Tensor:
    return blockwise(lambda *own: _conditioning.forward(model.decoder, params.decoder, *own)[0], z, vector, rows=rows)


def _mean(model: Model, output: Tensor) -> Tensor:
    if model.likelihood == "categorical":
        return output.softmax(-1)
    return output.sigmoid() if model.likelihood == "bernoulli" else output


def _decode_paths(model: Model, params: Params, z: Tensor, vector: Tensor | None) -> Tensor:
    output = _output(model, params, z.flatten(0, -2), repeated(vector, math.prod(z.shape[1:-1])))
    return _mean(model, output).unflatten(0, z.shape[:-1])


def _rows(model: Model, x: Any, condition: Any, name: str) -> tuple[Tensor, Tensor | None]:
    x = as_tensors(x, name)
    if not isinstance(x, Tensor):
        raise TypeError(f"`{name}` must be one array, not a {type(x).__name__}; pass any condition as `condition`")
    return x, _conditioning.for_rows(model, condition, len(x), x.device)
