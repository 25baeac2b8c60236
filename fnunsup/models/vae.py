"""The variational autoencoder (Kingma and Welling, 2014), with the β of Higgins et al. (2017).

It minimises −E_q[log p(x|z)] + β·KL(q(z|x) ‖ N(0, I)). The metrics are "reconstruction", "kl" and
their difference "elbo", in nats per row; "loss" alone depends on β.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnunsup import _checks, nn, objectives, optim, random
from fnunsup._numerics import Scalar, row_blocks, widen
from fnunsup.data import as_tensors
from fnunsup.objectives.variational import Likelihood
from fnunsup.optim.schedules import Rate
from fnunsup.random import Key
from fnunsup.train.descent import Gradient, descend, mean_gradient
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.tree import Tree


class Model(NamedTuple):
    """The encoder gives 2·`latent` numbers per row: the means, then the log-variances.

    Each batch is divided by `divide_by`, so that uint8 images need no float copy: use 255.
    """

    encoder: nn.Net
    decoder: nn.Net
    latent: int
    likelihood: Likelihood = "bernoulli"
    divide_by: float = 1


class Params(NamedTuple):
    encoder: Tree
    decoder: Tree


def mlp(
    features: int,
    hidden: Sequence[int],
    latent: int,
    *,
    likelihood: Likelihood = "bernoulli",
    divide_by: float = 1,
    **layers: Any,
) -> Model:
    """An MLP encoder and its mirror image. `layers` are options of `nn.mlp`."""
    latent = _checks.count("latent", latent)
    hidden = _checks.widths("hidden", hidden)
    _checks.within("divide_by", divide_by, 0, open_low=True)
    encoder = nn.mlp([features, *hidden, 2 * latent], **layers)
    return Model(encoder, nn.mlp([latent, *reversed(hidden), features], **layers), latent, likelihood, divide_by)


def init(model: Model, key: Key) -> Params:
    encoder_key, decoder_key = random.split(key)
    return Params(model.encoder.init(encoder_key), model.decoder.init(decoder_key))


def encode(model: Model, params: Params, x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and log-variance of q(z|x)."""
    return _halves(model.encoder.apply(params.encoder, _scaled(model, as_tensors(x, "x"))))


def decode(model: Model, params: Params, z: Tensor) -> Tensor:
    """The mean of p(x|z); with a likelihood of your own, the decoder's output."""
    output = model.decoder.apply(params.decoder, as_tensors(z, "z"))
    return output.sigmoid() if model.likelihood == "bernoulli" else output


def sample(model: Model, params: Params, key: Key, n: int) -> Tensor:
    """The decoded means of `n` draws from the prior."""
    return decode(model, params, random.normal(key, (n, model.latent)))


def loss(model: Model, params: Params, key: Key, x: Tensor, beta: Scalar = 1.0) -> tuple[Tensor, Info, Params]:
    """The training loss of each row, its parts, and the networks' new state."""
    return _loss(model, params, x, beta, *random.split(key, 3))


def evaluate(model: Model, params: Params, key: Key, x: Tensor) -> Info:
    """The ELBO of each row and its parts, from one sample, with the networks in inference mode."""
    _check_range(model, x, "held_out")
    return _loss(model, params, x, 1.0, key, None, None)[1]


def algorithm(
    model: Model,
    optimizer: optim.Optimizer,
    *,
    beta: Rate = 1.0,
    anneal: Scalar = 0,
    gradient: Gradient = mean_gradient,
) -> Algorithm:
    """Train on the β-ELBO. The KL weight rises from 0 to `beta` over `anneal` steps; `beta` may be a schedule."""
    if not callable(beta):
        _checks.within("beta", beta, 0)
    _checks.within("anneal", anneal, 0)

    def negative_elbo(params: Params, key: Key, x: Tensor, beta: Scalar) -> tuple[Tensor, Info, Params]:
        return loss(model, params, key, x, beta)

    descent = descend(
        negative_elbo,
        lambda key, data: init(model, key),
        optimizer,
        gradient=gradient,
        schedules={"beta": optim.warmup(beta, anneal)},
        evaluate=lambda params, key, x: evaluate(model, params, key, x),
    )

    def start(key: Key, data: Tensor, params: Params | None = None) -> State:
        _check_range(model, data, "data")
        return descent.init(key, data, params)

    return descent._replace(init=start)


def _loss(
    model: Model, params: Params, x: Tensor, beta: Scalar, key: Key, encoder_key: Key | None, decoder_key: Key | None
) -> tuple[Tensor, Info, Params]:
    x = _scaled(model, x)
    code, encoder = nn.forward(model.encoder, params.encoder, x, encoder_key)
    decoder = params.decoder

    def decode(z: Tensor) -> Tensor:
        nonlocal decoder
        output, decoder = nn.forward(model.decoder, params.decoder, z, decoder_key)
        return output

    noise = random.normal(key, (len(x), model.latent), dtype=code.dtype)
    value, reconstruction, kl = objectives.elbo(
        lambda x: _halves(code), decode, x, noise, likelihood=model.likelihood, beta=beta
    )
    return -value, {"elbo": reconstruction - kl, "reconstruction": reconstruction, "kl": kl}, Params(encoder, decoder)


def _scaled(model: Model, x: Tensor) -> Tensor:
    return x if model.divide_by == 1 else x / model.divide_by


def _halves(code: Tensor) -> tuple[Tensor, Tensor]:
    mean, log_variance = code.chunk(2, dim=-1)
    return mean, log_variance


def _check_range(model: Model, x: Tensor, name: str) -> None:
    _checks.one_array(name, x)
    if model.likelihood == "bernoulli" and _checks.readable():
        bounds = torch.stack([torch.stack(widen(block).aminmax()) for block in row_blocks(_checks.plain(x))])
        low, high = float(bounds.min()) / model.divide_by, float(bounds.max()) / model.divide_by
        if low < 0 or high > 1:
            raise ValueError(
                f"a Bernoulli likelihood needs values in [0, 1], but `{name}` has some from {low:g} to {high:g}; "
                "rescale them (for uint8 images, with divide_by=255), or use likelihood='gaussian'"
            )
