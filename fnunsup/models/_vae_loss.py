"""The bounds of a VAE, from its networks."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fnunsup import _checks, objectives, random
from fnunsup._numerics import Scalar, cast, row_blocks, value_range, widen
from fnunsup.models import _conditioning
from fnunsup.models._vae_nets import Model, Params, has_unit_std
from fnunsup.objectives.variational import Likelihood
from fnunsup.random import Key
from fnunsup.train.protocol import Info
from fnunsup.tree import Tree


def loss(
    model: Model,
    params: Params,
    key: Key,
    batch: Tree,
    beta: Scalar = 1.0,
    *,
    samples: int = 1,
    free_bits: Scalar | None = None,
    augment: Callable[[Key, Tensor], Tensor] | None = None,
) -> tuple[Tensor, Info, Params]:
    """The training loss of each row, its parts, and the networks' new state. The options are `algorithm`'s."""
    x, vector = _conditioning.split(model, batch)
    x = scaled(model, x)
    noise_key, encoder_key, decoder_key, *augment_key = random.split(key, 4 if augment else 3)
    if augment:
        x = augment(augment_key[0], x)
        x = widen(x) if x.dtype == torch.bool else x
    return bound(model, params, x, vector, noise_key, (encoder_key, decoder_key), beta, samples, free_bits)


def bound(
    model: Model,
    params: Params,
    x: Tensor,
    vector: Tensor | None,
    key: Key,
    layer_keys: tuple[Key | None, Key | None] = (None, None),
    beta: Scalar = 1.0,
    samples: int = 1,
    free_bits: Scalar | None = None,
) -> tuple[Tensor, Info, Params]:
    """`loss` for scaled rows. Without `layer_keys` the networks are in inference mode."""
    if samples > 1 and free_bits is not None:
        raise ValueError("`free_bits` needs samples=1: the importance-weighted bound has no KL term to put a floor on")
    code, encoder = _conditioning.forward(model.encoder, params.encoder, x, vector, layer_keys[0])
    posterior, decoder = halves(model, code), params.decoder

    def decode(z: Tensor) -> Tensor:
        nonlocal decoder
        vectors = repeated(vector, samples)
        output, decoder = _conditioning.forward(model.decoder, params.decoder, z, vectors, layer_keys[1])
        return output

    objective = objectives.elbo if samples == 1 else objectives.importance_weighted_bound
    shape = (len(x), model.latent) if samples == 1 else (len(x), samples, model.latent)
    noise = random.normal(key, shape, dtype=code.dtype)
    value, reconstruction, kl = objective(lambda x: posterior, decode, x, noise, likelihood=density(model), beta=beta)
    if free_bits is not None:
        value = reconstruction - cast(beta, kl) * objectives.free_bits_kl(*posterior, free_bits)
    return -value, {"elbo": reconstruction - kl, "reconstruction": reconstruction, "kl": kl}, Params(encoder, decoder)


def density(model: Model) -> Likelihood:
    """The model's likelihood in the form that the objectives take."""
    if has_unit_std(model):
        return model.likelihood

    def gaussian(output: Tensor, x: Tensor) -> Tensor:
        _checks.same_shape(output=output, x=x)
        output = widen(output)
        std = cast(model.std, output)
        log_std = std.log() if isinstance(std, Tensor) else math.log(std)
        return -0.5 * (((x.to(output.dtype) - output) / std).square() + math.log(2 * math.pi)) - log_std

    return gaussian


def scaled(model: Model, x: Tensor) -> Tensor:
    return x if model.divide_by == 1 else x / model.divide_by


def repeated(vector: Tensor | None, times: int) -> Tensor | None:
    return vector if vector is None or times == 1 else vector.repeat_interleave(times, 0)


def halves(model: Model, code: Tensor) -> tuple[Tensor, Tensor]:
    if code.shape[1:] != (2 * model.latent,):
        raise ValueError(
            f"the encoder must give [rows, {2 * model.latent}], the means and then the log-variances of "
            f"`latent`={model.latent} dimensions, not {tuple(code.shape)}"
        )
    mean, log_variance = code.chunk(2, dim=-1)
    return mean, log_variance


def check_range(model: Model, x: Tensor, name: str) -> None:
    """A compiled step cannot read values, so all the data is checked before it."""
    if model.likelihood not in ("bernoulli", "categorical") or not _checks.readable():
        return
    values = _checks.plain(x.detach())
    low, high = (bound / model.divide_by for bound in value_range(values))
    if model.likelihood == "bernoulli":
        if low < 0 or high > 1:
            raise ValueError(
                f"a Bernoulli likelihood needs values in [0, 1], but `{name}` has some from {low:g} to {high:g}; "
                "rescale them (for uint8 images, with divide_by=255), or use likelihood='gaussian'"
            )
    elif low < 0 or high >= model.categories or any(widen(scaled(model, b)).frac().any() for b in row_blocks(values)):
        raise ValueError(
            f"a likelihood of {model.categories} `categories` needs whole numbers from 0 to {model.categories - 1}, "
            f"but `{name}` has others; its values are from {low:g} to {high:g}"
        )
