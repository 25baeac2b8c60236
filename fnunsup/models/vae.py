"""The variational autoencoder (Kingma and Welling, 2014), with the β of Higgins et al. (2017).

It minimises −E_q[log p(x|z)] + β·KL(q(z|x) ‖ N(0, I)). The metrics are "reconstruction", "kl" and
their difference "elbo", in nats per row; "loss" alone depends on β, free bits and importance weights.
A conditional model (Sohn et al., 2015) gives the condition to both networks, and keeps the same prior.
"""

from collections.abc import Sequence

from torch import Tensor

from fnunsup import _checks, _describe, optim
from fnunsup._numerics import Scalar
from fnunsup.data._features import in_fitted_order
from fnunsup.data.augment import Augmentation
from fnunsup.models import _conditioning
from fnunsup.models._algorithms import with_check
from fnunsup.models._inputs import check_augmentations, scaled
from fnunsup.models._vae_codes import (
    Usage,
    decode,
    encode,
    interpolate,
    log_prob,
    posterior,
    sample,
    traverse,
    usage,
    usage_of,
)
from fnunsup.models._vae_loss import bound, check_data, loss
from fnunsup.models._vae_nets import Model, Params, check_settings, cnn, init, mlp, with_encoder
from fnunsup.optim.schedules import Rate
from fnunsup.random import Key
from fnunsup.train.descent import Gradient, descend, mean_gradient
from fnunsup.train.engine.step import on_device_of
from fnunsup.train.protocol import Algorithm, Info
from fnunsup.tree import Tree

__all__ = [
    "Model",
    "Params",
    "Usage",
    "algorithm",
    "cnn",
    "decode",
    "encode",
    "evaluate",
    "init",
    "interpolate",
    "log_prob",
    "loss",
    "mlp",
    "sample",
    "traverse",
    "usage",
    "with_encoder",
]


def evaluate(
    model: Model, params: Params, key: Key, data: Tree, *, samples: int = 1, active_units: bool = False
) -> Info:
    """The ELBO of each row and its parts, with the networks in inference mode.

    Several `samples` add the importance-weighted "bound". "active_units" is one number for all the rows.
    """
    data = in_fitted_order(data, params, "data")
    check_data(model, data, "held_out")
    x, vector = _conditioning.split(model, data)
    losses, info, _ = bound(model, params, scaled(model, x), vector, on_device_of(key, x), samples=samples)
    if samples > 1:
        info["bound"] = -losses
    if active_units:
        info["active_units"] = usage_of(*posterior(model, params, x, vector)).active
    return info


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
        beta: The weight of the KL, a number or a schedule. It rises from 0 over `anneal` steps.
        free_bits: The nats that each latent dimension may use at no cost, on average over the batch.
        samples: Codes drawn for each row. With more than one, the bound is importance-weighted.
        augment: `fn(key, x)` changes each training batch; `fu.random.bernoulli` binarises it anew.
        active_units: Report "val/active_units". Each reading then takes all held-out rows at once.
        wrt, gradient: As in `descend`.
    """
    check_settings(model)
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
    return with_check(descent, lambda data: check_data(model, data, "data"))._replace(description=description)
