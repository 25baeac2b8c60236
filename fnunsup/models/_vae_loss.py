"""The bounds of a VAE, from its networks."""

import math

import torch
from torch import Tensor

from fnunsup import _checks, objectives, random
from fnunsup._numerics import Scalar, cast, row_blocks, value_range, widen
from fnunsup.data._features import in_fitted_order
from fnunsup.data.augment import Augmentation
from fnunsup.models import _conditioning
from fnunsup.models._inputs import (
    augmented,
    check_unit_range,
    scaled,
)
from fnunsup.models._vae_nets import Model, Params, has_unit_std
from fnunsup.objectives.variational import Likelihood
from fnunsup.random import Key
from fnunsup.train.engine.step import on_device_of
from fnunsup.train.protocol import Info
from fnunsup.tree import Tree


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
    """The training loss of each row, its parts, and the networks' new state. The options are `algorithm`'s."""
    x, vector = _conditioning.split(model, in_fitted_order(batch, params, "batch"))
    noise_key, encoder_key, decoder_key, augment_key = random.split(on_device_of(key, x), 4)
    x = augmented(augment, augment_key, scaled(model, x))
    x = widen(x) if x.dtype == torch.bool else x
    layer_keys = encoder_key, decoder_key
    return bound(model, params, x, vector, noise_key, layer_keys, beta=beta, samples=samples, free_bits=free_bits)


def bound(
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


def check_data(model: Model, data: Tree, name: str) -> None:
    check_values(model, _conditioning.check(model, data, name), name)


def check_values(model: Model, x: Tensor, name: str) -> None:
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
