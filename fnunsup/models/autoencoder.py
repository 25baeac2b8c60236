"""Autoencoders: undercomplete, denoising (Vincent et al., 2008), sparse, and contractive (Rifai et al., 2011).

With h = encode(corrupt(x)), they minimise error(decode(h), x) + sparsity·‖h‖₁ + contraction·‖J‖², where J is the
encoder's Jacobian at the uncorrupted x. The error is a mean over features. The metrics are "error" and each penalty
in use, without its weight.
"""

from typing import Any

from torch import Tensor

from fnunsup import _checks, _columns, nn, objectives, optim, random
from fnunsup._numerics import Scalar, cast
from fnunsup.data.arrays import as_array
from fnunsup.data.augment import Augmentation
from fnunsup.models._algorithms import with_check
from fnunsup.models._autoencoder_nets import (
    Model,
    Params,
    check_data,
    decode,
    encode,
    error,
    init,
    mlp,
    reconstruct,
    round_trip,
)
from fnunsup.models._inputs import (
    augmented,
    check_augmentations,
    scaled_floats,
)
from fnunsup.random import Key
from fnunsup.train.descent import Gradient, descend, mean_gradient
from fnunsup.train.engine.step import on_device_of
from fnunsup.train.protocol import Algorithm, Info

__all__ = [
    "Model",
    "Params",
    "algorithm",
    "decode",
    "encode",
    "error",
    "evaluate",
    "init",
    "loss",
    "mlp",
    "reconstruct",
]


def loss(
    model: Model,
    params: Params,
    key: Key,
    batch: Tensor,
    *,
    corrupt: Augmentation | None = None,
    augment: Augmentation | None = None,
    **penalties: Any,
) -> tuple[Tensor, Info, Params]:
    """The training loss of each row, its parts, and the networks' new state. The options are `algorithm`'s."""
    augment_key, corrupt_key, encoder_key, decoder_key, *penalty_keys = random.split(on_device_of(key, batch), 6)
    x = augmented(augment, augment_key, scaled_floats(model, batch))
    code, encoder = nn.forward(model.encoder, params.encoder, augmented(corrupt, corrupt_key, x), encoder_key)
    output, decoder = nn.forward(model.decoder, params.decoder, code, decoder_key)
    errors = objectives.reconstruction_error(output, x, model.loss)
    info = _penalties(model, params, x, code, *penalty_keys, **penalties)
    losses = sum((cast(penalties[name], errors) * value for name, value in info.items()), errors)
    return losses, {"error": errors, **info}, Params(encoder, decoder)


@_columns.matched("params", "data")
def evaluate(
    model: Model, params: Params, key: Key, data: Any, *, corrupt: Augmentation | None = None, **penalties: Any
) -> Info:
    """In inference mode: the "error" of each clean row, its penalties, and with `corrupt` its "denoising_error"."""
    x = as_array(data, "held_out")
    check_data(model, x, "held_out")
    x = scaled_floats(model, x)
    corrupt_key, signs_key = random.split(on_device_of(key, x))
    code = model.encoder.apply(params.encoder, x)
    outputs = {"error": model.decoder.apply(params.decoder, code)}
    if corrupt is not None:
        outputs["denoising_error"] = round_trip(model, params, corrupt(corrupt_key, x))
    errors = {name: objectives.reconstruction_error(output, x, model.loss) for name, output in outputs.items()}
    return errors | _penalties(model, params, x, code, signs_key, None, **penalties)


def algorithm(
    model: Model,
    optimizer: optim.Optimizer,
    *,
    corrupt: Augmentation | None = None,
    augment: Augmentation | None = None,
    sparsity: Scalar | None = None,
    activity: Scalar | None = None,
    contraction: Scalar | None = None,
    gradient: Gradient = mean_gradient,
) -> Algorithm:
    """Train to reconstruct.

    Args:
        corrupt: `fn(key, x)`, which changes the input and not the target.
        augment: `fn(key, x)`, which comes first and changes both.
        sparsity: The weight of the code's L1 norm, or with `activity`, of `objectives.kl_sparsity`.
        activity: The wanted mean of each unit of a code in [0, 1].
        contraction: The weight of the encoder's squared Jacobian, estimated without bias in one backward pass.
    """
    for name, weight in ("sparsity", sparsity), ("contraction", contraction):
        if weight is not None:
            _checks.within(name, weight, 0)
    if activity is not None:
        _checks.within("activity", activity, 0, 1, open_low=True)
        if sparsity is None:
            raise ValueError("`activity` is the target of the sparsity penalty; give that a weight with `sparsity`")
    check_augmentations(corrupt=corrupt, augment=augment)
    penalties = {"sparsity": sparsity, "activity": activity, "contraction": contraction}

    def autoencoder(params: Params, key: Key, batch: Tensor) -> tuple[Tensor, Info, Params]:
        return loss(model, params, key, batch, corrupt=corrupt, augment=augment, **penalties)

    descent = descend(
        autoencoder,
        lambda key, data: init(model, key),
        optimizer,
        gradient=gradient,
        evaluate=lambda params, key, data: evaluate(model, params, key, data, corrupt=corrupt, **penalties),
    )
    return with_check(descent, lambda data: check_data(model, data, "data"))


def _penalties(
    model: Model,
    params: Params,
    x: Tensor,
    code: Tensor,
    signs_key: Key,
    encoder_key: Key | None,
    sparsity: Scalar | None = None,
    activity: Scalar | None = None,
    contraction: Scalar | None = None,
) -> Info:
    """Each penalty that has a weight, without it."""
    info = {}
    if sparsity is not None:
        value = objectives.l1_sparsity(code) if activity is None else objectives.kl_sparsity(code, activity)
        info["sparsity"] = value.expand(len(x))
    if contraction is not None:
        signs = 2 * random.bernoulli(signs_key, 0.5, code.shape).to(code.dtype) - 1
        info["contraction"] = objectives.contraction(
            lambda x: nn.forward(model.encoder, params.encoder, x, encoder_key)[0], x, signs
        )
    return info
